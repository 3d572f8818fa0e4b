"""What is said of a circuit and its edges, beside their structure. None of it is evidence. The keys are miStudio's, and
unknown ones are kept, so that an import loses nothing."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from mistudio_mcp.features.interchange import (
    DocumentPart,
    Intensity,
    IntensityRange,
    ModelRef,
    Narrative,
    ProfileBudget,
    Provenance,
    Share,
    Title,
)
from mistudio_mcp.graph.claims import EdgeType, Head
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.schema import Index, is_none

ClaimedRung = Literal[0, 1, 2, 3]
_SHARES = TypeAdapter(Annotated[dict[Annotated[str, Field(max_length=60)], float], Field(max_length=20)])
_HEADS = TypeAdapter(list[tuple[Index, Index]])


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
    edges_tested: Any = Field(default=None, exclude_if=is_none)
    """Ours: by its run, when the circuit was built."""


class EdgeNotes(DocumentPart):
    type: EdgeType = "computed"
    type_signals: dict[str, Any] | None = None
    rung: ClaimedRung = 0
    claimed_rung: ClaimedRung | None = Field(default=None, exclude_if=is_none)
    """Ours: a claim that is higher than what has been measured since."""
    tally: Any = Field(default=None, exclude_if=is_none)
    """Ours: of its validations."""
    tested_and_failed: list[ClaimedRung] = Field(default_factory=list)
    coactivation: Coactivation | None = None
    weight_prior: float | None = None
    attribution: Attribution | None = None
    validation_manifest_ref: str | None = None
    effect_size: float | None = None
    position: Position | None = None

    @property
    def roles(self) -> dict[str, float]:
        """Ours: where a trace found the edge to act."""
        try:
            return _SHARES.validate_python((self.model_extra or {}).get("traced_roles", {}))
        except ValidationError:
            return {}

    def heads_between(self, up: Node, down: Node) -> list[Head]:
        """`position` has room only for head numbers, so the [layer, head] pairs travel in `type_signals`."""
        try:
            pairs = _HEADS.validate_python((self.type_signals or {}).get("mediating_heads", []))
        except ValidationError:
            return []
        return [head for head in pairs if head[0] in up.site.attention_until(down.site)]


class Description(DocumentPart):
    name: Title
    narrative: Narrative | None = None
    model: ModelRef = Field(default_factory=ModelRef)
    budget: Budget | None = None
    faithfulness: Faithfulness | None = None
    calibration: Calibration | None = None
    discovery: DiscoveryProvenance | None = None
    provenance: Provenance = Field(default_factory=Provenance)
