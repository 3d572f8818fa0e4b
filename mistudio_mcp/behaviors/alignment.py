"""Which token of another prompt stands for each token of a prompt."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import numpy as np

from mistudio_mcp.schema import Array


def align(prompt: Sequence[int], other: Sequence[int], width: int) -> Array:
    """For `width` positions of `prompt`, the position in `other`. Those past its end go on past the other's.

    The common start stays in place, and the rest is paired from the end. Where `prompt` is the longer, its surplus
    tokens take the first token after the other's common start. The two last tokens always pair, and so do the two
    first, BOS or not: their activations are unlike any other's.
    """
    both: Any = [list(prompt), list(other)]
    start = max(1, min(len(commonprefix(both)), len(prompt) - 1, len(other) - 1))
    positions = np.arange(width)
    from_end = np.maximum(positions + len(other) - len(prompt), min(start, len(other) - 1))
    return np.where(positions < start, positions, from_end)
