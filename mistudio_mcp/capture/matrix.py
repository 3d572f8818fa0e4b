"""Firings, by token and by unit."""

import numpy as np
from scipy import sparse

from mistudio_mcp.schema import Array


class Firings:
    """Which units of an SAE fire on which tokens."""

    def __init__(self, by_token: sparse.csr_array) -> None:
        self.by_token = by_token
        by_unit = by_token.T.tocsr()
        self.by_unit: tuple[Array, Array] = by_unit.indptr, by_unit.indices
        """Where each unit's tokens start, and all of them."""
        self.counts: Array = np.diff(by_unit.indptr).astype(np.int64)

    def tokens(self, unit: int) -> Array:
        starts, tokens = self.by_unit
        return tokens[starts[unit] : starts[unit + 1]]
