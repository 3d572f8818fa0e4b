"""Measuring one edge by its plan. Reproduction runs the same code."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mistudio_mcp.engine.edits import Edit
from mistudio_mcp.engine.precision import dithers
from mistudio_mcp.engine.prompts import Prompts, Start, known_from
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.experiments.edges import COMBINED, EdgeDesign, EdgePrompt
from mistudio_mcp.graph.claims import Head
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.schema import Array, Progress
from mistudio_mcp.validation.verdict import Measurements

ENCODED_TOGETHER = 32


@torch.no_grad()
def suppress(
    runner: Runner, design: EdgeDesign, prompts: Sequence[EdgePrompt], n_nulls: int, progress: Progress
) -> Measurements:
    """Subtracts the upstream contribution and never decodes again, so the SAE's error stays as it was.
    Each null direction is subtracted on the same tokens with the same norm."""
    directions = null_directions(runner.saes[design.up.sae], design, range(n_nulls))
    clean, drops = _drops(runner, design, prompts, lambda trial: trial.all_states(directions), progress)
    n_tokens = np.array([len(prompt.read_positions) for prompt in prompts])
    bounds = np.cumsum([1, len(_held_apart(design)), 1, n_nulls])
    direct, by_head, whole, nulls, rounding = np.hsplit(drops, bounds)
    return Measurements(
        n_tokens,
        clean,
        whole[:, 0],
        direct[:, 0],
        nulls,
        *(part if part.size else None for part in (rounding, by_head)),
    )


@torch.no_grad()
def with_nulls(
    runner: Runner, design: EdgeDesign, prompts: Sequence[EdgePrompt], measured: Measurements, n_nulls: int
) -> Measurements:
    """Measures the further nulls that make `n_nulls` in all."""
    directions = null_directions(runner.saes[design.up.sae], design, range(measured.n_nulls, n_nulls))
    _, drops = _drops(runner, design, prompts, lambda trial: trial.read(trial.nulls(directions)), lambda _: None)
    return replace(measured, null_drops=np.hstack([measured.null_drops, drops]))


def null_directions(sae: SaeAdapter, design: EdgeDesign, numbers: range) -> Tensor:
    """Of unit norm: unrelated features, and where those run out combinations of them, or else random directions."""
    features = sae.directions(design.null_features[: numbers.stop])

    def made(number: int) -> Tensor:
        rng = np.random.default_rng([design.null_seed, number])
        if not design.combines:
            return sae.as_change(features.new_tensor(rng.normal(size=sae.decoder.shape[1])))
        chosen = rng.choice(len(features), COMBINED, replace=False).tolist()
        return features.new_tensor(rng.normal(size=COMBINED)) @ features[chosen]

    return torch.stack([features[n] if n < len(features) else normalize(made(n), dim=0) for n in numbers])


def _held_apart(design: EdgeDesign) -> list[Head]:
    """A single head's share is that of all."""
    return heads if len(heads := design.mediating_heads or []) > 1 else []


class _Trial:
    """The edits of one prompt."""

    def __init__(self, runner: Runner, design: EdgeDesign, prompt: EdgePrompt, start: Start) -> None:
        clean = start.activation
        self._runner, self._design, self._positions, self._length = runner, design, prompt.positions, len(clean)
        self._site, self._fired = design.up.site, clean[prompt.positions]
        self._prompt = Prompts([prompt.tokens], design.down.site, [prompt.read_positions], known_from([start]))
        sae = runner.saes[design.up.sae]
        self._contribution = sae.contribution(self._fired, design.up.indices, design.kept_activations)
        self._less = self._on_fired_tokens(-torch.ones_like(self._fired[:, 0]))

    def _on_fired_tokens(self, values: Tensor) -> Tensor:
        spread = values.new_zeros((1, self._length, *values.shape[1:]))
        spread[0, self._positions] = values
        return spread

    def _subtracting(self, change: Tensor) -> Edit:
        return Edit(self._site, self._less, "add", self._on_fired_tokens(change))

    def nulls(self, directions: Tensor) -> list[Edit]:
        less_its_norm = self._on_fired_tokens(-self._contribution.norm(dim=-1))
        return [Edit(self._site, less_its_norm, "add", direction) for direction in directions]

    def read(self, edits: Sequence[Edit]) -> Tensor:
        return self._runner.read(self._prompt, [[edit] for edit in edits])

    def all_states(self, directions: Tensor) -> Tensor:
        """The residuals that are read: clean, with the direct effect alone, with that past each head, suppressed,
        under each null, and dithered."""
        suppression = self._subtracting(self._contribution)
        noise = map(self._subtracting, dithers(self._fired, self._runner.model.dtype))
        states = self.read([suppression, *self.nulls(directions), *noise])
        direct = self._by_skip(states[0]) if self._design.mediating_heads is None else self._past_heads(suppression)
        return torch.cat([states[:1], states[:1] + direct, states[1:]])

    def _by_skip(self, clean: Tensor) -> Tensor:
        if not self._design.edge.can_be_carried:
            return torch.zeros_like(clean)
        return self._runner.model.in_stream(self._site, -self._contribution, self._fired)

    def _past_heads(self, suppression: Edit) -> Tensor:
        """The change that is left with all mediating heads held at their clean output, and then with each."""
        heads = {head: Node("head", head[0], (head[1],)) for head in self._design.mediating_heads or []}
        (values,) = self._runner.scan(
            replace(self._prompt, end=self._prompt.layer), list(heads.values()), lambda _, seen: seen
        )
        held = {head: Edit(node, self._less.cumsum(1) != 0, "replace", values[node]) for head, node in heads.items()}
        sets = [list(held.values()), *([held[head]] for head in _held_apart(self._design))]
        states = self._runner.read(self._prompt, [edits for own in sets for edits in (own, [suppression, *own])])
        changes, read = states[2::2] - states[1::2], self._design.down.site
        if read.point == "raw_z":  # It lies before the norm, after which heads are held.
            by_head = changes.unflatten(-1, (self._runner.model.anatomy[read.layer].n_heads, -1))
            for change, own in zip(
                by_head, [list(heads), *([head] for head in _held_apart(self._design))], strict=True
            ):
                change[:, [number for layer, number in own if layer == read.layer]] = 0
        return changes


def _drops(
    runner: Runner,
    design: EdgeDesign,
    prompts: Sequence[EdgePrompt],
    states_of: Callable[[_Trial], Tensor],
    progress: Progress,
) -> tuple[Array, Array]:
    """For each prompt, the downstream unit in the first state, and its drop in each of the others."""
    rows = [prompt.tokens[: prompt.read_positions[-1] + 1] for prompt in prompts]
    sae, totals = runner.saes[design.down.sae], []
    for prompt, start in zip(prompts, runner.starts(rows, design.up.site), strict=True):
        parts = states_of(_Trial(runner, design, prompt, start)).split(ENCODED_TOGETHER)
        totals.append(torch.cat([sae.unit_activation(part, design.down.indices).sum(-1) for part in parts]))
        progress(len(totals) / len(prompts))
    values = torch.stack(totals).cpu().numpy().astype(np.float64)
    return values[:, 0], values[:, :1] - values[:, 1:]
