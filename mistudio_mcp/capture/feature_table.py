"""Per-feature statistics of a finished capture."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from scipy import sparse

from mistudio_mcp.schema import Array
from mistudio_mcp.store.events import EventStore
from mistudio_mcp.store.records import CapturedSae

TOP_TOKENS = 10
STRONGEST_EVENTS = 24


class _Strongest:
    """Each feature's strongest events so far. Of equal ones, the earlier stay."""

    def __init__(self, n_features: int) -> None:
        self._to_beat = np.full(n_features, -np.inf, np.float32)
        self.rows: list[Array] = [np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0, np.float32)]

    def add(self, features: Array, tokens: Array, values: Array) -> None:
        new = np.flatnonzero(values > self._to_beat[features])
        rows = [
            np.concatenate([old, more[new]]) for old, more in zip(self.rows, (features, tokens, values), strict=True)
        ]
        order = np.lexsort((-rows[2], rows[0]))
        ascending = rows[0][order]
        rank = np.arange(len(order)) - np.searchsorted(ascending, ascending)
        last = order[rank == STRONGEST_EVENTS - 1]
        self._to_beat[rows[0][last]] = rows[2][last]
        self.rows = [column[order[rank < STRONGEST_EVENTS]] for column in rows]


def summarize_features(store: EventStore, layer: CapturedSae, n_shards: int, vocabulary: Sequence[str]) -> None:
    """Writes what reads need, so that they scan no events. Top tokens hold most of a feature's summed activation."""
    n = layer.n_features
    events, squares, maximum = np.zeros(n, np.int64), np.zeros(n), np.zeros(n, np.float32)
    mass, strongest = sparse.csr_array((n, len(vocabulary))), _Strongest(n)
    for tokens, columns in store.events(layer.stored_as, n_shards, ["feature", "value"]):
        feature, value = columns["feature"], columns["value"].astype(np.float64)
        events += np.bincount(feature, minlength=n)
        squares += np.bincount(feature, value**2, minlength=n)
        np.maximum.at(maximum, feature, columns["value"])
        mass += sparse.csr_array((value, (feature, store.windows.token_ids[tokens])), shape=mass.shape)
        strongest.add(feature, tokens, columns["value"])

    def top_tokens(feature: int) -> list[str]:
        row = slice(mass.indptr[feature], mass.indptr[feature + 1])
        heaviest = np.argsort(-mass.data[row], kind="stable")[:TOP_TOKENS]
        return [vocabulary[token] for token in mass.indices[row][heaviest]]

    table = {
        "feature": np.arange(n, dtype=np.int32),
        "events": events,
        "sum": mass.sum(axis=1),
        "sum_of_squares": squares,
        "max": maximum,
        "top_tokens": pa.array([top_tokens(feature) for feature in range(n)], pa.list_(pa.string())),
    }
    store.write_features(layer.stored_as, table)
    store.write_strongest(layer.stored_as, *strongest.rows)
