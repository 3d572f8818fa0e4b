"""The null: within each window, one unit's firings are shifted circularly by a uniform offset.

That keeps each unit's rate and burstiness, and destroys the alignment. In a window of L tokens
where the units fire n_u and n_d times, the shifted count has mean n_u n_d / L and second moment
sum_t R_u(t) R_d(t) / L, with R the circular autocorrelation. Both add over windows, so:

1. `shift_moments` gets them for all pairs as sparse products.
2. `approximate_p` takes a negative binomial tail with those moments.
3. `exact_p` convolves the windows' own distributions, for the pairs that matter most.
4. `shifted_counts` really shifts, to audit the other three.
"""

from itertools import pairwise

import numpy as np
from scipy import sparse, special

from mistudio_mcp.capture.matrix import Firings
from mistudio_mcp.discovery.mining.counting import (
    Pairs,
    Text,
    counts_by_group,
    in_blocks,
    kernel,
    on_all_cores,
    weighted_products,
)
from mistudio_mcp.schema import Array, Progress

SMALLEST_P = 1e-300
CHUNK_TOKENS = 32_768


def shift_moments(
    text: Text, up: Firings, down: Firings, pairs: Pairs, progress: Progress = lambda _: None
) -> tuple[Array, Array]:
    """The mean and variance of each pair's co-firing count under the null."""
    mean, variance = np.zeros((2, len(pairs)))
    if not len(pairs):
        return mean, variance
    needed = [
        np.bincount(units, minlength=len(side.counts)) > 0 for units, side in ((pairs.up, up), (pairs.down, down))
    ]
    cuts = np.flatnonzero(np.diff(text.starts[:-1] // CHUNK_TOKENS)) + 1
    for first, end in pairwise([0, *cuts.tolist(), len(text.document)]):
        starts = text.starts[first : end + 1]
        lengths = np.diff(starts)
        (up_counts, up_lags), (down_counts, down_lags) = on_all_cores(
            _window_profiles, (up, down), needed, (starts, starts)
        )
        chunk_mean = weighted_products(up_counts, down_counts, 1 / lengths, pairs)
        mean += chunk_mean
        # Lag 0 adds n_u n_d / L, the mean again. Lags t and L - t are equal, and are kept once.
        variance += chunk_mean + weighted_products(up_lags, down_lags, _lag_weights(lengths), pairs)
        up_counts.data **= 2
        down_counts.data **= 2
        variance -= weighted_products(up_counts, down_counts, 1 / lengths**2, pairs)
        progress(end / len(text.document))
    return mean, np.maximum(variance, 0)


def _window_profiles(firings: Firings, needed: Array, starts: Array) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Each needed unit's count per window, and its autocorrelation per window and lag from 1 to L/2."""
    lengths = np.diff(starts)
    chunk = firings.by_token[starts[0] : starts[-1]].copy()
    chunk.data = needed[chunk.indices]
    chunk.eliminate_zeros()
    window_of = np.repeat(np.arange(len(lengths)), lengths)
    by_unit = chunk.T.tocsr()
    lag_starts = np.concatenate([[0], np.cumsum(lengths // 2)])
    lags = _autocorrelations(by_unit.indptr, by_unit.indices, window_of, lengths, lag_starts)
    by_lag = sparse.csr_array(lags, shape=(chunk.shape[1], lag_starts[-1])).T.tocsr()
    return counts_by_group(chunk, window_of, len(lengths)), by_lag


def _lag_weights(lengths: Array) -> Array:
    weights = np.repeat(2 / lengths, lengths // 2)
    weights[np.cumsum(lengths // 2)[lengths % 2 == 0] - 1] /= 2  # Lag L/2 is its own mirror image.
    return weights


@kernel
def _run_end(tokens: Array, start: int, window_of: Array) -> int:
    """Where the run of tokens that share the window of tokens[start] ends."""
    end = start + 1
    while end < len(tokens) and window_of[tokens[end]] == window_of[tokens[start]]:
        end += 1
    return end


@kernel
def _autocorrelations(
    pointers: Array, all_tokens: Array, window_of: Array, lengths: Array, lag_starts: Array
) -> tuple[Array, Array, Array]:
    values, columns = np.empty(1024, np.float32), np.empty(1024, np.int32)
    row_pointers = np.zeros(len(pointers), np.int32)
    at_lag = np.zeros(lengths.max() + 1, np.int32)
    filled = 0
    for unit in range(len(pointers) - 1):
        tokens, start = all_tokens[pointers[unit] : pointers[unit + 1]], 0
        while start < len(tokens):
            end, window = _run_end(tokens, start, window_of), window_of[tokens[start]]
            length = lengths[window]
            if end - start > 1:
                if filled + length > len(values):
                    values = np.concatenate((values, np.empty(len(values) + length, np.float32)))
                    columns = np.concatenate((columns, np.empty(len(columns) + length, np.int32)))
                for first in range(start, end):
                    for second in range(first + 1, end):
                        at_lag[tokens[second] - tokens[first]] += 1
                for lag in range(1, length // 2 + 1):
                    total = at_lag[lag] + at_lag[length - lag]
                    if total:
                        values[filled], columns[filled] = total, lag_starts[window] + lag - 1
                        filled += 1
                at_lag[:length] = 0
            start = end
        row_pointers[unit + 1] = filled
    return values[:filled], columns[:filled], row_pointers


def approximate_p(count: Array, mean: Array, variance: Array) -> Array:
    """P(X >= count) for a negative binomial, or a Poisson where the variance is not above the mean."""
    columns = np.broadcast_arrays(count, mean, variance)
    return np.concatenate(in_blocks(len(count), 2**16, lambda start, stop: _tail(*(c[start:stop] for c in columns))))


def _tail(count: Array, mean: Array, variance: Array) -> Array:
    p = np.ones(count.shape)
    wide = (count > 0) & (variance > mean * (1 + 1e-6))
    narrow = (count > 0) & ~wide
    excess = variance[wide] - mean[wide]
    p[wide] = special.betainc(count[wide], mean[wide] ** 2 / excess, excess / variance[wide])
    p[narrow] = special.gammainc(count[narrow], mean[narrow])
    return np.clip(p, SMALLEST_P, 1)


def exact_p(text: Text, up: Firings, down: Firings, pairs: Pairs, count: Array) -> Array:
    """P(X >= count) under the null itself. The pairs may be in any order."""
    lengths, window_of = np.diff(text.starts), text.window_of

    def block(start: int, stop: int) -> list[float]:
        return [
            _convolved_tail(up.tokens(pairs.up[n]), down.tokens(pairs.down[n]), window_of, lengths, int(count[n]))
            for n in range(start, stop)
        ]

    p_values: Array = np.concatenate(in_blocks(len(pairs), 16, block))
    return p_values.clip(SMALLEST_P, 1)


@kernel
def _convolved_tail(ups: Array, downs: Array, window_of: Array, lengths: Array, observed: int) -> float:
    """Tracks the chances of the totals below `observed`, and adds up what reaches it."""
    if observed <= 0:
        return 1.0
    below, updated = np.zeros(observed), np.zeros(observed)
    below[0], low, high, tail = 1.0, 0, 0, 0.0
    u = d = 0
    while u < len(ups) and d < len(downs):
        window = window_of[ups[u]]
        if window != window_of[downs[d]]:
            u, d = (u + 1, d) if window < window_of[downs[d]] else (u, d + 1)
            continue
        u_end, d_end, length = _run_end(ups, u, window_of), _run_end(downs, d, window_of), lengths[window]
        overlap = np.zeros(length, np.int64)
        for up in ups[u:u_end]:
            for down in downs[d:d_end]:
                overlap[down - up] += 1  # A negative index wraps round, as the shift does.
        chances = np.bincount(overlap) / length
        new_high = min(observed - 1, high + len(chances) - 1)
        updated[low : new_high + 1] = 0.0
        for added in np.flatnonzero(chances):
            stays = max(low, min(high + 1, observed - int(added)))
            source, target = below[low:stays], updated[low + added : stays + added]
            for total in range(len(source)):
                target[total] += source[total] * chances[added]
            tail += below[stays : high + 1].sum() * chances[added]
        below, updated, high = updated, below, new_high
        # Denormal numbers are slow, and lie far below SMALLEST_P.
        while high > low and below[high] < 1e-305:
            high -= 1
        while low < high and below[low] < 1e-305:
            low += 1
        u, d = u_end, d_end
    return tail


def shifted_counts(text: Text, ups: Array, downs: Array, shuffles: int, rng: np.random.Generator) -> Array:
    """One pair's co-firing counts under real random shifts."""
    fires = np.zeros(text.n_tokens, bool)
    fires[downs] = True
    ups = ups[np.isin(text.window_of[ups], text.window_of[downs], kind="table")]
    windows, among = np.unique(text.window_of[ups], return_inverse=True)
    lengths = np.diff(text.starts)[windows]
    start, length = text.starts[windows][among], lengths[among]
    counts = np.empty(shuffles, np.int64)
    for shuffle, fractions in enumerate(rng.random((shuffles, len(windows)))):
        counts[shuffle] = np.count_nonzero(
            fires[start + (ups - start + (fractions * lengths).astype(int)[among]) % length]
        )
    return counts
