"""One edge's test: its design, its verdict and its rows in the manifest."""

from dataclasses import asdict, dataclass

from mistudio_mcp.discovery.pairs import edge_type
from mistudio_mcp.experiments.corpus import Sampler, own_stream
from mistudio_mcp.experiments.edges import EdgeDesign, EdgePrompt, draw_design, draw_prompts
from mistudio_mcp.graph import evidence
from mistudio_mcp.graph.evidence import MIN_NULL_SAMPLES, MIN_PROMPTS, Attempt, Rung, Standing
from mistudio_mcp.schema import digest
from mistudio_mcp.validation.payloads import MeasuredPrompt, TestedEdge
from mistudio_mcp.validation.request import ChosenEdge, Selection
from mistudio_mcp.validation.schemas import EdgeResult, ValidateEdges
from mistudio_mcp.validation.verdict import Effect, Measurements, summarize

SHOWN_HISTORY = 20
SHOWN_EXAMPLE = 300


@dataclass
class EdgeTest:
    chosen: ChosenEdge
    arguments: ValidateEdges
    design: EdgeDesign
    prompts: list[EdgePrompt]
    cofire_rate: float | None
    measured: Measurements | None = None

    @classmethod
    def plan(cls, sampler: Sampler, chosen: ChosenEdge, arguments: ValidateEdges) -> "EdgeTest":
        settings = (arguments.seed, arguments.prompts_per_edge, arguments.null_samples, arguments.baseline)
        rng = own_stream(chosen.claim, "validation", *settings)
        spent = {text for attempt in chosen.standing.at(Rung.ATTRIBUTION) for text in attempt.details["prompts"]}
        prompts = draw_prompts(sampler, chosen.edge, arguments.prompts_per_edge, spent, rng)
        design = draw_design(sampler, chosen.edge, arguments.null_samples, arguments.baseline == "mean", rng)
        return cls(chosen, arguments, design, prompts, sampler.cofire_rate(chosen.edge))

    @property
    def obstacle(self) -> str | None:
        """Why the edge cannot be tested."""
        if len(self.prompts) < MIN_PROMPTS:
            return f"the two fire together in {len(self.prompts)} distinct contexts, and {MIN_PROMPTS} are needed"
        if len(self.design.null_features) < MIN_NULL_SAMPLES:
            return (
                f"the null has {len(self.design.null_features)} of the {MIN_NULL_SAMPLES} unrelated features it needs"
            )
        return None

    @property
    def effect(self) -> Effect | None:
        across_positions = self.design.mediating_heads is not None
        return summarize(self.measured, self.design.scale, across_positions) if self.measured else None

    @property
    def passed(self) -> bool | None:
        """None if the edge could not be tested, or its effect is not resolved."""
        if (effect := self.effect) is None or not effect.is_resolved(self.arguments.min_effect):
            return None
        return effect.shortfall(self.arguments.sign_frac, self.arguments.min_effect) is None

    @property
    def _strict(self) -> bool:
        return evidence.at_least_as_strict_as_defaults(self.arguments.sign_frac, self.arguments.min_effect)

    def attempt(self, manifest_id: str) -> Attempt | None:
        if (effect := self.effect) is None or self.passed is None:
            return None
        texts = sorted((prompt.tokens, prompt.positions) for prompt in self.prompts)
        draw = digest(texts, self.design.null_features, self.arguments.baseline)
        details = {**asdict(effect), "n_prompts": len(self.prompts), "cofire_rate": self.cofire_rate}
        details |= {"mediating_heads": self.design.mediating_heads} if self.design.mediating_heads else {}
        return Attempt(
            Rung.VALIDATED, manifest_id, draw, bool(self.passed), effect.meets_defaults, self._strict, details
        )

    def _reason(self, standing: Standing) -> str:
        if (effect := self.effect) is None:
            return f"{evidence.NOT_TESTABLE}: {self.obstacle}"
        why = effect.shortfall(self.arguments.sign_frac, self.arguments.min_effect)
        if self.passed is None:
            return f"{evidence.UNRESOLVED}: {why}"
        verdict = standing.verdict(standing.at(Rung.VALIDATED)[-1])
        if verdict == evidence.PASSED_WITHOUT_RUNG:
            why = "most attempts must pass" if self._strict else "the thresholds are looser than the defaults"
        return f"{verdict}: {why}" if why else verdict

    def result(self, selection: Selection, standing: Standing) -> EdgeResult:
        effect, n = self.effect, len(self.prompts)
        return EdgeResult(
            up=selection.describe(self.design.up),
            down=selection.describe(self.design.down),
            type=edge_type(self.chosen.type, standing),
            passed=bool(self.passed),
            reason=self._reason(standing),
            n_prompts=n,
            mediating_heads=self.design.mediating_heads,
            example=self.prompts[self.measured.clean.argmax()].text[:SHOWN_EXAMPLE]
            if self.measured and self.design.mediating_heads
            else None,
            heldout_share=sum(prompt.heldout for prompt in self.prompts) / n if n else None,
            cofire_rate=self.cofire_rate,
            rung=standing.rung,
            rung_language=standing.rung.language,
            **(asdict(effect) if effect else {}),
        )

    def manifest_row(self, result: EdgeResult, standing: Standing, orderings: list[str]) -> TestedEdge:
        effect, history = self.effect, standing.at(Rung.VALIDATED)[-SHOWN_HISTORY:]
        row = {
            **result.model_dump(mode="json"),
            **(asdict(effect) if effect else {}),
            "orderings": orderings,
            "design": self.design,
            "history": [{"manifest_id": attempt.source_id, "passed": attempt.passed} for attempt in history],
        }
        return TestedEdge.model_validate(row)

    def prompt_rows(self, edge_number: int) -> list[MeasuredPrompt]:
        if self.measured is None:
            return []
        columns = {name: values.tolist() for name, values in asdict(self.measured).items() if values is not None}
        return [
            MeasuredPrompt(edge=edge_number, **prompt.model_dump(), **{name: own[n] for name, own in columns.items()})
            for n, prompt in enumerate(self.prompts)
        ]
