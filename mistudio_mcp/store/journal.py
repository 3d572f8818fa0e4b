"""Finished parts of a long measurement, kept until its job completes so that the same call can go on after a kill."""

import secrets
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mistudio_mcp.schema import Array
from mistudio_mcp.store.files import atomically

KEPT_SECONDS = 14 * 24 * 3600


class Journal:
    def __init__(self, journals: Path, key: str) -> None:
        """`key` must change with all that the parts depend on. Journals that nobody has gone on with are removed."""
        self._folder = journals / key
        for other in journals.glob("*"):
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > KEPT_SECONDS:
                    shutil.rmtree(other)
        self.parts: dict[str, Array] = {}
        for path in self._folder.glob("*.parquet"):
            with suppress(OSError, pa.ArrowInvalid):  # Then those parts are measured again.
                names, values = pq.read_table(path, page_checksum_verification=True).columns
                self.parts.update(zip(names.to_pylist(), values.to_numpy(), strict=True))

    def add(self, parts: Mapping[str, Array]) -> None:
        self.parts |= parts
        with atomically(self._folder / f"{secrets.token_hex(8)}.parquet") as partial:
            pq.write_table(
                pa.table({"name": list(parts), "values": list(parts.values())}), partial, write_page_checksum=True
            )

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
