"""From estimates to an order, and from an order to the size of a circuit."""

from functools import cache

import numpy as np

from mistudio_mcp.discovery.tracing.refining import sizes_for
from mistudio_mcp.experiments.basis import Basis
from mistudio_mcp.experiments.curves import circuit_of, point
from mistudio_mcp.schema import Array, Progress

STEPS_A_DOUBLING = 4
STEPS_THAT_MUST_HOLD = 3
"""The size itself, and two larger ones."""
COMPARED_EXAMPLES = 32
MIB_EXAMPLES = 32
"""Its circuits are dense, so each costs more than a plain pass."""
MIB_SHARES = 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1


def by_magnitude(basis: Basis, scores: Array) -> Array:
    ranked = basis.ranked
    order: Array = ranked[np.argsort(-np.abs(scores[ranked]), kind="stable")]
    return order


def scores_in(order: Array, estimates: Array) -> Array:
    """The estimates' magnitudes, dealt out again in this order. Each element keeps its sign."""
    scores = estimates.astype(np.float32)
    scores[order] = np.copysign(np.sort(np.abs(scores[order]))[::-1], scores[order])
    return scores


def is_better(basis: Basis, order: Array, other: Array, n_candidates: int) -> bool:
    """Whether its circuits stay closer to the whole model, over the sizes that refining aims at."""
    sizes, examples = np.geomspace(*sizes_for(n_candidates), 4).round(), range(min(COMPARED_EXAMPLES, basis.contrast.n))
    metrics = basis.run([circuit_of(basis, own, size) for own in (order, other) for size in sizes], examples=examples)
    own, others = np.abs(metrics - basis.full[: len(examples)]).reshape(2, -1).mean(1)
    return bool(own < others)


def choose(basis: Basis, order: Array, tolerance: float, most: int, progress: Progress) -> tuple[int, bool]:
    """The smallest size within `tolerance` of 1 that stays so when it grows a little, and whether there is one.
    If there is none up to `most`, the nearest."""
    steps = 2 ** (np.arange(STEPS_A_DOUBLING * (1 + most.bit_length())) / STEPS_A_DOUBLING)
    grown = (circuit_of(basis, order, size) for size in sorted({most, *steps.round().astype(int).tolist()}))
    circuits = {size: circuit for circuit in grown if (size := len(circuit) - len(basis.unranked))}
    if not (allowed := [size for size in circuits if size <= most]):
        return 0, False
    sizes = list(circuits)

    @cache
    def faithfulness(size: int) -> float:
        progress(sizes.index(size) / len(sizes))
        return point(basis, size, basis.run([circuits[size]])[0]).faithfulness

    coarse = range(0, len(allowed), STEPS_A_DOUBLING)
    reached = next((step for step in coarse if faithfulness(sizes[step]) >= 1 - tolerance), len(allowed))
    near = range(max(0, reached - STEPS_A_DOUBLING + 1), len(allowed))
    for step in near:
        if all(abs(1 - faithfulness(size)) <= tolerance for size in sizes[step : step + STEPS_THAT_MUST_HOLD]):
            return sizes[step], True
    best = min(
        (sizes[step] for step in sorted({*coarse, *near})), key=lambda size: round(abs(1 - faithfulness(size)), 3)
    )
    return best, False


def mib_areas(basis: Basis, scores: Array, progress: Progress) -> dict[str, float]:
    """CPR and CMD. The last share is the whole model, whose faithfulness is 1."""
    ranked = basis.ranked
    orders = ranked[np.argsort(-scores[ranked], kind="stable")], by_magnitude(basis, scores)
    circuits = [order[: int(share * len(order))] for order in orders for share in MIB_SHARES[:-1]]
    n = min(MIB_EXAMPLES, basis.contrast.n)
    gains = (basis.run(circuits, progress, range(n)) - basis.empty[:n]).mean(1) / (basis.full - basis.empty)[:n].mean()
    signed, unsigned = (np.r_[part, 1] for part in gains.reshape(2, -1))
    return {
        "cpr": float(np.trapezoid(signed, MIB_SHARES)),
        "cmd": float(np.trapezoid(np.abs(1 - unsigned), MIB_SHARES)),
    }
