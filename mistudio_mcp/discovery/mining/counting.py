"""Counting over all pairs of two layers' units, one upstream unit at a time.

Every quantity is a sparse product. Memory is one row of accumulators a thread, never a
units-by-units array. The kernels are compiled since SciPy's product would also build the
entries of unsupported pairs, which are over nine in ten.
"""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import numba
import numpy as np
from scipy import sparse

from mistudio_mcp.cancellation import checking
from mistudio_mcp.capture.matrix import Firings
from mistudio_mcp.schema import Array

BLOCK_UNITS = 64

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F) -> F:
    """Sums may be taken in any order, so that they are vectorised."""
    return cast(F, numba.njit(nogil=True, cache=True, fastmath={"reassoc"})(function))


def on_all_cores(work: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """As `map`. It pays for the kernels, and for NumPy and SciPy, which all release the GIL."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results, pending = [], pool.map(work, *arguments)
        with closing(cast(Generator[T, None, None], pending)):  # Drops the work that has not begun.
            for result in checking(pending):
                results.append(result)
        return results


def in_blocks(n: int, size: int, work: Callable[[int, int], T]) -> list[T]:
    """`work(start, stop)` over 0..n, in order."""
    return on_all_cores(lambda start: work(start, min(n, start + size)), range(0, max(n, 1), size))


@dataclass(frozen=True)
class Text:
    """The counted tokens of one partition, laid end to end."""

    starts: Array
    """Window w holds the tokens from starts[w] up to starts[w + 1]. None is empty."""
    document: Array
    """Per window, ascending."""
    token_ids: Array
    repeats_context: Array
    """Per token: another window begins the same way up to here, so the activations are its copies."""

    @property
    def n_tokens(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def window_of(self) -> Array:
        return np.repeat(np.arange(len(self.document), dtype=np.int32), np.diff(self.starts))


@dataclass(frozen=True)
class Pairs:
    """Sorted by upstream unit."""

    up: Array
    down: Array

    def __len__(self) -> int:
        return len(self.up)

    def __getitem__(self, chosen: Array) -> "Pairs":
        return Pairs(self.up[chosen], self.down[chosen])

    def pointers(self, n_up: int) -> Array:
        return np.searchsorted(self.up, np.arange(n_up + 1, dtype=self.up.dtype))


@kernel
def _count_row(
    tokens: Array, pointers: Array, units: Array, document_of: Array, count: Array, documents: Array, last: Array
) -> None:
    count[:], documents[:], last[:] = 0, 0, -1
    for token in tokens:
        document = document_of[token]
        for unit in units[pointers[token] : pointers[token + 1]]:
            count[np.uint32(unit)] += 1
        for unit in units[pointers[token] : pointers[token + 1] if document >= 0 else 0]:
            documents[np.uint32(unit)] += last[np.uint32(unit)] != document
            last[np.uint32(unit)] = document


def _count_rows(
    text: Text, up: Firings, down: Firings, rows: Array, choose: Callable[[int, Array, Array], Array]
) -> tuple[Pairs, Array, Array]:
    document_of = np.where(text.repeats_context, np.int32(-1), text.document[text.window_of])

    def block(start: int, stop: int) -> Array:
        count, documents, last = np.empty((3, len(down.counts)), np.int32)
        found = [np.empty((4, 0), np.int32)]
        for unit in rows[start:stop]:
            _count_row(
                up.tokens(unit), down.by_token.indptr, down.by_token.indices, document_of, count, documents, last
            )
            kept = choose(unit, count, documents)
            found.append(np.array([np.full(len(kept), unit), kept, count[kept], documents[kept]], np.int32))
        return np.concatenate(found, axis=1)

    ups, downs, counts, documents = np.concatenate(in_blocks(len(rows), BLOCK_UNITS, block), axis=1)
    return Pairs(ups, downs), counts, documents


def supported_pairs(
    text: Text, up: Firings, down: Firings, min_count: int, min_documents: int, partners_of: Callable[[int], Array]
) -> tuple[Pairs, Array, Array]:
    """The pairs that fire together often enough, with their co-firings and distinct documents.

    A repeated context adds no document: else one header or opening word would pass for many.
    `partners_of(unit)` marks the downstream units that an upstream unit may pair with.
    """

    def choose(unit: int, count: Array, documents: Array) -> Array:
        return np.flatnonzero((count >= min_count) & (documents >= min_documents) & partners_of(unit))

    return _count_rows(text, up, down, np.flatnonzero(up.counts >= min_count), choose)


def count_pairs(text: Text, up: Firings, down: Firings, pairs: Pairs) -> tuple[Array, Array]:
    """The co-firings and distinct documents of the given pairs."""
    pointers = pairs.pointers(len(up.counts))

    def choose(unit: int, _count: Array, _documents: Array) -> Array:
        return pairs.down[pointers[unit] : pointers[unit + 1]]

    return _count_rows(text, up, down, np.unique(pairs.up), choose)[1:]


@kernel
def _add_products(
    left: tuple[Array, Array, Array],
    right: tuple[Array, Array, Array],
    weights: Array,
    pointers: Array,
    columns: Array,
    n_columns: int,
    totals: Array,
    start: int,
    stop: int,
) -> None:
    left_pointers, left_indices, left_values = left
    right_pointers, right_indices, right_values = right
    row_totals = np.zeros(n_columns)
    for row in range(start, stop):
        if pointers[row] == pointers[row + 1]:
            continue
        for pair in range(pointers[row], pointers[row + 1]):
            row_totals[columns[pair]] = 0.0
        for entry in range(left_pointers[row], left_pointers[row + 1]):
            inner = left_indices[entry]
            weight = left_values[entry] * weights[inner]
            indices = right_indices[right_pointers[inner] : right_pointers[inner + 1]]
            values = right_values[right_pointers[inner] : right_pointers[inner + 1]]
            for other in range(len(indices)):
                row_totals[np.uint32(indices[other])] += weight * values[other]
        for pair in range(pointers[row], pointers[row + 1]):
            totals[pair] += row_totals[columns[pair]]


def weighted_products(
    up: sparse.csr_array, down: sparse.csr_array, weights: Array, pairs: Pairs, totals: Array
) -> None:
    """For each pair (u, d), adds the sum over groups g of weights[g] * up[u, g] * down[g, d] to its total."""
    left, right = ((side.indptr, side.indices, side.data.astype(np.float32, copy=False)) for side in (up, down))
    add = partial(_add_products, left, right, weights, pairs.pointers(up.shape[0]), pairs.down, down.shape[1], totals)
    in_blocks(up.shape[0], BLOCK_UNITS, add)


def counts_by_group(firings: sparse.csr_array, group_of: Array, n_groups: int) -> sparse.csr_array:
    """[groups, units]: how often each unit fires among the tokens of each group."""
    tokens = np.arange(len(group_of), dtype=np.int32)
    membership = (np.ones(len(tokens), np.int32), (group_of.astype(np.int32), tokens))
    return sparse.csr_array(membership, shape=(n_groups, len(tokens))) @ firings


def expected_from_token_identity(text: Text, up: Firings, down: Firings, pairs: Pairs) -> Array:
    """The co-firings expected if the two units were independent given the token."""
    _, kind_of, occurrences = np.unique(text.token_ids, return_inverse=True, return_counts=True)
    by_kind = on_all_cores(lambda side: counts_by_group(side.by_token, kind_of, len(occurrences)), (up, down))
    weighted_products(by_kind[0].T.tocsr(), by_kind[1], 1 / occurrences, pairs, expected := np.zeros(len(pairs)))
    return expected


@kernel
def row_dot_products(left: Array, right: Array, left_rows: Array, right_rows: Array) -> Array:
    products = np.empty(len(left_rows), np.float32)
    for pair in range(len(left_rows)):
        products[pair] = np.dot(left[left_rows[pair]], right[right_rows[pair]])
    return products


@kernel
def run_end(tokens: Array, start: int, window_of: Array) -> int:
    """Where the run of tokens that share the window of tokens[start] ends."""
    end = start + 1
    while end < len(tokens) and window_of[tokens[end]] == window_of[tokens[start]]:
        end += 1
    return end
