"""Choosing probes: falsifiable questions, away from the circuit's theme, that the unsteered model gets right."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.views import top_tokens
from mistudio_mcp.schema import Json
from mistudio_mcp.steering.facts import FACTS
from mistudio_mcp.steering.judge import Answer, Hearing, Judge, Unreliable
from mistudio_mcp.steering.schemas import Probe

SPARE = 5
BANK_ROUND = 14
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
    facts = (FACTS[index] for index in np.random.default_rng(seed).permutation(len(FACTS)))
    bank = list(filter(is_neutral, (Probe(prompt=fact.question, expected=fact.answer) for fact in facts)))
    yield from (("bank", bank[start : start + BANK_ROUND]) for start in range(0, len(bank), BANK_ROUND))


@dataclass
class ProbeChoice:
    probes: list[Probe] = field(default_factory=list)
    tried: list[Json] = field(default_factory=list)

    def fill(
        self,
        n: int,
        candidates: Iterator[tuple[str, list[Probe]]],
        answer: Callable[[list[Probe]], list[str]],
        confidence: Callable[[str, str, str], float],
        hearing: Hearing,
    ) -> None:
        """A generated answer may itself be false, so the unsteered model must give it plainly and firmly."""
        for source, probes in candidates:
            for probe, baseline in zip(probes, answer(probes) if probes else [], strict=True):
                if any(probe.prompt == row["prompt"] for row in self.tried):
                    continue
                row = probe.model_dump() | {"source": source, "unsteered_output": baseline, "used": False}
                self.tried.append(row)
                match = stated(baseline, probe.expected)
                if source != "given" and not (
                    match and confidence(probe.prompt, baseline[: match.start()], match[0]) >= LEAST_CONFIDENCE
                ):
                    continue
                if hearing.is_correct(Answer(probe.prompt, probe.expected, baseline)):
                    row["used"] = True
                    self.probes.append(probe)
                elif match:
                    raise Unreliable(
                        f"the judge rejected the unsteered {baseline[:100]!r}, which contains the expected answer"
                    )
                if len(self.probes) == n:
                    return
