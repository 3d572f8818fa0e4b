"""How well an SAE reconstructs, from sums that add over batches and shards."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mistudio_mcp.schema import Json
from mistudio_mcp.store.records import CapturedSae


def add_sums(parts: Sequence[Json]) -> Json:
    return {name: np.sum([part[name] for part in parts], axis=0).tolist() for name in parts[0]}


def with_quality(layer: CapturedSae, sums: Json) -> CapturedSae:
    n = max(1, sums["tokens"])
    variance = sums["squared_norm"] - float(np.square(sums["residual"]).sum()) / n
    varies = variance > 1e-9 * sums["squared_norm"]
    measured: dict[str, Any] = {
        "events": sums["events"],
        "l0": sums["active"] / n,
        "variance_explained": 1 - sums["squared_error"] / variance if varies else None,
        "mean_scale": sums["scale"] / n,
    }
    return layer.model_copy(update=measured)
