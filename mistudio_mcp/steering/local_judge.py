"""A judge that the executor loads itself. It compares the likelihoods of the two verdicts, so it cannot ramble."""

import json
from collections.abc import Sequence

from mistudio_mcp.engine.instructed import InstructionModel
from mistudio_mcp.steering.judge import Answer
from mistudio_mcp.steering.schemas import Probe


class LocalJudge:
    def __init__(self, model: InstructionModel) -> None:
        self._model = model

    def is_correct(self, case: Answer) -> bool | None:
        question, output = (
            json.dumps(" ".join(text.split()), ensure_ascii=False) for text in (case.question, case.output)
        )
        prompt = (
            f"Premise: The answer to {question} is: {output}\n"
            f"Hypothesis: The answer to {question} is {' '.join(case.expected.split())}.\n"
            "Does the premise entail the hypothesis? Yes or No."
        )
        choice = self._model.likeliest(prompt, ["Yes", "No"])
        return None if choice is None else choice == 0

    def propose(self, n: int, avoid: Sequence[str], seed: int) -> list[Probe]:
        """None, so the bank is used. Most of what a model this small takes for a fact is false, and a small steered
        model can share the error: the cliff would then be the dial at which it starts to be right."""
        return []
