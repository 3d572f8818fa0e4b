"""One side of a capture's split, as the statistics take it."""

from itertools import combinations
from operator import attrgetter

import numpy as np
from scipy import sparse

from mistudio_mcp.capture.firings import load_firings, repeated_contexts, usable_tokens
from mistudio_mcp.capture.links import Links, load_links
from mistudio_mcp.capture.matrix import Firings
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.discovery.mining.counting import Text, on_all_cores
from mistudio_mcp.discovery.mining.mediation import mediators
from mistudio_mcp.discovery.mining.significance import Partition, Table, pairs_by_saes
from mistudio_mcp.discovery.scope import Scope
from mistudio_mcp.graph.claims import NAMED_HEADS, Positions
from mistudio_mcp.graph.nodes import Dictionary
from mistudio_mcp.schema import Array


def load_partition(scope: Scope, heldout: bool, positions: Positions = "same") -> Partition:
    capture, windows = scope.capture, scope.capture.store.windows
    keep = _tokens_of(capture, heldout)
    lengths = np.add.reduceat(keep, windows.starts[:-1], dtype=np.int64)
    starts = np.concatenate([[0], np.cumsum(lengths[lengths > 0])])
    repeats = repeated_contexts(windows, np.flatnonzero(lengths))
    text = Text(starts, windows.document[lengths > 0], windows.token_ids[keep], repeats[keep])
    units = (_as_units(scope, sae, load_firings(capture, sae, keep)) for sae in capture.saes)
    saes = dict(enumerate(on_all_cores(Firings, units)))
    unconnected = set(combinations(saes, 2)) - set(capture.pairs)
    if positions == "same":
        return Partition(text, saes, None, unconnected)
    links, ends = load_links(capture, keep), attrgetter("key", "query")
    return Partition(text, saes, lambda up, down: ends(_between(capture, links, up, down)), unconnected)


def _between(capture: CaptureView, links: Links, up: int, down: int) -> Links:
    return links.within(capture.attention_between(capture.saes[up].site, capture.saes[down].site))


def _tokens_of(capture: CaptureView, heldout: bool) -> Array:
    windows = capture.store.windows
    return np.asarray(usable_tokens(capture) & (np.repeat(windows.heldout, np.diff(windows.starts)) == heldout))


def mediation_columns(capture: CaptureView, discovery: Partition, table: Table) -> Table:
    links, n = load_links(capture, _tokens_of(capture, heldout=False)), len(table["up"])
    heads, distances = np.empty((n, NAMED_HEADS), np.int32), np.empty(n, np.int32)
    for rows, (up, down), pairs in pairs_by_saes(discovery.saes, table):
        own = vars(_between(capture, links, up, down))
        heads[rows], distances[rows] = mediators(discovery.saes[up], discovery.saes[down], pairs, **own)
    return {"distance": distances, **{f"head_{rank}": heads[:, rank].copy() for rank in range(NAMED_HEADS)}}


def _as_units(scope: Scope, sae: Dictionary, firings: sparse.csr_array) -> sparse.csr_array:
    """A cluster fires wherever any of its features does."""
    clusters, n_features = scope.numbering.cluster_units[sae], firings.shape[1]
    if not clusters:
        return firings
    links = [(feature, feature) for feature in set(range(n_features)) - scope.absorbed(sae)]
    links += [(feature, n_features + n) for n, unit in enumerate(clusters) for feature in unit.indices]
    features, units = np.array(links, np.int32).T
    shape = (n_features, scope.numbering.size(sae))
    return firings @ sparse.csr_array((np.ones(len(links), bool), (features, units)), shape=shape)
