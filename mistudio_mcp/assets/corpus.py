"""Reading documents from files as people save them."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mistudio_mcp.assets.schemas import SplitOn
from mistudio_mcp.assets.segments import segment
from mistudio_mcp.errors import Refusal

MAX_FILE_BYTES = 2**29
FORMATS = (".txt", ".md", ".jsonl", ".json", ".csv", ".tsv", ".parquet")
TEXT_COLUMNS = ("text", "content", "document", "passage", "body", "sentence", "messages")
HEADER_SEARCH_ROWS = 20

csv.field_size_limit(MAX_FILE_BYTES)


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _folded(name: object) -> str:
    return "_".join(re.findall(r"[^\s_-]+", str(name).casefold()))


@dataclass
class CorpusReader:
    """Yields one string a row, which is empty where the row has no text."""

    text_column: str | None = None
    split_on: SplitOn = "auto"
    notes: dict[str, None] = field(default_factory=dict)
    """An ordered set of remarks on how the files were read."""

    def read(self, path: Path) -> Iterator[str]:
        try:
            yield from self._read(path)
        except UnicodeDecodeError as error:
            raise Refusal(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
        except (OSError, EOFError, zlib.error, csv.Error, pa.ArrowException) as error:
            raise Refusal(f"{path} cannot be read as {format_of(path)}: {error}") from error

    def _read(self, path: Path) -> Iterator[str]:
        kind = format_of(path)
        if kind == ".parquet":
            with pq.ParquetFile(path) as file:
                column = self._choose_column(file.schema_arrow.names, str(path))
                batches = file.iter_batches(1024, columns=[column])
                yield from self.from_rows((row for batch in batches for row in batch.to_pylist()), str(path))
            return
        text = _decode(path)
        if kind in (".txt", ".md"):
            documents, note = segment(text, self.split_on, markdown=kind == ".md")
            self.notes[note] = None
            yield from documents
        elif kind in (".csv", ".tsv"):
            yield from self._read_table(text, path)
        else:
            yield from self.from_rows(_json_rows(text, path), str(path))

    def from_rows(self, rows: Iterable[Any], origin: str) -> Iterator[str]:
        """For rows that are strings or mappings. The keys of the first rows settle the column."""
        rows = iter(rows)
        first = list(islice(rows, HEADER_SEARCH_ROWS))
        names = list(dict.fromkeys(name for row in first if isinstance(row, Mapping) for name in row))
        column = None
        for number, row in enumerate(chain(first, rows), start=1):
            if row and isinstance(row, Mapping):
                column = column or _folded(self._choose_column(names or list(row), origin))
                row = next((value for name, value in row.items() if _folded(name) == column), None)
            yield _as_text(row, f"Row {number} of {origin}")

    def _known_column(self, names: list[str]) -> str | None:
        wanted = [self.text_column] if self.text_column else TEXT_COLUMNS
        return next((name for want in wanted for name in names if _folded(name) == _folded(want)), None)

    def _choose_column(self, names: list[str], origin: str) -> str:
        column = self._known_column(names)
        if column is None and len(names) == 1 and not self.text_column:
            column = names[0]
        if column is None:
            raise self._no_column(origin, names)
        self.notes[f"The text was taken from `{_folded(column)}`."] = None
        return column

    def _no_column(self, origin: object, names: list[str]) -> Refusal:
        return Refusal(
            f"{origin} has no column `{self.text_column or 'text'}`. It has: "
            f"{', '.join(name[:40] for name in names[:30])}. Pass the one with the text as `text_column`."
        )

    def _read_table(self, text: str, path: Path) -> Iterator[str]:
        """The header is the first row that names the text column under one of the usual delimiters."""
        delimiters = "\t,;" if format_of(path) == ".tsv" else ",;\t"
        lines = text.lstrip("\n").split("\n")
        for skipped, line in enumerate(lines[:HEADER_SEARCH_ROWS]):
            for delimiter in delimiters:
                header = next(csv.reader([line], delimiter=delimiter), [])
                if self._known_column(header) and (not skipped or _starts_table(lines, skipped, delimiter)):
                    column = header.index(self._choose_column(header, str(path)))
                    yield from _cells("\n".join(lines[skipped + 1 :]), delimiter, header, column, path)
                    return
        if first := next((line for line in lines if line.strip()), None):
            raise self._no_column(path, re.split(r"[,;\t]", first))


def _starts_table(lines: list[str], number: int, delimiter: str) -> bool:
    """Whether a line below the first is a header under a title, and no row that holds a word such as `text`."""

    def cells(line: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter), [])

    width = len(cells(lines[number]))
    filled_above = sum(bool(cell.strip()) for cell in cells(lines[number - 1]))
    below = next((line for line in lines[number + 1 :] if line.strip()), "")
    return filled_above < width and (len(cells(below)) == width or below.count('"') % 2 == 1)


def _cells(body: str, delimiter: str, header: list[str], column: int, path: Path) -> list[str]:
    options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
    try:
        rows = list(csv.reader(io.StringIO(body), strict=True, **options))
    except csv.Error as error:
        if delimiter != "\t":
            raise csv.Error(f"{error}. A quote inside a quoted cell must be doubled.") from error
        # Many programs write tab-separated text without quoting, and a quote is then just a character.
        rows = list(csv.reader(io.StringIO(body), quoting=csv.QUOTE_NONE, **options))
    for number, row in enumerate(rows, start=1):
        if any(cell.strip() for cell in row[len(header) :]):
            raise Refusal(
                f"Row {number} below the header of {path} has {len(row)} cells, and the header "
                f"{len(header)}. Put text that contains {delimiter!r} in double quotes."
            )
    return [row[column] if column < len(row) else "" for row in rows if row != header]


def _decode(path: Path) -> str:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise Refusal(f"{path} holds more than {MAX_FILE_BYTES >> 20} MiB of text. Register a part of it.")
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    if "\0" in text:
        raise Refusal(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def _json_rows(text: str, path: Path) -> Iterator[Any]:
    """Reads JSON and JSON Lines alike, since their extensions are often mixed up."""
    decoder, start = json.JSONDecoder(), re.compile(r"\S")
    position, first = 0, True
    while match := start.search(text, position):
        try:
            value, position = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            raise Refusal(f"{path} is not valid JSON at line {error.lineno}: {error.msg}.") from error
        whole_file, first = first and not start.search(text, position), False
        if whole_file and isinstance(value, dict) and not any(isinstance(v, str) for v in value.values()):
            lists = [rows for name, rows in value.items() if isinstance(rows, list) and name != "messages"]
            value = lists[0] if len(lists) == 1 else value
        yield from value if whole_file and isinstance(value, list) else [value]


def _as_text(value: object, where: str) -> str:
    if isinstance(value, str):
        return value
    if value is None or value in ({}, []):
        return ""
    if isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value):
        parts = (_as_text(turn.get("content", turn.get("text")), where) for turn in value)
        return "\n\n".join(part for part in parts if part)
    raise Refusal(f"{where} holds {json.dumps(value, default=str)[:60]}, not text. Pass another `text_column`.")
