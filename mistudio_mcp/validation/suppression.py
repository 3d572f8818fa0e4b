"""Measuring one edge by its plan. Reproduction runs the same code."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.engine.edits import Edit
from mistudio_mcp.engine.precision import dithers
from mistudio_mcp.engine.prompts import Prompts
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.experiments.edges import EdgeDesign, EdgePrompt
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.schema import Progress
from mistudio_mcp.validation.verdict import Measurements

ENCODED_TOGETHER = 32


@torch.no_grad()
def suppress(runner: Runner, design: EdgeDesign, prompts: Sequence[EdgePrompt], progress: Progress) -> Measurements:
    """Subtracts the upstream contribution and never decodes again, so the SAE's error stays as it was.
    Each null feature's direction is subtracted on the same tokens with the same norm."""
    rows = [prompt.tokens[: prompt.read_positions[-1] + 1] for prompt in prompts]
    totals = []
    for prompt, clean in zip(prompts, runner.outputs(rows, design.up.layer), strict=True):
        parts = _states(runner, design, prompt, clean).split(ENCODED_TOGETHER)
        totals.append(
            torch.cat([runner.saes[design.down.sae].unit_activation(p, design.down.indices).sum(-1) for p in parts])
        )
        progress(len(totals) / len(prompts))
    values = torch.stack(totals).cpu().numpy().astype(np.float64)
    drops = values[:, :1] - values[:, 1:]
    n_tokens = np.array([len(prompt.read_positions) for prompt in prompts])
    nulls, rounding = np.hsplit(drops[:, 2:], [len(design.null_features)])
    return Measurements(n_tokens, values[:, 0], drops[:, 1], drops[:, 0], nulls, rounding if rounding.size else None)


def _states(runner: Runner, design: EdgeDesign, prompt: EdgePrompt, clean: Tensor) -> Tensor:
    """The residuals that are read: clean, with the direct effect alone, suppressed, under each null, and dithered."""
    sae, site, fired = runner.saes[design.up.sae], design.up.site, clean[prompt.positions]
    one = Prompts([prompt.tokens], design.down.layer, [prompt.read_positions], (site.layer, [clean]))

    def on_fired_tokens(values: Tensor) -> Tensor:
        spread = values.new_zeros((1, len(clean), *values.shape[1:]))
        spread[0, prompt.positions] = values
        return spread

    contribution = sae.contribution(fired, design.up.indices, design.kept_activations)
    less, less_its_norm = (on_fired_tokens(-size) for size in (torch.ones_like(fired[:, 0]), contribution.norm(dim=-1)))
    edits = [
        Edit(site, less, "add", on_fired_tokens(contribution)),
        *(Edit(site, less_its_norm, "add", direction) for direction in sae.directions(design.null_features)),
        *(Edit(site, less, "add", on_fired_tokens(change)) for change in dithers(fired, runner.model.dtype)),
    ]
    states = runner.read(one, [[edit] for edit in edits])
    if design.mediating_heads is None:
        direct = -contribution
    else:
        heads = [Node("head", layer, (number,)) for layer, number in design.mediating_heads]
        (values,) = runner.scan(one, heads, lambda _, seen: seen)
        held = [Edit(head, less.cumsum(1) != 0, "replace", values[head]) for head in heads]
        _, unsuppressed, suppressed = runner.read(one, [held, [edits[0], *held]])
        direct = suppressed - unsuppressed
    return torch.cat([states[:1], states[:1] + direct, states[1:]])
