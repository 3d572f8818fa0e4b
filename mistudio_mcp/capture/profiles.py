"""Completing the members of clusters and circuits from what a capture knows."""

from mistudio_mcp.assets.clusters import store_cluster
from mistudio_mcp.assets.interchange import MAX_STRENGTH, ClusterDefinition, parse
from mistudio_mcp.assets.labels import neuronpedia_url, require_feature
from mistudio_mcp.assets.schemas import SaveCluster, SavedCluster
from mistudio_mcp.capture.features import capture_of_sae
from mistudio_mcp.capture.units import CaptureView, Unit
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json, rounded
from mistudio_mcp.store.records import SaeRecord
from mistudio_mcp.store.workspace import Workspace

STARTING_STRENGTH = 0.15


def complete_member(given: Json, sae: SaeRecord, capture: CaptureView | None) -> Json:
    """What is given wins."""
    index = given["feature_idx"]
    require_feature(sae, index)
    known: Json = {}
    meta: Json = {"neuronpedia": neuronpedia_url(sae, index)}
    if capture and (maximum := float(capture.statistic(sae.layer, "max")[index])):
        known = {
            "strength": rounded(min(MAX_STRENGTH, STARTING_STRENGTH * maximum)),
            "max_activation": rounded(maximum),
            "activation_frequency": rounded(float(capture.frequencies(sae.layer)[index])),
        }
        meta["top_tokens"] = capture.top_tokens(Unit(sae.layer, (index,)))
    elif "strength" not in given:
        raise Refusal(
            f"Feature {index} of layer {sae.layer} needs a `strength`, as no capture has seen it fire. "
            "Give one, or call start_circuit_capture with its SAE first."
        )
    return known | given | {"meta": meta | (given.get("meta") or {})}


def save_cluster(workspace: Workspace, arguments: SaveCluster) -> SavedCluster:
    sae = workspace.catalog.get(SaeRecord, arguments.sae_id)
    capture = capture_of_sae(workspace, sae)
    members = [complete_member(member.model_dump(exclude_none=True), sae, capture) for member in arguments.members]
    definition = parse(
        ClusterDefinition, {"name": arguments.name, "narrative": arguments.narrative, "members": members}
    )
    origin = arguments.model_dump(include={"name", "sae_id"})
    record = store_cluster(workspace.catalog, definition, sae, origin)
    return SavedCluster(
        cluster_profile_id=record.id,
        layer=sae.layer,
        members=[
            {"feature_idx": m["feature_idx"], "strength": m["strength"], "top_tokens": m["meta"].get("top_tokens", [])}
            for m in members
        ],
        next=f'run_circuit_discovery with mode="seeded" and seed_refs=[{{"layer":{sae.layer},'
        f'"cluster_profile_id":"{record.id}"}}] finds its partners.',
    )
