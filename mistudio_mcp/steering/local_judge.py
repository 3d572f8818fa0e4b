"""A judge that the executor loads itself. It compares the likelihoods of the two verdicts, so it cannot ramble."""

import json
from collections.abc import Sequence

import numpy as np

from mistudio_mcp.engine.instructed import InstructionModel
from mistudio_mcp.steering.judge import TOPICS, Case
from mistudio_mcp.steering.schemas import Probe


class LocalJudge:
    def __init__(self, model: InstructionModel) -> None:
        self._model = model

    def is_correct(self, case: Case) -> bool | None:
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
        """A small model told to avoid words takes them up, so the caller filters."""
        probes = []
        for topic in np.random.default_rng(seed).permutation(TOPICS)[:n]:
            question = self._model.reply(f"Write a simple trivia question about {topic}.", 30)
            if question.endswith("?") and (answer := self._model.reply(question, 10)):
                probes.append(Probe(prompt=question, expected=answer))
        return probes
