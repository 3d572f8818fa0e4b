"""What steers: a circuit, a cluster or some features, reduced to signed strengths by layer."""

from collections.abc import Mapping
from dataclasses import dataclass

from mistudio_mcp.assets.provenance import describe_assets
from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.drafting import one_model
from mistudio_mcp.circuits.formats.mistudio import signed_strengths
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.clusters import complete_member
from mistudio_mcp.features.interchange import ClusterDefinition, ProfileMember, parse
from mistudio_mcp.features.lookup import capture_of_sae
from mistudio_mcp.schema import Json
from mistudio_mcp.steering.schemas import Artifact
from mistudio_mcp.store.records import ClusterRecord, ModelRecord, SaeRecord
from mistudio_mcp.store.workspace import Workspace


@dataclass(frozen=True)
class Recipe:
    model: ModelRecord
    saes: Mapping[int, SaeRecord]
    strengths: list[Json]
    """Each has `layer`, `feature_idx` and a signed `strength`."""
    circuit: Circuit | None = None

    @property
    def provenance(self) -> Json:
        return describe_assets(self.model, list(self.saes.values()))

    @property
    def needs(self) -> list[str]:
        return [
            self.model.id,
            *(sae.id for sae in self.saes.values()),
            *([self.circuit.record.id] if self.circuit else []),
        ]

    @property
    def identity(self) -> object:
        return [[sae.fingerprint for sae in self.saes.values()], self.strengths]


def of_circuit(circuit: Circuit) -> Recipe:
    return Recipe(circuit.require_model(), circuit.require_saes(), circuit.definition.strengths(), circuit)


def of_artifact(workspace: Workspace, artifact: Artifact) -> Recipe:
    if artifact.circuit_id:
        recipe = of_circuit(Circuit.load(workspace, artifact.circuit_id))
    else:
        features = (
            _of_cluster(workspace, artifact.cluster_profile_id)
            if artifact.cluster_profile_id
            else _given(workspace, artifact)
        )
        saes = one_model([sae for sae, _ in features])
        if other := next((sae for sae, _ in features if saes[sae.layer].id != sae.id), None):
            raise Refusal(f"Layer {other.layer} has features of two SAEs. Keep one of them.")
        model = workspace.catalog.get(ModelRecord, features[0][0].model_id)
        recipe = Recipe(model, saes, signed_strengths((sae.layer, feature) for sae, feature in features))
    if artifact.model_id not in (None, recipe.model.id):
        raise Refusal(f"`artifact.model_id` is {artifact.model_id}, and its SAEs belong to {recipe.model.id}.")
    return recipe


def _of_cluster(workspace: Workspace, cluster_id: str) -> list[tuple[SaeRecord, ProfileMember]]:
    cluster = workspace.catalog.get(ClusterRecord, cluster_id)
    if cluster.sae_id is None:
        raise Refusal(
            f"The SAE of cluster {cluster.id} is not known here. Register it, and import the cluster with its `sae_id`."
        )
    sae = workspace.catalog.get(SaeRecord, cluster.sae_id)
    return [(sae, member) for member in ClusterDefinition.model_validate(cluster.definition).members]


def _given(workspace: Workspace, artifact: Artifact) -> list[tuple[SaeRecord, ProfileMember]]:
    features: dict[tuple[str, int], tuple[SaeRecord, ProfileMember]] = {}
    for number, given in enumerate(artifact.features or []):
        sae, field = workspace.catalog.get(SaeRecord, given.sae_id), f"`artifact.features.{number}`"
        if given.layer not in (None, sae.layer) or given.feature_idx >= sae.n_features:
            raise Refusal(
                f"{field} is not of SAE {sae.id}, which has layer {sae.layer} and features 0 to {sae.n_features - 1}."
            )
        if (sae.id, given.feature_idx) in features:
            raise Refusal(f"{field} repeats an earlier feature. List each once.")
        member = given.model_dump(include={"feature_idx", "strength"}, exclude_none=True)
        if given.strength is None:
            member = complete_member(member, sae, capture_of_sae(workspace, sae))
        features[sae.id, given.feature_idx] = sae, parse(ProfileMember, member)
    return list(features.values())
