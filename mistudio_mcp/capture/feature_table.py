"""Per-feature statistics of a finished capture."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from scipy import sparse

from mistudio_mcp.capture import habits
from mistudio_mcp.schema import Array
from mistudio_mcp.store.events import COUNTED, EventStore
from mistudio_mcp.store.records import CapturedSae

STRONGEST_EVENTS = 24
TYPICAL_EVENTS = 32


class _Leading:
    """Each feature's events with the highest priority so far. Of equal ones, the earlier stay."""

    def __init__(self, n_features: int, n_kept: int) -> None:
        self._to_beat, self._n_kept = np.full(n_features, -np.inf, np.float32), n_kept
        self._rows: list[Array] = [np.empty(0, kind) for kind in (np.int32, np.int64, np.float32, np.float32)]

    @property
    def events(self) -> list[Array]:
        """Their features, ascending, their tokens and their values."""
        return self._rows[:3]

    def add(self, features: Array, tokens: Array, values: Array, priorities: Array) -> None:
        new, columns = np.flatnonzero(priorities > self._to_beat[features]), (features, tokens, values, priorities)
        rows = [np.concatenate([old, more[new]]) for old, more in zip(self._rows, columns, strict=True)]
        # Positive floats have the order of their bits, and one key sorts faster than two.
        order = np.argsort((rows[0].astype(np.int64) << 32) - rows[3].view(np.int32), kind="stable")
        ascending = rows[0][order]
        rank = np.arange(len(order)) - np.searchsorted(ascending, ascending)
        last = order[rank == self._n_kept - 1]
        self._to_beat[rows[0][last]] = rows[3][last]
        self._rows = [column[order[rank < self._n_kept]] for column in rows]


class FeatureSummarizer:
    """Writes what reads need, so that they scan no events."""

    def __init__(self, store: EventStore, n_shards: int, vocabulary: Sequence[str]) -> None:
        self._store, self._n_shards, self._vocabulary = store, n_shards, vocabulary
        ids, counted = store.windows.token_ids, store.token_status(n_shards) == COUNTED
        self._weights = habits.phrase_weights(ids, counted, len(vocabulary))
        self._phrases = np.bincount(ids, self._weights, len(vocabulary))
        self._rates = np.bincount(ids, counted, len(vocabulary)) / max(1, counted.sum())

    def write(self, layer: CapturedSae) -> None:
        n, store, rng = layer.n_features, self._store, np.random.default_rng(0)
        events, (sums, squares, n_fired), maximum = np.zeros(n, np.int64), np.zeros((3, n)), np.zeros(n, np.float32)
        strongest, typical = _Leading(n, STRONGEST_EVENTS), _Leading(n, TYPICAL_EVENTS)
        # The weighted sum is the real part, and that of squares the imaginary one, so that both share one pattern.
        by_token = sparse.csr_array((n, len(self._vocabulary)), dtype=complex)
        for tokens, columns in store.events(layer.stored_as, self._n_shards, ["feature", "value"]):
            feature, value, weight = columns["feature"], columns["value"], self._weights[tokens]
            events += np.bincount(feature, minlength=n)
            sums += np.bincount(feature, value, n)
            squares += np.bincount(feature, value.astype(np.float64) ** 2, n)
            n_fired += np.bincount(feature, weight, n)
            np.maximum.at(maximum, feature, value)
            places = feature, store.windows.token_ids[tokens]
            by_token += sparse.csr_array((weight * value * (1 + 1j * value), places), by_token.shape)
            strongest.add(feature, tokens, value, value)
            # A sample without replacement in proportion to weighted activation (Efraimidis and Spirakis, 2006).
            typical.add(feature, tokens, value, (weight * value / rng.exponential(size=len(value))).astype(np.float32))
        statistics = {"events": events, "sum": sums, "sum_of_squares": squares, "max": maximum}
        described = self._described(by_token, n_fired, typical)
        store.write_features(layer.stored_as, {"feature": np.arange(n, dtype=np.int32), **statistics, **described})
        store.write_selected("strongest", layer.stored_as, *strongest.events)
        store.write_selected("typical", layer.stored_as, *typical.events)

    def _described(self, by_token: sparse.csr_array, n_fired: Array, typical: _Leading) -> dict[str, pa.Array]:
        features, firings, _ = typical.events
        samples = np.split(firings, np.searchsorted(features, np.arange(1, len(n_fired))))
        top, follows, before = [], [], []
        for feature, sample in enumerate(samples):
            row = slice(by_token.indptr[feature], by_token.indptr[feature + 1])
            tokens, sums, squares = by_token.indices[row], by_token.data[row].real, by_token.data[row].imag
            follows.append(habits.follows(sums, squares, self._phrases[tokens], n_fired[feature]))
            top.append(self._spelled(tokens[habits.top_tokens(sums, self._phrases[tokens], follows[-1])]))
            is_contextual = follows[-1] not in (None, "token")
            before.append(
                self._spelled(habits.preceding(self._store.windows, sample, self._rates)) if is_contextual else None
            )
        words = pa.list_(pa.string())
        return {
            "top_tokens": pa.array(top, words),
            "follows": pa.array(follows, pa.string()),
            "preceded_by": pa.array(before, words),
        }

    def _spelled(self, tokens: Iterable[int]) -> list[str]:
        return [self._vocabulary[token] for token in tokens]
