"""Choosing the prompts and controls with which an edge is put to the model."""

from collections.abc import Iterator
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


def edge_rng(edge: Edge, *settings: object) -> np.random.Generator:
    """Each edge has its own stream, so that its result does not depend on what else is tested, and
    each setting has its own, so that a lucky draw cannot be had again with one sample more."""
    return np.random.default_rng(int(digest(edge.identity, *settings), 16))


class EdgeSampler:
    def __init__(self, capture: CaptureView) -> None:
        self.capture = capture
        self.windows = capture.store.windows
        self._usable = usable_tokens(capture)
        self._token_index = np.flatnonzero(self._usable)
        self._firings = cache(lambda layer: Firings(load_firings(capture, layer, self._usable)))

    @cached_property
    def _window_of(self) -> Array:
        return np.searchsorted(self.windows.starts, self._token_index, side="right") - 1

    def _tokens(self, unit: Unit) -> Array:
        return np.unique(np.concatenate([self._firings(unit.layer).tokens(f) for f in unit.features]))

    def prompts(self, edge: Edge, rng: np.random.Generator, heldout_first: bool) -> Iterator[Prompt]:
        """Windows in which the two fire together, in random order: the held-out ones if asked for, then the
        others. Each has its own document and its own context, since equal contexts give equal results."""
        ups = self._tokens(edge.up)
        together = np.intersect1d(ups, self._tokens(edge.down), assume_unique=True)[::-1]
        windows, latest = np.unique(self._window_of[together], return_index=True)
        fired, starts = self._token_index[ups], self.windows.starts
        order, heldout = rng.permutation(len(windows)), self.windows.heldout[windows]
        seen: set[object] = set()
        for n in [*(order[heldout[order]] if heldout_first else []), *order[~heldout[order]]]:
            window, start = int(windows[n]), starts[windows[n]]
            context = self.windows.token_ids[start : self._token_index[together[latest[n]]] + 1].tobytes()
            if seen.isdisjoint(marks := {context, int(self.windows.document[window])}):
                seen |= marks
                first, end = np.searchsorted(fired, starts[window : window + 2])
                yield Prompt(window, bool(heldout[n]), (fired[first:end] - start).tolist())

    def controls(self, edge: Edge, n: int, rng: np.random.Generator) -> list[int]:
        """Upstream features that fire about as often as the edge's, and are no partners of its target."""
        upstream, downs = self._firings(edge.up.layer), self._tokens(edge.down)
        cofirings = np.bincount(upstream.by_token[downs].indices, minlength=len(upstream.counts))
        allowed = non_partners(upstream.counts, cofirings, len(downs), len(self._token_index))
        allowed[list(edge.up.features)] = False
        return draw_matched(upstream.counts, allowed, len(self._tokens(edge.up)), n, rng)

    def cofire_rate(self, edge: Edge) -> float | None:
        """How often the downstream unit fires where the upstream one does."""
        ups = self._tokens(edge.up)
        return float(np.isin(ups, self._tokens(edge.down)).mean()) if len(ups) else None

    def scale(self, unit: Unit) -> float:
        """The root mean square of the unit's events."""
        events, squares = (self.capture.statistic(unit.layer, name) for name in ("events", "sum_of_squares"))
        return float(np.sqrt(squares[unit.name] / max(1, events[unit.name])))

    def corpus_means(self, unit: Unit) -> list[float]:
        """Each feature's mean over all counted tokens, silent ones included."""
        record = self.capture.record
        n_counted = len(self.windows.token_ids) - record.n_special_tokens - record.n_outlier_tokens
        return [float(self.capture.statistic(unit.layer, "sum")[f]) / n_counted for f in unit.features]
