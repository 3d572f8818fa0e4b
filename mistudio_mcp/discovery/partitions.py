"""One side of a capture's split, as the statistics take it."""

import numpy as np
from scipy import sparse

from mistudio_mcp.capture.firings import load_firings, repeated_contexts, usable_tokens
from mistudio_mcp.discovery.counting import Firings, Text
from mistudio_mcp.discovery.mining import Partition
from mistudio_mcp.discovery.scope import Scope


def load_partition(scope: Scope, heldout: bool) -> Partition:
    capture, windows = scope.capture, scope.capture.store.windows
    keep = usable_tokens(capture) & (np.repeat(windows.heldout, np.diff(windows.starts)) == heldout)
    lengths = np.add.reduceat(keep, windows.starts[:-1], dtype=np.int64)
    starts = np.concatenate([[0], np.cumsum(lengths[lengths > 0])])
    repeats = repeated_contexts(windows, np.flatnonzero(lengths))
    text = Text(starts, windows.document[lengths > 0], windows.token_ids[keep], repeats[keep])
    layers = {layer: Firings(_as_units(scope, layer, load_firings(capture, layer, keep))) for layer in capture.layers}
    return Partition(text, layers)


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
