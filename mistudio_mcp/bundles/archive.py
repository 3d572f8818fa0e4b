"""Reading a bundle's zip, which may come from anyone. Only the files that its header lists are read, by hash."""

import hashlib
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile, ZipFile

from pydantic_core import from_json

from mistudio_mcp.bundles.header import FILE, FORMAT_VERSION, KIND, WEIGHTS, Header
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.interchange import parse

MOST_FILES = 20_000
MOST_BYTES, MOST_BYTES_OF_A_DOCUMENT, MOST_BYTES_OF_THE_HEADER = 2**37, 2**29, 2**25
MOST_EXPANSION, ANY_EXPANSION_UP_TO = 100, 2**26
CHUNK = 2**22

_LISTED = re.compile(r"(\w+/\w+/)?\w+(\.\w+)?", re.ASCII)


def require_within_limits(sizes: dict[str, int], packed: int) -> None:
    total = sum(sizes.values())
    document = max((size for name, size in sizes.items() if not name.endswith(WEIGHTS)), default=0)
    if len(sizes) > MOST_FILES or total > MOST_BYTES or document > MOST_BYTES_OF_A_DOCUMENT:
        raise Refusal(
            f"The bundle is too large: {len(sizes):,} files and {total >> 20:,} MiB. The most is {MOST_FILES:,} files "
            f"and {MOST_BYTES >> 30} GiB, and {MOST_BYTES_OF_A_DOCUMENT >> 20} MiB for a file other than weights."
        )
    if total > max(ANY_EXPANSION_UP_TO, MOST_EXPANSION * packed):
        raise Refusal(
            f"The bundle is too large for its archive: it would unpack to {total // packed:,} times its size."
        )


class Archive:
    def __init__(self, packed: ZipFile, size: int) -> None:
        self._zip, names = packed, packed.namelist()
        require_within_limits({entry.filename: entry.file_size for entry in packed.infolist()}, size)
        if leaving := next((n for n in names if (path := PureWindowsPath(n)).anchor or ".." in path.parts), None):
            raise Refusal(f"The bundle has a path that leaves its folder, {leaving[:100]!r}.")
        if len(set(names)) < len(names):
            raise Refusal("The bundle holds two files of one name. Export it again.")
        # One that was unpacked and packed again has gained a folder around it.
        headers = [name for name in names if re.fullmatch(rf"([^/]+/)?{re.escape(FILE)}", name)]
        if len(headers) != 1:
            raise Refusal(f"This zip is no bundle: it needs one {FILE}. export_circuit_definition writes such a zip.")
        self._root = headers[0].removesuffix(FILE)
        self.header = self._read_header(headers[0])
        present = set(names)
        for name in self.header.files:
            if not _LISTED.fullmatch(name):
                raise Refusal(f"The bundle lists a path that leaves its folder or is not allowed, {name[:100]!r}.")
            if self._root + name not in present:
                raise Refusal(f"The bundle is damaged: {name} is missing.")

    def _read_header(self, name: str) -> Header:
        if self._zip.getinfo(name).file_size > MOST_BYTES_OF_THE_HEADER:
            raise Refusal(f"The bundle is too large: its {FILE} may have {MOST_BYTES_OF_THE_HEADER >> 20} MiB.")
        try:
            document = dict(from_json(b"".join(self._chunks(name)), allow_inf_nan=False))
        except (ValueError, TypeError) as error:
            raise Refusal(f"The bundle is damaged: its {FILE} is not a JSON object.") from error
        if document.get("kind") != KIND:
            raise Refusal(f"This zip is no bundle: its {FILE} is not of the kind {KIND}.")
        if isinstance(version := document.get("format_version"), int) and version > FORMAT_VERSION:
            raise Refusal(f"The bundle has format {version}, from a newer mistudio-mcp. Upgrade to open it.")
        return parse(Header, document, lead=f"The bundle's {FILE} is not valid.")

    def _chunks(self, entry: str) -> Iterator[bytes]:
        with _failures_as_damage(entry), self._zip.open(entry) as file:
            yield from iter(lambda: file.read(CHUNK), b"")

    def _checked(self, name: str) -> Iterator[bytes]:
        seen = hashlib.sha256()
        for chunk in self._chunks(self._root + name):
            seen.update(chunk)
            yield chunk
        if seen.hexdigest() != self.header.files[name]:
            raise Refusal(f"{name} was altered after the bundle was written: it does not have its recorded SHA-256.")

    def check(self, with_weights: bool) -> None:
        for name in self.header.files:
            if with_weights or not name.endswith(WEIGHTS):
                for _ in self._checked(name):
                    pass

    def size_of(self, name: str) -> int:
        return self._zip.getinfo(self._root + name).file_size

    def unpack(self, folder: str, into: Path) -> Path:
        into.mkdir(parents=True, exist_ok=True)
        for name in (name for name in self.header.files if name.startswith(f"{folder}/")):
            with (into / name.rpartition("/")[2]).open("wb") as file:
                file.writelines(self._checked(name))
        return into


@contextmanager
def _failures_as_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OSError) as error:
        raise Refusal(f"The bundle is damaged or was altered: {name} cannot be read ({error}).") from error


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    size = path.stat().st_size
    with _failures_as_damage(path.name):
        packed = ZipFile(path)
    with packed:
        yield Archive(packed, size)
