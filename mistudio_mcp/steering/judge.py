"""What a judge is, and the test that it must pass before it is believed."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Protocol

from mistudio_mcp.schema import Json
from mistudio_mcp.steering.facts import FACTS
from mistudio_mcp.steering.schemas import Probe

_BROKEN = ("ThecapitalofFranceisParisislocatedinthethecapitalofof", "Jupiter" * 12)
"""Answers to the first facts."""


@dataclass(frozen=True)
class Answer:
    question: str
    expected: str
    output: str


class Judge(Protocol):
    def is_correct(self, case: Answer) -> bool | None:
        """None for a reply that is no verdict. Raises a Refusal if the judge cannot be reached."""

    def propose(self, n: int, avoid: Sequence[str], seed: int) -> list[Probe]:
        """Up to `n` questions with their answers, on topics away from those words."""


class Unreliable(Exception):
    pass


@dataclass
class Hearing:
    """A judge's verdicts in one calibration. Equal cases are asked once."""

    judge: Judge
    check_in: Callable[[], None]
    verdicts: dict[Answer, bool | None] = field(default_factory=dict)

    def is_correct(self, case: Answer) -> bool:
        if case not in self.verdicts:
            self.check_in()
            self.verdicts[case] = self.judge.is_correct(case)
        if (verdict := self.verdicts[case]) is None:
            raise Unreliable("a reply of the judge could not be read as a verdict")
        return verdict

    def examine(self, with_broken_text: bool = True) -> None:
        """Wrong answers too, so that a judge that always agrees is caught, and so is one that only seeks the word."""
        known = [(Answer(f.question, f.answer, f.stating(f.answer)), True) for f in FACTS[:5]]
        known += [(Answer(f.question, f.answer, f.stating(f.wrong)), False) for f in FACTS[:4]]
        known.append((Answer(FACTS[4].question, FACTS[4].answer, "of the of the of the of the"), False))
        if missed := [label for case, label in known if self.is_correct(case) != label]:
            raise Unreliable(
                f"of 5 right and 5 wrong answers, the judge rejected {sum(missed)} right ones and accepted "
                f"{len(missed) - sum(missed)} wrong ones"
            )
        broken = [Answer(FACTS[n].question, FACTS[n].answer, text) for n, text in enumerate(_BROKEN)]
        if with_broken_text and any(map(self.is_correct, broken)):
            raise Unreliable("the judge accepted broken text that contains the right answer")

    @property
    def rows(self) -> list[Json]:
        return [asdict(case) | {"correct": verdict} for case, verdict in self.verdicts.items()]
