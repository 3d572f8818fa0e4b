"""Whether the manifests that a bundle's circuit cites say what it claims."""

import math
from collections.abc import Mapping
from functools import cache

from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.claims import edge_claim
from mistudio_mcp.graph.evidence import Rung
from mistudio_mcp.store.manifests import StoredManifest
from mistudio_mcp.validation.payloads import EdgeValidation, PathValidation, Tested


def backed_claims(circuit: Circuit, manifests: Mapping[str, StoredManifest]) -> dict[str, str]:
    """By claim, the manifest that holds its pass. A citation of a manifest that is not among these backs nothing."""
    model = circuit.require_model().fingerprint

    @cache
    def tests_in(manifest_id: str) -> dict[str, Tested]:
        if (manifest := manifests[manifest_id]).record.manifest_kind != "edge_validation":
            return {}
        payload = (
            manifest.payload(PathValidation) if "behavior" in manifest.lengths else manifest.payload(EdgeValidation)
        )
        return {edge_claim(model, row.design.edge): row for row in payload.edges}

    backed = {}
    for link in circuit.links:
        stated, extra = link.stated, link.stated.model_extra or {}
        cited, effect = (
            (stated.validation_manifest_ref or "", stated.effect_size)
            if stated.rung >= Rung.VALIDATED
            else (str(extra.get("claimed_manifest_ref")), extra.get("claimed_effect_size"))
        )
        if max(stated.rung, stated.claimed_rung or 0) >= Rung.VALIDATED and cited in manifests:
            test = tests_in(cited).get(link.claim)
            _require(bool(test and test.passed and test.passed_here is not False), link.edge.name, cited)
            _require(_agree(effect, test and test.effect_size), link.edge.name, cited)
            backed[link.claim] = cited
    if (ratios := circuit.about.faithfulness) and (cited := ratios.manifest_ref or "") in manifests:
        summary = manifests[cited].section("summary")
        for name in ("necessity", "sufficiency"):
            _require(_agree(getattr(ratios, name), summary.get(name)), f"its {name}", cited)
        backed[circuit.digest] = cited
    return backed


def _agree(claimed: object, recorded: object) -> bool:
    if isinstance(claimed, int | float) and isinstance(recorded, int | float):
        return math.isclose(claimed, recorded, rel_tol=1e-4, abs_tol=1e-6)
    return claimed is None


def _require(holds: bool, what: str, cited: str) -> None:
    if not holds:
        raise Refusal(f"The bundle was altered: for {what} it cites {cited}, which does not hold what it claims.")
