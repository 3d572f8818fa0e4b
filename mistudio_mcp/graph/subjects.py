"""What a claim is tested on: a corpus, or one behaviour. Tests of different subjects never vote together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from mistudio_mcp.schema import digest

EXAMPLE_DIGITS = 10


@dataclass(frozen=True)
class Subject:
    behavior_id: str | None = None
    """None for a corpus. All corpora are one subject, since what is read on them is the downstream activation."""
    name: str = field(default="corpus", compare=False)
    examples: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """A digest of each prompt with its answers."""

    @classmethod
    def of_behavior(cls, behavior_id: str, name: str, examples: Iterable[tuple[list[int], list[list[int]]]]) -> Self:
        digests = frozenset(digest(prompt, sorted(answers))[:EXAMPLE_DIGITS] for prompt, answers in examples)
        return cls(behavior_id, name, digests)

    @property
    def title(self) -> str:
        return f'the behaviour "{self.name}"' if self.behavior_id else "a corpus"

    def resembles(self, other: "Subject") -> bool:
        """Most examples of each are in the other, so neither dropping nor adding a few buys a new tally."""
        return self == other or 2 * len(self.examples & other.examples) > max(len(self.examples), len(other.examples))


CORPUS = Subject()


def alike(subjects: Sequence[Subject]) -> list[set[Subject]]:
    """Groups in which each resembles another. They are the same for every order of `subjects`."""
    groups: list[set[Subject]] = []
    for subject in dict.fromkeys(subjects):
        joined = [group for group in groups if any(map(subject.resembles, group))]
        groups = [*(group for group in groups if group not in joined), {subject}.union(*joined)]
    return groups
