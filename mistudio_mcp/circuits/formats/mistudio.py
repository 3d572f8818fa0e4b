"""miStudio's circuit definition, version 1, and the rules that every circuit keeps."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from mistudio_mcp.capture.view import Unit
from mistudio_mcp.discovery.schemas import EdgeType
from mistudio_mcp.features.interchange import (
    MAX_FEATURES,
    DocumentPart,
    Intensity,
    IntensityRange,
    ModelRef,
    Narrative,
    ProfileBudget,
    ProfileMember,
    ProfileMembers,
    Provenance,
    SaeRef,
    Share,
    Title,
)
from mistudio_mcp.schema import Index, Json, is_none

MAX_EDGES = 200
MAX_SAES = 16

ClaimedRung = Literal[0, 1, 2, 3]
Key = tuple[int, int | str]
"""A member's layer, and its feature or its cluster."""

_HEADS = TypeAdapter(list[tuple[Index, Index]])


def name_of(key: Key) -> str:
    return f"{key[0]}:{key[1]}"


def signed_strengths(features: Iterable[tuple[int, ProfileMember]]) -> list[Json]:
    """A negative strength or sign subtracts, and so do both. A feature that two members hold counts once."""
    strengths: dict[tuple[int, int], float] = {}
    for layer, feature in features:
        sign = -1 if feature.strength < 0 or feature.sign < 0 else 1
        strengths.setdefault((layer, feature.feature_idx), sign * abs(feature.strength))
    return [
        {"layer": layer, "feature_idx": index, "strength": strengths[layer, index]}
        for layer, index in sorted(strengths)
    ]


class Member(DocumentPart):
    layer: Index
    member_kind: Literal["feature_ref", "cluster_ref"] = "feature_ref"
    feature: ProfileMember | None = None
    cluster_profile_id: str | None = None
    cluster_name: str | None = None
    expanded_members: ProfileMembers | None = None

    @model_validator(mode="after")
    def _is_what_it_says(self) -> Self:
        if "member_kind" not in self.model_fields_set and self.feature is None:
            self.member_kind = "cluster_ref"
        if self.member_kind == "feature_ref" and self.feature is None:
            raise ValueError("a feature_ref needs `feature`")
        if self.member_kind == "cluster_ref" and not (
            self.cluster_profile_id or self.cluster_name or self.expanded_members
        ):
            raise ValueError("a member needs `feature`, or for a cluster `cluster_profile_id` or `expanded_members`")
        return self

    @property
    def features(self) -> list[ProfileMember]:
        """Empty for an imported cluster that came without its features."""
        return [self.feature] if self.feature and self.member_kind == "feature_ref" else self.expanded_members or []

    @property
    def unit(self) -> Unit:
        indices = tuple(sorted(feature.feature_idx for feature in self.features))
        if self.member_kind == "feature_ref":
            return Unit(self.layer, indices, label=self.features[0].label)
        name = self.cluster_profile_id or self.cluster_name or "+".join(map(str, indices))
        return Unit(self.layer, indices, name, self.cluster_name)

    @property
    def key(self) -> Key:
        return self.layer, self.unit.name


class NodeRef(DocumentPart):
    layer: Index
    kind: Literal["feature", "cluster"] = "feature"
    feature_idx: Index | None = None
    cluster_profile_id: str | None = None

    @model_validator(mode="after")
    def _is_what_it_says(self) -> Self:
        if "kind" not in self.model_fields_set and self.feature_idx is None:
            self.kind = "cluster"
        if (self.feature_idx if self.kind == "feature" else self.cluster_profile_id) is None:
            raise ValueError("an end of an edge needs `feature_idx`, or for a cluster `cluster_profile_id`")
        return self

    @property
    def key(self) -> Key:
        return self.layer, self.feature_idx or 0 if self.kind == "feature" else self.cluster_profile_id or ""


class Coactivation(DocumentPart):
    pmi: float | None = None
    lift: float | None = None
    spearman: float | None = None
    support: Annotated[int, Field(ge=0)] | None = None
    null_percentile: float | None = None
    replicated_heldout: bool | None = None
    corpus_ref: str | None = None


class Attribution(DocumentPart):
    score: float | None = None
    sign_consistency: Share | None = None
    method: Literal["raw", "ig_lite"] | None = None


class Position(DocumentPart):
    source_role: str | None = None
    target_role: str | None = None
    mediating_heads: list[int] | None = None


class CircuitEdge(DocumentPart):
    up: NodeRef
    down: NodeRef
    type: EdgeType = "computed"
    type_signals: dict[str, Any] | None = None
    rung: ClaimedRung = 0
    claimed_rung: ClaimedRung | None = Field(default=None, exclude_if=is_none)
    """Ours: a claim that is higher than what has been measured since."""
    tested_and_failed: list[ClaimedRung] = Field(default_factory=list)
    coactivation: Coactivation | None = None
    weight_prior: float | None = None
    attribution: Attribution | None = None
    validation_manifest_ref: str | None = None
    effect_size: float | None = None
    position: Position | None = None

    @property
    def key(self) -> tuple[Key, Key]:
        return self.up.key, self.down.key

    @property
    def heads(self) -> list[tuple[int, int]]:
        """`position` has room only for head numbers, so the [layer, head] pairs travel in `type_signals`."""
        try:
            pairs = _HEADS.validate_python((self.type_signals or {}).get("mediating_heads", []))
        except ValidationError:
            return []
        return [head for head in pairs if self.up.layer < head[0] <= self.down.layer]


