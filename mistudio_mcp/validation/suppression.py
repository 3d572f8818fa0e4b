"""The experiment on one edge. It needs only what a manifest holds, so reproduction runs the same code."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch

from mistudio_mcp.engine.interventions import Intervention
from mistudio_mcp.engine.precision import dithers
from mistudio_mcp.engine.runner import Runner, Trial
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.schema import Model
from mistudio_mcp.validation.verdict import Measurements


class Design(Model):
    up_layer: int
    up_features: list[int]
    down_layer: int
    down_features: list[int]
    kept_activations: list[float]
    """What is left of each upstream feature: 0, or its corpus mean."""
    null_features: list[int]
    scale: float
    mediating_heads: list[tuple[int, int]] | None = None
    """Set for an edge across positions."""


class PromptDesign(Model):
    document: int
    heldout: bool
    used_by_attribution: bool
    text: str
    """For a reader: the end of the prompt, or across positions a key and its query in their context."""
    read_on: list[str]
    tokens: list[int]
    positions: list[int]
    read_positions: list[int]


@torch.no_grad()
def suppress(
    runner: Runner,
    saes: Mapping[int, SaeAdapter],
    design: Design,
    prompts: list[PromptDesign],
    progress: Callable[[float], None],
) -> Measurements:
    """Subtracts the upstream contribution and never decodes again, so the SAE's error stays as it was.
    Each null feature's direction is subtracted on the same tokens with the same norm."""
    up, down = saes[design.up_layer], saes[design.down_layer]
    cleans = runner.clean_runs([p.tokens[: p.read_positions[-1] + 1] for p in prompts], [design.up_layer])
    rows = []
    for number, (prompt, clean) in enumerate(zip(prompts, cleans, strict=True)):
        residual = clean.residuals[design.up_layer][prompt.positions]
        contribution = up.contribution(residual, design.up_features, design.kept_activations)
        changes = [*up.matched_vectors(contribution, design.null_features), *dithers(residual, runner.model.dtype)]
        variants = [[Intervention(design.up_layer, prompt.positions, "subtract", vectors)] for vectors in changes]
        trial = Trial(clean, variants, design.down_layer, prompt.read_positions)
        (reading,) = runner.read([trial])
        if design.mediating_heads is None:
            direct = reading.clean.float() - contribution
        else:
            (held,) = runner.read([replace(trial, variants=variants[:1], held_heads=design.mediating_heads)])
            direct = reading.clean.float() + (held.edited[0].float() - held.clean.float())
        states = torch.cat([reading.clean[None].float(), direct[None], reading.edited.float()])
        rows.append(torch.cat([down.unit_activation(part, design.down_features).sum(-1) for part in states.split(32)]))
        progress((number + 1) / len(prompts))
    values = torch.stack(rows).cpu().numpy().astype(np.float64)
    drops = values[:, :1] - values[:, 1:]
    n_tokens = np.array([len(prompt.read_positions) for prompt in prompts])
    nulls, rounding = np.hsplit(drops[:, 2:], [len(design.null_features)])
    return Measurements(n_tokens, values[:, 0], drops[:, 1], drops[:, 0], nulls, rounding if rounding.size else None)
