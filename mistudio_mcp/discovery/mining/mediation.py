"""Pairs across positions, reduced to pairs on one token.

Carry the upstream unit along the links to their queries, and it can be counted against the downstream unit there.
Shifting the downstream unit is then the usual null. Carry the downstream unit back to the keys, and shifting the
upstream unit is the usual null too. The attention stays in place in both. A pair must beat both, since either alone
passes a unit that merely attracts, or pays, attention.
"""

import numpy as np
from scipy import sparse

from mistudio_mcp.capture.matrix import Firings
from mistudio_mcp.discovery.mining.counting import BLOCK_UNITS, Pairs, in_blocks, kernel
from mistudio_mcp.graph.claims import NAMED_HEADS, NAMED_SHARE
from mistudio_mcp.schema import Array

LONGEST_DISTANCE = 255
BLOCK_TOKENS = 16_384


def _carried(firings: Firings, source: Array, target: Array, units: Array | None, without_own: bool) -> Firings:
    """A unit fires on a target if it fires on any source that is linked to it. All but `units` may be left silent."""
    fires, n = firings.by_token, firings.by_token.shape[0]
    if units is not None:
        fires = fires.copy()
        fires.data = (np.bincount(units, minlength=fires.shape[1]) > 0)[fires.indices]
        fires.eliminate_zeros()
    links = sparse.csr_array((np.ones(len(source), bool), (target, source)), shape=(n, n))

    def block(start: int, stop: int) -> sparse.csr_array:
        carried = links[start:stop] @ fires
        return carried > fires[start:stop] if without_own else carried

    return Firings(sparse.vstack(in_blocks(n, BLOCK_TOKENS, block), "csr"))


def at_queries(up: Firings, keys: Array, queries: Array, units: Array | None = None) -> Firings:
    """Without the queries on which the unit itself fires. Else a unit that fires in runs would have each of its
    same-position partners for a partner here too."""
    return _carried(up, keys, queries, units, without_own=True)


def at_keys(down: Firings, keys: Array, queries: Array, units: Array | None = None) -> Firings:
    return _carried(down, queries, keys, units, without_own=False)


def mediators(
    up: Firings, down: Firings, pairs: Pairs, key: Array, query: Array, head: Array, distance: Array
) -> tuple[Array, Array]:
    """For each pair, the heads that carry most of its co-firings, padded with -1, and their median distance.
    The links are ordered by key and then by query."""
    codes, head_index = np.unique(head, return_inverse=True)
    link_starts = np.searchsorted(key, np.arange(up.by_token.shape[0] + 1))
    links = link_starts, query, head_index, distance.clip(max=LONGEST_DISTANCE)
    pointers, rows = pairs.pointers(len(up.counts)), (down.by_token.indptr, down.by_token.indices)
    heads, distances = np.full((len(pairs), NAMED_HEADS), -1, np.int32), np.zeros(len(pairs), np.int32)
    widths = len(codes), 1 + links[-1].max(initial=0)

    def block(start: int, stop: int) -> None:
        for unit in range(start, stop):
            if (span := slice(pointers[unit], pointers[unit + 1])).stop > span.start:
                by_head, by_distance = _tally(up.tokens(unit), links, rows, pairs.down[span], len(down.counts), widths)
                _summarize(by_head, by_distance, codes, heads[span], distances[span])

    in_blocks(len(up.counts), BLOCK_UNITS, block)
    return heads, distances


@kernel
def _tally(
    keys: Array,
    links: tuple[Array, Array, Array, Array],
    rows: tuple[Array, Array],
    partners: Array,
    n_units: int,
    widths: tuple[int, int],
) -> tuple[Array, Array]:
    """[heads, partners] and [distances, partners]. A last column takes all other units, which saves a branch."""
    (link_starts, query, head, distance), (pointers, units) = links, rows
    slot = np.full(n_units, len(partners), np.uint32)
    slot[partners] = np.arange(len(partners))
    by_head = np.zeros((widths[0], len(partners) + 1), np.int32)
    by_distance = np.zeros((widths[1], len(partners) + 1), np.int32)
    for number, key in enumerate(keys):
        for link in range(link_starts[key], link_starts[key + 1]):
            while number + 1 < len(keys) and keys[number] < query[link]:
                number += 1
            if keys[number] == query[link]:
                continue
            is_new = link == link_starts[key] or query[link] != query[link - 1]
            of_head, of_distance = by_head[head[link]], by_distance[distance[link]]
            for unit in units[pointers[query[link]] : pointers[query[link] + 1]]:
                of_head[slot[np.uint32(unit)]] += 1
                of_distance[slot[np.uint32(unit)]] += is_new
    return by_head, by_distance


@kernel
def _summarize(by_head: Array, by_distance: Array, codes: Array, heads: Array, distances: Array) -> None:
    totals = by_distance.sum(axis=0)
    for pair in range(len(heads)):
        counts = by_head[:, pair]
        least = NAMED_SHARE * counts.max()
        for rank in range(min(NAMED_HEADS, len(codes))):
            best = counts.argmax()
            if counts[best] >= least:
                heads[pair, rank], counts[best] = codes[best], -1
        nearer = by_distance[0, pair]
        while 2 * nearer < totals[pair]:
            distances[pair] += 1
            nearer += by_distance[distances[pair], pair]
