"""A stored circuit joined with what has been measured on it. Its rungs are derived here and nowhere else."""

from dataclasses import dataclass
from functools import cached_property

from mistudio_mcp.capture.listing import readable_capture
from mistudio_mcp.capture.view import CaptureView, Unit
from mistudio_mcp.circuits.formats.mistudio import (
    Attribution,
    Calibration,
    CircuitDefinition,
    CircuitEdge,
    Member,
    Position,
    name_of,
)
from mistudio_mcp.discovery.pairs import Edge, edge_type
from mistudio_mcp.discovery.schemas import EdgeType
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.evidence import Attempt, Rung, Standing, rung_language
from mistudio_mcp.schema import Json, call, rounded
from mistudio_mcp.store.attempts import edge_identity, standings
from mistudio_mcp.store.files import digest
from mistudio_mcp.store.labels import labels_of
from mistudio_mcp.store.records import CircuitRecord, ManifestRecord, ModelRecord, SaeRecord
from mistudio_mcp.store.workspace import Workspace


@dataclass(frozen=True)
class Link:
    """One edge of a circuit."""

    stated: CircuitEdge
    up: Unit
    down: Unit
    identity: str | None
    """None while an end's SAE or features are unknown here."""
    standing: Standing
    n_heads: int = 0

    @property
    def edge(self) -> Edge:
        if self.stated.type != "attention_mediated":
            return Edge(self.up, self.down, self.identity or "")
        heads = tuple(head for head in self.stated.heads if head[1] < self.n_heads)
        return Edge(self.up, self.down, self.identity or "", "attention", heads)

    @property
    def rung(self) -> Rung:
        return self.standing.rung

    @property
    def claimed_rung(self) -> int | None:
        claim = max(self.stated.rung, self.stated.claimed_rung or 0)
        return claim if claim > self.rung else None

    @property
    def language(self) -> str:
        """Once the edge has been tested here, the test speaks and the claim does not."""
        return rung_language(self.rung, None if self.validation else self.claimed_rung)

    @property
    def type(self) -> EdgeType:
        return edge_type(self.stated.type, self.standing)

    @property
    def validation(self) -> Attempt | None:
        """The test that earned rung 2, or else the latest."""
        return self.standing.earned_by(Rung.VALIDATED) or next(reversed(self.standing.at(Rung.VALIDATED)), None)

    @property
    def attribution(self) -> Attempt | None:
        return next(reversed(self.standing.at(Rung.ATTRIBUTION)), None)

    def measured(self) -> CircuitEdge:
        """The edge with the rung, the effect and the manifest that this catalog can vouch for."""
        facts: Json = {
            "type": self.type,
            "rung": int(self.rung),
            "claimed_rung": self.claimed_rung,
            "tested_and_failed": sorted({*self.stated.tested_and_failed, *self.standing.tested_and_failed}),
            "effect_size": None,
            "validation_manifest_ref": None,
        }
        if test := self.validation:
            facts |= {"effect_size": rounded(test.details["effect_size"]), "validation_manifest_ref": test.source_id}
            if (share := test.details["direct_share"]) is not None:
                facts["type_signals"] = (self.stated.type_signals or {}) | {"direct_share": rounded(share)}
            if heads := test.details.get("mediating_heads"):
                share = test.details["head_share"]
                signals = {"mediating_heads": heads, "head_share": None if share is None else rounded(share)}
                facts["type_signals"] = (self.stated.type_signals or {}) | signals
                numbers = {"mediating_heads": [number for _, number in heads]}
                facts["position"] = (self.stated.position or Position()).model_copy(update=numbers)
        if self.stated.validation_manifest_ref not in [attempt.source_id for attempt in self.standing.attempts]:
            claims = {
                "claimed_effect_size": self.stated.effect_size,
                "claimed_manifest_ref": self.stated.validation_manifest_ref,
            }
            facts |= {name: value for name, value in claims.items() if value is not None}
        if gradient := self.attribution:
            score, consistency = (rounded(gradient.details[key]) for key in ("score", "sign_consistency"))
            facts["attribution"] = Attribution(score=score, sign_consistency=consistency, method="raw")
        return self.stated.model_copy(update=facts)


