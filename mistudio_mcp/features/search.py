"""Finding features by word, by direction, by contrast with another capture, or on a passage."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mistudio_mcp.assets.dictionaries.registered import directions
from mistudio_mcp.capture.listing import readable_capture
from mistudio_mcp.capture.view import CaptureView, Unit
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.schemas import FoundFeature, FoundFeatures, PassageFeatures, ReadPassage, SearchFeatures
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.store.events import Array
from mistudio_mcp.store.workspace import Workspace

Scorer = Callable[[int], Array]
"""Scores every feature of a layer. Those above 0 are listed."""


def admit_passage(workspace: Workspace, arguments: ReadPassage) -> Admission:
    capture = readable_capture(workspace, arguments.capture_run_id)
    if arguments.layer is not None:
        capture.require_layer(arguments.layer)
    return Admission([capture.record.id])


def _found(capture: CaptureView, layer: int, feature: int, **facts: Any) -> FoundFeature:
    return FoundFeature(
        **capture.describe(Unit(layer, (feature,))).model_dump(),
        sae_id=capture.record.at(layer).sae_id,
        frequency=capture.frequencies(layer)[feature],
        **facts,
    )


def _advice(total: int) -> str:
    return "get_feature shows one in context." if total else "Nothing matched. Try `text` with a whole sentence."


def on_passage(workspace: Workspace, arguments: SearchFeatures, passage: PassageFeatures) -> FoundFeatures:
    """`passage` is this page of what the model gave for `text`."""
    capture, ranked_by = readable_capture(workspace, arguments.capture_run_id), "the greatest activation on the passage"
    found = (
        _found(capture, f.layer, f.feature_idx, score=f.firings[0].activation, firings=f.firings, n_firings=f.n_firings)
        for f in passage.features
    )
    shown, page = arguments.fit(found, passage.total)
    return FoundFeatures(features=shown, ranked_by=ranked_by, note=passage.note, next=_advice(passage.total), **page)


def search(workspace: Workspace, arguments: SearchFeatures) -> FoundFeatures:
    capture = readable_capture(workspace, arguments.capture_run_id)
    layers = capture.layers if arguments.layer is None else [arguments.layer]
    capture.require_layer(layers[0])
    other, note = None, None
    score: Scorer
    if arguments.query:
        score = partial(_by_query, capture, arguments.query)
        ranked_by = "matches: 2 for the label, and 1/rank for a top token (a quarter of that for part of one)"
    elif arguments.similar_to:
        unit = capture.resolve(arguments.similar_to.layer, arguments.similar_to.name)
        score, ranked_by = partial(_by_direction, capture, unit), "the cosine between decoder directions"
    elif arguments.contrast_capture_run_id:
        other = readable_capture(workspace, arguments.contrast_capture_run_id)
        layers, note = _shared_layers(capture, other, layers)
        score = partial(_by_contrast, capture, other)
        ranked_by = "ln(frequency here / frequency there), less two standard errors"
    else:
        score, ranked_by = capture.frequencies, "frequency"

    scores = [score(layer) for layer in layers]
    layer_of = np.repeat(layers, [len(part) for part in scores])
    feature_of, flat = np.concatenate([np.arange(len(part)) for part in scores]), np.concatenate(scores)
    order = np.argsort(-flat, kind="stable")[: int((flat > 0).sum())]

    def found(n: int) -> FoundFeature:
        layer, feature = int(layer_of[n]), int(feature_of[n])
        there = other.frequencies(layer)[feature] if other else None
        return _found(capture, layer, feature, score=flat[n], contrast_frequency=there)

    shown, page = arguments.fit(map(found, order[arguments.span]), len(order))
    return FoundFeatures(features=shown, ranked_by=ranked_by, note=note, next=_advice(len(order)), **page)


def _by_query(capture: CaptureView, query: str, layer: int) -> Array:
    lists = capture.table(layer)["top_tokens"].combine_chunks()
    tokens = pc.utf8_lower(pc.utf8_trim_whitespace(lists.flatten()))
    words = query.lower().split() or [""]
    weights = pc.is_in(tokens, pa.array(words)).to_numpy(zero_copy_only=False).astype(float)
    for word in (word for word in words if len(word) >= 3):
        weights = np.maximum(weights, 0.25 * pc.match_substring(tokens, word).to_numpy(zero_copy_only=False))
    owners = pc.list_parent_indices(lists).to_numpy()
    ranks = 1 + np.arange(len(owners)) - lists.offsets.to_numpy()[owners]
    scores = np.bincount(owners, weights / ranks, minlength=len(lists)).astype(float)
    scores[[feature for feature, label in capture.labels(layer).items() if query.casefold() in label.casefold()]] += 2
    return scores


def _by_direction(capture: CaptureView, unit: Unit, layer: int) -> Array:
    def normalized(rows: Array) -> Array:
        rows = rows.astype(np.float32)
        scaled: Array = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
        return scaled

    own = directions(capture.workspace, capture.sae(unit.layer), "decoder")[list(unit.features)]
    target, decoder = normalized(normalized(own).sum(0)), directions(capture.workspace, capture.sae(layer), "decoder")
    cosines = np.concatenate([normalized(rows) @ target for rows in np.array_split(decoder, 1 + len(decoder) // 4096)])
    if layer == unit.layer:
        cosines[list(unit.features)] = 0
    return cosines


def _shared_layers(capture: CaptureView, other: CaptureView, layers: list[int]) -> tuple[list[int], str | None]:
    shared = [layer for layer in layers if other.record.fingerprints.get(layer) == capture.record.fingerprints[layer]]
    if not shared:
        raise Refusal("The two captures have no SAE in common there. Capture both corpora with the same `layers`.")
    left_out = sorted(set(layers) - set(shared))
    return shared, f"Layers {left_out} are left out: the other capture lacks their SAEs." if left_out else None


def _by_contrast(capture: CaptureView, other: CaptureView, layer: int) -> Array:
    here, there = (side.statistic(layer, "events") + 0.5 for side in (capture, other))
    ratio = here / there * other.record.n_counted_tokens / capture.record.n_counted_tokens
    scores: Array = np.log(ratio) - 2 * np.sqrt(1 / here + 1 / there)
    return np.where(here > 1, scores, 0)
