"""Arguments and results of the circuit tools. `saes`, `members`, `edges` and `budget` have the shapes of
the circuit definition, so that what get_circuit returns can be passed back."""

from typing import Annotated, Literal

from pydantic import Field

from mistudio_mcp.capture.view import UnitRef
from mistudio_mcp.circuits.formats.mistudio import MAX_EDGES, MAX_SAES, ClaimedRung
from mistudio_mcp.discovery.schemas import CandidateKeys, EdgeType
from mistudio_mcp.features.interchange import MAX_FEATURES, Narrative, Title
from mistudio_mcp.schema import Arguments, Id, Index, Json, Model, Name, Page, Paging, Result

Granularity = Literal["feature", "cluster"]


class SaeInput(Arguments):
    sae_id: Id | None = None
    """A registered SAE. This is all that is needed."""
    mistudio_sae_id: str | None = None
    """The same."""
    layer: Index | None = None
    """Checked against the SAE."""
    n_features: int | None = None
    """Checked."""
    d_model: int | None = None
    """Checked."""
    hook_type: str | None = None
    """Filled in."""
    source_hint: str | None = None
    """Filled in."""


class FeatureInput(Arguments):
    feature_idx: Index
    """The feature."""
    strength: float | None = None
    """For steering. Default: 0.15 of its maximum in a capture."""
    sign: Literal[1, -1] | None = None
    """-1 subtracts it."""
    label: str | None = None
    """Default: its own label."""
    pinned: bool | None = None
    """Stored."""
    similarity: float | None = None
    """Stored."""
    activation_frequency: float | None = None
    """Filled in."""
    max_activation: float | None = None
    """Filled in."""
    meta: Json | None = None
    """Filled in."""


class MemberInput(Arguments):
    layer: Index
    """The layer."""
    feature: FeatureInput | None = None
    """A feature."""
    feature_idx: Index | None = None
    """Short for feature.feature_idx."""
    cluster_profile_id: str | None = None
    """A cluster, in place of a feature."""
    member_kind: Literal["feature_ref", "cluster_ref"] | None = None
    """Filled in."""
    cluster_name: str | None = None
    """Filled in."""
    expanded_members: list[Json] | None = None
    """A cluster's features. Filled in."""


class EndInput(UnitRef):
    kind: Literal["feature", "cluster"] | None = None
    """Filled in."""


class EdgeInput(Arguments):
    up: EndInput
    """A member on a lower layer."""
    down: EndInput
    """A member on a higher layer."""
    type: EdgeType | None = None
    """Replaced once measured."""
    rung: ClaimedRung | None = None
    """Kept as a claim only. Rungs come from measurements."""
    claimed_rung: ClaimedRung | None = None
    """A claim."""
    rung_language: str | None = None
    """Marks an edge as get_circuit gave it, whose evidence is then not read."""
    tested_and_failed: list[ClaimedRung] | None = None
    """A claim."""
    effect_size: float | None = None
    """A claim."""
    validation_manifest_ref: str | None = None
    """A claim."""
    coactivation: Json | None = None
    """Stored."""
    attribution: Json | None = None
    """Stored."""
    weight_prior: float | None = None
    """Stored."""
    type_signals: Json | None = None
    """Stored."""
    position: Json | None = None
    """Stored."""


class BudgetInput(Arguments):
    intensity: float | None = None
    """The default steering dial, 0 to 2."""
    intensity_range: list[float] | None = None
    """[lowest, highest]."""
    formula_id: str | None = None
    """Stored."""
    layers: Json | None = None
    """Stored."""


Saes = Annotated[list[SaeInput], Field(min_length=1, max_length=MAX_SAES)]
Members = Annotated[list[MemberInput], Field(min_length=1, max_length=MAX_SAES * MAX_FEATURES)]
Edges = Annotated[list[EdgeInput], Field(max_length=MAX_EDGES)]


class CreateCircuit(Arguments):
    name: Title
    """A short title."""
    saes: Saes
    """One a layer: [{sae_id}]."""
    members: Members
    """[{layer, feature: {feature_idx, strength}}] or [{layer, cluster_profile_id}]. At most 20 features a layer."""
    edges: Edges | None = None
    """[{up: {layer, feature_idx}, down: {layer, feature_idx}}], between members."""
    narrative: Narrative | None = None
    """What you take it to do."""
    budget: BudgetInput | None = None
    """Steering defaults."""
    granularity: Granularity | None = None
    """Default: cluster if a member is one."""
    discovery_run_id: Id | None = None
    """The run that it came from."""
    model_id: Id | None = None
    """Default: the SAEs' model."""


class CircuitId(Arguments):
    circuit_id: Id
    """From list_circuits."""


class UpdateCircuit(CircuitId):
    name: Title | None = None
    """A short title."""
    narrative: Narrative | None = None
    """Empty removes it."""
    members: Members | None = None
    """Replaces the whole list. What is left out of a member that stays is kept."""
    edges: Edges | None = None
    """Replaces the whole list."""
    saes: Saes | None = None
    """Replaces the whole list. This also binds an imported circuit to registered SAEs."""
    budget: BudgetInput | None = None
    """Steering defaults."""
    granularity: Granularity | None = None
    """feature or cluster."""


