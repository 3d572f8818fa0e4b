"""Reading and labelling one feature."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from mistudio_mcp.assets.dictionaries.registered import directions
from mistudio_mcp.assets.models.lexicon import lexicon_of
from mistudio_mcp.capture.listing import readable_capture
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.features.examples import top_examples, weaker_examples
from mistudio_mcp.features.schemas import (
    Feature,
    FeatureExample,
    GetFeature,
    ImpactEstimate,
    LabelledFeature,
    UpdateLabel,
)
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.graph.schemas import NodeRef, NodeView, reference
from mistudio_mcp.schema import Json, call, leading
from mistudio_mcp.store.labels import UNTESTED, Labels, neuronpedia_url, set_label
from mistudio_mcp.store.records import ModelRecord, SaeRecord
from mistudio_mcp.store.workspace import Workspace

SHOWN_TOKENS = 10
IMPACT_LABEL = "A statistical estimate that runs no model. It is a heuristic and no evidence of an effect."


def get_feature(workspace: Workspace, arguments: GetFeature) -> Feature:
    capture = readable_capture(workspace, arguments.capture_run_id)
    unit = capture.resolve(NodeRef(node=arguments.node, layer=arguments.layer, feature_idx=arguments.feature_idx))
    sae, captured, index = capture.registered(unit.sae), capture.captured[unit.sae], unit.index
    count, total, squares, maximum = (
        capture.statistic(unit.sae, name)[index].item() for name in ("events", "sum", "sum_of_squares", "max")
    )
    direction = directions(workspace, sae, "decoder")[index].astype(np.float32)
    frequency = float(capture.frequencies(unit.sae)[index])
    mean, rms = (total / count, (squares / count) ** 0.5) if count else (0.0, 1.0)
    magnitude = mean * captured.mean_scale * float(np.linalg.norm(direction)) / captured.median_norm
    strongest = top_examples(capture, [unit], arguments.n_examples)[0]
    examples, weaker = (
        [FeatureExample(text=example.marked, **vars(example)) for example in own]
        for own in (strongest, weaker_examples(capture, unit, strongest))
    )
    seeds = [{"node": unit.name}]
    return Feature(
        **_labelled(workspace, sae, index, capture),
        frequency=frequency,
        n_firings=count,
        max_activation=maximum,
        promoted_tokens=lexicon_of(workspace, sae.model_id).promoted(direction, SHOWN_TOKENS),
        examples=leading(examples, 1500 * max(8, arguments.n_examples)),
        weaker_examples=leading(weaker, 5000),
        impact_estimate=ImpactEstimate(
            value=frequency * magnitude * mean / rms, magnitude=magnitude, consistency=mean / rms, label=IMPACT_LABEL
        ),
        next="update_feature_label names it, test_feature_label checks that name, and "
        f"{call('run_circuit_discovery', capture_run_id=capture.record.id, mode='seeded', seed_refs=seeds)} "
        "finds its partners.",
    )


def capture_of_sae(workspace: Workspace, sae: SaeRecord, preferred: str | None = None) -> CaptureView | None:
    model = workspace.catalog.get(ModelRecord, sae.model_id)
    return CaptureView.find(workspace, [sae.dictionary], model.fingerprint, preferred)


def update_label(workspace: Workspace, arguments: UpdateLabel) -> LabelledFeature:
    sae, index = workspace.catalog.get(SaeRecord, arguments.sae_id), arguments.feature_idx
    set_label(workspace.catalog, sae, index, arguments.label)
    shown = _labelled(workspace, sae, index, capture_of_sae(workspace, sae))
    advice = "test_feature_label checks it on texts that you write." if shown.get("label_test") == UNTESTED else None
    return LabelledFeature(**shown, next=advice)


def _labelled(workspace: Workspace, sae: SaeRecord, index: int, capture: CaptureView | None) -> Json:
    feature = sae.dictionary.feature(index)
    return reference(feature) | {
        "sae_id": sae.id,
        **Labels(workspace.catalog).shown(feature),
        **(capture.habit(feature) if capture else {}),
        "top_tokens": capture.top_tokens(feature, SHOWN_TOKENS) if capture else [],
        "neuronpedia_url": neuronpedia_url(sae, index),
    }


class Describer:
    """Nodes as results show them, with or without a capture."""

    def __init__(self, workspace: Workspace) -> None:
        self._capture = cache(lambda sae_id: capture_of_sae(workspace, workspace.catalog.get(SaeRecord, sae_id)))
        self._labels = Labels(workspace.catalog)

    def describe(
        self, node: Node, label: str | None = None, top_tokens: Sequence[str] = (), promotes: list[str] | None = None
    ) -> NodeView:
        """A capture's top tokens come before those given."""
        seen = self._labels.shown(node, label)
        if node.is_unit and (capture := self._capture(node.sae.id)):
            top_tokens, seen = capture.top_tokens(node) or top_tokens, seen | capture.context_of(node)
        return NodeView(**reference(node), top_tokens=top_tokens, promotes=promotes, **seen)
