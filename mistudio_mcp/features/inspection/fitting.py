"""Cutting an inspection down to a reply: first its rankings, and then the tokens that it lists."""

from typing import Any

from pydantic_core import to_json

from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.inspection.schemas import Inspection, Observation

REPLY_CHARACTERS = 16_000
"""The task also echoes up to 3,000 characters of the prompt."""
RANKING_CHARACTERS = 10_000


def fitted(whole: Inspection, offset: int | None) -> Inspection:
    n, notes = len(whole.tokens), list(whole.notes or [])
    if (offset or 0) >= n:
        raise Refusal(f"`offset` is {offset}, and the prompt has the positions 0 to {n - 1}.")
    sides = [side for side in (whole, whole.edited) if side]
    rankings: list[list[Any]] = [layer.predictions for side in sides for layer in side.lens or []]
    rankings += [head.looks_at for side in sides for head in side.attention or []]
    longest = depth = max(map(len, rankings), default=1)
    while depth > 1 and len(to_json(_listing(whole, range(0)))) > RANKING_CHARACTERS:
        depth -= 1
        for ranking in rankings:
            del ranking[depth:]
    if depth < longest:
        notes.append(f"Each layer and head lists its top {depth}. To see more, show one thing a call.")
    length = n
    while True:
        start = max(0, whole.position + 1 - length) if offset is None else offset
        shown = _listing(whole, span := range(n)[start : start + length])
        if length == 1 or len(to_json(shown)) <= REPLY_CHARACTERS:
            break
        length = length * 7 // 8
    if len(span) < n:
        notes.append(f"Of {n} tokens, those at {span[0]} to {span[-1]} are listed. `offset` lists others.")
    return shown.model_copy(update={"notes": notes or None})


def _listing(whole: Inspection, span: range) -> Inspection:
    cut = slice(span.start, span.stop)

    def of_tokens(side: Observation) -> dict[str, object]:
        nodes = side.nodes and [node.model_copy(update={"values": node.values[cut]}) for node in side.nodes]
        return {"features": side.features and side.features[cut], "nodes": nodes}

    edited = whole.edited and whole.edited.model_copy(update=of_tokens(whole.edited))
    return whole.model_copy(update={**of_tokens(whole), "tokens": whole.tokens[cut], "edited": edited})
