"""Finding features by word, by direction, by contrast with another capture, or on a passage."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mistudio_mcp.assets.dictionaries.registered import directions
from mistudio_mcp.assets.nodes import labels_now
from mistudio_mcp.capture.listing import readable_capture
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.schemas import FoundFeature, FoundFeatures, SearchFeatures
from mistudio_mcp.graph.nodes import Dictionary, Node
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.schema import Array, Json
from mistudio_mcp.store.workspace import Workspace


def admit_passage(workspace: Workspace, arguments: SearchFeatures) -> Admission:
    capture = readable_capture(workspace, arguments.capture_run_id)
    if arguments.layer is not None:
        capture.on_layer(arguments.layer)

    def labels(result: Json) -> object:
        return labels_now(workspace.catalog, [feature["node"] for feature in result["features"]])

    return Admission([capture.record.id], evidence=labels, brief_on=capture.model)


def found_feature(capture: CaptureView, feature: Node, **facts: Any) -> FoundFeature:
    frequency = capture.frequencies(feature.sae)[feature.index]
    return FoundFeature(**capture.describe(feature).model_dump(), sae_id=feature.sae.id, frequency=frequency, **facts)


def advice_on(total: int) -> str:
    return "get_feature shows one in context." if total else "Nothing matched. Try `text` with a whole sentence."


def search(workspace: Workspace, arguments: SearchFeatures) -> FoundFeatures:
    capture = readable_capture(workspace, arguments.capture_run_id)
    saes = capture.saes if arguments.layer is None else capture.on_layer(arguments.layer)
    other, note = None, None
    score: Callable[[Dictionary], Array]  # Features that score above 0 are listed.
    if arguments.query:
        score = partial(_by_query, capture, arguments.query)
        ranked_by = "matches: 2 for the label, and 1/rank for a top token (a quarter of that for part of one)"
    elif arguments.similar_to:
        unit = capture.resolve(arguments.similar_to)
        score, ranked_by = partial(_by_direction, capture, unit), "the cosine between decoder directions"
    elif arguments.contrast_capture_run_id:
        other = readable_capture(workspace, arguments.contrast_capture_run_id)
        saes, note = _shared_saes(other, saes)
        score = partial(_by_contrast, capture, other)
        ranked_by = "ln(frequency here / frequency there), less two standard errors"
    else:
        score, ranked_by = capture.frequencies, "frequency"

    scores = list(map(score, saes))
    sae_of = np.repeat(range(len(saes)), [len(part) for part in scores])
    feature_of, flat = np.concatenate([np.arange(len(part)) for part in scores]), np.concatenate(scores)
    order = np.argsort(-flat, kind="stable")[: int((flat > 0).sum())]

    def found(n: int) -> FoundFeature:
        feature = saes[sae_of[n]].feature(int(feature_of[n]))
        there = other.frequencies(feature.sae)[feature.index] if other else None
        return found_feature(capture, feature, score=flat[n], contrast_frequency=there)

    shown, page = arguments.fit(map(found, order[arguments.span]), len(order))
    return FoundFeatures(features=shown, ranked_by=ranked_by, note=note, next=advice_on(len(order)), **page)


def _by_query(capture: CaptureView, query: str, sae: Dictionary) -> Array:
    lists = capture.table(sae)["top_tokens"].combine_chunks()
    tokens = pc.utf8_lower(pc.utf8_trim_whitespace(lists.flatten()))
    words = query.lower().split() or [""]
    weights = pc.is_in(tokens, pa.array(words)).to_numpy(zero_copy_only=False).astype(float)
    for word in (word for word in words if len(word) >= 3):
        weights = np.maximum(weights, 0.25 * pc.match_substring(tokens, word).to_numpy(zero_copy_only=False))
    owners = pc.list_parent_indices(lists).to_numpy()
    ranks = 1 + np.arange(len(owners)) - lists.offsets.to_numpy()[owners]
    scores = np.bincount(owners, weights / ranks, minlength=len(lists)).astype(float)
    scores[[feature for feature, label in capture.labels.of(sae).items() if query.casefold() in label.casefold()]] += 2
    return scores


def _by_direction(capture: CaptureView, unit: Node, sae: Dictionary) -> Array:
    def normalized(rows: Array) -> Array:
        rows = rows.astype(np.float32)
        scaled: Array = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
        return scaled

    own = directions(capture.workspace, capture.registered(unit.sae), "decoder")[list(unit.indices)]
    target = normalized(normalized(own).sum(0))
    decoder = directions(capture.workspace, capture.registered(sae), "decoder")
    cosines = np.concatenate([normalized(rows) @ target for rows in np.array_split(decoder, 1 + len(decoder) // 4096)])
    if sae == unit.sae:
        cosines[list(unit.indices)] = 0
    return cosines


def _shared_saes(other: CaptureView, saes: list[Dictionary]) -> tuple[list[Dictionary], str | None]:
    shared = [sae for sae in saes if sae in other.captured]
    if not shared:
        raise Refusal("The two captures have no SAE in common there. Capture both corpora with the same `layers`.")
    left_out = [sae.site.layer for sae in saes if sae not in shared]
    return shared, f"Layers {left_out} are left out: the other capture lacks their SAEs." if left_out else None


def _by_contrast(capture: CaptureView, other: CaptureView, sae: Dictionary) -> Array:
    here, there = (side.statistic(sae, "events") + 0.5 for side in (capture, other))
    ratio = here / there * other.record.n_counted_tokens / capture.record.n_counted_tokens
    scores: Array = np.log(ratio) - 2 * np.sqrt(1 / here + 1 / there)
    return np.where(here > 1, scores, 0)
