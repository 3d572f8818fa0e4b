"""An edge's test beside its earlier ones, as a reply and a manifest show it."""

from dataclasses import asdict, dataclass
from functools import cached_property

from mistudio_mcp.discovery.candidates import edge_type, known_type, type_basis
from mistudio_mcp.graph import evidence
from mistudio_mcp.graph.evidence import Rung
from mistudio_mcp.graph.standing import Attempt, Standing
from mistudio_mcp.schema import Json, rounded
from mistudio_mcp.validation.examination import Examination
from mistudio_mcp.validation.request import ChosenEdge, Selection
from mistudio_mcp.validation.schemas import EdgeResult

SHOWN_HISTORY = 20


@dataclass
class EdgeReport:
    chosen: ChosenEdge
    test: Examination
    history: Standing
    """On all subjects."""
    manifest_id: str

    @cached_property
    def attempt(self) -> Attempt | None:
        return self.test.attempt(self.manifest_id, self.history.about(self.test.subject))

    @cached_property
    def standing(self) -> Standing:
        return Standing([*self.history.attempts, *filter(None, [self.attempt])]).about(self.test.subject)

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
            fresh = "on other examples" if self.test.subject.behavior_id else "with another seed"
            return f"it passes alone, and misses the correction for testing many edges; test it {fresh}"
        if self.verdict == evidence.PASSED_WITHOUT_RUNG:
            tally = self.standing.tally(Rung.VALIDATED)
            loose = "the thresholds are looser than the defaults"
            return f"most attempts must pass with one sign, and {tally}" if self.attempt.strict else loose
        if self.verdict == evidence.VALIDATED and self.attempt.sign < 0:
            return "it works against the behaviour" if self.test.subject.behavior_id else "it inhibits"
        return self.test.shortfall

    def result(self, selection: Selection) -> EdgeResult:
        test = self.test
        return EdgeResult(
            up=selection.describe(self.chosen.edge.up),
            down=selection.describe(self.chosen.edge.down),
            port=self.chosen.edge.port,
            type=known_type(
                edge_type(self.chosen.type, self.standing), type_basis(self.standing, self.chosen.type_basis)
            ),
            passed=bool(self.passed),
            reason=": ".join(filter(None, [self.verdict, self._explanation()])),
            q_value=test.q_value,
            **test.facts,
            rung=self.standing.rung,
            rung_language=self.standing.rung.language,
            tally=self.standing.tally(Rung.VALIDATED).view,
            **(asdict(test.effect) if test.effect else {}),
        )

    def manifest_row(self, result: EdgeResult, orderings: list[str]) -> Json:
        test, history = self.test, self.standing.at(Rung.VALIDATED)[-SHOWN_HISTORY:]
        return {
            **result.model_dump(mode="json"),
            **(asdict(test.effect) if test.effect else {}),
            "null_effects": test.effect and [rounded(effect) for effect in test.effect.null_effects],
            "passed_here": test.passed,
            "orderings": orderings,
            "design": test.stored_design,
            "history": [{"manifest_id": a.source_id, "passed": a.passed, "vote": a.vote} for a in history],
        }
