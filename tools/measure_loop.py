"""Runs the core loop at default settings through a stdio client, in a new home, and prints its figures.

python tools/measure_loop.py --model ID --corpus FILE --sae FOLDER --sae FOLDER
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import anyio
import psutil
from rich.console import Console

from mistudio_mcp.demo.client import Session, connect
from mistudio_mcp.demo.loop import readable_folders, register_assets
from mistudio_mcp.schema import Json
from mistudio_mcp.settings import Settings


async def watch_memory(session: Session, peaks: dict[int, int]) -> None:
    """The server's largest resident size during each job, by the job's number."""
    (server,) = psutil.Process().children()
    while True:
        job = len(session.seconds)
        peaks[job] = max(peaks.get(job, 0), server.memory_info().rss)
        await anyio.sleep(0.05)


async def run_loop(session: Session, options: argparse.Namespace) -> Json:
    request = await register_assets(session, options.model, options.corpus, options.sae)
    estimate = (await session.job("estimate", "start_circuit_capture", **request))["estimate"]
    capture = await session.job("capture", "start_circuit_capture", **request, confirm=True)
    run = await session.job("discovery", "run_circuit_discovery", capture_run_id=capture["capture_run_id"])
    attribution = await session.job("attribution", "run_attribution_pass", run_id=run["run_id"])
    validation = await session.job("validation", "validate_circuit_edges", run_id=run["run_id"], ordering="both")
    reproduction = await session.job("reproduction", "reproduce_validation", manifest_id=validation["manifest_id"])
    actual = {
        "events": sum(layer["events"] for layer in capture["layers"]),
        "bytes": (await session.call("list_circuit_captures"))["captures"][0]["bytes"],
        "seconds": session.seconds["capture"],
    }
    return {
        "estimate": {name: {"estimated": estimate[name], "actual": actual[name]} for name in actual},
        "capture": capture,
        "report": run["report"],
        "attribution": attribution,
        "validation": {name: value for name, value in validation.items() if name != "edges"},
        "passed_by_type": {
            kind: sum(edge["passed"] for edge in validation["edges"] if edge["type"] == kind)
            for kind in ("computed", "persistence")
        },
        "reproduction": {"within_tolerance": reproduction["within_tolerance"], "worst": reproduction["deltas"][0]},
    }


async def measure(options: argparse.Namespace, home: Path) -> Json:
    readable = readable_folders([options.model, options.corpus, *options.sae])
    peaks: dict[int, int] = {}
    launched = time.perf_counter()
    async with connect(Settings(home=home), readable, Console(stderr=True)) as session:
        await session.client.list_tools()
        seconds_to_list = time.perf_counter() - launched
        async with anyio.create_task_group() as group:
            group.start_soon(watch_memory, session, peaks)
            figures = await run_loop(session, options)
            group.cancel_scope.cancel()
    stages = {
        name: {"seconds": round(seconds, 1), "peak_gb": round(peaks.get(number, 0) / 1e9, 2)}
        for number, (name, seconds) in enumerate(session.seconds.items())
    }
    return {"seconds_to_list_tools": round(seconds_to_list, 2), "stages": stages, **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--corpus", required=True)
    parser.add_argument("--sae", action="append", required=True)
    parser.add_argument("--home", type=Path, help="A new folder in which to keep the results.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(anyio.run(measure, options, options.home or Path(temporary)), indent=1))


if __name__ == "__main__":
    main()
