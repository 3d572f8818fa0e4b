"""The passage of a capture on which most of a circuit's edges occur."""

import numpy as np

from mistudio_mcp.capture.links import load_links
from mistudio_mcp.circuits.formats.neuronpedia.graph import write_graph
from mistudio_mcp.circuits.formats.neuronpedia.placing import Passage
from mistudio_mcp.circuits.pictures.scene import Scene
from mistudio_mcp.circuits.schemas import Rendered
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.claims import Edge
from mistudio_mcp.schema import Array


def render_graph(scene: Scene) -> Rendered:
    circuit = scene.circuit
    if not circuit.has_only_units:
        raise Refusal("A graph of such members shows one example of a behaviour. Give the circuit a `behavior_id`.")
    capture, edges = circuit.require_capture(None), [link.edge for link in circuit.links]
    windows, events = capture.store.windows, capture.events(member.node for member in circuit.members)
    n_tokens, crosses = len(windows.token_ids), any(edge.positions == "attention" for edge in edges)
    links = load_links(capture, np.ones(n_tokens, bool)) if crosses and capture.record.attention else None

    def occurrences(edge: Edge) -> tuple[Array, Array]:
        """The source's tokens and the target's."""
        ups, downs = events[edge.up][0], events[edge.down][0]
        if edge.positions == "same":
            return (both := np.intersect1d(ups, downs, assume_unique=True)), both
        if links is None:
            return ups[:0], ups[:0]
        own = links.joining(ups, downs, capture.attention_between(edge.up.site, edge.down.site), edge.heads)
        return own.key, own.query

    found, merit = {edge: occurrences(edge) for edge in edges}, np.zeros(len(windows))
    for _, targets in found.values():
        merit[np.unique(windows.containing(targets))] += 2 * len(events)
    for tokens, values in events.values():
        strongest = np.zeros(len(windows))
        np.maximum.at(strongest, windows.containing(tokens), 1 + values / values.max(initial=1e-30) / len(events))
        merit += strongest
    start, end = windows.starts[(window := int(merit.argmax())) : window + 2]
    activations = {node: np.zeros(end - start) for node in events}
    for node, (tokens, values) in events.items():
        here = (tokens >= start) & (tokens < end)
        activations[node][tokens[here] - start] = values[here]

    def joins(edge: Edge, ups: Array, downs: Array) -> Array:
        sources, targets = (own.astype(np.int64) - start for own in found[edge])
        return np.isin(ups * n_tokens + downs, (sources * n_tokens + targets)[(sources >= 0) & (targets < end - start)])

    return write_graph(scene, Passage(windows.tokens(window), activations, activations, joins))