class Circuit:
    def __init__(self, workspace: Workspace, record: CircuitRecord) -> None:
        self.workspace = workspace
        self.record = record
        self.definition = CircuitDefinition.model_validate(record.definition)
        self.saes = {layer: workspace.catalog.get(SaeRecord, sae_id) for layer, sae_id in record.bindings.items()}
        self.model = next((workspace.catalog.get(ModelRecord, sae.model_id) for sae in self.saes.values()), None)

    @classmethod
    def load(cls, workspace: Workspace, circuit_id: str) -> "Circuit":
        return cls(workspace, workspace.catalog.get(CircuitRecord, circuit_id))

    @cached_property
    def members(self) -> list[Member]:
        """With the catalog's label wherever a feature has none of its own."""
        labels = {layer: labels_of(self.workspace.catalog, sae.fingerprint) for layer, sae in self.saes.items()}
        members = [member.model_copy(deep=True) for member in self.definition.members]
        for member in members:
            for feature in member.features:
                if feature.label is None:
                    feature.label = labels.get(member.layer, {}).get(feature.feature_idx)
        return members

    @cached_property
    def links(self) -> list[Link]:
        units = {member.key: member.unit for member in self.members}
        ends = [(edge, units[edge.up.key], units[edge.down.key]) for edge in self.definition.edges]
        identities = [self._identity(*end) for end in ends]
        history = standings(self.workspace.catalog, [identity or "" for identity in identities])
        return [
            Link(*end, identity, standing, self.model.n_heads if self.model else 0)
            for end, identity, standing in zip(ends, identities, history, strict=True)
        ]

    def _identity(self, edge: CircuitEdge, up: Unit, down: Unit) -> str | None:
        if self.model is None or not all(unit.features and unit.layer in self.saes for unit in (up, down)):
            return None
        ends = [(self.saes[unit.layer].fingerprint, unit.features) for unit in (up, down)]
        positions = "attention" if edge.type == "attention_mediated" else "same"
        return edge_identity(self.model.fingerprint, ends[0], ends[1], positions)

    @property
    def identity(self) -> str:
        """What a faithfulness test depends on. Copies of a circuit share one history of attempts."""
        layers = [
            (self.saes[layer].fingerprint, features) for layer, features in self.definition.features_by_layer().items()
        ]
        return digest(self.model.fingerprint if self.model else None, layers)

    @cached_property
    def faithfulness_tests(self) -> list[ManifestRecord]:
        return [self.workspace.catalog.get(ManifestRecord, name) for name in self.record.faithfulness_manifests]

    @cached_property
    def history(self) -> Standing:
        """Every faithfulness attempt on these features, through whichever circuit."""
        return standings(self.workspace.catalog, [self.identity])[0]

    @property
    def _current_passes(self) -> list[str]:
        current = self.record.faithfulness_manifests
        return [a.source_id for a in self.history.attempts if a.passed and a.source_id in current] if current else []

    @property
    def loose_members(self) -> list[Member]:
        """Those on no edge. They could pass a faithfulness test on behalf of the validated ones."""
        joined = {end for edge in self.definition.edges for end in edge.key}
        return [member for member in self.members if member.key not in joined]

    @cached_property
    def rung(self) -> Rung:
        lowest = min((link.rung for link in self.links), default=Rung.ASSOCIATED)
        faithful = self._current_passes and self.history.earned_by(Rung.FAITHFUL) and not self.loose_members
        return Rung.FAITHFUL if lowest == Rung.VALIDATED and faithful else lowest

    @property
    def claimed_rung(self) -> int | None:
        claim = min((link.claimed_rung or link.rung for link in self.links), default=0)
        return int(claim) if claim > self.rung else None

    @property
    def language(self) -> str:
        refuted = any(link.validation and link.rung < Rung.VALIDATED for link in self.links)
        return rung_language(self.rung, None if refuted else self.claimed_rung)

    @property
    def rung_manifest_ids(self) -> list[str]:
        if self.rung < Rung.VALIDATED:
            return []
        passes = self._current_passes if self.rung == Rung.FAITHFUL else []
        return list(dict.fromkeys([*passes, *(link.validation.source_id for link in self.links if link.validation)]))

    @property
    def faithfulness(self) -> Json | None:
        """The latest test since the last edit of its structure."""
        if not (tests := self.faithfulness_tests):
            return None
        counted = [attempt for attempt in self.history.attempts if attempt.passed is not None]
        tally = {"attempts": len(counted), "passes": sum(bool(attempt.passed) for attempt in counted)}
        failed = [attempt.source_id for attempt in counted if not attempt.passed][-10:]
        return {**tests[-1].summary, "manifest_ref": tests[-1].id, **tally, "failed_manifests": failed}

    @property
    def genetics(self) -> Json | None:
        """The latest verdict since the last edit of its structure."""
        if not (runs := self.record.genetics_manifests):
            return None
        latest = self.workspace.catalog.get(ManifestRecord, runs[-1])
        return {**latest.summary, "manifest_id": latest.id, "created_at": latest.created_at, "runs": len(runs)}

    @property
    def band(self) -> tuple[float, float] | None:
        calibration = self.definition.calibration
        return (calibration.onset, calibration.cliff) if calibration else None

    @property
    def band_is_measured(self) -> bool:
        """An imported one is only a claim."""
        calibration = self.definition.calibration
        return calibration is not None and calibration.manifest_ref in self.record.calibration_manifests

    @property
    def calibration(self) -> Calibration | None:
        """The band, with the status of any later calibration that did not give one."""
        band, status = self.definition.calibration, self.calibration_status
        return (
            band
            if band is None or status in ("calibrated", "claimed")
            else band.model_copy(update={"later_status": status})
        )

    @property
    def calibration_status(self) -> str | None:
        """Of the latest calibration. One that found no band leaves an earlier band in place."""
        if attempts := self.record.calibration_manifests:
            return str(self.workspace.catalog.get(ManifestRecord, attempts[-1]).summary["calibration_status"])
        return "claimed" if self.band else None

    @property
    def obstacle(self) -> str | None:
        """Why the model cannot be run on it, and the remedy."""
        if unbound := [layer for layer in self.definition.features_by_layer() if layer not in self.saes]:
            hints = ", ".join(
                ref.source_hint for ref in self.definition.saes if ref.source_hint and ref.layer not in self.saes
            )
            saes = [
                {"layer": layer, "sae_id": self.record.bindings.get(layer, "...")}
                for layer in sorted({*unbound, *self.saes})
            ]
            return (
                f"The SAEs of layers {unbound} are not known here ({hints[:500] or 'no source is named'}). Register "
                "the model and those SAEs, then bind them with "
                f"{call('update_circuit', circuit_id=self.record.id, saes=saes)}."
            )
        if hollow := ", ".join(name_of(member.key) for member in self.members if not member.features):
            return f"The clusters {hollow} came without their features. Give `expanded_members` in update_circuit."
        return None

    @property
    def next_step(self) -> str | None:
        """What would raise its rung."""
        if self.obstacle or self.rung == Rung.FAITHFUL:
            return self.obstacle
        if not self.links:
            return "A circuit without edges stays at rung 0. Add edges with update_circuit."
        if self.rung == Rung.VALIDATED:
            if loose := ", ".join(name_of(member.key) for member in self.loose_members[:20]):
                return f"Rung 3 needs every member on a validated edge. Join or remove {loose} with update_circuit."
            if self.faithfulness_tests:
                return (
                    "Rung 3 needs most full faithfulness tests to pass, which small circuits often don't. Report "
                    "the figures, or add validated edges into the top members and test again."
                )
            return call("run_circuit_faithfulness", circuit_id=self.record.id)
        if any(link.rung < Rung.VALIDATED and not link.validation for link in self.links):
            return (
                f"{call('validate_circuit_edges', circuit_id=self.record.id)}. Remove an edge that proves not "
                "testable, or capture text on which its ends fire together."
            )
        return "Some edges were tested and have not earned rung 2. Report that, or remove them with update_circuit."

    @cached_property
    def capture(self) -> CaptureView | None:
        """Its own capture if that still applies, or else another with its SAEs."""
        if self.obstacle or self.model is None:
            return None
        wants_attention = any(edge.type == "attention_mediated" for edge in self.definition.edges)
        return CaptureView.find(
            self.workspace, self._fingerprints, self.model.fingerprint, self.record.capture_run_id, wants_attention
        )

    @property
    def _fingerprints(self) -> dict[int, str]:
        return {layer: self.saes[layer].fingerprint for layer in self.definition.features_by_layer()}

    def require_model(self) -> ModelRecord:
        if self.obstacle or self.model is None:
            raise Refusal(f"Circuit {self.record.id} cannot be used yet. {self.obstacle}")
        return self.model

    def require_saes(self) -> dict[int, SaeRecord]:
        """Those of the layers that have members."""
        self.require_model()
        return {layer: self.saes[layer] for layer in self.definition.features_by_layer()}

    def require_capture(self, capture_id: str | None) -> CaptureView:
        model = self.require_model()
        capture = readable_capture(self.workspace, capture_id) if capture_id else self.capture
        if capture is None or not capture.record.covers(model.fingerprint, self._fingerprints):
            layers = [{"sae_id": self.saes[layer].id} for layer in self._fingerprints]
            raise Refusal(
                f"{f'Capture {capture_id} lacks' if capture_id else 'No capture has'} the SAEs of circuit "
                f"{self.record.id}. Call {call('start_circuit_capture', dataset_id='...', layers=layers)}."
            )
        return capture
