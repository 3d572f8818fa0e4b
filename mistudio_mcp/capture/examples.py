"""The passages on which a unit fires most strongly."""

from dataclasses import dataclass

import numpy as np

from mistudio_mcp.assets.lexicon import lexicon_of
from mistudio_mcp.capture.units import CaptureView
from mistudio_mcp.store.events import Array

TOKENS_BEFORE, TOKENS_AFTER = 20, 8


@dataclass(frozen=True)
class Example:
    before: str
    token: str
    after: str
    activation: float
    document: int
    position: int


def top_examples(capture: CaptureView, tokens: Array, values: Array, n: int) -> list[Example]:
    """From a unit's events. Each example has its own document and its own text."""
    windows, lexicon = capture.store.windows, lexicon_of(capture.workspace, capture.record.model_id)
    examples: list[Example] = []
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
                Example(*lexicon.around(context, position - first), float(values[event]), document, position)
            )
    return examples
