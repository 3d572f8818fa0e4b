"""The attention sidecar as links from a key token to a later query token."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mistudio_mcp.assets.models.lexicon import lexicon_of
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.claims import Head
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.schema import Array, call

LINK_WEIGHT = 0.2
HEAD_BASE = 1024
"""A head's code is its layer times this, plus its number."""
CONTEXT_TOKENS = 6
LONGEST_GAP = 100
"""Characters."""


def head_of(code: int) -> Head:
    return divmod(int(code), HEAD_BASE)


@dataclass(frozen=True)
class Links:
    """One entry for each head that gives a key enough weight, ordered by key and then by query."""

    key: Array
    query: Array
    head: Array
    distance: Array

    def __getitem__(self, chosen: Array) -> "Links":
        return Links(self.key[chosen], self.query[chosen], self.head[chosen], self.distance[chosen])

    def within(self, layers: range) -> "Links":
        return self[(self.head >= layers.start * HEAD_BASE) & (self.head < layers.stop * HEAD_BASE)]

    def through(self, heads: Sequence[Head]) -> "Links":
        return self[np.isin(self.head, [layer * HEAD_BASE + number for layer, number in heads])]

    def leaving(self, keys: Array) -> "Links":
        first, end = np.searchsorted(self.key, keys), np.searchsorted(self.key, keys, side="right")
        counts = end - first
        return self[np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())]

    def joining(self, keys: Array, queries: Array, layers: range, heads: Sequence[Head] | None) -> "Links":
        """Through any head of `layers`, unless `heads` names some."""
        own = self.leaving(keys).within(layers)
        own = own.through(heads) if heads else own
        return own[np.isin(own.query, queries)]


def load_links(capture: CaptureView, keep: Array) -> Links:
    """Among the tokens marked in `keep`, numbered by their order there."""
    parts, number = [], np.cumsum(keep, dtype=np.int32) - 1
    for queries, rows in capture.store.attention(capture.record.n_shards):
        distance = rows["position"] - rows["key_position"]
        keys = queries - distance
        kept = (rows["weight"] >= LINK_WEIGHT) & keep[queries] & keep[keys]
        heads = rows["layer"][kept].astype(np.int32) * HEAD_BASE + rows["head"][kept]
        parts.append(np.array([number[keys[kept]], number[queries[kept]], heads, distance[kept]], np.int32))
    links = Links(*np.concatenate(parts, axis=1))
    return links[np.lexsort((links.query, links.key))]


def require_links(capture: CaptureView, ends: Iterable[tuple[Site, Site]]) -> None:
    """Between some of these pairs of sites."""
    blocks = sorted({layer for pair in ends for layer in capture.attention_between(*pair)})
    if not blocks:
        raise Refusal("No attention lies between those SAEs, so no edge between tokens can. Choose a later target.")
    if set(blocks).isdisjoint((capture.record.attention or {}).get("layers", [])):
        kept = (
            "dataset_id",
            "epsilon",
            "sample_cap",
            "max_tokens",
            "windows_per_document",
            "min_variance_explained",
            "seed",
        )
        arguments = {name: value for name, value in capture.record.arguments.items() if name in kept}
        layers = [{"sae_id": layer.sae_id} for layer in capture.record.layers]
        remedy = call("start_circuit_capture", **arguments, layers=layers, attention_capture={}, confirm=True)
        raise Refusal(
            f"Capture {capture.record.id} has no attention of blocks {blocks[0]} to {blocks[-1]}, which edges "
            f"between tokens need. Call {remedy}."
        )


def marked(capture: CaptureView, tokens: Array, key: int, query: int) -> list[str]:
    """Five pieces of text: before the key, the key, between, the query, and after it."""
    lexicon, start = lexicon_of(capture.workspace, capture.record.model_id), max(0, key - CONTEXT_TOKENS)
    passage = tokens[start : query + 1 + CONTEXT_TOKENS]
    before, source, _ = lexicon.around(passage, key - start)
    leading, target, after = lexicon.around(passage, query - start)
    between = leading[len(before + source) :]
    if len(between) > LONGEST_GAP:
        between = f"{between[: LONGEST_GAP // 2]} \u2026 {between[-LONGEST_GAP // 2 :]}"
    return [before, source, between, target, after]


def with_marks(pieces: Sequence[str]) -> str:
    return "{}\u27e6{}\u27e7{}\u27e6{}\u27e7{}".format(*pieces)
