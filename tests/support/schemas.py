"""Checks against the published JSON Schemas of other projects' formats, where a copy is at hand."""

import json
import os
from pathlib import Path

import jsonschema
import pytest

FOLDER = Path(os.environ.get("FORMAT_SCHEMAS", Path(__file__).parents[3] / "shared" / "formats"))


def conforms(document, name):
    path = FOLDER / f"{name}.json"
    if not path.exists():
        pytest.skip(f"Set FORMAT_SCHEMAS to a folder with {path.name}.")
    jsonschema.validate(document, json.loads(path.read_text()), format_checker=jsonschema.FormatChecker())
