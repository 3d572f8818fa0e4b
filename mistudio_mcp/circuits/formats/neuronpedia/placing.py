"""Where on one prompt each node and edge of a circuit is. A node stands only where it fires."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mistudio_mcp.graph.claims import Edge
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.schema import Array


@dataclass(frozen=True)
class Passage:
    tokens: Array
    activations: Mapping[Node, Array]
    """One a token."""
    merits: Mapping[Node, Array]
    """How much each token speaks for placing the node there. It is 0 where the node does not fire."""
    joins: Callable[[Edge, Array, Array], Array]
    """Whether an edge can lead from these positions to those."""


@dataclass(frozen=True)
class Placed:
    nodes: dict[Node, list[int]]
    edges: dict[Edge, tuple[int, int]]


def place(passage: Passage, edges: Sequence[Edge]) -> Placed:
    """From the last targets back, each edge takes the best two positions that it can join, and by preference those
    at which its ends already stand."""
    taken, placed = defaultdict[Node, set[int]](set), {}
    for edge in sorted(edges, key=lambda own: own.down.site.order, reverse=True):
        ups, downs = (np.flatnonzero(passage.merits[end]) for end in (edge.up, edge.down))
        rows, columns = np.nonzero(passage.joins(edge, ups[:, None], downs[None]))
        if len(rows):
            ups, downs = ups[rows], downs[columns]
            merit = passage.merits[edge.up][ups] * passage.merits[edge.down][downs]
            stand = np.isin(ups, list(taken[edge.up])), np.isin(downs, list(taken[edge.down]))
            is_strong = merit >= merit.max(where=stand[1] | ~stand[1].any(), initial=0) / 2
            best = np.lexsort((merit, stand[0], is_strong, stand[1]))[-1]
            placed[edge] = int(ups[best]), int(downs[best])
            taken[edge.up].add(int(ups[best]))
            taken[edge.down].add(int(downs[best]))
    fired = {node: merits for node, merits in passage.merits.items() if merits.any()}
    return Placed({node: sorted(taken[node]) or [int(merits.argmax())] for node, merits in fired.items()}, placed)
