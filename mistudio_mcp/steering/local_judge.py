"""A judge that the executor loads itself. It compares the likelihoods of the two verdicts, so it cannot ramble."""

import json
import re
from collections.abc import Sequence

from mistudio_mcp.engine.instructed import InstructionModel
from mistudio_mcp.steering.judge import Answer
from mistudio_mcp.steering.schemas import Probe

_RUN_TOGETHER = re.compile(r"[A-Za-z]{24}|[a-z]{2}[A-Z][a-z]+[A-Z][a-z]{2}")
_STUTTERS = {5: 1, 10: 3}
"""So many words in a row, of which at most so many differ."""
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"


def _in_digits(text: str, expected: str) -> str:
    """The expected number, since a small judge does not take 8 for eight."""
    for number, word in enumerate(_NUMBERS.split()):
        if expected.strip().casefold() in (word, str(number)):
            return re.sub(rf"\b{word}\b", str(number), text, flags=re.IGNORECASE)
    return text


def is_broken(output: str) -> bool:
    words = re.findall(r"[^\W\d]+", output.casefold())
    runs = ((words[at : at + n], most) for n, most in _STUTTERS.items() for at in range(len(words) - n + 1))
    return bool(_RUN_TOGETHER.search(output)) or any(len(set(run)) <= most for run, most in runs)


class LocalJudge:
    def __init__(self, model: InstructionModel) -> None:
        self._model = model

    def is_correct(self, case: Answer) -> bool | None:
        if is_broken(case.output):  # An entailment model finds the answer in such text, and accepts it.
            return False
        expected, output = (_in_digits(text, case.expected) for text in (case.expected, case.output))
        question, output = (json.dumps(" ".join(text.split()), ensure_ascii=False) for text in (case.question, output))
        prompt = (
            f"Premise: The answer to {question} is: {output}\n"
            f"Hypothesis: The answer to {question} is {' '.join(expected.split())}.\n"
            "Does the premise entail the hypothesis? Yes or No."
        )
        choice = self._model.likeliest(prompt, ["Yes", "No"])
        return None if choice is None else choice == 0

    def propose(self, n: int, avoid: Sequence[str], seed: int) -> list[Probe]:
        """None, so the bank is used. Most of what a model this small takes for a fact is false, and a small steered
        model can share the error: the cliff would then be the dial at which it starts to be right."""
        return []
