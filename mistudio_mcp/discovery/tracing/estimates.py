"""Estimating every element's effect at once (EAP-IG; Hanna et al., arXiv 2403.17806).

1. Move the embeddings in steps from the counterfactual's to the prompt's, and average the gradient at each reader or
   node. Against zero there is no such path, and the gradient is taken at the prompt.
2. An estimate is that gradient times what ablating takes away: for an edge, the change of its source.
3. Add it up by role, and count the examples in which it has each sign.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from mistudio_mcp.engine.anatomy import Hook
from mistudio_mcp.engine.heads import Heads
from mistudio_mcp.engine.model import Inlet, chained, site_of
from mistudio_mcp.engine.runner import Values
from mistudio_mcp.engine.scoring import on_host
from mistudio_mcp.experiments.contrast import Contrast, Stretch
from mistudio_mcp.experiments.edge_basis import EdgeBasis
from mistudio_mcp.experiments.node_basis import NodeBasis
from mistudio_mcp.graph.sites import EMBEDDINGS, Site
from mistudio_mcp.schema import Array, Progress

STEPS = 5
MEMORY_WEIGHT_WITH_GRADIENTS = 12


@dataclass(frozen=True)
class Estimates:
    """Of the drop of the metric, when an element alone is ablated."""

    by_role: Array
    """[roles, elements]"""
    consistency: Array
    """The share of examples in which an estimate has the sign of its mean."""

    @property
    def mean(self) -> Array:
        mean: Array = self.by_role.sum(0)
        return mean


def estimates_from(
    contrast: Contrast, of_tokens: Callable[[Stretch], Iterator[Tensor]], progress: Progress
) -> Estimates:
    """`of_tokens` gives [rows, tokens, elements], for some elements after others."""

    def totals(stretch: Stretch) -> tuple[int, Tensor]:
        roles = one_hot(stretch.of(contrast.role_numbers), len(contrast.roles)).flatten(0, 1).T.float()
        examples = stretch.batch.rows.new_tensor(contrast.own.example)[stretch.batch.rows].unique(return_inverse=True)[
            1
        ]
        parts = []
        for values in of_tokens(stretch):
            by_example = one_hot(examples).T.float() @ values.sum(1)
            signs = torch.stack([(by_example > 0).sum(0), (by_example < 0).sum(0)])
            parts.append(torch.cat([roles @ values.flatten(0, 1), signs]))
        return len(stretch.batch.indices), torch.cat(parts, 1)

    done, sums = 0, torch.zeros((), device=contrast.model.device)
    for count, own in contrast.in_stretches(totals, MEMORY_WEIGHT_WITH_GRADIENTS):
        sums = sums + own
        progress((done := done + count) / contrast.n)
    *by_role, positive, negative = on_host(sums) / contrast.n
    return Estimates(np.array(by_role), np.where(np.sum(by_role, axis=0) < 0, negative, positive))


class Blend:
    """The way from the counterfactuals' embeddings to the prompts'."""

    def __init__(self, contrast: Contrast) -> None:
        self._start = contrast.baselines([EMBEDDINGS])[EMBEDDINGS] if contrast.ablation != "zero" else None

    def hooks(self, stretch: Stretch, n_steps: int) -> list[dict[Site | Inlet, Hook]]:
        def blended(share: float, own: Tensor) -> Tensor:
            start = own if self._start is None else stretch.of(self._start)
            return torch.lerp(start.float(), own.float(), share).detach().requires_grad_()

        n = 1 if self._start is None else n_steps
        return [{EMBEDDINGS: partial(blended, (step + 0.5) / n)} for step in range(n)]


def estimate(basis: EdgeBasis | NodeBasis, progress: Progress) -> Estimates:
    blend = Blend(basis.contrast)
    of_tokens = partial(_of_edges, basis, blend) if isinstance(basis, EdgeBasis) else partial(_of_nodes, basis, blend)
    return estimates_from(basis.contrast, of_tokens, progress)


def _of_edges(basis: EdgeBasis, blend: Blend, stretch: Stretch) -> Iterator[Tensor]:
    graph, steps = basis.graph, blend.hooks(stretch, STEPS)
    gradients = _at_readers(basis, stretch, steps[0])
    for hooks in steps[1:]:
        for total, more in zip(gradients, _at_readers(basis, stretch, hooks), strict=True):
            total += more
    with torch.no_grad():
        changes = basis.changes(stretch, basis.baselines)[0].permute(1, 2, 3, 0) / len(steps)
    for stage, at_readers in zip(graph.stages, gradients, strict=True):
        products = at_readers.flatten(0, -4).permute(1, 2, 0, 3) @ changes[..., : stage.n_upstream]
        yield pad(products, (0, graph.shape[1] - stage.n_upstream)).flatten(2)


@torch.enable_grad()
def _at_readers(basis: EdgeBasis, stretch: Stretch, hooks: dict[Site | Inlet, Hook]) -> list[Tensor]:
    """For each stage, [ports, nodes, rows, tokens, d_model]."""
    read: dict[int, Tensor] = {}

    def apart(number: int, stream: Tensor) -> Tensor:
        return read.setdefault(number, stream.expand(*basis.graph.stages[number].readers.shape, *stream.shape))

    def alone(number: int, stream: Tensor) -> Tensor:
        return apart(number, stream)[0, 0]

    with ExitStack() as undo:
        for layer, block in enumerate(basis.model.anatomy):
            cast(Heads, block.heads).feed(range(block.n_heads), partial(apart, 2 * layer), undo, keeps_others=False)
            hooks = hooks | {Site(layer, "mlp_in"): partial(alone, 2 * layer + 1)}
        output = alone(len(basis.graph.stages) - 1, stretch.run(hooks))
    gradients = torch.autograd.grad(stretch.score(output).sum(), [read[number] for number in sorted(read)])
    return [gradient.float() for gradient in gradients]


@torch.enable_grad()
def node_gradients(basis: NodeBasis, blend: Blend, stretch: Stretch) -> Values:
    """Of the metric, at each target."""
    steps, totals = blend.hooks(stretch, STEPS), Values()
    for hooks in steps:
        seen = dict[Site, Tensor]()
        output = stretch.run(chained(hooks, {site: partial(seen.setdefault, site) for site in basis.where}))
        gradients = dict(zip(seen, torch.autograd.grad(stretch.score(output).sum(), list(seen.values())), strict=True))
        for target in basis.targets:
            at = seen[site_of(target)].detach(), gradients[site_of(target)].float() / len(steps)
            totals[target] = totals.get(target, 0) + basis.contrast.runner.coordinates.pull_back(target, *at)
    return totals


def _of_nodes(basis: NodeBasis, blend: Blend, stretch: Stretch) -> Iterator[Tensor]:
    gradients = node_gradients(basis, blend, stretch)
    with torch.no_grad():
        changes = basis.changes(stretch)
    return (basis.by_element(target, changes[target] * gradients[target]) for target in basis.targets)
