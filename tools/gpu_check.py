"""Runs the GPU tests and the benchmark on random weights, with no network, and writes what they print to a file.

python -m tools.gpu_check FILE [options of the benchmark]

Whatever has not ended after 9.5 minutes is stopped, and the file says so.
"""

import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch

SECONDS = 570
BENCH = ["-m", "tools.bench", "--documents", "1000", "--edges", "1000", "--sizes", "1", "--only"]
STEPS = {
    "GPU tests": ["-m", "pytest", "-m", "gpu", "tests/engine/test_gpu.py", "-p", "no:cacheprovider"],
    "Stages": [*BENCH, "stages", "genetics", "trace", *sys.argv[2:]],
    "Tools": [*BENCH, "tools", *sys.argv[2:]],
}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    deadline, path, failed = time.monotonic() + SECONDS, Path(sys.argv[1]), []
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No CUDA device"
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "transformers", "transformer-lens", "sae-lens")
    )
    path.write_text(f"# {card}\n\nPython {platform.python_version()}, {versions}, {os.cpu_count()} cores.\n")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with path.open("a", buffering=1) as file:
        for title, arguments in STEPS.items():
            print(f"\n## {title}\n", file=file)
            started = time.monotonic()
            try:
                command = [sys.executable, *arguments]
                code = subprocess.call(command, stdout=file, env=environment, timeout=max(0, deadline - started))
                ending = f"Failed with status {code}" if code else "Done"
            except subprocess.TimeoutExpired:
                ending = "Stopped"
            print(f"\n{ending} after {time.monotonic() - started:.0f} s.", file=file)
            failed += [title] * (ending != "Done")
    raise SystemExit(f"{', '.join(failed)} did not pass. See {path}." if failed else 0)


main()
