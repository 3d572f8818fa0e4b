"""What a faithfulness test reads: the circuit's top members on prompts from a capture, or a behaviour."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mistudio_mcp.behaviors.baseline import questions
from mistudio_mcp.behaviors.schemas import Behavior
from mistudio_mcp.engine.interventions import Intervention
from mistudio_mcp.engine.readout import Readout
from mistudio_mcp.engine.runner import CleanRun, Runner, Trial
from mistudio_mcp.engine.sae import OUTLIER_FACTOR, SaeAdapter
from mistudio_mcp.schema import Model

Variants = Sequence[Sequence[Intervention]]


class CircuitPrompt(Model):
    document: int
    heldout: bool
    tokens: list[int]
    ablated_positions: list[int]
    """The counted tokens."""
    read_positions: list[list[int]]
    """Where each top unit fired."""


@dataclass(frozen=True)
class Row:
    clean: CleanRun
    ablated: list[int]
    read: list[int]


@dataclass(frozen=True)
class Subject:
    """One prompt. It has several rows if its answers have several tokens."""

    rows: list[Row]
    read_layer: int
    values: Callable[[Tensor], Tensor]
    """From the residuals read, row after row, to the parts of B."""

    def measure(self, runner: Runner, variants: Sequence[Variants]) -> Tensor:
        """[1 + variants, parts], clean first. `variants` has a list for each row."""
        trials = [
            Trial(row.clean, own, self.read_layer, row.read) for row, own in zip(self.rows, variants, strict=True)
        ]
        read = torch.cat([torch.cat([reading.clean[None], reading.edited]) for reading in runner.read(trials)], dim=1)
        return torch.stack([self.values(residuals) for residuals in read]).cpu().double()


def top_members(
    runner: Runner,
    saes: Mapping[int, SaeAdapter],
    ablated_layers: Sequence[int],
    top_layer: int,
    units: Sequence[list[int]],
    prompts: Sequence[CircuitPrompt],
) -> list[Subject]:
    """Each unit summed over the tokens where it fired."""

    def totals(rows: Sequence[list[int]], residuals: Tensor) -> Tensor:
        activations = saes[top_layer].activations(residuals)
        return torch.stack([activations[at][:, unit].amax(-1).sum() for at, unit in zip(rows, units, strict=True)])

    subjects = []
    for prompt, clean in zip(prompts, runner.clean_runs([p.tokens for p in prompts], ablated_layers), strict=True):
        read = sorted({position for positions in prompt.read_positions for position in positions})
        rows = [[read.index(position) for position in positions] for positions in prompt.read_positions]
        subjects.append(Subject([Row(clean, prompt.ablated_positions, read)], top_layer, partial(totals, rows)))
    return subjects


def behavior_examples(runner: Runner, ablated_layers: Sequence[int], behavior: Behavior) -> list[Subject]:
    """A log-probability counts from a uniform guess. Special and outlier tokens are left alone, as in a capture."""
    model = runner.model
    offset = math.log(len(model.tokenizer)) if behavior.metric == "log_prob" else 0
    readouts = [Readout(model, [question], behavior.metric) for question in questions(behavior)]
    cleans = runner.clean_runs([row for readout in readouts for row in readout.rows], ablated_layers)
    norms = [torch.stack([rows.float().norm(dim=-1) for rows in clean.residuals.values()], dim=1) for clean in cleans]
    words = [~model.is_special(clean.tokens) for clean in cleans]
    limits = OUTLIER_FACTOR * torch.cat(norms)[torch.cat(words)].median(0).values
    ablated = (
        (word & (norm <= limits).all(1)).nonzero()[:, 0].tolist() for word, norm in zip(words, norms, strict=True)
    )
    remaining, subjects = zip(cleans, ablated, strict=True), []

    def score(readout: Readout, residuals: Tensor) -> Tensor:
        return readout.score(residuals[readout.cells[0].argsort(stable=True).argsort()]) + offset

    for readout in readouts:
        row_of, positions = readout.cells
        rows = [Row(*next(remaining), positions[row_of == row].tolist()) for row in range(len(readout.rows))]
        subjects.append(Subject(rows, len(model.blocks) - 1, partial(score, readout)))
    return subjects
