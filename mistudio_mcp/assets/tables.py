"""Rows from files as people save them."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from mistudio_mcp.errors import Refusal

MAX_FILE_BYTES = 2**29
HEADER_SEARCH_ROWS = 20

csv.field_size_limit(MAX_FILE_BYTES)


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def folded(name: object) -> str:
    return "_".join(re.findall(r"[^\s_-]+", str(name).casefold()))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise Refusal(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, csv.Error, pa.ArrowException) as error:
        raise Refusal(f"{path} cannot be read as {format_of(path)}: {error}") from error


def read_table(text: str, path: Path, is_header: Callable[[list[str]], bool]) -> tuple[list[str], list[list[str]]]:
    """The first row that `is_header` under one of the usual delimiters, and the rows below it.
    Without such a row: the first line's cells, for the caller's message, and no rows."""
    delimiters = "\t,;" if format_of(path) == ".tsv" else ",;\t"
    lines = text.lstrip("\n").split("\n")
    for skipped, line in enumerate(lines[:HEADER_SEARCH_ROWS]):
        for delimiter in delimiters:
            header = next(csv.reader([line], delimiter=delimiter), [])
            if is_header(header) and (not skipped or _starts_table(lines, skipped, delimiter)):
                return header, _cells("\n".join(lines[skipped + 1 :]), delimiter, header, path)
    first = next((line for line in lines if line.strip()), "")
    return [first] if is_header(cells := re.split(r"[,;\t]", first)) else cells if first else [], []


def _starts_table(lines: list[str], number: int, delimiter: str) -> bool:
    """Whether a line below the first is a header under a title, and no row that holds a word such as `text`."""

    def cells(line: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter), [])

    width = len(cells(lines[number]))
    filled_above = sum(bool(cell.strip()) for cell in cells(lines[number - 1]))
    below = next((line for line in lines[number + 1 :] if line.strip()), "")
    return filled_above < width and (len(cells(below)) == width or below.count('"') % 2 == 1)


def _cells(body: str, delimiter: str, header: list[str], path: Path) -> list[list[str]]:
    # A space before a cell is padding only if the header has it too, or if a quote follows it.
    padded = any(name.startswith(" ") for name in header) or f'{delimiter} "' in body
    options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded}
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
    return [(row + [""] * len(header))[: len(header)] for row in rows if row != header]


def decode(path: Path, most_bytes: int) -> str:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise Refusal(f"{path} holds more than {most_bytes >> 20} MiB of text. Use a part of it.")
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    if "\0" in text:
        raise Refusal(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def json_rows(text: str, path: Path) -> Iterator[Any]:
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
