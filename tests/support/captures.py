"""A capture as it is listed and stored."""

from pathlib import Path

import pyarrow.parquet as pq


def capture_of(agent, capture_id):
    return next(capture for capture in agent.call("list_circuit_captures")["captures"] if capture["id"] == capture_id)


def tables(capture):
    root = Path(capture["path"])
    return {path.relative_to(root): pq.ParquetFile(path).read() for path in root.rglob("*.parquet")}
