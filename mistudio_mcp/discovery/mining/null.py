"""The null: within each window, one unit's firings are shifted circularly by a uniform offset.

That keeps each unit's rate and burstiness, and destroys the alignment. In a window of L tokens
where the units fire n_u and n_d times, the shifted count has mean n_u n_d / L and second moment
sum_t R_u(t) R_d(t) / L, with R the circular autocorrelation. Both add over windows, so:

1. `shift_moments`, in moments.py, gets them for all pairs.
2. `approximate_p` takes a negative binomial tail with those moments.
3. `exact_p` convolves the windows' own distributions, for the pairs that matter most.
4. `shifted_counts` really shifts, to audit the other three.
"""

import numpy as np
from scipy import special

from mistudio_mcp.capture.matrix import Firings
from mistudio_mcp.discovery.mining.counting import Pairs, Text, in_blocks, kernel, run_end
from mistudio_mcp.schema import Array

SMALLEST_P = 1e-300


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
        u_end, d_end, length = run_end(ups, u, window_of), run_end(downs, d, window_of), lengths[window]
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
