"""Testing edges on a corpus: each one's plan and measurements, with as many nulls as the correction needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.experiments.controls import MOST_NULLS
from mistudio_mcp.experiments.corpus import Sampler, own_stream
from mistudio_mcp.experiments.edges import EdgeDesign, EdgePrompt, draw_design, draw_prompts
from mistudio_mcp.graph.evidence import ALPHA, MIN_PROMPTS, Rung
from mistudio_mcp.graph.standing import Standing
from mistudio_mcp.graph.subjects import CORPUS
from mistudio_mcp.schema import Json, Phase, Progress, digest
from mistudio_mcp.validation.correction import draw_until_decided
from mistudio_mcp.validation.examination import Examination, correct
from mistudio_mcp.validation.payloads import MeasuredPrompt
from mistudio_mcp.validation.request import ChosenEdge
from mistudio_mcp.validation.schemas import EdgeOptions
from mistudio_mcp.validation.suppression import suppress, with_nulls
from mistudio_mcp.validation.verdict import Measurements, summarize

SHOWN_EXAMPLE = 300


@dataclass
class EdgeTest(Examination):
    """It needs no capture, so a reproduction runs it too."""

    design: EdgeDesign
    prompts: list[EdgePrompt]
    cofire_rate: float | None = None
    measured: Measurements | None = None

    @classmethod
    def plan(cls, sampler: Sampler, chosen: ChosenEdge, arguments: EdgeOptions) -> "EdgeTest":
        settings = (arguments.seed, arguments.prompts_per_edge, arguments.null_samples, arguments.baseline)
        rng = own_stream(chosen.claim, "validation", *settings)
        spent = {
            text
            for attempt in chosen.standing.about(CORPUS).at(Rung.ATTRIBUTION)
            for text in attempt.details["prompts"]
        }
        prompts = draw_prompts(sampler, chosen.edge, arguments.prompts_per_edge, spent, rng)
        design = draw_design(sampler, chosen.edge, arguments.null_samples, arguments.baseline == "mean", rng)
        return cls(design, prompts, sampler.cofire_rate(chosen.edge), arguments=arguments)

    @property
    def obstacle(self) -> str | None:
        if len(self.prompts) < MIN_PROMPTS:
            return f"the two fire together in {len(self.prompts)} distinct contexts, and {MIN_PROMPTS} are needed"
        return None

    def measure(self, runner: Runner, n_nulls: int, progress: Progress = lambda _: None) -> None:
        """Goes on from the nulls that it has."""
        self.measured = (
            with_nulls(runner, self.design, self.prompts, self.measured, n_nulls)
            if self.measured
            else suppress(runner, self.design, self.prompts, n_nulls, progress)
        )
        across_positions = self.design.edge.positions == "attention"
        self.effect = summarize(self.measured, self.design.scale, self.arguments.null_samples, across_positions)
        if not self.design.edge.can_be_carried:
            self.effect = replace(self.effect, direct_share=None)

    @property
    def is_open(self) -> bool:
        return self.effect is not None and self.passes_alone and self.effect.beats_every_null

    def draw(self, standing: Standing) -> str:
        """Its prompts and seed. The first release named a test by its prompts and nulls, and it must not vote again."""
        texts = sorted((prompt.tokens, prompt.positions) for prompt in self.prompts)
        by_nulls = digest(texts, self.design.null_features[: self.arguments.null_samples], self.arguments.baseline)
        return by_nulls if any(a.draw == by_nulls for a in standing.attempts) else digest(texts, self.arguments.seed)

    @property
    def facts(self) -> Json:
        n, heads = len(self.prompts), self.design.mediating_heads
        strongest = self.prompts[self.measured.clean.argmax()] if self.measured and heads else None
        return {
            "nulls": self.design.null_kinds(self.n_nulls),
            "n_prompts": n,
            "mediating_heads": heads,
            "example": strongest and strongest.text[:SHOWN_EXAMPLE],
            "heldout_share": sum(prompt.heldout for prompt in self.prompts) / n if n else None,
            "cofire_rate": self.cofire_rate,
        }

    @property
    def stored_design(self) -> EdgeDesign:
        return self.design.model_copy(update={"null_features": self.design.null_features[: self.n_nulls]})

    def prompt_rows(self, edge_number: int) -> list[MeasuredPrompt]:
        if (measured := self.measured) is None:
            return []
        columns = {name: values.tolist() for name, values in vars(measured).items() if values is not None}
        columns["null_drops"] = measured.null_drops[:, : self.arguments.null_samples].tolist()
        return [
            MeasuredPrompt(edge=edge_number, **prompt.model_dump(), **{name: own[n] for name, own in columns.items()})
            for n, prompt in enumerate(self.prompts)
        ]


def run_tests(runner: Runner, tests: Sequence[EdgeTest], phase: Phase) -> None:
    """They have the same arguments."""
    options = tests[0].arguments
    for number, test in enumerate(tests):
        start, end = (0.05 + 0.65 * done / len(tests) for done in (number, number + 1))
        if not test.obstacle:
            test.measure(runner, options.null_samples, phase(start, end, f"Testing edge {number + 1} of {len(tests)}."))
    family, progress = [test for test in tests if test.effect], phase(0.7, 0.99, "Drawing more nulls.")

    def extend(number: int, n_nulls: int) -> None:
        progress(math.log(n_nulls, MOST_NULLS) * number / len(family))
        family[number].measure(runner, n_nulls)

    draw_until_decided(family, min(ALPHA, options.fdr_q), extend)
    correct(tests)
