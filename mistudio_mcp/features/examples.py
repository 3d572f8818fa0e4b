"""Passages on which a unit fires."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from mistudio_mcp.assets.models.lexicon import lexicon_of
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.schema import Array

TOKENS_BEFORE, TOKENS_AFTER = 20, 8
WEAKER_LEVELS = (0.7, 0.5, 0.3, 0.1)
"""Shares of the strongest activation."""


@dataclass(frozen=True)
class Excerpt:
    before: str
    token: str
    after: str
    activation: float
    document: int
    position: int

    @property
    def marked(self) -> str:
        return f"{self.before}[[{self.token}]]{self.after}"


def top_examples(capture: CaptureView, units: Sequence[Node], n: int) -> list[list[Excerpt]]:
    """Per unit. All events are scanned only for a cluster, or where a feature's strongest ones give too few."""
    strongest, found = cache(lambda name: capture.store.selected("strongest", name)), {}
    for unit in (unit for unit in units if len(unit.indices) == 1):
        features, tokens, values = strongest(capture.captured[unit.sae].stored_as)
        own = features == unit.index
        examples = examples_among(capture, tokens[own], values[own], n)
        if len(examples) == n or own.sum() == capture.statistic(unit.sae, "events")[unit.index]:
            found[unit] = examples
    for unit, events in capture.events(unit for unit in units if unit not in found).items():
        found[unit] = examples_among(capture, *events, n)
    return [found[unit] for unit in units]


def weaker_examples(capture: CaptureView, feature: Node, strongest: Sequence[Excerpt]) -> list[Excerpt]:
    """Those nearest to some levels, among the typical firings that are weaker than all of `strongest`."""
    if capture.record.format_version < 3:
        tokens, values = capture.events([feature])[feature]
    else:
        features, *events = capture.store.selected("typical", capture.captured[feature.sae].stored_as)
        tokens, values = (column[features == feature.index] for column in events)
    if not strongest or not len(weaker := np.flatnonzero(values < 0.99 * strongest[-1].activation)):
        return []
    chosen = [weaker[np.abs(values[weaker] - level * strongest[0].activation).argmin()] for level in WEAKER_LEVELS]
    return examples_among(capture, tokens[chosen], values[chosen], len(chosen))


def examples_among(capture: CaptureView, tokens: Array, values: Array, n: int) -> list[Excerpt]:
    """From a unit's events. Each example has its own document and its own text."""
    windows, lexicon = capture.store.windows, lexicon_of(capture.workspace, capture.record.model_id)
    examples: list[Excerpt] = []
    seen: set[object] = set()
    for event in np.argsort(-values, kind="stable"):
        if len(examples) == n:
            break
        window = int(windows.containing(tokens[event]))
        document, position = int(windows.document[window]), int(tokens[event] - windows.starts[window])
        first = max(0, position - TOKENS_BEFORE)
        context = windows.tokens(window)[first : position + 1 + TOKENS_AFTER]
        if seen.isdisjoint(marks := {document, context.tobytes()}):
            seen |= marks
            examples.append(
                Excerpt(*lexicon.around(context, position - first), float(values[event]), document, position)
            )
    return examples
