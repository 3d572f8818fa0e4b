"""Firings, by token and by unit."""

import numpy as np
from scipy import sparse

from mistudio_mcp.schema import Array


class Firings:
    """Which units of an SAE fire on which tokens."""

    def __init__(self, by_token: sparse.csr_array) -> None:
        self.by_token = by_token
        by_unit = by_token.T.tocsr()
        self._starts, self._tokens = by_unit.indptr, by_unit.indices
        self.counts: Array = np.diff(self._starts).astype(np.int64)

    def tokens(self, unit: int) -> Array:
        tokens: Array = self._tokens[self._starts[unit] : self._starts[unit + 1]]
        return tokens
