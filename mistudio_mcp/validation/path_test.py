"""Testing edges on a behaviour.

1. On held-out examples, give each edge alone its counterfactual value, and measure the metric.
2. Test the drop by sign flips. That p-value owes nothing to how the edge was chosen, and is the one that is corrected.
3. Hold each edge that could still pass against matched nulls, on fewer examples.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from mistudio_mcp.experiments.contrast import Contrast
from mistudio_mcp.experiments.controls import rank_test
from mistudio_mcp.experiments.edges import PathDesign, null_kinds
from mistudio_mcp.experiments.path_nulls import PathNulls
from mistudio_mcp.experiments.paths import PathPatcher
from mistudio_mcp.flips import sign_flip_test
from mistudio_mcp.graph.evidence import DEFAULT_SIGN_FRACTION, Rung
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.graph.standing import Standing
from mistudio_mcp.intervals import mean_interval
from mistudio_mcp.schema import Array, Json, Phase, Progress
from mistudio_mcp.validation.examination import Examination, correct
from mistudio_mcp.validation.verdict import PathEffect, summarize_path

LEAST_FLIPS, FLIPS_AN_EDGE = 20_000, 40
"""So that one edge alone can get through the correction."""


@dataclass
class PathTest(Examination):
    design: PathDesign
    examples: str
    """Their digest."""
    n_examples: int
    why_untestable: str | None = None
    drops: Array | None = None

    @property
    def obstacle(self) -> str | None:
        return self.why_untestable

    def draw(self, standing: Standing) -> str:
        """Its examples and seed. On the same examples every seed gives one p-value, so none can decide an edge."""
        undecided = (a.draw for a in standing.at(Rung.VALIDATED) if a.undecided and a.draw.startswith(self.examples))
        return next(undecided, f"{self.examples}:{self.arguments.seed}")

    @property
    def facts(self) -> Json:
        nulls = null_kinds("non_members", len(self.design.non_members), self.n_nulls, self.design.combines)
        return {"nulls": nulls, "n_prompts": self.n_examples, "heldout_share": 1}

    @property
    def stored_design(self) -> PathDesign:
        return self.design

    @property
    def needs_nulls(self) -> bool:
        """Whether it could pass, under the caller's thresholds or the default ones."""
        options = self.arguments
        thresholds = (options.sign_frac, options.min_effect), (DEFAULT_SIGN_FRACTION, options.default_min_effect)
        return self.effect is not None and any(self.effect.shortfall(*own) is None for own in thresholds)


def why_untestable(contrast: Contrast) -> str | None:
    if mean_interval(contrast.spans)[0] <= 0:
        return "on the held-out examples, the metric is not clearly above its value on the counterfactuals or by chance"
    return None


def run_path_tests(
    contrast: Contrast, tests: Sequence[PathTest], members: Collection[Node] | None, phase: Phase
) -> None:
    """They have the same arguments. Without `members`, their designs already name their nulls."""
    options, edges, span = (tests[0].arguments, [test.design.edge for test in tests], abs(float(contrast.spans.mean())))
    ends = list(dict.fromkeys(node for edge in edges for node in (edge.up, edge.down)))
    patcher, progress = PathPatcher(contrast, ends), phase(0.05, 0.4, "Patching each edge.")
    patches = ((test.design, patcher.change(test.design.up)[None]) for test in tests)
    drops = patcher.drops(patches, lambda done: progress(done / len(edges))) / span
    p_values, _ = sign_flip_test(drops, max(LEAST_FLIPS, FLIPS_AN_EDGE * len(tests)), np.random.default_rng(0))
    floor = contrast.baseline.noise_floor
    for test, own, p_value in zip(tests, drops, p_values.tolist(), strict=True):
        test.drops, test.effect = own, summarize_path(own, p_value, floor and floor / span)
    if hopeful := [test for test in tests if test.needs_nulls]:
        _add_direct_shares(patcher, hopeful, span)
        n = min(options.prompts_per_edge, contrast.n)
        few = PathPatcher(Contrast(contrast.runner, contrast.behavior.subset(list(range(n)))), ends)
        _add_nulls(few, hopeful, members, span, phase(0.4, 0.92, "Measuring the nulls."))
    correct(tests)


def _add_direct_shares(patcher: PathPatcher, tests: Sequence[PathTest], span: float) -> None:
    carried = [test for test in tests if test.design.edge.can_be_carried]
    for test, direct in zip(carried, patcher.direct_drops([test.design.edge for test in carried]) / span, strict=True):
        effect = cast(PathEffect, test.effect)
        test.effect = replace(effect, direct_share=float(direct.mean()) / effect.effect_size)


def _add_nulls(
    patcher: PathPatcher, tests: Sequence[PathTest], members: Collection[Node] | None, span: float, progress: Progress
) -> None:
    nulls, n = PathNulls(patcher), tests[0].arguments.null_samples
    if members is not None:
        for test in tests:
            test.design.non_members = nulls.draw(test.design, {*members, test.design.up}, n)
    patches = ((test.design, nulls.changes(test.design, n)) for test in tests)
    null_drops = patcher.drops(patches, lambda done: progress(done / len(tests) / n)) / span
    for test, own in zip(tests, null_drops.mean(1).reshape(len(tests), n), strict=True):
        gated = float(cast(Array, test.drops)[: patcher.contrast.n].mean())
        threshold = rank_test(gated, own)[1]
        test.effect = replace(
            cast(PathEffect, test.effect), gated_effect=gated, null_effects=own.tolist(), null_threshold=threshold
        )
