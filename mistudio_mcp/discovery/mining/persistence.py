"""The share of a downstream activation that the skip connection alone would deliver, estimated from weights."""

import numpy as np

from mistudio_mcp.assets.dictionaries.registered import directions
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.discovery.mining.counting import row_dot_products
from mistudio_mcp.discovery.mining.significance import Table
from mistudio_mcp.discovery.scope import Numbering
from mistudio_mcp.graph.nodes import Dictionary
from mistudio_mcp.schema import Array


def skip_shares(numbering: Numbering, table: Table) -> Array:
    """A cluster's share is the mean over its features upstream, by firings, and their maximum downstream."""
    capture, shares = numbering.capture, np.zeros(len(table["up"]), np.float32)
    for first, second in capture.pairs:
        saes = capture.saes[first], capture.saes[second]
        if not saes[0].site.carries_into(saes[1].site):
            continue
        rows = np.flatnonzero((table["up_sae"] == first) & (table["down_sae"] == second))
        up, down = table["up"][rows], table["down"][rows]
        n_up, n_down = (capture.captured[sae].n_features for sae in saes)
        plain = (up < n_up) & (down < n_down)
        shares[rows[plain]] = _between_features(capture, saes, up[plain], down[plain])
        if plain.all():
            continue
        sources, targets = _features(numbering, first, up[~plain]), _features(numbering, second, down[~plain])
        best = np.full(sources.shape, -np.inf)
        pair, source, target = np.nonzero((sources >= 0)[:, :, None] & (targets >= 0)[:, None, :])
        between = _between_features(capture, saes, sources[pair, source], targets[pair, target])
        np.maximum.at(best, (pair, source), between)
        weights = capture.statistic(saes[0], "events")[sources] * (sources >= 0)
        shares[rows[~plain]] = np.average(np.where(sources >= 0, best, 0), axis=1, weights=weights)
    return shares


def _features(numbering: Numbering, sae_number: int, numbers: Array) -> Array:
    """One row of features a unit, padded with -1."""
    distinct, rows = np.unique(numbers, return_inverse=True)
    units = [numbering.unit(sae_number, int(number)).indices for number in distinct]
    width = max(map(len, units))
    return np.array([[*features, *[-1] * (width - len(features))] for features in units])[rows]


def _between_features(capture: CaptureView, saes: tuple[Dictionary, Dictionary], up: Array, down: Array) -> Array:
    decoder = directions(capture.workspace, capture.registered(saes[0]), "decoder")
    encoder = directions(capture.workspace, capture.registered(saes[1]), "encoder")
    (ups, up_rows), (downs, down_rows) = (np.unique(features, return_inverse=True) for features in (up, down))
    slopes = row_dot_products(decoder[ups].astype(np.float32), encoder[downs].astype(np.float32), up_rows, down_rows)
    written, read = _mean_activations(capture, saes[0])[up], _mean_activations(capture, saes[1])[down]
    shares: Array = np.divide(slopes * written, read, out=np.zeros(len(read)), where=read > 0)
    return shares


def _mean_activations(capture: CaptureView, sae: Dictionary) -> Array:
    """In model units."""
    means: Array = capture.statistic(sae, "sum") / np.maximum(1, capture.statistic(sae, "events"))
    return means * capture.captured[sae].mean_scale