class BuildCircuit(Arguments):
    run_id: Id
    """From run_circuit_discovery."""
    name: Title
    """A short title."""
    candidate_keys: CandidateKeys | None = None
    """[[up_layer, up, down_layer, down]], with a cluster named by its id. Default: the run's edges at rung 2,
    without those of type persistence if there are others."""
    narrative: Narrative | None = None
    """What you take it to do."""


class GetCircuit(CircuitId):
    offset: Index = 0
    """For a large circuit: the `next_offset` of the previous page."""
    whole: bool = False
    """All members and edges, however long."""


class PromoteCircuit(CircuitId):
    promoted: bool = True
    """false takes the badge away."""


class ListCircuits(Paging):
    promoted: bool | None = None
    """Only those with, or without, the badge."""
    min_rung: int = Field(default=0, ge=0, le=3)
    """Only those measured to at least this rung."""
    granularity: Granularity | None = None
    """Only those of this granularity."""


class CircuitSummary(Model):
    id: str
    """The circuit_id."""
    name: str
    """As given."""
    model_id: str | None
    """Null while none of its SAEs is known here."""
    capture_run_id: str | None
    """The capture that it came from."""
    discovery_run_id: str | None
    """The run that it came from."""
    granularity: str
    """feature or cluster."""
    promoted: bool
    """A badge that gates nothing."""
    rung: int
    """The lowest of its edges, or 3 once it has also passed a faithfulness test."""
    rung_language: str
    """The strongest wording that the evidence allows."""
    rung_manifest_ids: list[str]
    """The manifests behind rung 2 or 3 (the first 10)."""
    claimed_rung: int | None
    """What its document claims, where that is higher."""
    n_members: int
    """All its members."""
    n_edges: int
    """All its edges."""
    created_at: str
    """UTC."""
    updated_at: str
    """UTC."""


class CircuitResult(Result, CircuitSummary):
    narrative: str | None
    """As given."""
    language_warning: str | None
    """Set when the name or narrative says more than the rung allows."""
    rung_next_step: str | None
    """What would raise the rung."""
    saes: list[Json]
    """`sae_id` is null where the SAE is not known here."""
    members: list[Json]
    """Features and clusters, with labels and top tokens."""
    edges: list[Json]
    """Each with its measured `rung` and `rung_language`, and any `claimed_rung`."""
    next_offset: int | None
    """Set when `members` or `edges` is cut short. Pass it to get_circuit."""
    budget: Json | None
    """Steering defaults."""
    faithfulness: Json | None
    """The latest test since its structure last changed."""
    claimed_faithfulness: Json | None
    """What an imported document says, unverified."""
    calibration: Json | None
    """The usable steering band. `claimed` if imported; `later_status` if a later calibration gave none."""
    calibration_status: str | None
    """Of the latest calibration, or `claimed` for a band that came with an imported document."""
    genetics: Json | None
    """The latest genetics verdict."""
    arguments: Json
    """Of the call that made it, without the definition itself."""
    notes: list[str]
    """What this call left out or retired, and caveats."""


class Circuits(Page):
    circuits: list[CircuitSummary]
    """Newest first."""


class ImportDefinition(Arguments):
    definition: Json | None = None
    """A circuit definition, cluster definition or cluster bundle."""
    source: Name | None = None
    """A JSON file with one, in place of `definition`."""
    sae_id: Id | None = None
    """For clusters: the registered SAE that they belong to, if the document does not identify it."""


class Imported(Result):
    circuit: CircuitResult | None = None
    """For a circuit definition."""
    cluster_profile_ids: list[str] | None = None
    """For a cluster definition or bundle."""


class ExportDefinition(CircuitId):
    inline: bool | None = None
    """true: return the document however long. false: the path alone. Default: the document if it fits."""


class Exported(Result):
    path: str
    """The document, under the home."""
    definition: Json | None
    """The same document."""


class ExportSlices(CircuitId):
    offset: Index = 0
    """Slices to skip."""


class Slices(Page):
    parent_rung: int
    """The whole circuit's. It says nothing about one slice."""
    parent_rung_language: str
    """Its wording."""
    rung_manifest_ids: list[str]
    """The manifests behind it (the first 10)."""
    slices: list[Json]
    """One cluster definition a layer. Each is partial, and says so."""
    path: str
    """All of them as a cluster bundle, under the home."""


class RenderCircuit(CircuitId):
    format: Literal["png", "html", "markdown", "neuronpedia"] = "png"
    """png is also returned as an image. html is one offline page to click through. markdown sets out all the
    evidence. neuronpedia is a graph to upload there."""


class Rendered(Result):
    format: str
    """As asked."""
    path: str
    """The file, under the home."""
    images: list[bytes] = Field(exclude=True)
    """Sent as image content, beside the result."""
