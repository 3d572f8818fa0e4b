"""The attention sidecar as links from a key token to a later query token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mistudio_mcp.assets.models.lexicon import lexicon_of
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.claims import Head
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

    def between(self, up_layer: int, down_layer: int) -> "Links":
        return self[(self.head >= (up_layer + 1) * HEAD_BASE) & (self.head < (down_layer + 1) * HEAD_BASE)]

    def through(self, heads: Sequence[Head]) -> "Links":
        return self[np.isin(self.head, [layer * HEAD_BASE + number for layer, number in heads])]

    def leaving(self, keys: Array) -> "Links":
        first, end = np.searchsorted(self.key, keys), np.searchsorted(self.key, keys, side="right")
        counts = end - first
        return self[np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())]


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


def has_links(capture: CaptureView, up_layer: int, down_layer: int) -> bool:
    return any(up_layer < layer <= down_layer for layer in (capture.record.attention or {}).get("layers", []))


def require_links(capture: CaptureView, up_layer: int, down_layer: int) -> None:
    if not has_links(capture, up_layer, down_layer):
        kept = (
            "dataset_id",
            "epsilon",
            "sample_cap",
            "max_tokens",
            "windows_per_document",
            "min_variance_explained",
            "seed",
        )
        arguments = {name: capture.record.arguments[name] for name in kept}
        layers = [{"sae_id": layer.sae_id} for layer in capture.record.layers]
        remedy = call("start_circuit_capture", **arguments, layers=layers, attention_capture={}, confirm=True)
        raise Refusal(
            f"Capture {capture.record.id} has no attention of blocks {up_layer + 1} to {down_layer}, which edges "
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
