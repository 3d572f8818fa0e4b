"""95% intervals over examples."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

RESAMPLES = 2000

Interval = tuple[float, float]


def mean_interval(values: NDArray[Any]) -> Interval:
    """Student's. One value has no spread to go by, and gives an interval that holds 0."""
    mean, n = float(values.mean()), len(values)
    margin = float(special.stdtrit(n - 1, 0.975) * values.std(ddof=1) / n**0.5) if n > 1 else abs(mean)
    return mean - margin, mean + margin


def bootstrap_interval(statistic: Callable[[NDArray[Any]], NDArray[Any]], n: int, seed: int) -> Interval | None:
    """Percentile bootstrap. `statistic` takes indices, [resamples, n]. None if it is undefined on them all."""
    with np.errstate(all="ignore"):
        values = statistic(np.random.default_rng(seed).integers(n, size=(RESAMPLES, n)))
    if not len(values := values[np.isfinite(values)]):
        return None
    low, high = np.quantile(values, [0.025, 0.975])
    return float(low), float(high)


def ratio_interval(numerator: NDArray[Any], denominator: NDArray[Any], seed: int) -> Interval | None:
    return bootstrap_interval(lambda at: numerator[at].sum(1) / denominator[at].sum(1), len(numerator), seed)
