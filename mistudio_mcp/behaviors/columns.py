"""Which of a file's columns holds what. A column is a key, or a path into a nested row such as `answers.0`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mistudio_mcp.assets.tables import folded, is_chat
from mistudio_mcp.behaviors.schemas import Columns
from mistudio_mcp.errors import Refusal

Row = Mapping[str, Any]
Chosen = dict[str, str]
"""From a field of `Columns` to its column."""

USUAL_NAMES = {
    "prompt": "prompt clean clean_prompt clean_prefix clean_text clean_input question input messages conversations "
    "requested_rewrite.prompt",
    "answer": "answer answers clean_answer correct correct_answer correct_token correct_idx completion target "
    "target_true requested_rewrite.target_true.str",
    "distractor": "distractor distractors wrong wrong_answer wrong_answers patch_answer corrupt_answer "
    "corrupted_answer counterfactual_answer incorrect incorrect_answer incorrect_token incorrect_idx target_false "
    "requested_rewrite.target_new.str",
    "counterfactual": "counterfactual counterfactual_prompt corrupt corrupted corrupt_prompt corrupted_prompt "
    "corrupt_text corrupted_text corrupt_input corrupted_input patch_prefix patch_prompt",
    "subject": "subject requested_rewrite.subject",
}
"""Our own name first, which wins over the others."""
_HINTS = {
    "counterfactual": r"^(?!.*answer).*(corrupt|counterfactual|patch)",
    "distractor": r"wrong|incorrect|bad$|false|not_match|distract|target_new|(^|\.)new(\.|$)|answers\.1$",
    "prompt": r"prompt|prefix$|question|clean|input|text|context|query",
    "answer": r"answer|correct|good$|true|target|attribute|object|label|output",
    "subject": r"subject",
}
"""For a suggestion only. A column goes to the first field that it suits."""
SHOWN_KEYS = 40


def value_at(row: Any, column: str) -> Any:
    """None where the row has nothing there. Letter case, spaces and hyphens in a name don't count."""
    if isinstance(row, Mapping):
        row = {folded(name): value for name, value in row.items()}
        if folded(column) in row:
            return row[folded(column)]
    step, dot, rest = column.partition(".")
    if isinstance(row, list) and step.isdecimal() and int(step) < len(row):
        return value_at(row[int(step)], rest) if dot else row[int(step)]
    return value_at(row.get(folded(step)), rest) if isinstance(row, Mapping) and dot else None


def is_blank(value: object) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def names_for(field: str, given: Columns) -> list[str]:
    column: str | None = getattr(given, field)
    return USUAL_NAMES[field].split() if column is None else [column] * bool(column)


def choose_columns(rows: Sequence[Row], given: Columns, origin: object) -> Chosen:
    chosen: Chosen = {}
    named = {folded(column) for column in given.model_dump().values() if column}
    distinct = list({tuple(key for key in row if not is_blank(row[key])): row for row in rows}.values())
    for field in USUAL_NAMES:
        is_given = bool(getattr(given, field))
        names = [name for name in names_for(field, given) if is_given or name not in named]
        found = [name for name in names if any(not is_blank(value_at(row, name)) for row in distinct)]
        if is_given and not found:
            raise refusal(f"{origin} has nothing at `{names[0][:100]}`.", rows, given.model_copy(update={field: None}))
        if len(found) > 1 and found[0] != field:
            choice = given.model_copy(update={field: found[0]})
            raise refusal(f"In {origin}, `{found[0]}` and `{found[1]}` could each be the {field}.", rows, choice)
        if found:
            chosen[field] = found[0]
    if "prompt" not in chosen or not ("answer" in chosen or is_chat(value_at(rows[0], chosen["prompt"]))):
        lacking = "answer" if "prompt" in chosen else "prompt"
        raise refusal(f"{origin} has no `{lacking}` column under a usual name.", rows, given)
    return chosen


def unused_columns(rows: Sequence[Row], chosen: Chosen) -> list[str]:
    used = {folded(part) for column in chosen.values() for part in (column, column.partition(".")[0])}
    keys = dict.fromkeys(key for row in rows for key, value in row.items() if not is_blank(value))
    return [key for key in keys if folded(key) and folded(key) not in used]


def refusal(problem: str, rows: Sequence[Row], given: Columns) -> Refusal:
    """With the file's keys, and a guess at `columns`."""
    leaves = {path: value for row in reversed(rows[:20]) for path, value in _leaves(row) if path}
    guess = _guess(leaves, given.model_dump(exclude_none=True))
    return Refusal(
        f"{problem} It has: {', '.join(path[:60] for path in list(leaves)[:SHOWN_KEYS])}"
        f"{' and more' * (len(leaves) > SHOWN_KEYS)}. Say which is which, and check the preview. "
        f"Try columns={json.dumps(guess, ensure_ascii=False)}"
    )


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) or (isinstance(value, list) and not is_chat(value)):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value[:2]):
            yield from _leaves(inner, f"{path}.{key}" if path else str(key).strip())
    else:
        yield path, value


def _guess(leaves: Mapping[str, Any], given: Chosen) -> Chosen:
    """Among the columns whose names suit, a prompt is the longest and an answer the shortest."""
    guess, free = dict(given), [path for path in leaves if path not in given.values() and len(path) <= 100]
    free = [path for path in free if not re.search(r"(^|[._])id$", folded(path))]
    free.sort(key=lambda path: ("{}" in str(leaves[path]), len(str(leaves[path]))))
    for field, hint in _HINTS.items():
        suited = [path for path in free if re.search(hint, folded(path))]
        free = [path for path in free if path not in suited]
        if suited and field not in guess:
            guess[field] = suited[-1 if field in ("prompt", "counterfactual") else 0]
    texts = [path for path in free if isinstance(leaves[path], str)]
    for field, end in (("prompt", -1), ("answer", 0)):
        guess[field] = guess.get(field) or (texts.pop(end) if texts else "...")
    if "{}" not in str(leaves.get(guess["prompt"])):
        guess.pop("subject", None)
    elif "subject" not in guess and texts:
        guess["subject"] = texts[-1]
    return {field: guess[field] for field in Columns.model_fields if field in guess}
