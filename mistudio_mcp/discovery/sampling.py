"""Choosing the prompts and controls with which an edge is put to the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from mistudio_mcp.capture.firings import load_firings, usable_tokens
from mistudio_mcp.capture.units import CaptureView, Unit
from mistudio_mcp.discovery.controls import draw_matched, non_partners
from mistudio_mcp.discovery.counting import Array, Firings
from mistudio_mcp.discovery.pairs import Edge
from mistudio_mcp.store.files import digest


@dataclass(frozen=True)
class Prompt:
    """A window in which both units of an edge fire on some token."""

    window: int
    heldout: bool
    positions: list[int]
    """Where the upstream unit fires."""


def own_stream(identity: str, *settings: object) -> np.random.Generator:
    """Each edge or circuit has its own stream, so that its result does not depend on what else is tested, and
    each setting has its own, so that a lucky draw cannot be had again with one sample more."""
    return np.random.default_rng(int(digest(identity, *settings), 16))


class EdgeSampler:
    def __init__(self, capture: CaptureView) -> None:
        self.capture = capture
        self.windows = capture.store.windows
        self._usable = usable_tokens(capture)
        self._token_index = np.flatnonzero(self._usable)
        self._firings = cache(lambda layer: Firings(load_firings(capture, layer, self._usable)))
        self._fired = cache(lambda unit: self._token_index[self.tokens(unit)])
        self._unit_values = cache(lambda unit: capture.events([unit])[unit][1])

    @cached_property
    def _window_of(self) -> Array:
        windows: Array = self.windows.containing(self._token_index)
        return windows

    def tokens(self, unit: Unit) -> Array:
        """Where a unit fires, as ascending indices among the usable tokens."""
        return np.unique(np.concatenate([self._firings(unit.layer).tokens(f) for f in unit.features]))

    def strong_tokens(self, units: Sequence[Unit]) -> list[Array]:
        """For each unit, those of its tokens on which it reaches its root mean square."""
        events = self.capture.events(units)
        strong = (tokens[values >= self.scale(unit)] for unit in units for tokens, values in [events[unit]])
        return [np.searchsorted(self._token_index, tokens[self._usable[tokens]]) for tokens in strong]

    def positions(self, window: int, unit: Unit | None = None) -> list[int]:
        """Where in a window a unit fires. Without one, its counted tokens."""
        fired = self._token_index if unit is None else self._fired(unit)
        first, end = np.searchsorted(fired, self.windows.starts[window : window + 2])
        positions: list[int] = (fired[first:end] - self.windows.starts[window]).tolist()
        return positions

    def windows_with(self, tokens: Array, rng: np.random.Generator, heldout_first: bool) -> Iterator[int]:
        """Windows that hold one of these tokens, in random order: the held-out ones if asked for, then the others.
        Each has its own document and its own context, since equal contexts give equal results."""
        windows, latest = np.unique(self._window_of[tokens[::-1]], return_index=True)
        ends = self._token_index[tokens[::-1][latest]] + 1
        order, heldout = rng.permutation(len(windows)), self.windows.heldout[windows]
        return self._distinct(
            windows, ends, [*(order[heldout[order]] if heldout_first else []), *order[~heldout[order]]]
        )

    def _distinct(self, windows: Array, ends: Array, order: list[int]) -> Iterator[int]:
        seen: set[object] = set()
        for n in order:
            context = self.windows.token_ids[self.windows.starts[windows[n]] : ends[n]].tobytes()
            if seen.isdisjoint(marks := {context, int(self.windows.document[windows[n]])}):
                seen |= marks
                yield int(windows[n])

    def prompts(self, edge: Edge, rng: np.random.Generator, heldout_first: bool) -> Iterator[Prompt]:
        together = np.intersect1d(self.tokens(edge.up), self.tokens(edge.down), assume_unique=True)
        windows = self.windows_with(together, rng, heldout_first)
        return (Prompt(w, bool(self.windows.heldout[w]), self.positions(w, edge.up)) for w in windows)

    def controls(self, edge: Edge, n: int, rng: np.random.Generator) -> list[int]:
        """Upstream features that fire about as often as the edge's, and are no partners of its target."""
        upstream, downs = self._firings(edge.up.layer), self.tokens(edge.down)
        cofirings = np.bincount(upstream.by_token[downs].indices, minlength=len(upstream.counts))
        allowed = non_partners(upstream.counts, cofirings, len(downs), len(self._token_index))
        allowed[list(edge.up.features)] = False
        return draw_matched(upstream.counts, allowed, len(self.tokens(edge.up)), n, rng)

    def cofire_rate(self, edge: Edge) -> float | None:
        """How often the downstream unit fires where the upstream one does."""
        ups = self.tokens(edge.up)
        return float(np.isin(ups, self.tokens(edge.down)).mean()) if len(ups) else None

    def scale(self, unit: Unit) -> float:
        """The root mean square of the unit's events."""
        if unit.cluster_id:
            values = self._unit_values(unit).astype(np.float64)
            events, squares = len(values), values @ values
        else:
            events, squares = (
                self.capture.statistic(unit.layer, n)[unit.features[0]] for n in ("events", "sum_of_squares")
            )
        return float(np.sqrt(squares / max(1, events)))

    def corpus_means(self, unit: Unit) -> list[float]:
        """Each feature's mean over all counted tokens, silent ones included."""
        return [
            float(self.capture.statistic(unit.layer, "sum")[f]) / self.capture.record.n_counted_tokens
            for f in unit.features
        ]
