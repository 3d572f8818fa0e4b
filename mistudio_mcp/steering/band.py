"""Finding the two ends of a band by bisection. The full range is always searched."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

MAX_DIAL = 2.0
ONSET_KL = 0.05
ONSET_GRID = 8
CLIFF_GRID = 4
MOST_DECIMALS = 4
LOWERING = 0.7
"""Of a default dial that fresh probes fail, the share that becomes the cliff."""


def tidy(dial: float, width: float = 0) -> float:
    """To 0.01, or under 0.1 to two digits. Within a bracket of some width, to no more digits than that tells apart."""
    decimals = max(2, 1 - math.floor(math.log10(dial))) if dial > 0 else 0
    return round(dial, min(decimals, MOST_DECIMALS, math.ceil(-math.log10(width / 4)) if width > 0 else decimals))


def _between(low: float, high: float) -> float | None:
    middle = tidy((low + high) / 2, high - low)
    return middle if low < middle < high else None


def find_onset(drift: Callable[[float], float]) -> float | None:
    """A grid comes first, since drift need not keep rising."""
    width = MAX_DIAL / ONSET_GRID
    high = next((n * width for n in range(1, ONSET_GRID + 1) if drift(n * width) >= ONSET_KL), None)
    if high is None:
        return None
    low = high - width
    while middle := _between(low, high):
        low, high = (low, middle) if drift(middle) >= ONSET_KL else (middle, high)
    return high


@dataclass(frozen=True)
class Cliff:
    dial: float
    """0 if the probes break at the onset already."""
    first_failure: float | None
    non_monotone: bool


def find_cliff(holds: Callable[[Sequence[float]], list[bool]], onset: float, budget: int, spent: int = 0) -> Cliff:
    """Judges at most `budget` dials, less those `spent`. Bisection alone could never see verdicts that are not
    monotone, so two fifths go to a grid. If its first point fails, the onset itself is next."""
    n_grid = max(1, budget * CLIFF_GRID // 10)
    width = (MAX_DIAL - onset) / n_grid
    grid = list(dict.fromkeys(max(onset, tidy(onset + width * (n + 1), width)) for n in range(n_grid)))
    verdicts = dict(zip(grid, holds(grid), strict=True))
    if (high := next((dial for dial in grid if not verdicts[dial]), None)) is None:
        return Cliff(MAX_DIAL, None, False)
    low = max((dial for dial in grid if dial < high), default=0.0)
    while len(verdicts) + spent < budget and high > onset and (middle := _between(low, high) if low else onset):
        verdicts[middle] = holds([middle])[0]
        low, high = (middle, high) if verdicts[middle] else (low, middle)
    return Cliff(low, high, any(held for dial, held in verdicts.items() if dial > high))


def default_dial(onset: float, cliff: float, margin: float) -> float:
    return max(onset, tidy(cliff - margin))


def confirm(holds: Callable[[float], bool], onset: float, cliff: Cliff, margin: float) -> Cliff | None:
    """Lowers the cliff until the default dial holds. None if not even the onset does."""
    while not holds(dial := default_dial(onset, cliff.dial, margin)):
        if dial <= onset:
            return None
        cliff = replace(cliff, dial=max(onset, tidy(LOWERING * dial, (1 - LOWERING) * dial)), first_failure=dial)
    return cliff
