"""One test of one edge, on any subject: from its effect to its verdict and its vote."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import cast

from mistudio_mcp.assets.provenance import Delta
from mistudio_mcp.graph.evidence import ALPHA, DEFAULT_SIGN_FRACTION, Rung
from mistudio_mcp.graph.standing import Attempt, Standing
from mistudio_mcp.graph.subjects import CORPUS, Subject
from mistudio_mcp.schema import Json, Model
from mistudio_mcp.validation.correction import q_values
from mistudio_mcp.validation.payloads import Tested
from mistudio_mcp.validation.schemas import EdgeOptions
from mistudio_mcp.validation.verdict import Effect


@dataclass(kw_only=True)
class Examination(ABC):
    arguments: EdgeOptions
    subject: Subject = CORPUS
    effect: Effect | None = None
    q_value: float | None = None

    @property
    @abstractmethod
    def obstacle(self) -> str | None:
        """Why the edge cannot be tested."""

    @abstractmethod
    def draw(self, standing: Standing) -> str:
        """What identifies it among the edge's tests."""

    @property
    @abstractmethod
    def facts(self) -> Json:
        """What an `EdgeResult` says of how it was tested."""

    @property
    @abstractmethod
    def stored_design(self) -> Model: ...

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
        return len(self.effect.null_effects) if self.effect else 0

    @property
    def p_value(self) -> float:
        """As the correction counts it."""
        return self.effect.p_value if self.effect and self.passes_alone else 1.0

    def attempt(self, manifest_id: str, standing: Standing) -> Attempt | None:
        if self.effect is None or self.q_value is None:
            return None
        options = self.arguments
        details = asdict(self.effect) | {
            "null_effects": self.effect.null_effects[: options.null_samples],
            "n_nulls": self.n_nulls,
            "q_value": self.q_value,
            **{name: self.facts.get(name) for name in ("n_prompts", "cofire_rate", "mediating_heads")},
        }
        return Attempt(
            Rung.VALIDATED,
            manifest_id,
            self.draw(standing),
            self.passed,
            self.effect.shortfall(DEFAULT_SIGN_FRACTION, options.default_min_effect) is None,
            options.is_strict,
            details,
            self.subject,
            undecided=self.passes_alone and self.q_value > min(ALPHA, options.fdr_q),
        )

    def beside(self, row: Tested, name: str) -> Delta:
        """Compared with the same test in a manifest."""
        effect = cast(Effect, self.effect)
        before, after = [row.effect_size or 0, *(row.null_effects or [])], [effect.effect_size, *effect.null_effects]
        if row.passed_here is None:  # It ran when only a drop could pass, and nothing was corrected.
            same_verdict = row.passed == (self.passes_alone and effect.sign > 0)
        else:
            same_verdict = row.passed_here == self.passed
        delta = max(abs(new - old) for old, new in zip(before, after, strict=False))
        return Delta(name=name, original=before[0], reproduced=after[0], delta=delta, same_verdict=same_verdict)


def correct(tests: Sequence[Examination]) -> None:
    """An edge that is not resolved counts too. It is one for its small effect, and the rest would be the lucky ones."""
    family = [test for test in tests if test.effect]
    for test, q_value in zip(family, q_values([test.p_value for test in family]).tolist(), strict=True):
        test.q_value = q_value if test.is_judged else None
