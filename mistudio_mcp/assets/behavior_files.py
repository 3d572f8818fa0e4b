"""Reading a behaviour's examples from a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from mistudio_mcp.assets.behavior_schemas import Example
from mistudio_mcp.assets.corpus import as_text
from mistudio_mcp.assets.tables import decode, folded, format_of, json_rows, read_table, reading
from mistudio_mcp.errors import Refusal

FORMATS = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
MAX_BYTES = 2**25
MAX_ROWS = 200_000


def read_examples(path: Path) -> tuple[list[Example], list[str]]:
    """The examples, and the names of the columns that were not used."""
    if format_of(path) not in FORMATS or not path.is_file():
        raise Refusal(f"{path} is not a file of examples. The formats are {', '.join(FORMATS)}.")
    if path.stat().st_size > MAX_BYTES:
        raise Refusal(f"{path} is larger than {MAX_BYTES >> 20} MiB. Use a part of it.")
    with reading(path):
        rows = _rows(path)
    examples: list[Example] = []
    unused: dict[str, None] = {}
    for row in filter(None, rows):
        where = f"Example {len(examples) + 1} of {path}"
        if not isinstance(row, Mapping):
            raise Refusal(f"{where} is not an object with `prompt` and `answer`.")
        cells = {folded(name): value for name, value in row.items() if value is not None and str(value).strip()}
        if cells:
            cells = _from_chat(cells, where)
            unused |= dict.fromkeys(name for name in cells if name and name not in Example.model_fields)
            examples.append(_example(cells, where))
    if not examples:
        raise Refusal(f"{path} holds no examples.")
    return examples, list(unused)


def _rows(path: Path) -> list[Any]:
    if format_of(path) == ".parquet":
        with pq.ParquetFile(path) as file:
            if file.metadata.num_rows > MAX_ROWS:
                raise Refusal(f"{path} has more than {MAX_ROWS:,} rows. Use a part of it.")
            return list(file.read().to_pylist())
    text = decode(path, MAX_BYTES)
    if format_of(path) in (".json", ".jsonl"):
        return list(json_rows(text, path))

    def is_header(names: list[str]) -> bool:
        return {"prompt", "answer"} <= set(map(folded, names))

    header, rows = read_table(text, path, is_header)
    if header and not is_header(header):
        found = ", ".join(name[:40] for name in header[:30])
        raise Refusal(f"{path} needs a header with the columns `prompt` and `answer`. It has: {found}.")
    if twice := [name for name in Example.model_fields if list(map(folded, header)).count(name) > 1]:
        raise Refusal(f"{path} has two columns called `{twice[0]}`. Keep one.")
    return [dict(zip(header, row, strict=True)) for row in rows]


def _from_chat(cells: dict[str, Any], where: str) -> dict[str, Any]:
    """The last turn is the answer if it is the assistant's and no `answer` is given."""
    if "prompt" in cells or not isinstance(turns := cells.get("messages"), list) or not turns:
        return cells
    rest = {name: value for name, value in cells.items() if name != "messages"}
    if "answer" not in rest and isinstance(turns[-1], Mapping) and turns[-1].get("role") == "assistant":
        turns, rest["answer"] = turns[:-1], as_text(turns[-1:], where)
    return rest | {"prompt": as_text(turns, where)}


def _example(cells: dict[str, Any], where: str) -> Example:
    texts: dict[str, Any] = {}
    for name, field in Example.model_fields.items():
        value = cells.get(name)
        if value is None and field.is_required():
            raise Refusal(f"{where} has no `{name}`. It has: {', '.join(key[:40] for key in list(cells)[:30])}.")
        if value is not None and type(value) not in (str, int):
            raise Refusal(f"{where} has a {type(value).__name__} as its `{name}`. Write it as text.")
        texts[name] = None if value is None else str(value).replace("\r\n", "\n").encode(errors="replace").decode()
    return Example.model_construct(None, **texts)
