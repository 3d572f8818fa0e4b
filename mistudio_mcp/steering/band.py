"""Finding the two ends of a band by bisection. The full range is always searched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

MAX_DIAL = 2.0
ONSET_KL = 0.05
ONSET_GRID = 8
ONSET_RESOLUTION = 0.01
CLIFF_GRID = 4
CLIFF_RESOLUTION = 0.005
RELATIVE_RESOLUTION = 0.05
"""A strong circuit's whole band can be narrower than those."""
FINEST = 1e-4
DECIMALS = 5


def find_onset(drift: Callable[[float], float]) -> float | None:
    """A grid comes first, since drift need not keep rising."""
    width = MAX_DIAL / ONSET_GRID
    high = next((n * width for n in range(1, ONSET_GRID + 1) if drift(n * width) >= ONSET_KL), None)
    if high is None:
        return None
    low = high - width
    while high - low > max(FINEST, min(ONSET_RESOLUTION, RELATIVE_RESOLUTION * high)):
        middle = round((low + high) / 2, DECIMALS)
        low, high = (low, middle) if drift(middle) >= ONSET_KL else (middle, high)
    return high


@dataclass(frozen=True)
class Cliff:
    dial: float
    """0 if the probes break at the onset already."""
    first_failure: float | None
    non_monotone: bool


def find_cliff(holds: Callable[[Sequence[float]], list[bool]], onset: float, budget: int) -> Cliff:
    """Judges at most `budget` dials. Bisection alone could never see verdicts that are not monotone, so two fifths
    go to a grid. If its first point fails, the onset itself is next."""
    n_grid = max(1, budget * CLIFF_GRID // 10)
    grid = list(dict.fromkeys(round(onset + (MAX_DIAL - onset) * (n + 1) / n_grid, DECIMALS) for n in range(n_grid)))
    verdicts = dict(zip(grid, holds(grid), strict=True))
    if (high := next((dial for dial in grid if not verdicts[dial]), None)) is None:
        return Cliff(MAX_DIAL, None, False)
    low = max((dial for dial in grid if dial < high), default=0.0)
    while len(verdicts) < budget and high - max(low, onset) > min(CLIFF_RESOLUTION, RELATIVE_RESOLUTION * low):
        middle = round((low + high) / 2, DECIMALS) if low else onset
        verdicts[middle] = holds([middle])[0]
        low, high = (middle, high) if verdicts[middle] else (low, middle)
    return Cliff(low, high, any(held for dial, held in verdicts.items() if dial > high))
