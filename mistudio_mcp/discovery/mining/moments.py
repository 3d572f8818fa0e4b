"""The mean and variance of co-firing counts under the null of null.py, a chunk of windows at a time.

A good share of the units fire in any window, so the terms of the counts are dense dot products, one for each pair. Few
fire twice at any one lag, so the autocorrelations' terms are a sparse product.
"""

from functools import partial
from itertools import pairwise

import numpy as np
from scipy import sparse

from mistudio_mcp.capture.matrix import Firings
from mistudio_mcp.discovery.mining.counting import (
    BLOCK_UNITS,
    Pairs,
    Text,
    in_blocks,
    kernel,
    run_end,
    weighted_products,
)
from mistudio_mcp.schema import Array, Progress

CHUNK_WINDOWS = 256
CHUNK_TOKENS = 65_536


def shift_moments(
    text: Text, up: Firings, down: Firings, pairs: Pairs, progress: Progress = lambda _: None
) -> tuple[Array, Array]:
    """The mean and variance of each pair's co-firing count under the null."""
    mean, variance = np.zeros((2, len(pairs)))
    if not len(pairs):
        return mean, variance
    (ups, up_rows), (downs, down_rows) = map(_renumbered, (pairs.up, pairs.down))
    pairs = Pairs(up_rows, down_rows)
    pointers, n_windows = pairs.pointers(len(ups)), len(text.document)
    step = int(np.clip(CHUNK_TOKENS // np.diff(text.starts).max(), 1, CHUNK_WINDOWS))
    for first, end in pairwise([*range(0, n_windows, step), n_windows]):
        starts = text.starts[first : end + 1]
        (up_counts, up_lags), (down_counts, down_lags) = _profiles(up, ups, starts), _profiles(down, downs, starts)
        operands = up_counts, down_counts, np.diff(starts), pointers, pairs.down, mean, variance
        in_blocks(len(ups), BLOCK_UNITS, partial(_add_count_terms, *operands))
        weighted_products(up_lags, down_lags.T.tocsr(), _lag_weights(np.diff(starts)), pairs, variance)
        progress(end / n_windows)
    return mean, variance.clip(min=0)


def _renumbered(units: Array) -> tuple[Array, Array]:
    is_used = np.bincount(units) > 0
    return np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.int32) - 1)[units]


@kernel
def _add_count_terms(
    up: Array,
    down: Array,
    lengths: Array,
    pointers: Array,
    downs: Array,
    mean: Array,
    variance: Array,
    start: int,
    stop: int,
) -> None:
    """Lag 0 adds n_u n_d / L to the second moment, which is the mean again."""
    for unit in range(start, stop):
        rates = up[unit] / lengths
        for pair in range(pointers[unit], pointers[unit + 1]):
            counts, total, squares = down[downs[pair]], 0.0, 0.0
            for window in range(len(rates)):
                expected = rates[window] * counts[window]
                total += expected
                squares += expected * expected
            mean[pair] += total
            variance[pair] += total - squares


def _profiles(firings: Firings, units: Array, starts: Array) -> tuple[Array, sparse.csr_array]:
    """One row a unit: its count per window, and its autocorrelation per window and lag from 1 to L/2."""
    lengths = np.diff(starts)
    window_of, lag_starts = np.repeat(np.arange(len(lengths)), lengths), np.append(0, np.cumsum(lengths // 2))
    counts = np.zeros((len(units), len(lengths)), np.int16)

    def block(start: int, stop: int) -> sparse.csr_array:
        lags = _autocorrelations(firings.by_unit, units[start:stop], starts, window_of, lag_starts, counts[start:stop])
        return sparse.csr_array(lags, shape=(stop - start, lag_starts[-1]))

    return counts, sparse.vstack(in_blocks(len(units), 8 * BLOCK_UNITS, block), "csr")


def _lag_weights(lengths: Array) -> Array:
    """Lags t and L - t are equal, and are kept once."""
    weights = np.repeat(2 / lengths, lengths // 2)
    weights[np.cumsum(lengths // 2)[lengths % 2 == 0] - 1] /= 2  # Lag L/2 is its own mirror image.
    return weights


@kernel
def _autocorrelations(
    by_unit: tuple[Array, Array], units: Array, starts: Array, window_of: Array, lag_starts: Array, counts: Array
) -> tuple[Array, Array, Array]:
    """Also fills in the counts."""
    pointers, all_tokens = by_unit
    firsts, ends, room = pointers[units], pointers[units], len(window_of)
    for row, unit in enumerate(units):
        own = all_tokens[pointers[unit] : pointers[unit + 1]]
        firsts[row] += np.searchsorted(own, starts[0])
        ends[row] += np.searchsorted(own, starts[-1])
        n = int(ends[row]) - int(firsts[row])
        room += min(n * (n - 1) // 2, int(lag_starts[-1]))
    values, columns = np.empty(room, np.float32), np.empty(room, np.int32)
    row_pointers, at_lag, filled = np.zeros(len(units) + 1, np.int32), np.zeros(len(window_of) + 1, np.int32), 0
    for row in range(len(units)):
        tokens, start = all_tokens[firsts[row] : ends[row]] - starts[0], 0
        while start < len(tokens):
            end, window = run_end(tokens, start, window_of), window_of[tokens[start]]
            length, counts[row, window] = starts[window + 1] - starts[window], end - start
            if end - start > 1:
                for first in range(start, end):
                    for second in range(first + 1, end):
                        at_lag[np.uint32(tokens[second] - tokens[first])] += 1
                for lag in range(1, length // 2 + 1):
                    total = at_lag[lag] + at_lag[length - lag]
                    values[filled], columns[filled] = total, lag_starts[window] + lag - 1
                    filled += total > 0
                at_lag[:length] = 0
            start = end
        row_pointers[row + 1] = filled
    return values[:filled], columns[:filled], row_pointers
