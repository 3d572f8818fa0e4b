"""An example of an edge across positions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mistudio_mcp.capture.links import load_links, marked
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.graph.claims import Edge


@dataclass(frozen=True)
class Crossing:
    key: int
    query: int
    """Both are indices into the capture's tokens."""
    pieces: list[str]
    """The text before the key, the key, the text between, the query, and the text after."""


def strongest_crossings(capture: CaptureView | None, edges: Sequence[Edge]) -> list[Crossing | None]:
    across = [edge for edge in edges if edge.positions == "attention" and edge.joins_units]
    if not across or capture is None or not capture.record.attention:
        return [None] * len(edges)
    windows = capture.store.windows
    links = load_links(capture, np.ones(len(windows.token_ids), bool))
    events = capture.events({unit for edge in across for unit in (edge.up, edge.down)})

    def strongest(edge: Edge) -> Crossing | None:
        (ups, up_values), (downs, down_values) = events[edge.up], events[edge.down]
        own = links.joining(ups, downs, capture.attention_between(edge.up.site, edge.down.site), edge.heads)
        if not len(own.key):
            return None
        best = (up_values[np.searchsorted(ups, own.key)] * down_values[np.searchsorted(downs, own.query)]).argmax()
        key, query = int(own.key[best]), int(own.query[best])
        start = windows.starts[window := int(windows.containing(key))]
        return Crossing(key, query, marked(capture, windows.tokens(window), key - start, query - start))

    return [strongest(edge) if edge in across else None for edge in edges]
