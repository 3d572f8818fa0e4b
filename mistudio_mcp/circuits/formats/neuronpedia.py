"""A circuit in Neuronpedia's graph format, which describes one prompt."""

import re

import numpy as np

from mistudio_mcp import __version__
from mistudio_mcp.assets.models.lexicon import lexicon_of
from mistudio_mcp.circuits.formats.exporting import as_json
from mistudio_mcp.circuits.pictures.scene import Scene, effect_of
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Array, Json, rounded
from mistudio_mcp.store.records import SaeRecord

TOKENS_AFTER = 4
FEATURE_TYPE = "cross layer transcoder"  # The format's only type for a dictionary feature.


def cantor_pair(layer: int, index: int) -> int:
    return (layer + index) * (layer + index + 1) // 2 + index


def _place(sae: SaeRecord) -> tuple[str | None, int, str | None]:
    """Neuronpedia's model, layer and source set, from an id such as gpt2-small/8-res-jb."""
    match = re.fullmatch(r"([^/]+)/(\d+)-(.+)", sae.neuronpedia_id or "")
    return (match[1], int(match[2]), match[3]) if match else (None, sae.layer, None)


def _best_token(events: list[tuple[Array, Array]], n_tokens: int) -> int:
    """Where the most members fire, and of those, where they fire most strongly."""
    merit = np.zeros(n_tokens)
    for tokens, values in events:
        merit[tokens] += len(events) + values / values.max(initial=1e-30)
    return int(merit.argmax())


def write_graph(scene: Scene) -> bytes:
    circuit = scene.circuit
    if not all(member.node.is_unit for member in circuit.members):
        raise Refusal("A Neuronpedia graph is made of a circuit of features and clusters. Choose another `format`.")
    capture = circuit.require_capture(None)
    windows, lexicon = capture.store.windows, lexicon_of(circuit.workspace, capture.record.model_id)
    found = capture.events(node.member.node for node in scene.nodes)
    events = [found[node.member.node] for node in scene.nodes]
    best = _best_token(events, len(windows.token_ids))
    anchors: dict[int, int] = {}
    if across := [(arrow, found) for arrow, found in zip(scene.arrows, scene.crossings, strict=True) if found]:
        arrow, crossing = across[-1]
        best, anchors = crossing.query, {arrow.up: crossing.key}
    window = int(windows.containing(best))
    start, end = windows.starts[window : window + 2]

    nodes: list[Json] = []
    for number, (node, (tokens, values)) in enumerate(zip(scene.nodes, events, strict=True)):
        here = np.flatnonzero((tokens >= start) & (tokens < end))
        event = min(here, key=lambda n: abs(tokens[n] - anchors.get(number, best)), default=None)
        position, unit = int((best if event is None else tokens[event]) - start), node.member.node
        layer = _place(circuit.saes[unit.sae])[1]
        name = f"{layer}_cluster{number}" if unit.cluster_id else f"{layer}_{unit.index}"
        nodes.append(
            {
                "node_id": f"{name}_{position}",
                "jsNodeId": f"{name}-0",
                "feature": None if unit.cluster_id else cantor_pair(layer, unit.index),
                "layer": str(layer),
                "ctx_idx": position,
                "feature_type": FEATURE_TYPE,
                "clerp": node.member.label or node.name,
                "activation": 0.0 if event is None else rounded(values[event]),
            }
        )
    prompt = windows.tokens(window)[: max(node["ctx_idx"] for node in nodes) + 1 + TOKENS_AFTER]
    links = [
        {
            "source": nodes[arrow.up]["node_id"],
            "target": nodes[arrow.down]["node_id"],
            "weight": rounded(effect_of(arrow.link) or 0),
            "rung": int(arrow.link.rung),
        }
        for arrow in scene.arrows
    ]
    places = {(model, source_set) for model, _, source_set in map(_place, circuit.saes.values())}
    model, source_set = places.pop() if len(places) == 1 else (None, None)
    description = (
        f"{circuit.about.name}. {', '.join([scene.verdict, *circuit.rung_manifest_ids])}. {scene.claim} "
        "Nodes are SAE features. "
        "A weight is an effect size over many prompts, or 0 for an untested edge. It is not an attribution on "
        "this prompt, which is only the circuit's best example."
    )
    metadata = {
        "slug": f"{re.sub(r'[^a-z0-9]+', '-', circuit.about.name.lower())[:40]}-{circuit.record.id[-6:]}".strip("-"),
        "scan": model or (circuit.about.model.hf_id or "unknown").rpartition("/")[2],
        "prompt": lexicon.decode(prompt),
        "prompt_tokens": [lexicon.vocabulary[token] for token in prompt],
        "feature_details": {"neuronpedia_source_set": source_set} if source_set else {},
        "info": {"description": description, "generator": {"name": "mistudio-mcp", "version": __version__}},
    }
    state = {
        "pinnedIds": [node["node_id"] for node in nodes],
        "supernodes": [],
        "linkType": "both",
        "clickedId": "",
        "sg_pos": "",
    }
    return as_json({"metadata": metadata, "qParams": state, "nodes": nodes, "links": links})
