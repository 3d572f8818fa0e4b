"""Checks on a request to train SAEs, and the sizes that follow from it."""

from mistudio_mcp.assets.dictionaries.hooks import require_layer
from mistudio_mcp.assets.dictionaries.schemas import TrainSae
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.sites import Point, Site
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.store.records import DatasetRecord, ModelRecord
from mistudio_mcp.store.workspace import Workspace

BATCH_TOKENS = 512
_POINTS: dict[str, Point] = {
    "residual": "resid_post",
    "mlp": "mlp_out",
    "attention": "attn_out",
    "transcoder": "mlp_out",
}


def admit(workspace: Workspace, arguments: TrainSae) -> Admission:
    model = workspace.catalog.get(ModelRecord, arguments.model_id)
    dataset = workspace.catalog.get(DatasetRecord, arguments.dataset_id)
    require_layer(max(arguments.layers), model)
    if len(set(arguments.layers)) < len(arguments.layers):
        raise Refusal("`layers` names a layer twice. Name each once.")
    if arguments.k >= width(arguments, model):
        raise Refusal(f"k = {arguments.k} must be below n_features = {width(arguments, model)}.")
    if dataset.n_documents < 2:
        raise Refusal("Training needs at least 2 documents, so that one can be kept back. Register more text.")
    return Admission([model.id, dataset.id])


def sites_of(arguments: TrainSae) -> list[Site]:
    point = _POINTS[arguments.site]
    return [
        Site(layer, point, "gained" if arguments.site == "transcoder" else None) for layer in sorted(arguments.layers)
    ]


def width(arguments: TrainSae, model: ModelRecord) -> int:
    return arguments.n_features or 4 * model.d_model


def default_steps(n_tokens: int) -> int:
    """Small corpora are repeated: a few hundred steps are needed before features separate."""
    return max(400, max(n_tokens, min(4 * n_tokens, 1_000_000)) // BATCH_TOKENS)
