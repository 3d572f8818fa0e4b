"""Schemas as every client can read them, and arguments as clients really send them."""

import json
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

from pydantic_core import to_json

from mistudio_mcp.schema import Json

_UNINFORMATIVE = [
    ("minLength", 1),
    ("minItems", 1),
    *(("maxLength", length) for length in (100, 1000, 2000, 8000, 10_000, 100_000)),
    ("minimum", -1e9),
    ("maximum", 1e9),
    ("exclusiveMaximum", 2**31),
    ("exclusiveMaximum", 2**63),
]
"""What no sensible call runs into. It is still enforced."""
_JSON_TYPES = {list: "array", dict: "object", int: "number", float: "number", bool: "boolean"}


def listed(schema: Json) -> Json:
    """Without references, titles or null branches. Some clients send as a string whatever has no plain `type`, and
    every character here is paid for in each conversation."""
    plain: Json = _plain(schema, schema.get("$defs", {}))
    return plain | {"additionalProperties": False}


def _branches(node: Json, definitions: Json) -> list[Json]:
    """The forms other than null that a value may take."""
    if "$ref" in node:
        return _branches(definitions[node["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in node:
        return [branch for option in node["anyOf"] for branch in _branches(option, definitions)]
    return [] if node.get("type") == "null" else [node]


def _plain(node: Any, definitions: Json) -> Any:
    if not isinstance(node, dict):
        return node
    branches = _branches(node, definitions)
    node = {key: value for key, value in node.items() if key not in ("$ref", "anyOf", "$defs")}
    node = branches[0] | node if len(branches) == 1 else node | {"anyOf": branches}
    if "prefixItems" in node:
        options = (branch for item in node.pop("prefixItems") for branch in _branches(item, definitions))
        node["items"] = {"anyOf": list({to_json(option): option for option in options}.values())}
    if node.get("minimum") == 0 and node.get("exclusiveMaximum") in (2**31, 2**63):  # An index or a seed.
        del node["minimum"]
    plain = {
        key: value
        for key, value in node.items()
        if key not in ("title", "pattern", "$defs", "additionalProperties")
        and value is not None
        and (key, value) not in _UNINFORMATIVE
    }
    if "properties" in plain:
        plain["properties"] = {
            name: _plain(own, definitions) for name, own in plain["properties"].items() if "unlisted" not in own
        }
    if "anyOf" in plain:
        plain["anyOf"] = [_plain(branch, definitions) for branch in plain["anyOf"]]
    if "items" in plain:
        plain["items"] = _plain(plain["items"], definitions)
    return _for_gemini(plain)


def _for_gemini(node: Json) -> Json:
    """Its subset of JSON Schema has no exclusive bounds, no `const`, and enums of strings alone."""
    step = int(node.get("type") == "integer")
    if "exclusiveMinimum" in node:
        node["minimum"] = node.pop("exclusiveMinimum") + step
    if "exclusiveMaximum" in node:
        node["maximum"] = node.pop("exclusiveMaximum") - step
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "enum" in node and node["type"] != "string":
        values = node.pop("enum")
        node |= {"minimum": min(values), "maximum": max(values)}
    return node


def as_meant(value: Any, node: Json, definitions: Json) -> Any:
    """Reads what arrived as a JSON string, and 24.0 as 24. Where text is allowed, text stays text."""
    forms = {branch.get("type"): branch for branch in _branches(node, definitions)}
    if isinstance(value, str) and forms.keys().isdisjoint(("string", None)):
        with suppress(ValueError, RecursionError):
            decoded = json.loads(value)
            kinds = {"number" if kind == "integer" else kind for kind in forms}
            value = decoded if _JSON_TYPES.get(type(decoded)) in kinds else value
    if isinstance(value, float) and value.is_integer() and "integer" in forms:
        return int(value)
    if isinstance(value, list) and (array := forms.get("array")):
        places = chain(array.get("prefixItems", []), repeat(array.get("items", {})))
        return [as_meant(item, place, definitions) for item, place in zip(value, places, strict=False)]
    if isinstance(value, dict) and (fields := forms.get("object", {}).get("properties")):
        return {name: as_meant(item, fields.get(name, {}), definitions) for name, item in value.items()}
    return value
