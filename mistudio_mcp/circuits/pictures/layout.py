"""Placing a layered graph across its layers, in pixels.

An edge that skips a layer passes through a lane of its own there, and so never behind a node or along another edge.
In a few sweeps, each layer is ordered by the mean place of its neighbours (Sugiyama's heuristic), and moved as near to
that as its nodes can get without touching.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np
from scipy.optimize import isotonic_regression

SWEEPS = 8
MOST_LANES = 150
"""With more long edges than this, those of one source share a lane."""
MARGIN = 10
"""At each side of a band."""

Point = tuple[float, float]
Slot = tuple[int, int]
"""A node and its layer, or a lane and a layer that it crosses. Lanes are numbered after the nodes."""


@dataclass(frozen=True)
class Spot:
    """What a node needs."""

    layer: int
    """They count from 0, without gaps."""
    breadth: float
    """With the gap to its neighbours."""
    band: int = 0


@dataclass(frozen=True)
class Layout:
    bounds: list[float]
    """Between the bands, from 0 to the end of the last."""
    centres: dict[Slot, float]
    routes: list[list[Slot]]
    """Of each edge, its ends included."""


def arrange(spots: Sequence[Spot], edges: Sequence[tuple[int, int]], lane: float, least: Sequence[float]) -> Layout:
    """`lane` is the breadth of a lane, and `least` that of each band."""
    home = [spot.layer for spot in spots]
    are_shared = sum(home[down] - home[up] > 1 for up, down in edges) > MOST_LANES
    lanes = [len(spots) + (up if are_shared else number) for number, (up, _) in enumerate(edges)]
    routes = [
        [(up, home[up]), *((own, layer) for layer in range(home[up] + 1, home[down])), (down, home[down])]
        for own, (up, down) in zip(lanes, edges, strict=True)
    ]
    band_of = {number: spot.band for number, spot in enumerate(spots)}
    band_of |= {own: spots[up].band for own, (up, _) in zip(lanes, edges, strict=True)}
    cells: dict[tuple[int, int], list[Slot]] = defaultdict(list)
    for slot in dict.fromkeys([*enumerate(home), *(slot for route in routes for slot in route)]):
        cells[slot[1], band_of[slot[0]]].append(slot)
    neighbours: dict[Slot, dict[Slot, None]] = defaultdict(dict)
    for first, second in (step for route in routes for step in pairwise(route)):
        neighbours[first][second] = neighbours[second][first] = None

    def breadth(slot: Slot) -> float:
        return spots[slot[0]].breadth if slot[0] < len(spots) else lane

    breadths = list(least)
    for (_, band), slots in cells.items():
        breadths[band] = max(breadths[band], sum(map(breadth, slots)) + 2 * MARGIN)
    bounds, centres = np.cumsum([0, *breadths]).tolist(), dict[Slot, float]()

    def place(slots: list[Slot], band: int, wanted: Sequence[float]) -> None:
        sizes = np.array(list(map(breadth, slots)))
        packed = sizes.cumsum() - sizes / 2
        starts = isotonic_regression(wanted - packed).x.clip(
            bounds[band] + MARGIN, bounds[band + 1] - MARGIN - sizes.sum()
        )
        centres.update(zip(slots, (starts + packed).tolist(), strict=True))

    def pull(slot: Slot, band: int, side: int) -> float:
        near = [other for other in neighbours[slot] if other[1] == slot[1] + side and band_of[other[0]] == band]
        return fmean([centres[other] for other in near] or [centres[slot]])

    for (_, band), slots in cells.items():
        place(slots, band, np.linspace(bounds[band], bounds[band + 1], 2 * len(slots) + 1)[1::2].tolist())
    for side in (1, -1) * (SWEEPS // 2):
        for layer, band in sorted(cells)[::-side]:
            wanted, slots_in_order = zip(
                *sorted((pull(slot, band, side), slot) for slot in cells[layer, band]), strict=True
            )
            place(list(slots_in_order), band, wanted)
    return Layout(bounds, centres, routes)


def through(stops: Sequence[Point]) -> list[Point]:
    """A start followed by cubic Bezier segments of three points, level at every stop."""
    points = [stops[0]]
    for (x0, y0), (x1, y1) in pairwise(stops):
        points += [((x0 + x1) / 2, y0), ((x0 + x1) / 2, y1), (x1, y1)]
    return points
