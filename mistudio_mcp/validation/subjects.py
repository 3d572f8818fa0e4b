"""What a faithfulness test reads: the circuit's top members on prompts from a capture, or a behaviour."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mistudio_mcp.behaviors.baseline import Baseline
from mistudio_mcp.behaviors.schemas import Behavior
from mistudio_mcp.engine.edits import Variant
from mistudio_mcp.engine.prompts import Prompts
from mistudio_mcp.engine.readout import Readout
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.experiments.activations import Activations
from mistudio_mcp.experiments.circuits import CircuitDesign, CircuitPrompt
from mistudio_mcp.graph.nodes import Dictionary


@dataclass(frozen=True)
class Subject:
    """One prompt. It has several rows if its answers have several tokens."""

    prompt: Prompts
    ablated: Tensor
    """[rows, tokens]"""
    parts: Callable[[Tensor], Tensor]
    """From the residuals read to the parts of B."""

    def measure(self, runner: Runner, variants: Sequence[Variant]) -> Tensor:
        """[1 + variants, parts], clean first."""
        return torch.stack(list(map(self.parts, runner.read(self.prompt, variants)))).cpu().double()


def top_members(runner: Runner, design: CircuitDesign, prompts: Sequence[CircuitPrompt]) -> list[Subject]:
    """Each unit summed over the tokens where it fired."""
    units, start, subjects = design.top_units, design.ablated[0].dictionary.site.layer, []

    def totals(cells: Sequence[list[int]], residuals: Tensor) -> Tensor:
        values = runner.coordinates.read(units, residuals)
        return torch.stack([values[unit][at].amax(-1).sum() for at, unit in zip(cells, units, strict=True)])

    for prompt, clean in zip(prompts, runner.outputs([prompt.tokens for prompt in prompts], start), strict=True):
        read = sorted({position for positions in prompt.read_positions for position in positions})
        cells = [[read.index(position) for position in positions] for positions in prompt.read_positions]
        ablated = torch.tensor([[at in prompt.ablated_positions for at in range(len(clean))]], device=clean.device)
        subjects.append(
            Subject(Prompts([prompt.tokens], units[0].layer, [read], (start, [clean])), ablated, partial(totals, cells))
        )
    return subjects


def ordinary_tokens(runner: Runner, behavior: Behavior, saes: Sequence[Dictionary]) -> tuple[Activations, Tensor]:
    """Those that a capture with these SAEs would count."""
    own = Activations(Baseline(runner, behavior).scorer)
    own.record(sae.site for sae in saes)
    return own, torch.stack([own.ordinary(sae.site) for sae in saes]).all(0)


def behavior_examples(runner: Runner, design: CircuitDesign, behavior: Behavior) -> list[Subject]:
    """A log-probability counts from a uniform guess."""
    own, ordinary = ordinary_tokens(runner, behavior, [sae.dictionary for sae in design.ablated])
    offset = math.log(len(runner.model.tokenizer)) if behavior.metric == "log_prob" else 0
    start, subjects = design.ablated[0].dictionary.site, []

    def score(readout: Readout, residuals: Tensor) -> Tensor:
        return readout.score(residuals) + offset

    for number, rows in enumerate(own.scorer.prompts.rows_of):
        readout, known = own.scorer.readout((number,)), list(own[start][list(rows)].to(runner.model.dtype))
        prompt = Prompts(readout.rows, own.scorer.prompts.layer, readout.read, (start.layer, known), readout.rows_of)
        subjects.append(Subject(prompt, ordinary[list(rows), : max(prompt.lengths)], partial(score, readout)))
    return subjects
