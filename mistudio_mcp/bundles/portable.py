"""Copies of stored files that name no folder and no host of this machine."""

import json
import re
from pathlib import Path
from typing import Any

from mistudio_mcp.bundles.header import HUB_NAME
from mistudio_mcp.features.interchange import folder_hint
from mistudio_mcp.schema import Json
from mistudio_mcp.steering.request import WITHHELD
from mistudio_mcp.store.manifests import StoredManifest

_MAY_BE_PATHS = ("source", "model", "judge_model", "model_name")
_ENDPOINTS = ("endpoint", "judge_endpoint")
_AT_AN_ENDPOINT = ("model", "judge_model")
"""Such a name may have any form."""
_KEPT_METADATA = ("hook_name", "hook_name_out", "context_size", "prepend_bos", "neuronpedia_id", "model_name")


def portable(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        served = _AT_AN_ENDPOINT if any(map(value.get, _ENDPOINTS)) else ()
        return {
            name: item if name in served and not str(item).startswith(("/", "~")) else portable(item, name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [portable(item) for item in value]
    if isinstance(value, str) and key in _ENDPOINTS:
        return WITHHELD
    is_path = isinstance(value, str) and key in _MAY_BE_PATHS and not re.fullmatch(rf"(folder:.*|{HUB_NAME})", value)
    return folder_hint(value) if is_path else value


def portable_manifest(manifest: StoredManifest) -> bytes:
    """The very bytes, if there is nothing to take out."""
    content = manifest.path.read_bytes()
    document = json.loads(content)
    cleaned = {name: portable(document["payload"][name]) for name in ("config", "provenance", "summary")}
    if all(document["payload"][name] == section for name, section in cleaned.items()):
        return content
    return json.dumps(document | {"payload": document["payload"] | cleaned}, allow_nan=False).encode()


def portable_configuration(path: Path) -> bytes:
    """Of a dictionary. Whoever trained it may have left any path in its metadata."""
    config: Json = json.loads(path.read_bytes())
    kept = {key: value for key, value in config["metadata"].items() if key in _KEPT_METADATA or "version" in key}
    return json.dumps(config | {"device": "cpu", "metadata": portable(kept)}, indent=1).encode()
