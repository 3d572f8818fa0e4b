"""How the tests of a claim add up to its rung."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from mistudio_mcp.graph.claims import Sign
from mistudio_mcp.graph.evidence import NOT_VALIDATED, PASSED_WITHOUT_RUNG, UNDECIDED, VALIDATED, Rung
from mistudio_mcp.graph.schemas import TallyView
from mistudio_mcp.graph.subjects import CORPUS, Subject, alike

Vote = Literal["pass", "fail", "undecided"]


@dataclass(frozen=True)
class Attempt:
    """One test of one claim for one rung."""

    rung: Rung
    source_id: str
    """The manifest or task that holds it."""
    draw: str
    """What identifies the test. The same draw gives the same measurements."""
    passed: bool | None
    """Under the caller's thresholds. None for a test that cannot be judged, or a milder one."""
    meets_defaults: bool
    """Whether the measurements, taken alone, pass the default thresholds."""
    strict: bool
    """Whether the caller's thresholds were at least as strict as the defaults."""
    details: dict[str, Any]
    subject: Subject = CORPUS
    undecided: bool = False
    """It passes alone, and misses the correction for testing many edges, the caller's or the default one."""

    @property
    def sign(self) -> Sign:
        return -1 if self.details.get("sign") == -1 else 1

    @property
    def vote(self) -> Vote | None:
        """A loose test can only count against. Otherwise it would be a free look for a lucky seed."""
        if self.passed is None:
            return None
        if not self.meets_defaults:
            return "fail"
        if self.undecided:
            return "undecided"
        return "fail" if not self.passed else "pass" if self.strict else None


@dataclass(frozen=True)
class Tally:
    """A claim's distinct tests for one rung on one subject, oldest first."""

    tests: Sequence[Attempt] = ()

    @cached_property
    def passes(self) -> list[Attempt]:
        """Those of the more frequent sign. The others count against them."""
        passed = [test for test in self.tests if test.vote == "pass"]
        signs = Counter(test.sign for test in passed)
        return [test for test in passed if test.sign == (-1 if signs[-1] > signs[1] else 1)]

    @cached_property
    def voters(self) -> list[Attempt]:
        return [test for test in self.tests if test.vote != "undecided"]

    @property
    def against(self) -> list[Attempt]:
        return [test for test in self.voters if test not in self.passes]

    @property
    def holds(self) -> bool:
        return 2 * len(self.passes) > len(self.voters)

    @property
    def deciding(self) -> Attempt | None:
        """A test whose outcome is the tally's."""
        return self.passes[0] if self.holds else next(reversed(self.against or self.tests), None)

    @property
    def view(self) -> TallyView:
        return TallyView(passes=len(self.passes), tests=len(self.voters), undecided=len(self.tests) - len(self.voters))

    def __str__(self) -> str:
        view = self.view
        undecided = f", and {view.undecided} {UNDECIDED}" * bool(view.undecided)
        return f"{view.passes} of {view.tests} test{'s' * (view.tests != 1)} passed{undecided}"


@dataclass(frozen=True)
class Standing:
    """What a claim's attempts, oldest first, add up to."""

    attempts: Sequence[Attempt]

    def at(self, rung: Rung) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.rung == rung]

    def about(self, subject: Subject) -> "Standing":
        """The tests on that subject and, for a rung on which none of those votes, the tests on a corpus."""
        group = next(own for own in alike([subject, *(a.subject for a in self.attempts)]) if subject in own)
        decided = {a.rung for a in self.attempts if a.subject in group and a.vote in ("pass", "fail")}
        return Standing(
            [a for a in self.attempts if a.subject in group or (a.subject == CORPUS and a.rung not in decided)]
        )

    def tallies(self, rung: Rung) -> list[Tally]:
        """One for each subject. Where a test was repeated, its first verdict stands."""
        voting, tallies = [attempt for attempt in self.at(rung) if attempt.vote], []
        for group in alike([attempt.subject for attempt in voting]):
            first: dict[str, Attempt] = {}
            for attempt in (attempt for attempt in voting if attempt.subject in group):
                first.setdefault(attempt.draw, attempt)
            tallies.append(Tally(list(first.values())))
        return tallies

    def tally(self, rung: Rung) -> Tally:
        """One that holds, or else that of the latest subject."""
        tallies = self.tallies(rung)
        return next((tally for tally in tallies if tally.holds), tallies[-1] if tallies else Tally())

    def tally_on(self, rung: Rung, subject: Subject) -> Tally:
        own = (tally for tally in self.tallies(rung) if any(test.subject.resembles(subject) for test in tally.tests))
        return next(own, Tally())

    def is_validated_for(self, subject: Subject) -> bool:
        return self.about(subject).rung == Rung.VALIDATED

    def earned_by(self, rung: Rung) -> Attempt | None:
        return tally.deciding if (tally := self.tally(rung)).holds else None

    @cached_property
    def rung(self) -> Rung:
        """A failure lowers no rung that was earned by another kind of test."""
        return max((rung for rung in {a.rung for a in self.attempts} if self.earned_by(rung)), default=Rung.ASSOCIATED)

    @property
    def sign(self) -> Sign | None:
        return test.sign if (test := self.earned_by(Rung.VALIDATED)) else None

    def counted_for(self, attempt: Attempt) -> Attempt:
        """The attempt whose verdict stands for this one."""
        tests = self.tally_on(attempt.rung, attempt.subject).tests
        return next((test for test in tests if test.draw == attempt.draw), attempt)

    def verdict(self, attempt: Attempt) -> str:
        """How one of this edge's validations is worded."""
        first, tally = self.counted_for(attempt), self.tally_on(attempt.rung, attempt.subject)
        if not attempt.passed and (not attempt.undecided or first.vote == "fail"):
            return NOT_VALIDATED
        if first.vote != "pass" and (not attempt.passed or (attempt.strict and first.vote == "undecided")):
            return UNDECIDED
        return VALIDATED if attempt.meets_defaults and tally.holds and first in tally.passes else PASSED_WITHOUT_RUNG

    def reads_as_pass(self, attempt: Attempt) -> bool:
        return self.verdict(attempt) in (VALIDATED, PASSED_WITHOUT_RUNG)

    @property
    def tested_and_failed(self) -> list[int]:
        """[2] once a validation has failed. A weak gradient is no failed test: it misses real edges."""
        failed = any(not attempt.passed and attempt.vote == "fail" for attempt in self.at(Rung.VALIDATED))
        return [int(Rung.VALIDATED)] if failed else []
