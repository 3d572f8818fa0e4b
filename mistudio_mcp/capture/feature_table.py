"""Per-feature statistics of a finished capture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from mistudio_mcp.store.events import EventStore
from mistudio_mcp.store.records import CapturedLayer

TOP_TOKENS = 10


def summarize_features(
    store: EventStore, layer: CapturedLayer, n_shards: int, vocabulary: Sequence[str]
) -> dict[str, Any]:
    """Top tokens are those that hold most of a feature's summed activation."""
    n = layer.n_features
    events, squares, maximum = np.zeros(n, np.int64), np.zeros(n), np.zeros(n, np.float32)
    mass = sparse.csr_array((n, len(vocabulary)))
    for tokens, columns in store.events(layer.layer, n_shards, ["feature", "value"]):
        feature, value = columns["feature"], columns["value"].astype(np.float64)
        events += np.bincount(feature, minlength=n)
        squares += np.bincount(feature, value**2, minlength=n)
        np.maximum.at(maximum, feature, columns["value"])
        mass += sparse.csr_array((value, (feature, store.windows.token_ids[tokens])), shape=mass.shape)

    def top_tokens(feature: int) -> list[str]:
        row = slice(mass.indptr[feature], mass.indptr[feature + 1])
        strongest = np.argsort(-mass.data[row], kind="stable")[:TOP_TOKENS]
        return [vocabulary[token] for token in mass.indices[row][strongest]]

    return {
        "feature": np.arange(n, dtype=np.int32),
        "events": events,
        "sum": mass.sum(axis=1),
        "sum_of_squares": squares,
        "max": maximum,
        "top_tokens": pa.array([top_tokens(feature) for feature in range(n)], pa.list_(pa.string())),
    }
