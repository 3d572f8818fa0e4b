"""Which files of a source are its corpus."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mistudio_mcp.assets.corpora.reader import FORMATS
from mistudio_mcp.assets.tables import COMPRESSIONS, MAX_FILE_BYTES, format_of
from mistudio_mcp.errors import Refusal
from mistudio_mcp.store.workspace import Workspace

MAX_FILES = 100_000
NAMED_IN_A_REFUSAL = 20

_CARDS = ("readme", "license", "licence", "citation", "dataset_card", "dataset_info", "dataset_infos")


@dataclass
class CorpusFiles:
    read: list[Path] = field(default_factory=list)
    """Empty for inline texts and for a hub dataset."""
    skipped: list[str] = field(default_factory=list)
    """Each with the reason."""


def find_files(workspace: Workspace, source: str | None) -> CorpusFiles:
    if source is None:
        return CorpusFiles()
    location = workspace.locate(source)
    if location is None:
        if "/" not in source or format_of(Path(source)) in FORMATS:
            raise workspace.not_found(source)
        return CorpusFiles()
    files = _in_folder(workspace, location) if location.is_dir() else CorpusFiles([location])
    if not files.read or format_of(files.read[0]) not in FORMATS or not files.read[0].is_file():
        skipped = f" It has: {', '.join(files.skipped[:NAMED_IN_A_REFUSAL])}." if files.skipped else ""
        raise Refusal(
            f"{location} has no file that can be read.{skipped} The formats are {', '.join(FORMATS)}, plain or "
            f"packed as {', '.join(COMPRESSIONS)}."
        )
    for path in files.read:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Refusal(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB. Register a part of it.")
    return files


def _in_folder(workspace: Workspace, folder: Path) -> CorpusFiles:
    readable, reasons = [], {}
    for path in _walk(folder):
        if format_of(path) not in FORMATS:
            reasons[path] = "a linked folder" if path.is_dir() else "another format"
        elif workspace.confine(path).is_file():
            readable.append(path)
        else:
            reasons[path] = "not a file"
        if len(readable) > MAX_FILES:
            raise Refusal(f"{folder} has more than {MAX_FILES:,} files. Register one of its subfolders.")
    cards = {path for path in readable if path.name.lower().partition(".")[0] in _CARDS}
    reasons |= dict.fromkeys(cards, "about the dataset")
    skipped = [f"{path.relative_to(folder).as_posix()} ({reason})" for path, reason in sorted(reasons.items())]
    skipped = [name.encode(errors="replace").decode() for name in skipped]
    return CorpusFiles([path for path in readable if path not in cards], skipped)


def _walk(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        links = [name for name in folders if Path(root, name).is_symlink()]
        yield from (Path(root, name) for name in sorted([*names, *links]) if not name.startswith("."))
