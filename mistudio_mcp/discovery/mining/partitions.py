"""One side of a capture's split, as the statistics take it."""

from operator import attrgetter

import numpy as np
from scipy import sparse

from mistudio_mcp.capture.firings import load_firings, repeated_contexts, usable_tokens
from mistudio_mcp.capture.links import load_links
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.discovery.mining.counting import Array, Firings, Text, on_all_cores
from mistudio_mcp.discovery.mining.mediation import NAMED_HEADS, mediators
from mistudio_mcp.discovery.mining.significance import Partition, Table, pairs_by_layers
from mistudio_mcp.discovery.schemas import Positions
from mistudio_mcp.discovery.scope import Scope


def load_partition(scope: Scope, heldout: bool, positions: Positions = "same") -> Partition:
    capture, windows = scope.capture, scope.capture.store.windows
    keep = _tokens_of(capture, heldout)
    lengths = np.add.reduceat(keep, windows.starts[:-1], dtype=np.int64)
    starts = np.concatenate([[0], np.cumsum(lengths[lengths > 0])])
    repeats = repeated_contexts(windows, np.flatnonzero(lengths))
    text = Text(starts, windows.document[lengths > 0], windows.token_ids[keep], repeats[keep])
    units = (_as_units(scope, layer, load_firings(capture, layer, keep)) for layer in capture.layers)
    layers = dict(zip(capture.layers, on_all_cores(Firings, units), strict=True))
    if positions == "same":
        return Partition(text, layers)
    links = load_links(capture, keep)
    return Partition(text, layers, lambda up, down: attrgetter("key", "query")(links.between(up, down)))


def _tokens_of(capture: CaptureView, heldout: bool) -> Array:
    windows = capture.store.windows
    return np.asarray(usable_tokens(capture) & (np.repeat(windows.heldout, np.diff(windows.starts)) == heldout))


def mediation_columns(capture: CaptureView, discovery: Partition, table: Table) -> Table:
    links, n = load_links(capture, _tokens_of(capture, heldout=False)), len(table["up"])
    heads, distances = np.empty((n, NAMED_HEADS), np.int32), np.empty(n, np.int32)
    for rows, (up, down), pairs in pairs_by_layers(discovery.layers, table):
        own = vars(links.between(up, down))
        heads[rows], distances[rows] = mediators(discovery.layers[up], discovery.layers[down], pairs, **own)
    return {"distance": distances, **{f"head_{rank}": heads[:, rank].copy() for rank in range(NAMED_HEADS)}}


def _as_units(scope: Scope, layer: int, firings: sparse.csr_array) -> sparse.csr_array:
    """A cluster fires wherever any of its features does."""
    clusters, n_features = scope.numbering.cluster_units(layer), firings.shape[1]
    if not clusters:
        return firings
    links = [(feature, feature) for feature in set(range(n_features)) - scope.absorbed(layer)]
    links += [(feature, n_features + n) for n, unit in enumerate(clusters) for feature in unit.features]
    features, units = np.array(links, np.int32).T
    shape = (n_features, scope.numbering.size(layer))
    return firings @ sparse.csr_array((np.ones(len(links), bool), (features, units)), shape=shape)
