"""Questions put to the runner, and scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mistudio_mcp.engine.edits import Target, Variant
from mistudio_mcp.engine.indices import as_index
from mistudio_mcp.engine.model import site_of
from mistudio_mcp.engine.prompts import Batch, Prompts
from mistudio_mcp.engine.readout import Question, Readout
from mistudio_mcp.engine.runner import Runner, Values
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Array, Metric, Progress


@dataclass(frozen=True)
class Outcome:
    """One value a question."""

    score: Array
    norm: Array
    """Of the last block's output at the end of the prompt."""


class Scorer:
    def __init__(self, runner: Runner, questions: Sequence[Question], metric: Metric) -> None:
        self.runner, self.model, self.questions = runner, runner.model, questions
        self.readout = cache(lambda indices: Readout(self.model, [questions[n] for n in indices], metric))
        """Of the questions with these numbers."""
        whole = self.readout(tuple(range(len(questions))))
        self.prompts = Prompts(whole.rows, self.model.last_site.layer, whole.read, grouped=whole.rows_of)
        self.tokens = pad_sequence(list(map(torch.tensor, whole.rows)), batch_first=True).to(self.model.device)

    @cached_property
    def clean(self) -> Outcome:
        return Outcome(*self._swept([()], lambda _: None)[0])

    def outcomes(self, variants: Sequence[Variant], progress: Progress = lambda _: None) -> list[Outcome]:
        """Each is `clean` plus its change from a clean pass in its own batch shape."""
        own_clean, *edited = self._swept([(), *variants], progress) if variants else [0]
        return [Outcome(*(np.array([self.clean.score, self.clean.norm]) + (row - own_clean))) for row in edited]

    def _swept(self, variants: Sequence[Variant], progress: Progress) -> Array:
        results, done = torch.zeros((len(variants), 2, len(self.questions)), device=self.model.device), 0

        def on_read(batch: Batch, number: int, read: Tensor) -> None:
            nonlocal done
            results[number][:, as_index(batch.indices, results.device)] = self._figures(batch, read)
            progress((done := done + len(batch.indices)) / len(self.questions) / len(variants))

        self.runner.sweep(self.prompts, variants, on_read)
        return on_host(results)

    def _figures(self, batch: Batch, read: Tensor) -> Tensor:
        readout = self.readout(tuple(batch.indices))
        return torch.stack([readout.score(read), read[readout.prompt_end_cells].float().norm(dim=-1)])

    def record(self, targets: Sequence[Target]) -> Values:
        """Each target's clean values on all rows."""
        recorded, prompts = Values(), replace(self.prompts, end=max(site_of(target).layer for target in targets))
        for batch, values in self.runner.scan(prompts, targets, lambda *both: both):
            self._add(recorded, batch, values)
        return recorded

    def observe(self, targets: Sequence[Target], edits: Variant) -> tuple[Outcome, Values]:
        """The outcome of some edits before the last block's output, and the targets' values under them."""
        results, recorded = torch.zeros((2, len(self.questions)), device=self.model.device), Values()
        for batch, values in self.runner.scan(
            self.prompts, [*targets, self.model.last_site], lambda *both: both, edits
        ):
            results[:, batch.indices] = self._figures(batch, values.pop(self.model.last_site)[batch.cells])
            self._add(recorded, batch, values)
        return Outcome(*on_host(results)), recorded

    def add_gradients(self, totals: Values, targets: Sequence[Target], edits: Variant) -> None:
        """Of each question's score."""

        def score(batch: Batch, read: Tensor) -> Tensor:
            return self.readout(tuple(batch.indices)).score(read)

        for batch, gradients in self.runner.gradients(self.prompts, targets, score, edits):
            self._add(totals, batch, gradients)

    def answer_ranks(self, most: int) -> list[list[list[int]]]:
        ranks: dict[int, list[list[int]]] = {}

        def on_read(batch: Batch, _number: int, read: Tensor) -> None:
            ranks.update(zip(batch.indices, self.readout(tuple(batch.indices)).answer_ranks(read, most), strict=True))

        self.runner.sweep(self.prompts, [()], on_read)
        return [ranks[number] for number in range(len(ranks))]

    def _add(self, totals: Values, batch: Batch, values: Values) -> None:
        for target, own in values.items():
            if target not in totals:
                totals[target] = own.new_zeros((*self.tokens.shape, own.shape[-1]))
            totals[target][batch.rows, : own.shape[1]] += own


def on_host(results: Tensor) -> Array:
    values = results.cpu().numpy().astype(np.float64)
    if not np.isfinite(values).all():
        raise Refusal('The model overflowed on these prompts. Register it with dtype="float32".')
    return values
