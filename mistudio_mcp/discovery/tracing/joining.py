"""The edges among chosen neurons or features.

An edge's estimate is its source's change, times the gradient of the target's value, times the metric's gradient at the
target. It takes one backward pass for each target. Every node in between is held fixed, so an edge runs through
attention and through whatever no dictionary covers, and may cross positions.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.discovery.tracing.estimates import Blend, Estimates, estimates_from, node_gradients
from mistudio_mcp.engine.anatomy import Hook
from mistudio_mcp.engine.model import Inlet, chained
from mistudio_mcp.engine.runner import Values
from mistudio_mcp.experiments.contrast import Stretch
from mistudio_mcp.experiments.node_basis import NodeBasis, layer_of
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.schema import Array, Progress

STEPS = 2
"""One near each end, since a feature may be active at only one."""


class Joiner:
    def __init__(self, basis: NodeBasis, nodes: Sequence[Node]) -> None:
        self._basis, self._nodes, self._blend = basis, nodes, Blend(basis.contrast)
        self._coordinates = basis.contrast.runner.coordinates
        self._at: dict[Site, list[int]] = {}
        for number, node in enumerate(nodes):
            self._at.setdefault(node.site, []).append(number)

    def estimates(self, progress: Progress) -> Estimates:
        """Their elements are [the nodes and then the output, as targets; whole and direct; the nodes, as sources]."""
        return estimates_from(self._basis.contrast, self._of_tokens, progress)

    def _of_tokens(self, stretch: Stretch) -> Iterator[Tensor]:
        with torch.no_grad():
            changes = self._basis.changes(stretch)
        weights, steps = node_gradients(self._basis, self._blend, stretch), self._blend.hooks(stretch, STEPS)
        at_steps = [self._into_targets(stretch, hooks, changes, weights) for hooks in steps]
        return (torch.stack(parts).mean(0) for parts in zip(*at_steps, strict=True))

    @torch.enable_grad()
    def _into_targets(
        self, stretch: Stretch, hooks: dict[Site | Inlet, Hook], changes: Values, weights: Values
    ) -> Iterator[Tensor]:
        arriving, leaving = dict[Site, Tensor](), dict[Site, Tensor]()

        def hold(site: Site, activation: Tensor) -> Tensor:
            arriving[site], leaving[site] = activation, activation.detach().requires_grad_()
            return leaving[site]

        metric = stretch.score(
            stretch.run(chained(hooks, {site: partial(hold, site) for site in self._basis.where}))
        ).sum()
        values = Values()
        for site, numbers in self._at.items():
            values |= self._coordinates.read([self._nodes[n] for n in numbers], arriving[site])
        written = {site: self._written(site, leaving[site].detach(), changes) for site in self._at}
        for target in (*self._nodes, None):
            objective = metric
            if target:
                objective = (values[target] * _own(target, weights) * stretch.of(self._basis.where[target.site])).sum()
            sites = [site for site in self._at if target is None or site.feeds(target.site)]
            wanted = [*(leaving[site] for site in sites), *([arriving[target.site]] if target else [])]
            gradients = torch.autograd.grad(objective, wanted, retain_graph=True, allow_unused=True)
            scores = metric.new_zeros((*leaving[self._nodes[0].site].shape[:2], 2, len(self._nodes))).detach()
            for site, gradient in zip(sites, gradients, strict=False):
                if gradient is not None:
                    scores[:, :, 0, self._at[site]] = written[site](gradient.float())
                    if target and target.dictionary and site.carries_into(target.site):
                        by_skip = self._from_stream(site, leaving[site], gradients[-1].float())
                        scores[:, :, 1, self._at[site]] = written[site](by_skip)
            yield scores.flatten(2)

    def _from_stream(self, site: Site, activation: Tensor, gradient: Tensor) -> Tensor:
        """From a gradient at the stream to one at a site that writes to it."""
        change = torch.zeros_like(activation, dtype=torch.float32, requires_grad=True)
        added = self._basis.model.in_stream(site, change, activation.detach().float())
        return torch.autograd.grad(added, change, gradient)[0]

    def _written(self, site: Site, activation: Tensor, changes: Values) -> Callable[[Tensor], Tensor]:
        """From a gradient at a site to its product with the change of each node there."""
        nodes = [self._nodes[number] for number in self._at[site]]

        def products(gradient: Tensor) -> Tensor:
            at_nodes = (self._coordinates.pull_back(node, activation, gradient) for node in nodes)
            return torch.stack(
                [(own * _own(node, changes)).sum(-1) for node, own in zip(nodes, at_nodes, strict=True)], -1
            )

        return products


def _own(node: Node, values: Values) -> Tensor:
    return values[layer_of(node)][..., list(node.indices) or slice(None)]


def strongest_edges(scores: Array, floor: float, most: int) -> list[tuple[int, int]]:
    """Of [targets, sources]: each source's strongest, and then the strongest others."""
    magnitudes = np.abs(scores)
    own = [(int(magnitudes[:, source].argmax()), source) for source in range(scores.shape[1])]
    ranked = np.unravel_index(np.argsort(-magnitudes, axis=None, kind="stable")[:most], scores.shape)
    others = [edge for edge in zip(*(part.tolist() for part in ranked), strict=True) if magnitudes[edge] > floor]
    return list(dict.fromkeys([*(edge for edge in own if magnitudes[edge] > 0), *others]))[:most]
