"""Checks on a request to inspect a prompt, and what it resolves to."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mistudio_mcp.assets.models.lexicon import lexicon_of
from mistudio_mcp.assets.nodes import labels_now, require_in_model, resolve_node, saes_of_model
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.inspection.schemas import InspectPrompt, NodeEdit
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.graph.placed import PlacedNode
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.jobs.tasks import Task
from mistudio_mcp.schema import Json
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.records import CaptureRecord, ModelRecord, SaeRecord
from mistudio_mcp.store.workspace import Workspace

MOST_TOKENS = 4096


@dataclass(frozen=True)
class AskedEdit:
    node: Node
    position: int | None
    scale: float | None
    strength: float | None


@dataclass(frozen=True)
class Inquiry:
    arguments: InspectPrompt
    model: ModelRecord
    nodes: list[Node]
    edits: list[AskedEdit]
    listed_saes: list[SaeRecord]
    """Those whose strongest features are shown."""
    saes: list[SaeRecord]
    """All that it needs."""


def resolve(catalog: Catalog, arguments: InspectPrompt) -> Inquiry:
    model = catalog.get(ModelRecord, arguments.model_id)
    nodes = list(dict.fromkeys(_node(catalog, model, name) for name in arguments.nodes or []))
    edits = [_edit(catalog, model, edit) for edit in arguments.edits or []]
    listed = saes_of_model(catalog, model, arguments.sae_ids) if arguments.shows("features") else []
    if arguments.shows("features") and not listed:
        raise Refusal(f"Model {model.id} has no SAE, and so no features to show. Call register_sae or train_sae.")
    blind = [node.name for node in nodes if node.kind == "head" and node.layer in model.layers_without_pattern]
    if arguments.shows("attention") and (blind or len(model.layers_without_pattern) == model.n_layers):
        raise Refusal(f"{blind[0] if blind else model.architecture} has no attention pattern. Leave it out.")
    named = (catalog.get(SaeRecord, node.sae.id) for node in [*nodes, *(e.node for e in edits)] if node.dictionary)
    return Inquiry(arguments, model, nodes, edits, listed, [*listed, *named])


def _node(catalog: Catalog, model: ModelRecord, name: str) -> Node:
    require_in_model(catalog, node := resolve_node(catalog, name), model)
    if node.kind == "output":
        raise Refusal("`output` is a behaviour's metric, and a prompt has none. Read `predictions`, or give `answer`.")
    return node


def _edit(catalog: Catalog, model: ModelRecord, edit: NodeEdit) -> AskedEdit:
    placed = PlacedNode.parse(edit.node, partial(_node, catalog, model))
    if isinstance(placed.position, str) or None not in (placed.position, edit.position):
        raise Refusal(f"Give the edit of {placed.node.name} one `position`, as a number. Roles belong to behaviours.")
    if edit.strength is not None and not (placed.node.is_unit or placed.node.kind == "neuron"):
        raise Refusal(f"`strength` is for features, clusters and neurons. Give {placed.node.name} a `scale`.")
    scale = 0 if edit.scale is None and edit.strength is None else edit.scale
    return AskedEdit(placed.node, edit.position if placed.position is None else placed.position, scale, edit.strength)


def require_length(tokens: Sequence[int], model: ModelRecord) -> None:
    if len(tokens) > (most := min(model.context_size, MOST_TOKENS)):
        limit = "the model's context holds" if most == model.context_size else "an inspection takes"
        raise Refusal(f"The prompt has {len(tokens):,} tokens or more, and {limit} {most:,}. Shorten it.")


def from_start(position: int, n_tokens: int) -> int:
    if not -n_tokens <= position < n_tokens:
        raise Refusal(f"There is no position {position}: the prompt has the positions 0 to {n_tokens - 1}.")
    return position % n_tokens


def admit(workspace: Workspace, arguments: InspectPrompt) -> Admission:
    inquiry, catalog = resolve(workspace.catalog, arguments), workspace.catalog
    text = arguments.prompt or "".join(turn.content for turn in arguments.messages or [])
    require_length(lexicon_of(workspace, inquiry.model.id).encode(text), inquiry.model)

    def descriptions(result: Json) -> object:
        sides = [result, result.get("edited", {})]
        listed = (feature for side in sides for token in side.get("features", []) for feature in token["features"])
        names = sorted({own["node"] for own in [*listed, *result.get("nodes", [])]})
        captures = catalog.find(CaptureRecord, complete=True) if inquiry.listed_saes else []
        return labels_now(catalog, names), [capture.id for capture in captures]

    def has_its_pictures(task: Task) -> bool:
        return all(Path(path).is_file() for path in (task.result or {}).get("pictures", []))

    needs = [inquiry.model.id, *(sae.id for sae in inquiry.saes)]
    return Admission(needs, needs, has_its_pictures, descriptions, brief_on=inquiry.model)
