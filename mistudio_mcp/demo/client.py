"""A client of a server that runs as a subprocess, with a progress bar for each job."""

import os
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.shared.dispatcher import ProgressFnT
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json
from mistudio_mcp.settings import Settings

_PASSED_ON = ("home", "device", "cache_gb", "judge_endpoint", "judge_model", "judge_timeout")


class Session:
    def __init__(self, client: Client, console: Console) -> None:
        self.client = client
        self.console = console
        self.seconds: dict[str, float] = {}
        """How long each job took, by its label."""

    async def call(self, tool: str, on_progress: ProgressFnT | None = None, /, **arguments: Any) -> Json:
        reply = await self.client.call_tool(tool, arguments, progress_callback=on_progress)
        if reply.is_error:
            raise Refusal(" ".join(part.text for part in reply.content if isinstance(part, types.TextContent)))
        result: Json = reply.structured_content
        return result

    async def job(self, label: str, tool: str, /, **arguments: Any) -> Json:
        """Starts a job, follows it to its end, and returns its result."""
        columns = (
            TextColumn("{task.description:<22}", markup=False),
            BarColumn(24),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[message]}", style="dim", markup=False),
        )
        started = time.perf_counter()
        with Progress(*columns, console=self.console, refresh_per_second=2) as bars:
            bar = bars.add_task(label, total=1, message="")

            async def show(progress: float, total: float | None, message: str | None) -> None:
                bars.update(bar, completed=progress, message=message or "")

            task = await self.call(tool, show, **arguments)
            while task["status"] in ("queued", "running"):
                task = await self.call("get_task_status", show, task_id=task["task_id"])
            if task["status"] != "completed":
                raise Refusal(f"{tool} {task['status']}: {task['error'] or task['message']}")
            bars.update(bar, completed=1, message="")
        self.seconds[label] = time.perf_counter() - started
        result: Json = task["result"]
        return result


@asynccontextmanager
async def connect(settings: Settings, readable: Sequence[Path], console: Console) -> AsyncIterator[Session]:
    """The server's own output goes to demo.log in the home."""
    environment = {
        **os.environ,  # The SDK passes on almost nothing unless asked, and the hub's settings are needed.
        **{
            f"MISTUDIO_{name.upper()}": str(value)
            for name in _PASSED_ON
            if (value := getattr(settings, name)) is not None
        },
        "MISTUDIO_CATEGORIES": "circuits,genetics",
        "MISTUDIO_ALLOW_DIRS": os.pathsep.join(map(str, [*readable, *(settings.allow_dirs or [])])),
    }
    server = StdioServerParameters(command=sys.executable, args=["-m", "mistudio_mcp"], env=environment)
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    refusal = None
    with (settings.home / "demo.log").open("w", encoding="utf-8") as log:
        async with Client(stdio_client(server, errlog=log)) as client:
            try:
                yield Session(client, console)
            except Refusal as error:  # Raised outside, or the SDK's task groups would wrap it.
                refusal = error
    if refusal:
        raise refusal
