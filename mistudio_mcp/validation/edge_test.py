"""Testing edges: each one's plan, measurements and verdict, and the correction among them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.experiments.controls import MOST_NULLS
from mistudio_mcp.experiments.corpus import Sampler, own_stream
from mistudio_mcp.experiments.edges import EdgeDesign, EdgePrompt, draw_design, draw_prompts
from mistudio_mcp.graph.evidence import ALPHA, MIN_PROMPTS, Rung, at_least_as_strict_as_defaults
from mistudio_mcp.graph.standing import Attempt, Standing
from mistudio_mcp.schema import Progress, digest
from mistudio_mcp.validation.correction import draw_until_decided, q_values
from mistudio_mcp.validation.request import ChosenEdge
from mistudio_mcp.validation.schemas import ValidateEdges
from mistudio_mcp.validation.suppression import suppress, with_nulls
from mistudio_mcp.validation.verdict import Effect, Measurements, summarize


@dataclass
class EdgeTest:
    """It needs no capture, so a reproduction runs it too."""

    design: EdgeDesign
    prompts: list[EdgePrompt]
    arguments: ValidateEdges
    measured: Measurements | None = None
    effect: Effect | None = None
    q_value: float | None = None

    @classmethod
    def plan(cls, sampler: Sampler, chosen: ChosenEdge, arguments: ValidateEdges) -> "EdgeTest":
        settings = (arguments.seed, arguments.prompts_per_edge, arguments.null_samples, arguments.baseline)
        rng = own_stream(chosen.claim, "validation", *settings)
        spent = {text for attempt in chosen.standing.at(Rung.ATTRIBUTION) for text in attempt.details["prompts"]}
        prompts = draw_prompts(sampler, chosen.edge, arguments.prompts_per_edge, spent, rng)
        design = draw_design(sampler, chosen.edge, arguments.null_samples, arguments.baseline == "mean", rng)
        return cls(design, prompts, arguments)

    @property
    def obstacle(self) -> str | None:
        """Why the edge cannot be tested."""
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

    @property
    def shortfall(self) -> str | None:
        return (
            self.effect.shortfall(self.arguments.sign_frac, self.arguments.min_effect) if self.effect else self.obstacle
        )

    @property
    def is_judged(self) -> bool:
        """False if the edge could not be tested, or its effect is not resolved."""
        return self.effect is not None and self.effect.is_resolved(self.arguments.min_effect)

    @property
    def passes_alone(self) -> bool:
        return self.is_judged and self.shortfall is None

    @property
    def passed(self) -> bool:
        return self.passes_alone and self.q_value is not None and self.q_value <= self.arguments.fdr_q

    @property
    def n_nulls(self) -> int:
        return self.measured.n_nulls if self.measured else 0

    @property
    def p_value(self) -> float:
        """As the correction counts it."""
        return self.effect.p_value if self.effect and self.passes_alone else 1.0

    @property
    def is_open(self) -> bool:
        return self.effect is not None and self.passes_alone and self.effect.beats_every_null

    def draw(self, standing: Standing) -> str:
        """Its prompts and seed. The first release named a test by its prompts and nulls, and it must not vote again."""
        texts = sorted((prompt.tokens, prompt.positions) for prompt in self.prompts)
        by_nulls = digest(texts, self.design.null_features[: self.arguments.null_samples], self.arguments.baseline)
        return by_nulls if any(a.draw == by_nulls for a in standing.attempts) else digest(texts, self.arguments.seed)

    def attempt(self, manifest_id: str, standing: Standing, cofire_rate: float | None) -> Attempt | None:
        if self.effect is None or self.q_value is None:
            return None
        options = self.arguments
        details = asdict(self.effect) | {
            "null_effects": self.effect.null_effects[: options.null_samples],
            "n_nulls": self.n_nulls,
            "q_value": self.q_value,
            "n_prompts": len(self.prompts),
            "cofire_rate": cofire_rate,
            "mediating_heads": self.design.mediating_heads,
        }
        return Attempt(
            Rung.VALIDATED,
            manifest_id,
            self.draw(standing),
            self.passed,
            self.effect.meets_defaults,
            at_least_as_strict_as_defaults(options.sign_frac, options.min_effect, options.fdr_q),
            details,
            undecided=self.passes_alone and self.q_value > min(ALPHA, options.fdr_q),
        )


def correct(tests: Sequence[EdgeTest]) -> None:
    """An edge that is not resolved counts too. It is one for its small effect, and the rest would be the lucky ones."""
    family = [test for test in tests if test.effect]
    for test, q_value in zip(family, q_values([test.p_value for test in family]).tolist(), strict=True):
        test.q_value = q_value if test.is_judged else None


def run_tests(runner: Runner, tests: Sequence[EdgeTest], phase: Callable[[float, float, str], Progress]) -> None:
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
