"""Manifests: immutable JSON files that hold all that is needed to repeat a measurement."""

import json
from pathlib import Path

from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json
from mistudio_mcp.store.files import atomically, content_hash
from mistudio_mcp.store.records import ManifestRecord, now
from mistudio_mcp.store.workspace import Workspace

FORMAT_VERSION = 1
_FILE = "manifest.json"


def write_manifest(folder: Path, manifest_id: str, kind: str, payload: Json) -> str:
    """Returns the hash of the file."""
    document = {
        "format_version": FORMAT_VERSION,
        "id": manifest_id,
        "kind": kind,
        "created_at": now(),
        "payload": payload,
    }
    with atomically(folder / _FILE) as partial:
        partial.write_text(json.dumps(document, allow_nan=False), encoding="utf-8")
    return content_hash(folder / _FILE)


def manifest_path(workspace: Workspace, record: ManifestRecord) -> Path:
    return workspace.folder(record) / _FILE


def read_payload(workspace: Workspace, record: ManifestRecord) -> Json:
    path = manifest_path(workspace, record)
    if not path.is_file() or content_hash(path) != record.sha256:
        raise Refusal(
            f"{path} is missing or was changed after it was written, so it is no longer evidence. "
            "Restore it from a backup, or measure again with a new seed."
        )
    payload: Json = json.loads(path.read_text(encoding="utf-8"))["payload"]
    return payload
