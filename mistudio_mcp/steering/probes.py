"""Choosing probes: falsifiable questions, away from the circuit's theme, that the unsteered model gets right."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.views import top_tokens
from mistudio_mcp.schema import Json
from mistudio_mcp.steering.facts import QUESTIONS
from mistudio_mcp.steering.judge import Answer, Hearing, Judge, Unreliable
from mistudio_mcp.steering.local_judge import is_broken
from mistudio_mcp.steering.schemas import Probe

SPARE = 20
BANK_ROUND = 30
FEWEST_SEARCHED, GIVEN_KEPT = 3, 5
"""The search keeps so many probes, and so many of the caller's, even if none is then left to confirm it."""
MOST_REJECTED = 0.2
"""The share of plainly right answers that a judge may reject."""
LEAST_CONFIDENCE = 0.75
"""An answer that the model barely prefers flips under any push, and would put the cliff at the onset."""

_SENTENCE_END = re.compile(r"(?<=\w\w[.!?])\s|\n")
_COMMON = {"the", "and", "what", "which", "who", "for", "from", "that", "was", "are", "has", "with", "does", "called"}


def _words(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"\w{3,}", text.casefold()) if word not in _COMMON}


def theme_of(circuit: Circuit) -> list[str]:
    """The words of its members' labels and top tokens."""
    texts = [member.cluster_name or "" for member in circuit.members]
    for member in circuit.members:
        texts += [*(member.top_tokens or []), *(member.promotes or [])]
        texts += [text for f in member.features for text in (f.label or "", *top_tokens(circuit, member, f))]
    return sorted(_words(" ".join(texts)))


def _find(text: str, expected: str) -> re.Match[str] | None:
    return re.search(rf"(?<!\w){re.escape(expected.strip(' .'))}s?(?!\w)", text, re.IGNORECASE)


def stated(output: str, expected: str) -> re.Match[str] | None:
    """Where an output plainly gives the expected answer: in its first sentence, with no negation there.
    A base model often mentions an answer while it rambles, and a judge is right to reject that."""
    end = _SENTENCE_END.search(output, len(output) - len(output.lstrip()))
    sentence = output[: end.start()] if end else output
    return None if re.search(r"\b(?:not|no|never)\b|n't|\?", sentence, re.IGNORECASE) else _find(sentence, expected)


def rounds(
    given: Sequence[Probe], judge: Judge, n: int, theme: Sequence[str], seed: int
) -> Iterator[tuple[str, list[Probe]]]:
    """The caller's, the judge's, then the bank's. A later round is made only if it is needed."""

    def is_neutral(probe: Probe) -> bool:
        return not _words(f"{probe.prompt} {probe.expected}") & set(theme) and not _find(probe.prompt, probe.expected)

    yield "given", list(given)
    yield "judge", list(filter(is_neutral, judge.propose(n + SPARE, theme[:200], seed)))
    questions = [Probe(prompt=prompt, expected=expected) for prompt, expected in QUESTIONS.items()]
    bank = list(filter(is_neutral, (questions[n] for n in np.random.default_rng(seed).permutation(len(questions)))))
    yield from (("bank", bank[start : start + BANK_ROUND]) for start in range(0, len(bank), BANK_ROUND))


@dataclass
class ProbeChoice:
    probes: list[Probe] = field(default_factory=list)
    """For the search."""
    fresh: list[Probe] = field(default_factory=list)
    """For confirming its result. They need not be firm, since the facts that a user meets are not."""
    tried: list[Json] = field(default_factory=list)

    def fill(
        self,
        n: int,
        n_fresh: int,
        candidates: Iterator[tuple[str, list[Probe]]],
        answer: Callable[[list[Probe]], list[str]],
        confidence: Callable[[str, str, str], float],
        hearing: Hearing,
    ) -> None:
        """A generated answer may itself be false, so the unsteered model must give it plainly."""
        rejected, n_given = [], 0
        answered = ((s, *pair) for s, own in candidates if own for pair in zip(own, answer(own), strict=True))
        for source, probe, baseline in answered:
            if any(probe.prompt == row["prompt"] for row in self.tried):
                continue
            self.tried.append(probe.model_dump() | {"source": source, "unsteered_output": baseline})
            match = stated(baseline, probe.expected)
            is_searched = len(self.probes) < n and (
                source == "given"
                or (match and confidence(probe.prompt, baseline[: match.start()], match[0]) >= LEAST_CONFIDENCE)
            )
            if not is_searched and not (match and len(self.fresh) < n_fresh):
                continue
            if hearing.is_correct(Answer(probe.prompt, probe.expected, baseline)):
                (self.probes if is_searched else self.fresh).append(probe)
                n_given += source == "given"
            elif match and not is_broken(baseline):
                rejected.append(baseline)
            if (len(self.probes), len(self.fresh)) == (n, n_fresh):
                break
        self._share(max(min(n_given, GIVEN_KEPT), FEWEST_SEARCHED), n_fresh)
        if len(rejected) > MOST_REJECTED * (len(rejected) + len(self.probes) + len(self.fresh)):
            raise Unreliable(
                f"the judge rejected the unsteered {rejected[0][:100]!r}, which contains the expected answer"
            )

    def _share(self, kept: int, n_fresh: int) -> None:
        """Where the model knows few, the search does not take most of them."""
        while len(self.probes) > kept and len(self.fresh) < min(n_fresh, len(self.probes)):
            self.fresh.append(self.probes.pop())
        searched, fresh = ({probe.prompt for probe in probes} for probes in (self.probes, self.fresh))
        for row in self.tried:
            row |= {"used": row["prompt"] in searched, "fresh": row["prompt"] in fresh}
