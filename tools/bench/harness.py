"""Running jobs in this process, and measuring their time and memory."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio
import psutil

from mistudio_mcp import registry
from mistudio_mcp.jobs.executor import Executor
from mistudio_mcp.schema import Json
from mistudio_mcp.server.tool import Call
from mistudio_mcp.server.tools import TOOLS
from mistudio_mcp.server.waiting import without_waiting
from mistudio_mcp.store.manifests import StoredManifest
from mistudio_mcp.store.records import ManifestRecord
from mistudio_mcp.store.workspace import Workspace


@dataclass
class Cost:
    seconds: float = 0
    peak_gb: float = 0
    """The whole process's resident size."""


@contextmanager
def measured() -> Iterator[Cost]:
    cost, done, process = Cost(), threading.Event(), psutil.Process()

    def watch() -> None:
        while not done.wait(0.02):
            cost.peak_gb = max(cost.peak_gb, process.memory_info().rss / 1e9)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    try:
        yield cost
    finally:
        cost.seconds = time.perf_counter() - started
        done.set()


class Bench:
    def __init__(self, home: Path, readable: list[Path], device: str) -> None:
        self.workspace = Workspace(home, readable)
        self.executor = Executor(self.workspace, device)
        self.costs: dict[str, Cost] = {}

    def call(self, tool: str, **arguments: object) -> Json:
        """For a tool that answers at once."""
        found = next(t for t in TOOLS if t.name == tool)
        result = anyio.run(found.handler, Call(self.executor, lambda *_: anyio.sleep(0)), found.parse(arguments))
        return result.model_dump(mode="json")

    def job(self, tool: str, **arguments: object) -> Json:
        parsed = without_waiting(next(t for t in TOOLS if t.name == tool).parse(arguments))
        with measured() as self.costs[tool]:
            task = registry.submit(self.executor, tool, parsed)
            while task.active:
                time.sleep(0.05)
                task = self.executor.tasks.get(task.id)
        if task.result is None:
            raise SystemExit(f"{tool} {task.status}: {task.error}")
        return task.result

    def manifest(self, result: Json) -> Json:
        return StoredManifest(
            self.workspace, self.workspace.catalog.get(ManifestRecord, result["manifest_id"])
        ).sections()
