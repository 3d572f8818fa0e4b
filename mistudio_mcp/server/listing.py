"""The list of tools, as `python -m tools.tool_reference` wrote it. Deriving the schemas takes seconds."""

import json
from collections.abc import Set
from pathlib import Path

from mcp import types

from mistudio_mcp.settings import Category

PATH = Path(__file__).with_name("listing.jsonl")


def listed_tools(categories: Set[Category]) -> dict[str, types.Tool]:
    rows = map(json.loads, PATH.read_bytes().splitlines())
    return {row["name"]: types.Tool(**row) for row in rows if {"core", *categories}.intersection(row.pop("categories"))}
