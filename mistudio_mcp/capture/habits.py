"""What a feature follows: the token that it is on, or its context.

A phrase that a corpus repeats, such as "(Applause.)", would make its tokens look like what a feature detects. So all
occurrences of a token after one same token share the weight of a single one.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from mistudio_mcp.schema import Array
from mistudio_mcp.store.events import Windows

TOP_TOKENS = 10
PRIOR_PHRASES = 3
"""Silent ones added to each token, so that one seen once does not lead."""
LEAST_PHRASES = 10
EXPLAINED_BY_TOKEN, EXPLAINED_IN_CONTEXT, HELD_BY_TOP_THREE = 0.5, 0.2, 0.25
LOOK_BACK, PRECEDING_TOKENS, LEAST_PRECEDED, LEAST_LIFT = 12, 3, 0.2, 5
CHUNK = 2**22


def phrase_weights(token_ids: Array, counted: Array, n_words: int) -> Array:
    """Per token, 1 over how often it follows the token that it follows here, and 0 if it is not counted."""
    earlier, shape = np.roll(token_ids, 1), (n_words, n_words)
    chunks = [slice(start, start + CHUNK) for start in range(0, len(token_ids), CHUNK)]
    parts = (sparse.csr_array((counted[at].astype(np.float32), (earlier[at], token_ids[at])), shape) for at in chunks)
    counts = sum(parts, sparse.csr_array(shape, dtype=np.float32))
    return np.concatenate([counted[at] / counts[earlier[at], token_ids[at]].clip(min=1) for at in chunks])


def top_tokens(sums: Array, phrases: Array, habit: str | None) -> Array:
    """Of the tokens on which a feature fires, those that explain most of its squared activation. `sums` has its
    weighted activation on each, and `phrases` each one's whole weight. Where it follows context, a token that the
    corpus has in few phrases only shows where those phrases stand."""
    is_incidental = (phrases < LEAST_PHRASES) & (habit == "context")
    return np.lexsort((-(sums**2) / (phrases + PRIOR_PHRASES), is_incidental))[:TOP_TOKENS]


def follows(sums: Array, squares: Array, phrases: Array, n_fired: float) -> str | None:
    """By the share of its squared activation that the same token in other phrases predicts."""
    is_repeated = phrases > 1.5
    if n_fired < LEAST_PHRASES or not is_repeated.any():
        return None
    in_others = (sums**2 - squares)[is_repeated].clip(min=0) / (phrases[is_repeated] - 1)
    explained = in_others.sum() / squares[is_repeated].sum()
    if explained >= EXPLAINED_BY_TOKEN:
        return "token"
    is_spread = np.sort(squares)[-3:].sum() < HELD_BY_TOP_THREE * squares.sum()
    return "context" if is_spread and explained < EXPLAINED_IN_CONTEXT else "token in context"


def preceding(windows: Windows, firings: Array, rates: Array) -> Sequence[int]:
    """The tokens that come shortly before many of these firings, and far more often than their `rates` predict."""
    places = firings[:, None] - np.arange(1, 1 + LOOK_BACK)
    is_text = places > windows.starts[windows.containing(firings)][:, None]
    seen = np.sort(np.where(is_text, windows.token_ids[places.clip(min=0)], -1))
    tokens, counts = np.unique(seen[(np.diff(seen, prepend=-1) != 0)], return_counts=True)
    shares, chance = counts / len(firings), LOOK_BACK * rates[tokens]
    marked = np.flatnonzero((shares >= LEAST_PRECEDED) & (shares >= LEAST_LIFT * chance) & (chance > 0))
    return list(tokens[marked[np.argsort(-shares[marked], kind="stable")[:PRECEDING_TOKENS]]])
