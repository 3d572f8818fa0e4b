"""A behaviour with nothing ablated, and whether the model shows it."""

import math
from dataclasses import replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np
import torch

from mistudio_mcp.behaviors.schemas import Behavior
from mistudio_mcp.engine.edits import Edit
from mistudio_mcp.engine.precision import dithers
from mistudio_mcp.engine.readout import Question
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.scoring import Outcome, Scorer
from mistudio_mcp.graph.evidence import UNRESOLVED
from mistudio_mcp.graph.sites import EMBEDDINGS
from mistudio_mcp.intervals import mean_interval, noise_floor
from mistudio_mcp.schema import Array, Metric

TOP = 10
OTHER_PROMPTS = 3
SAMPLED_EXAMPLES = 100
"""For the checks that need passes of their own."""
LEAST_GAIN = 1e-6


def questions(behavior: Behavior, counterfactual: bool = False) -> list[Question]:
    contested = behavior.metric != "log_prob"
    return [
        Question((counterfactual and item.counterfactual) or item.prompt, item.answers, item.distractors * contested)
        for item in behavior.items
    ]


class Baseline:
    def __init__(self, runner: Runner, behavior: Behavior) -> None:
        self.scorer = Scorer(runner, questions(behavior), behavior.metric)
        self.counterfactual_scorer = (
            Scorer(runner, questions(behavior, True), behavior.metric) if behavior.has_counterfactuals else None
        )
        self._runner, self._behavior = runner, behavior

    @property
    def clean(self) -> Outcome:
        return self.scorer.clean

    @property
    def counterfactual(self) -> Outcome | None:
        return self.counterfactual_scorer.clean if self.counterfactual_scorer else None

    @cached_property
    def gains(self) -> Array:
        if self._behavior.metric != "log_prob":
            return self.clean.score
        floor = self.counterfactual.score if self.counterfactual else -math.log(len(self.scorer.model.tokenizer))
        gains: Array = self.clean.score - floor
        return gains

    @property
    def size(self) -> float:
        """What shares "of the behaviour" are shares of. A log-probability counts from the counterfactual prompts'
        or else from a uniform guess."""
        return float(self.gains.mean())

    @cached_property
    def _ranks(self) -> list[list[list[int]]]:
        return self.scorer.answer_ranks(TOP)

    @property
    def accuracy(self) -> float:
        if self._behavior.metric != "log_prob":
            return float(np.mean(self.clean.score > 0))
        return float(np.mean([min(map(max, answers)) == 0 for answers in self._ranks]))

    @cached_property
    def _sample(self) -> list[int]:
        return sorted(np.random.default_rng(0).permutation(len(self._behavior.items))[:SAMPLED_EXAMPLES].tolist())

    @cached_property
    def rounding_changes(self) -> Array | None:
        """[dithers, sampled examples]: changes of the metric that rounding alone has made. None in float32."""
        if not self.scorer.model.is_half_precision:
            return None
        scorer = Scorer(self._runner, [self.scorer.questions[n] for n in self._sample], self._behavior.metric)
        changes = dithers(scorer.record([EMBEDDINGS])[EMBEDDINGS], scorer.model.dtype)
        dithered = scorer.outcomes([[Edit(EMBEDDINGS, torch.ones_like(scorer.tokens), "add", c)] for c in changes])
        moved: Array = np.array([outcome.score for outcome in dithered]) - scorer.clean.score
        return moved

    @property
    def noise_floor(self) -> float | None:
        """Of a mean over all examples."""
        return None if self.rounding_changes is None else noise_floor(self.rounding_changes, len(self._behavior.items))

    @cached_property
    def _shared_start(self) -> int:
        """Tokens that all answers begin with are the form of the reply, and say nothing of the task."""
        answers: Any = [answer for question in self.scorer.questions for answer in question.answers]
        return n if (n := len(commonprefix(answers))) < min(map(len, answers)) else 0

    @property
    def n_in_top(self) -> int:
        """The prompts for which an answer's first token of its own is among the top ten."""
        return sum(any(ranks[self._shared_start] < TOP for ranks in answers) for answers in self._ranks)

    @property
    def shown(self) -> bool:
        return self.why_not_shown is None

    @property
    def why_undecided(self) -> str | None:
        if len(self._behavior.items) == 1:
            return "one example has no interval; give more"
        if self.noise_floor and abs(self.size) <= self.noise_floor:
            return f'its metric is {UNRESOLVED}; register the model with dtype="float32"'
        return None

    @cached_property
    def why_not_shown(self) -> str | None:
        items = self._behavior.items
        if self.why_undecided:
            return self.why_undecided
        if self._behavior.metric != "log_prob" or self.counterfactual:
            return None if _is_positive(self.gains) else "over these examples its metric is not clearly above chance"
        if all(item.distractors for item in items):
            margins = self._scores(questions(self._behavior.model_copy(update={"metric": "logit_diff"})), "logit_diff")
            return None if _is_positive(margins) else "the answers are not clearly likelier than the distractors"
        if 2 * self.n_in_top <= len(items):
            return f"the answer is among its top {TOP} for only {self.n_in_top} of {len(items)} prompts"
        if len(margins := self._margins_over_other_prompts()) > 1 and not _is_positive(margins):
            return "the answers are not clearly likelier after their own prompts than after the others"
        if 2 * len(surprises := self._surprises()) > len(self._sample) and not self._beat_each_other(surprises):
            return "most answers hold an unlikely word, and the model does not prefer it to those of the other answers"
        return None

    def _surprises(self) -> list[tuple[list[int], int]]:
        """Of each sampled answer that has one, the first token outside the top ten, after all that precedes it."""
        found = []
        for number in self._sample:
            question, start = self.scorer.questions[number], self._shared_start
            ranks, answer = min(zip(self._ranks[number], question.answers, strict=True))
            if (step := next((n for n in range(start, len(ranks)) if ranks[n] >= TOP), None)) is not None:
                found.append((question.prompt + answer[:step], answer[step]))
        return found

    def _beat_each_other(self, surprises: list[tuple[list[int], int]]) -> bool:
        """A wrong fact can end a sentence that starts well, and a right one can be worded unexpectedly."""
        rng, tokens = np.random.default_rng(0), sorted({token for _, token in surprises})
        if len(tokens) == 1:
            return False
        rivals = (rng.permutation([t for t in tokens if t != own])[:OTHER_PROMPTS].tolist() for _, own in surprises)
        asked = [
            Question(before, [[own]], [[token] for token in others])
            for (before, own), others in zip(surprises, rivals, strict=True)
        ]
        return _is_positive(self._scores(asked, "logit_diff"))

    def _margins_over_other_prompts(self) -> Array:
        """For each sampled example that has others with another answer."""
        rng, everything, moved = np.random.default_rng(0), self.scorer.questions, dict[int, list[Question]]()
        for number in self._sample:
            own = everything[number]
            room = self.scorer.model.context_size + 1 - max(map(len, own.answers))
            prompts = [other.prompt for other in everything if other.answers != own.answers]
            if prompts := [prompt for prompt in prompts if len(prompt) <= room]:
                moved[number] = [replace(own, prompt=prompts[n]) for n in rng.permutation(len(prompts))[:OTHER_PROMPTS]]
        asked = [question for some in moved.values() for question in some]
        scores = iter(self._scores(asked, "log_prob").tolist() if asked else [])
        return np.array([self.clean.score[n] - np.mean([next(scores) for _ in some]) for n, some in moved.items()])

    def _scores(self, asked: list[Question], metric: Metric) -> Array:
        return Scorer(self._runner, asked, metric).clean.score


def _is_positive(values: Array) -> bool:
    return mean_interval(values)[0] > LEAST_GAIN
