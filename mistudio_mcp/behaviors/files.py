"""Reading a behaviour's examples from a file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import pyarrow.parquet as pq

from mistudio_mcp.assets.corpora.reader import as_text
from mistudio_mcp.assets.tables import folded, format_of, is_chat, json_rows, lines_of, read_table, reading
from mistudio_mcp.behaviors import columns
from mistudio_mcp.behaviors.cases import Case
from mistudio_mcp.behaviors.columns import Chosen, Row, is_blank, value_at
from mistudio_mcp.behaviors.schemas import Columns, Message
from mistudio_mcp.errors import Refusal

FORMATS = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
MAX_BYTES = 2**25
MAX_ROWS = 200_000
SPANS = "spans"

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_NAMES_AN_INDEX = re.compile(r"(^|[._])(idx|ids?|index)$")


@dataclass(frozen=True)
class ExampleFile:
    cases: list[Case]
    columns: Chosen
    unused: list[str]

    @property
    def index_columns(self) -> list[str]:
        """Those of the answer and the distractor whose names say that they hold no text."""
        sides = (self.columns.get(field, "") for field in ("answer", "distractor"))
        return [column for column in sides if _NAMES_AN_INDEX.search(folded(column))]


def read_examples(path: Path, given: Columns | None = None) -> ExampleFile:
    if format_of(path) not in FORMATS or not path.is_file():
        raise Refusal(f"{path} is not a file of examples. The formats are {', '.join(FORMATS)}.")
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"{path} is larger than {MAX_BYTES >> 20} MiB. Use a part of it.")
    given = given or Columns()
    with reading(path):
        rows = [row for row in _rows(path, given) if row and not (isinstance(row, Mapping) and _is_empty(row))]
    if not rows:
        raise Refusal(f"{path} holds no examples.")
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, Mapping):
            raise Refusal(f"Example {number} of {path} is not an object with `prompt` and `answer`.")
    chosen = columns.choose_columns(rows, given, path)
    if not any("{}" in str(value_at(row, chosen["prompt"])) for row in rows):
        chosen.pop("subject", None)
    cases = [_case(row, chosen, f"Example {number} of {path}") for number, row in enumerate(rows, start=1)]
    if given.answer is None and "distractor" not in chosen and any(len(case.answers) > 1 for case in cases):
        problem = (
            f"In {path}, `{chosen['answer']}` may hold an answer and its distractor, or alternative answers. "
            "For alternatives, name the whole list as the answer."
        )
        raise columns.refusal(problem, rows, given)
    if given.subject is None and "subject" not in chosen and all("{}" in case.prompt for case in cases):
        problem = f'Every prompt of {path} has a {{}}. Name the `subject` that fills it, or "" to keep it.'
        raise columns.refusal(problem, rows, given)
    has_spans = any(isinstance(value_at(row, SPANS), Mapping) for row in rows)
    return ExampleFile(cases, chosen, columns.unused_columns(rows, chosen | ({SPANS: SPANS} if has_spans else {})))


def _is_empty(row: Row) -> bool:
    return all(map(is_blank, row.values()))


def _rows(path: Path, given: Columns) -> list[Any]:
    if format_of(path) == ".parquet":
        with pq.ParquetFile(path) as file:
            if file.metadata.num_rows > MAX_ROWS:
                raise Refusal(f"{path} has more than {MAX_ROWS:,} rows. Use a part of it.")
            return list(file.read().to_pylist())
    lines, prompts = list(lines_of(path, MAX_BYTES)), columns.names_for("prompt", given)

    def has_prompt(row: Row) -> bool:
        return any(value_at(row, name) is not None for name in prompts)

    if format_of(path) in (".json", ".jsonl"):
        return list(json_rows("".join(lines), path, has_prompt))
    header, cells = read_table(
        lines.__iter__, path, lambda names: len(names) > 1 and has_prompt(dict.fromkeys(names, ""))
    )
    if not (rows := list(cells)):  # For the refusal, which guesses from the cells.
        header, cells = read_table(lines.__iter__, path, lambda names: sum(bool(name.strip()) for name in names) > 1)
        rows = list(cells)
    if header and not rows and len(header) == 1:
        raise Refusal(f"{path} needs a header with the columns `prompt` and `answer`. It has: {header[0][:100]}.")
    known = [folded(name) for field in columns.USUAL_NAMES for name in columns.names_for(field, given)]
    if twice := [name for name in known if list(map(folded, header)).count(name) > 1]:
        raise Refusal(f"{path} has two columns called `{twice[0]}`. Keep one.")
    return [dict(zip(header, row, strict=True)) for row in rows]


def _case(row: Row, chosen: Chosen, where: str) -> Case:
    cells = {field: value for field, column in chosen.items() if not is_blank(value := value_at(row, column))}

    def text(field: str, value: object) -> str:
        if type(value) not in (str, int) and not is_chat(value):
            raise Refusal(
                f"{where} has a {type(value).__name__} as its `{field}`. Write it as text, or name a path into it "
                f'in `columns`, such as "{chosen[field]}.0".'
            )
        written = as_text(value, where) if is_chat(value) else str(value)
        return written.replace("\r\n", "\n").encode(errors="replace").decode()

    def alternatives(field: str) -> list[str]:
        values = cells.get(field, [])
        return [text(field, one) for one in (values if isinstance(values, list) and not is_chat(values) else [values])]

    def filled(field: str) -> str:
        prompt = text(field, cells[field])
        if "subject" in chosen and "{}" in prompt:
            return prompt.replace("{}", text("subject", required("subject")).strip())
        return prompt

    def required(field: str) -> Any:
        if field not in cells:
            keys = ", ".join(str(key)[:40] for key in list(row)[:30] if not is_blank(row[key]))
            raise Refusal(f"{where} has no `{chosen.get(field, field)}`. It has: {keys}.")
        return cells[field]

    turns = required("prompt")
    prompt = [_message(turn, text("prompt", [turn]), where) for turn in turns] if is_chat(turns) else filled("prompt")
    counterfactual = filled("counterfactual") if "counterfactual" in cells else None
    given = value_at(row, SPANS)
    spans = (
        {str(role): str(span) for role, span in given.items() if not is_blank(span)}
        if isinstance(given, Mapping)
        else {}
    )
    if "subject" in cells and "{}" in str(turns) and isinstance(prompt, str):
        spans = {"subject": text("subject", cells["subject"])} | spans
    case = Case(prompt, alternatives("answer"), alternatives("distractor"), counterfactual, spans).answered()
    if not case.answers:
        required("answer")
    return case


def _message(turn: Row, content: str, where: str) -> Message:
    role = str(turn.get("role", turn.get("from"))).casefold()
    role = _ROLES.get(role, role)
    if role not in ("system", "user", "assistant"):
        raise Refusal(f"{where} has a turn of {role[:40]!r}. The roles are system, user and assistant.")
    return Message.model_construct(role=cast(Any, role), content=content)
