"""Placing a layered graph: one column a site, in pixels.

An edge that skips a column passes through a lane of its own source there, and so never behind a node.
Each column is then ordered by the mean height of its neighbours, in a few sweeps (Sugiyama's heuristic).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

NODE_WIDTH, NODE_HEIGHT, LANE_HEIGHT = 200, 52, 2
ROW_GAP, COLUMN_GAP = 10, 170
SWEEPS = 6

Point = tuple[float, float]
_Slot = tuple[int, int]
"""A node and a column. It is a lane unless that is the node's own column."""


@dataclass(frozen=True)
class Layout:
    width: float
    height: float
    columns: dict[int, float]
    """The left side of each layer's column."""
    corners: list[Point]
    """The top left of each node."""
    curves: list[list[Point]]
    """Each edge as a start followed by cubic Bezier segments of three points."""


def arrange(layers: Sequence[int], edges: Sequence[tuple[int, int]]) -> Layout:
    """`layers` has the layer of each node, and `edges` the indices of the nodes that they join."""
    column_of = {layer: column for column, layer in enumerate(sorted(set(layers)))}
    home = [column_of[layer] for layer in layers]
    routes = [[*((up, column) for column in range(home[up], home[down])), (down, home[down])] for up, down in edges]
    slots = dict.fromkeys([*enumerate(home), *(slot for route in routes for slot in route)])
    columns = [[slot for slot in slots if slot[1] == column] for column in column_of.values()]
    neighbours: dict[_Slot, list[_Slot]] = defaultdict(list)
    for first, second in (step for route in routes for step in pairwise(route)):
        neighbours[first].append(second)
        neighbours[second].append(first)

    def span(slot: _Slot) -> int:
        return (NODE_HEIGHT if home[slot[0]] == slot[1] else LANE_HEIGHT) + ROW_GAP

    height = max(sum(map(span, column)) for column in columns)
    centre: dict[_Slot, float] = {}

    def stack(column: list[_Slot]) -> None:
        slack = (height - sum(map(span, column))) / len(column)
        top = 0.0
        for slot in column:
            centre[slot] = top + (span(slot) + slack) / 2
            top += span(slot) + slack

    def pull(slot: _Slot, side: int) -> float:
        return fmean([centre[other] for other in neighbours[slot] if other[1] == slot[1] + side] or [centre[slot]])

    for column in columns:
        stack(column)
    for side in (1, -1) * (SWEEPS // 2):
        for column in columns[::-side]:
            column[:] = [slot for _, slot in sorted((pull(slot, side), slot) for slot in column)]
            stack(column)

    left = [column * (NODE_WIDTH + COLUMN_GAP) for column in column_of.values()]

    def curve(route: list[_Slot]) -> list[Point]:
        stops = [(left[slot[1]] + x, centre[slot]) for slot in route for x in (0, NODE_WIDTH)][1:-1]
        points: list[Point] = [stops[0]]
        for (x0, y0), (x1, y1) in pairwise(stops):
            points += [((x0 + x1) / 2, y0), ((x0 + x1) / 2, y1), (x1, y1)]
        return points

    return Layout(
        width=left[-1] + NODE_WIDTH,
        height=height,
        columns={layer: left[column] for layer, column in column_of.items()},
        corners=[(left[column], centre[node, column] - NODE_HEIGHT / 2) for node, column in enumerate(home)],
        curves=[curve(route) for route in routes],
    )
