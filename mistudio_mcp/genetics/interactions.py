"""Statistics of pairwise interaction. Arrays have one column an example.

The Shapley interaction index (Grabisch and Roubens, 1999) of i and j is the mean of their second difference over
coalitions of the others, each size weighted alike. Equally, it is the mean over coalitions that hold each of the
others with probability q, for q uniform on 0 to 1, which is how it is sampled.
"""

import math

import numpy as np
from scipy.sparse.csgraph import connected_components

from mistudio_mcp.schema import Array

LEVEL = 0.01
LEAST_FLIPS = 9999
LEADING_SHARE = 0.25
SAME_MODULE = 0.5


def exact_shapley(effects: Array, i: int, j: int) -> Array:
    """`effects` has a row for each coalition, numbered by the bits of its members."""
    k, both = len(effects).bit_length() - 1, 1 << i | 1 << j
    others = np.array([coalition for coalition in range(len(effects)) if not coalition & both])
    weights = np.array([1 / ((k - 1) * math.comb(k - 2, int(coalition).bit_count())) for coalition in others])
    index: Array = weights @ (
        effects[others | both] - effects[others | 1 << i] - effects[others | 1 << j] + effects[others]
    )
    return index


def draw_coalitions(n_examples: int, n_samples: int, k: int, rng: np.random.Generator) -> Array:
    """[samples, examples, k]. Each example has its own, so the spread over examples includes the sampling error."""
    q = (np.arange(n_samples)[:, None] + rng.random((n_samples, n_examples))) / n_samples
    coalitions: Array = rng.random((n_samples, n_examples, k)) < q[..., None]
    return coalitions


def second_difference(
    coalition: Array, i: int, j: int, base: Array, flip_i: Array, flip_j: Array, both: Array
) -> Array:
    """From the effects of a coalition, [examples, k], and of it with i, j and both added or taken out."""
    difference: Array = np.where(coalition[:, i] == coalition[:, j], 1, -1) * (both - flip_i - flip_j + base)
    return difference


def examples_needed(n_pairs: int) -> int:
    """The least two-sided p-value from n examples is 2 / 2^n."""
    return math.floor(math.log2(2 * n_pairs / LEVEL)) + 1


def flips_for(n_pairs: int) -> int:
    """Enough to reach a tenth of the corrected level."""
    return max(LEAST_FLIPS, math.ceil(10 * n_pairs / LEVEL))


def spectral_modules(epsilon: Array, floor: float) -> tuple[list[list[int]], Array]:
    """Groups that share the leading eigenvectors of the interactions, and the eigenvalues by magnitude.

    Components are compared through V L V' and V |L| V'. Unlike the eigenvectors themselves, these don't depend on
    the choice of basis when two modules have equal eigenvalues.
    """
    values, vectors = np.linalg.eigh(epsilon)
    leading = np.abs(values) >= max(floor, LEADING_SHARE * np.abs(values).max())
    signed, unsigned = ((vectors * scale * leading) @ vectors.T for scale in (values, np.abs(values)))
    strength = np.diag(unsigned)
    active = strength >= floor / 2
    linked = (np.hypot(signed, unsigned) >= SAME_MODULE * np.sqrt(np.outer(strength, strength))) & np.outer(
        active, active
    )
    labels = connected_components(linked, directed=False)[1]
    groups = [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]
    return [group for group in groups if len(group) > 1], values[np.argsort(-np.abs(values))]
