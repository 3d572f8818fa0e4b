"""An edge's test beside its earlier ones, as a reply and a manifest show it."""

from dataclasses import asdict, dataclass
from functools import cached_property

from mistudio_mcp.discovery.pairs import edge_type
from mistudio_mcp.graph import evidence
from mistudio_mcp.graph.evidence import Rung
from mistudio_mcp.graph.standing import Attempt, Standing
from mistudio_mcp.schema import rounded
from mistudio_mcp.validation.edge_test import EdgeTest
from mistudio_mcp.validation.payloads import MeasuredPrompt, TestedEdge
from mistudio_mcp.validation.request import ChosenEdge, Selection
from mistudio_mcp.validation.schemas import EdgeResult

SHOWN_HISTORY = 20
SHOWN_EXAMPLE = 300


@dataclass
class EdgeReport:
    chosen: ChosenEdge
    test: EdgeTest
    cofire_rate: float | None
    before: Standing
    manifest_id: str

    @cached_property
    def attempt(self) -> Attempt | None:
        return self.test.attempt(self.manifest_id, self.before, self.cofire_rate)

    @cached_property
    def standing(self) -> Standing:
        return Standing([*self.before.attempts, *filter(None, [self.attempt])])

    @cached_property
    def verdict(self) -> str:
        if self.attempt is None:
            return evidence.UNRESOLVED if self.test.effect else evidence.NOT_TESTABLE
        return self.standing.verdict(self.attempt)

    @property
    def passed(self) -> bool | None:
        """None if it could not be judged."""
        return self.standing.reads_as_pass(self.attempt) if self.attempt else None

    def _explanation(self) -> str | None:
        if self.attempt is None:
            return self.test.shortfall
        first = self.standing.counted_for(self.attempt)
        if first is not self.attempt and first.vote != self.attempt.vote and self.attempt.vote:
            repeat = f"it repeats the test in {first.source_id}, whose verdict stands; a new test needs another seed"
            return "; ".join(filter(None, [self.test.shortfall, repeat]))
        if self.verdict == evidence.NOT_VALIDATED and self.attempt.undecided:
            return "it misses the correction, and the default thresholds too"
        if self.verdict == evidence.UNDECIDED:
            return "it passes alone, and misses the correction for testing many edges; test it with another seed"
        if self.verdict == evidence.PASSED_WITHOUT_RUNG:
            tally = self.standing.tally(Rung.VALIDATED)
            loose = "the thresholds are looser than the defaults"
            return f"most attempts must pass with one sign, and {tally}" if self.attempt.strict else loose
        return "it inhibits" if self.verdict == evidence.VALIDATED and self.attempt.sign < 0 else self.test.shortfall

    def result(self, selection: Selection) -> EdgeResult:
        test, design, n = self.test, self.test.design, len(self.test.prompts)
        return EdgeResult(
            up=selection.describe(self.chosen.edge.up),
            down=selection.describe(self.chosen.edge.down),
            port=self.chosen.edge.port,
            type=edge_type(self.chosen.type, self.standing),
            passed=bool(self.passed),
            reason=": ".join(filter(None, [self.verdict, self._explanation()])),
            q_value=test.q_value,
            nulls=design.null_kinds(test.n_nulls),
            n_prompts=n,
            mediating_heads=design.mediating_heads,
            example=test.prompts[test.measured.clean.argmax()].text[:SHOWN_EXAMPLE]
            if test.measured and design.mediating_heads
            else None,
            heldout_share=sum(prompt.heldout for prompt in test.prompts) / n if n else None,
            cofire_rate=self.cofire_rate,
            rung=self.standing.rung,
            rung_language=self.standing.rung.language,
            tally=self.standing.tally(Rung.VALIDATED).view,
            **(asdict(test.effect) if test.effect else {}),
        )

    def manifest_row(self, result: EdgeResult, orderings: list[str]) -> TestedEdge:
        test, history = self.test, self.standing.at(Rung.VALIDATED)[-SHOWN_HISTORY:]
        row = {
            **result.model_dump(mode="json"),
            **(asdict(test.effect) if test.effect else {}),
            "null_effects": test.effect and [rounded(effect) for effect in test.effect.null_effects],
            "passed_here": test.passed,
            "orderings": orderings,
            "design": test.design.model_copy(update={"null_features": test.design.null_features[: test.n_nulls]}),
            "history": [{"manifest_id": a.source_id, "passed": a.passed, "vote": a.vote} for a in history],
        }
        return TestedEdge.model_validate(row)

    def prompt_rows(self, edge_number: int) -> list[MeasuredPrompt]:
        if (measured := self.test.measured) is None:
            return []
        columns = {name: values.tolist() for name, values in vars(measured).items() if values is not None}
        columns["null_drops"] = measured.null_drops[:, : self.test.arguments.null_samples].tolist()
        return [
            MeasuredPrompt(edge=edge_number, **prompt.model_dump(), **{name: own[n] for name, own in columns.items()})
            for n, prompt in enumerate(self.test.prompts)
        ]
