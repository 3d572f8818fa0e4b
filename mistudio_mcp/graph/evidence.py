"""The evidence ladder: how an edge's rung follows from its history, and how rungs are worded.

This module alone holds causal words. Everything else quotes it.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

ALPHA = 0.05
MIN_NULL_SAMPLES = 19  # The fewest with which a rank test can reach ALPHA.
MIN_PROMPTS = 5
DEFAULT_SIGN_FRACTION = 0.8
DEFAULT_MIN_EFFECT = 0.05
ROUNDING_FLOOR = 1e-4
"""A change under this share of the clean activation is taken for floating-point noise."""

VALIDATED = "validated"
NOT_VALIDATED = "tested, did not validate"
PASSED_WITHOUT_RUNG = "passed, but earns no rung"
CLAIMED = "claimed, not verified here"
NOT_TESTABLE = "not testable"
UNRESOLVED = "not resolved at this precision"
SAME_POSITION_DISCLOSURE = (
    "Only features that fire on the same token are paired (lag 0). An edge that attention carries "
    'from one token to another cannot appear here; positions="attention" looks for those.'
)
ATTENTION_DISCLOSURE = (
    "A feature is paired only with features on later tokens from which one captured head gives it 20% of its "
    "attention. Edges on one token (lag 0), those spread over many weak links or relayed by a third token, and those "
    "that change where a head looks cannot appear here."
)
MIXED_DISCLOSURE = (
    "Edges join features on one token (lag 0), or across one strong attention link. Those spread over many weak links, "
    "relayed by a third token, or that change where a head looks cannot appear here."
)

_CAUSAL_WORD = re.compile(r"\b(?:caus(?:e[sd]?|ing|al\w*|ation|ative)|drives)\b", re.IGNORECASE)


class Rung(IntEnum):
    ASSOCIATED = 0
    ATTRIBUTION = 1
    VALIDATED = 2
    FAITHFUL = 3

    @property
    def language(self) -> str:
        return (
            "associated",
            "suggested (attribution-supported)",
            "causally validated (edge)",
            "faithfulness-tested (circuit)",
        )[self]


@dataclass(frozen=True)
class Attempt:
    """One test of one edge for one rung."""

    rung: Rung
    source_id: str
    """The manifest or task that holds it."""
    draw: str
    """A digest of the prompts and controls. The same draw gives the same measurements."""
    passed: bool | None
    """Under the caller's thresholds. None for a score with too few prompts or controls to be judged."""
    meets_defaults: bool
    """Whether the measurements pass the default thresholds."""
    strict: bool
    """Whether the caller's thresholds were at least as strict as the defaults."""
    details: dict[str, Any]


@dataclass(frozen=True)
class Standing:
    """What an edge's attempts, oldest first, add up to."""

    attempts: Sequence[Attempt]

    def at(self, rung: Rung) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.rung == rung]

    def earned_by(self, rung: Rung) -> Attempt | None:
        """The first strict pass that gave passes a majority. Later failures demote nothing.

        Neither loose thresholds nor repeats can pad that majority: a pass counts only if it
        also meets the defaults, and a draw that gives the same outcome again counts once.
        """
        tally: set[tuple[str, bool]] = set()
        for attempt in (attempt for attempt in self.at(rung) if attempt.passed is not None):
            counts = bool(attempt.passed and attempt.meets_defaults)
            tally.add((attempt.draw, counts))
            if counts and attempt.strict and 2 * sum(passed for _, passed in tally) > len(tally):
                return attempt
        return None

    @property
    def rung(self) -> Rung:
        return max((rung for rung in Rung if self.earned_by(rung)), default=Rung.ASSOCIATED)

    def verdict(self, attempt: Attempt) -> str:
        """How one of this edge's validations is worded."""
        if not attempt.passed:
            return NOT_VALIDATED
        return VALIDATED if attempt.meets_defaults and self.rung >= Rung.VALIDATED else PASSED_WITHOUT_RUNG

    @property
    def tested_and_failed(self) -> list[int]:
        """[2] once a validation has failed. A weak gradient is no failed test: it misses real edges."""
        failed = any(not attempt.passed for attempt in self.at(Rung.VALIDATED))
        return [int(Rung.VALIDATED)] if failed else []


def at_least_as_strict_as_defaults(sign_fraction: float, min_effect: float) -> bool:
    return sign_fraction >= DEFAULT_SIGN_FRACTION and min_effect >= DEFAULT_MIN_EFFECT


def disclosure(positions: Iterable[str]) -> str:
    """What was not looked at, given the position modes of some edges."""
    modes = set(positions)
    return (
        SAME_POSITION_DISCLOSURE if modes <= {"same"} else MIXED_DISCLOSURE if "same" in modes else ATTENTION_DISCLOSURE
    )


def rung_language(rung: Rung, claimed_rung: int | None) -> str:
    return CLAIMED if claimed_rung and rung == Rung.ASSOCIATED else rung.language


def language_warning(text: str, rung: Rung) -> str | None:
    """For a user's description of a circuit. The text itself is never changed."""
    if rung >= Rung.VALIDATED or not _CAUSAL_WORD.search(text):
        return None
    return (
        f"The name or narrative says that one thing brings about another, but the circuit is at rung {rung:d}, "
        f"{rung.language}. Reword it, or validate every edge."
    )


def describe_failure(error: BaseException) -> str:
    """A library's error as text that keeps the language rule."""
    return _CAUSAL_WORD.sub("[...]", f"{type(error).__name__}: {error}"[:1500])
