"""Exporting a circuit whole, or as one cluster definition a layer."""

import json
from datetime import UTC, datetime
from pathlib import Path

from mistudio_mcp import __version__
from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.formats.mistudio import CircuitDefinition, Faithfulness
from mistudio_mcp.circuits.schemas import ExportDefinition, Exported, ExportSlices, Slices
from mistudio_mcp.circuits.views import REPLY_CHARACTERS, SHOWN_MANIFESTS
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.interchange import ClusterBundle, ClusterDefinition, ProfileBudget, Provenance, SaeRef
from mistudio_mcp.schema import Json, call, leading
from mistudio_mcp.store.files import atomically, digest
from mistudio_mcp.store.workspace import Workspace

SLICE_CHARACTERS = REPLY_CHARACTERS - 1000


def export_file(circuit: Circuit, stem: str, suffix: str, content: bytes, version: object) -> Path:
    """The name holds a digest of `version`, so that a changed circuit never overwrites an earlier export."""
    path = circuit.workspace.exports / circuit.record.id / f"{stem}-{digest(version)[:8]}{suffix}"
    with atomically(path) as partial:
        partial.write_bytes(content)
    return path


def as_json(document: Json) -> bytes:
    return json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False).encode()


def current_definition(circuit: Circuit) -> CircuitDefinition:
    """With what was measured here in place of the claims. Claims on which nothing was measured stay as they came."""
    definition = circuit.definition.model_copy(deep=True)
    definition.members, definition.calibration = circuit.members, circuit.calibration
    definition.edges = [link.measured() if link.standing.attempts else link.stated for link in circuit.links]
    if circuit.faithfulness:
        definition.faithfulness = Faithfulness.model_validate(circuit.faithfulness)
    return definition


def _stamped(provenance: Provenance) -> Provenance:
    version = provenance.mistudio_version or f"mistudio-mcp {__version__}"
    return provenance.model_copy(
        update={"exported_at": datetime.now(UTC).replace(microsecond=0), "mistudio_version": version}
    )


def export_definition(workspace: Workspace, arguments: ExportDefinition) -> Exported:
    circuit = Circuit.load(workspace, arguments.circuit_id)
    definition = current_definition(circuit)
    document = definition.model_copy(update={"provenance": _stamped(definition.provenance)}).document()
    path = export_file(circuit, "circuit", ".json", as_json(document), definition.document())
    inline = len(json.dumps(document)) <= REPLY_CHARACTERS if arguments.inline is None else arguments.inline
    advice = None if inline else "The document is in the file. inline=true returns it here too."
    return Exported(path=str(path), definition=document if inline else None, next=advice)


def export_slices(workspace: Workspace, arguments: ExportSlices) -> Slices:
    circuit = Circuit.load(workspace, arguments.circuit_id)
    if not all(member.features for member in circuit.members):
        raise Refusal(f"Circuit {circuit.record.id} cannot be sliced yet. {circuit.obstacle}")
    slices = [_slice(circuit, layer) for layer in circuit.definition.features_by_layer()]
    bundle = ClusterBundle(definitions=slices).model_dump(mode="json")
    path = export_file(
        circuit, "slices", ".json", as_json(bundle), [current_definition(circuit).document(), circuit.rung]
    )
    shown = leading(map(_fitting, bundle["definitions"][arguments.offset :]), SLICE_CHARACTERS)
    more = end if (end := arguments.offset + len(shown)) < len(slices) else None
    return Slices(
        parent_rung=circuit.rung,
        parent_rung_language=circuit.language,
        rung_manifest_ids=circuit.rung_manifest_ids[:SHOWN_MANIFESTS],
        slices=shown,
        path=str(path),
        total=len(slices),
        next_offset=more,
        next=call("export_circuit_slices", circuit_id=circuit.record.id, offset=more) if more else None,
    )


def _fitting(document: Json) -> Json:
    """A slice that is too long for a reply goes without its descriptions. The file has them."""
    if len(json.dumps(document)) <= SLICE_CHARACTERS:
        return document
    members = [member | {"meta": None} for member in document["members"]]
    return document | {"members": members, "narrative": "This slice is partial. Its descriptions are in the file."}


def _slice(circuit: Circuit, layer: int) -> ClusterDefinition:
    definition = circuit.definition
    members = (member for member in reversed(circuit.members) if member.layer == layer)
    features = {feature.feature_idx: feature for member in members for feature in member.features}
    budget = None
    if definition.budget:
        dial = definition.budget.model_dump(include={"intensity", "intensity_range"})
        budget = definition.budget.layers.get(str(layer), ProfileBudget()).model_copy(update=dial)
    note = (
        f'Partial: layer {layer} alone of the circuit "{definition.name}", without its edges or other layers. '
        f"The whole circuit is at rung {circuit.rung:d}, which says nothing about this slice."
    )
    return ClusterDefinition(
        name=f"{definition.name[:90]} (partial: layer {layer})",
        narrative=f"{note}\n\n{definition.narrative or ''}".strip()[:10_000],
        model=definition.model,
        sae=definition.sae_at(layer) or SaeRef(layer=layer),
        members=[features[index] for index in sorted(features)],
        budget=budget,
        provenance=_stamped(definition.provenance).model_copy(update={"source_note": note}),
    )
