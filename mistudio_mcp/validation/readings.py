"""What a faithfulness test reads: the circuit's top members on prompts from a capture, or a behaviour."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from mistudio_mcp.behaviors.schemas import Behavior
from mistudio_mcp.engine.edits import Variant
from mistudio_mcp.engine.prompts import Prompts, known_from
from mistudio_mcp.engine.readout import Readout
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.experiments.activations import Activations
from mistudio_mcp.experiments.behavior import BehaviorExperiment
from mistudio_mcp.experiments.circuits import CircuitDesign, CircuitPrompt
from mistudio_mcp.graph.nodes import Dictionary
from mistudio_mcp.graph.sites import Site


@dataclass(frozen=True)
class Reading:
    """One prompt. It has several rows if its answers have several tokens."""

    prompt: Prompts
    ablated: Tensor
    """[rows, tokens]"""
    parts: Callable[[Tensor], Tensor]
    """From the residuals read to the parts of B."""
    donors: Mapping[Dictionary, Tensor] = field(default_factory=dict)
    """[rows, tokens, features]: what an ablated feature is set to, where that is not 0."""

    def measure(self, runner: Runner, variants: Sequence[Variant]) -> Tensor:
        """[1 + variants, parts], clean first."""
        return torch.stack(list(map(self.parts, runner.read(self.prompt, variants)))).cpu().double()


def top_members(runner: Runner, design: CircuitDesign, prompts: Sequence[CircuitPrompt]) -> list[Reading]:
    """Each unit summed over the tokens where it fired."""
    units, start, readings = design.top_units, design.ablated[0].dictionary.site, []

    def totals(cells: Sequence[list[int]], residuals: Tensor) -> Tensor:
        values = runner.coordinates.read(units, residuals)
        return torch.stack([values[unit][at].amax(-1).sum() for at, unit in zip(cells, units, strict=True)])

    for prompt, clean in zip(prompts, runner.starts([prompt.tokens for prompt in prompts], start), strict=True):
        read = sorted({position for positions in prompt.read_positions for position in positions})
        cells = [[read.index(position) for position in positions] for positions in prompt.read_positions]
        ablated = torch.tensor([[at in prompt.ablated_positions for at in range(len(prompt.tokens))]])
        run = Prompts([prompt.tokens], units[0].site, [read], known_from([clean]))
        readings.append(Reading(run, ablated.to(runner.model.device), partial(totals, cells)))
    return readings


def ordinary_tokens(own: Activations, saes: Sequence[Dictionary]) -> Tensor:
    """Those that a capture with these SAEs would count."""
    own.record(gauge for sae in saes for gauge in sae.site.gauges)
    return torch.stack([own.ordinary(sae.site) for sae in saes]).all(0)


def behavior_examples(runner: Runner, design: CircuitDesign, behavior: Behavior) -> list[Reading]:
    """A log-probability counts from a uniform guess."""
    experiment = BehaviorExperiment(runner, behavior, design.ablation, design.seed)
    own, saes = experiment.own, [sae.dictionary for sae in design.ablated]
    ordinary = ordinary_tokens(own, saes)
    donors = {sae: experiment.ablated_values(sae) for sae in saes if design.ablation != "zero"}
    offset = math.log(len(runner.model.tokenizer)) if behavior.metric == "log_prob" else 0
    block, readings = design.ablated[0].dictionary.site.last_whole_block, []

    def score(readout: Readout, residuals: Tensor) -> Tensor:
        return readout.score(residuals) + offset

    for number, rows in enumerate(own.scorer.prompts.rows_of):
        readout = own.scorer.readout((number,))
        known = (block, list(own[Site(block)][list(rows)].to(runner.model.dtype))) if block >= 0 else None
        prompt = Prompts(readout.rows, own.scorer.prompts.end, readout.read, known, readout.rows_of)
        cells = slice(rows.start, rows.stop), slice(max(prompt.lengths))
        own_donors = {sae: values[cells] for sae, values in donors.items()}
        readings.append(Reading(prompt, ordinary[cells], partial(score, readout), own_donors))
    return readings