class Budget(DocumentPart):
    formula_id: str | None = None
    layers: dict[str, ProfileBudget] = Field(default_factory=dict)
    intensity: Intensity = 1.0
    intensity_range: IntensityRange = Field(default_factory=lambda: [0.0, 2.0])

    def set_dial(self, intensity: float = 1.0, lowest: float = 0.0, highest: float = 2.0) -> None:
        budgets: list[Budget | ProfileBudget] = [self, *self.layers.values()]
        for budget in budgets:
            budget.intensity, budget.intensity_range = intensity, [lowest, highest]


class Faithfulness(DocumentPart):
    necessity: float | None = None
    sufficiency: float | None = None
    sufficiency_k: int | None = None
    metric_id: str | None = None
    manifest_ref: str | None = None


class StatedProbe(DocumentPart):
    prompt: str = Field(min_length=1, max_length=2000)
    expected: str = Field(min_length=1, max_length=2000)


class Calibration(DocumentPart):
    onset: float = Field(ge=0)
    sweet_spot: float = Field(ge=0)
    cliff: float = Field(ge=0)
    provisional: bool = True
    probe_set: list[StatedProbe] = Field(default_factory=list)
    judge_metric_id: str | None = None
    step_budget: Annotated[int, Field(ge=1)] | None = None
    non_monotone: bool = False
    manifest_ref: str | None = None

    @model_validator(mode="after")
    def _is_a_band(self) -> Self:
        if self.onset > self.cliff:
            raise ValueError("`onset` must not be above `cliff`")
        return self


class DiscoveryProvenance(DocumentPart):
    mode: Literal["seeded", "open"] | None = None
    granularity: Literal["feature", "cluster"] | None = None
    corpus_ref: str | None = None
    split: str | None = None
    thresholds: dict[str, float] | None = None
    discovered_at: str | None = None


class CircuitDefinition(DocumentPart):
    kind: Literal["mistudio.circuit-definition"] = "mistudio.circuit-definition"
    schema_version: Literal["1"] = "1"
    name: Title
    narrative: Narrative | None = None
    model: ModelRef = Field(default_factory=ModelRef)
    saes: list[SaeRef] = Field(min_length=1, max_length=MAX_SAES)
    members: list[Member] = Field(min_length=1, max_length=MAX_SAES * MAX_FEATURES)
    edges: list[CircuitEdge] = Field(default_factory=list, max_length=MAX_EDGES)
    budget: Budget | None = None
    faithfulness: Faithfulness | None = None
    calibration: Calibration | None = None
    discovery: DiscoveryProvenance | None = None
    provenance: Provenance = Field(default_factory=Provenance)

    @model_validator(mode="after")
    def _keeps_the_rules(self) -> Self:
        self._check_members()
        self._check_edges()
        return self

    def _check_members(self) -> None:
        layers = [sae.layer for sae in self.saes]
        for layer, count in Counter(layers).items():
            if layer is not None and count > 1:
                raise ValueError(f"`saes` has {count} entries for layer {layer}, and a layer has one SAE")
        seen: set[Key] = set()
        for number, member in enumerate(self.members):
            sae = self.sae_at(member.layer)
            if member.key in seen:
                raise ValueError(f"`members.{number}` repeats {name_of(member.key)}, and a member is listed once")
            if sae is None and None not in layers:
                raise ValueError(f"`members.{number}.layer` is {member.layer}, and `saes` has no entry for that layer")
            if sae and sae.n_features and max(member.unit.features, default=0) >= sae.n_features:
                raise ValueError(f"`members.{number}` has a feature_idx beyond the SAE's {sae.n_features} features")
            seen.add(member.key)
        for layer, features in self.features_by_layer().items():
            if len(features) > MAX_FEATURES:
                raise ValueError(
                    f"`members` has {len(features)} features at layer {layer}, and the most is {MAX_FEATURES} "
                    "(a cluster counts with its features)"
                )

    def _check_edges(self) -> None:
        members, seen = {member.key for member in self.members}, set()
        for number, edge in enumerate(self.edges):
            if edge.up.layer >= edge.down.layer:
                raise ValueError(f"`edges.{number}` must ascend: `up.layer` must be below `down.layer`")
            for end, key in zip(("up", "down"), edge.key, strict=True):
                if key not in members:
                    raise ValueError(
                        f"`edges.{number}.{end}` is {name_of(key)}, and edges must join members: change both together"
                    )
            if (identity := (edge.key, edge.type == "attention_mediated")) in seen:
                raise ValueError(f"`edges.{number}` repeats an earlier edge, and an edge is listed once")
            seen.add(identity)

    def sae_at(self, layer: int) -> SaeRef | None:
        return next((sae for sae in self.saes if sae.layer == layer), None)

    def features_by_layer(self) -> dict[int, list[int]]:
        layers: dict[int, set[int]] = {}
        for member in self.members:
            layers.setdefault(member.layer, set()).update(member.unit.features)
        return {layer: sorted(layers[layer]) for layer in sorted(layers)}

    def strengths(self) -> list[Json]:
        return signed_strengths((member.layer, feature) for member in self.members for feature in member.features)

    def document(self) -> Json:
        return self.model_dump(mode="json")
