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


def _carried(firings: Firings, source: Array, target: Array) -> sparse.csr_array:
    """A unit fires on a target if it fires on any source that is linked to it."""
    n = firings.by_token.shape[0]
    return sparse.csr_array((np.ones(len(source), bool), (target, source)), shape=(n, n)) @ firings.by_token


def at_queries(up: Firings, keys: Array, queries: Array) -> Firings:
    """Without the queries on which the unit itself fires. Else a unit that fires in runs would have each of its
    same-position partners for a partner here too."""
    return Firings(_carried(up, keys, queries) > up.by_token)


def at_keys(down: Firings, keys: Array, queries: Array) -> Firings:
    return Firings(_carried(down, queries, keys))


def mediators(
    up: Firings, down: Firings, pairs: Pairs, key: Array, query: Array, head: Array, distance: Array
) -> tuple[Array, Array]:
    """For each pair, the heads that carry most of its co-firings, padded with -1, and their median distance.
    The links are ordered by key and then by query."""
    codes, head_index = np.unique(head, return_inverse=True)
    links = (
        np.searchsorted(key, np.arange(up.by_token.shape[0] + 1)),
        query,
        head_index,
        distance.clip(max=LONGEST_DISTANCE),
    )
    pointers, rows = pairs.pointers(len(up.counts)), (down.by_token.indptr, down.by_token.indices)
    heads, distances = np.full((len(pairs), NAMED_HEADS), -1, np.int32), np.zeros(len(pairs), np.int32)

    def block(start: int, stop: int) -> None:
        slot = np.full(len(down.counts), -1, np.int32)
        for unit in range(start, stop):
            if (span := slice(pointers[unit], pointers[unit + 1])).stop > span.start:
                slot[pairs.down[span]] = np.arange(n := span.stop - span.start)
                by_head, by_distance = (
                    np.zeros((n, len(codes)), np.int32),
                    np.zeros((n, LONGEST_DISTANCE + 1), np.int32),
                )
                _tally(up.tokens(unit), links, rows, slot, by_head, by_distance)
                slot[pairs.down[span]] = -1
                best = np.argsort(-by_head, axis=1, kind="stable")[:, :NAMED_HEADS]
                counts = np.take_along_axis(by_head, best, axis=1)
                heads[span, : best.shape[1]] = np.where(counts >= NAMED_SHARE * counts[:, :1], codes[best], -1)
                cumulative = by_distance.cumsum(1)
                distances[span] = (2 * cumulative < cumulative[:, -1:]).sum(1)

    in_blocks(len(up.counts), BLOCK_UNITS, block)
    return heads, distances


@kernel
def _tally(
    keys: Array,
    links: tuple[Array, Array, Array, Array],
    rows: tuple[Array, Array],
    slot: Array,
    by_head: Array,
    by_distance: Array,
) -> None:
    link_starts, query, head, distance = links
    pointers, units = rows
    for key in keys:
        for link in range(link_starts[key], link_starts[key + 1]):
            if keys[min(np.searchsorted(keys, query[link]), len(keys) - 1)] == query[link]:
                continue
            is_new = link == link_starts[key] or query[link] != query[link - 1]
            for unit in units[pointers[query[link]] : pointers[query[link] + 1]]:
                if slot[unit] >= 0:
                    by_head[slot[unit], head[link]] += 1
                    by_distance[slot[unit], distance[link]] += is_new
