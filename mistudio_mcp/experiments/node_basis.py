"""Circuits of neurons or features. Whatever no dictionary covers runs as usual."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.engine.edits import Target
from mistudio_mcp.engine.model import LanguageModel, site_of
from mistudio_mcp.engine.runner import Values
from mistudio_mcp.errors import Refusal
from mistudio_mcp.experiments.basis import MEMORY_WEIGHT, Basis
from mistudio_mcp.experiments.contrast import Contrast, Stretch
from mistudio_mcp.experiments.controls import draw_matched
from mistudio_mcp.graph.nodes import Dictionary, Node, unit_of
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.schema import Array

STAND_INS = 20
"""A control is drawn from about three times so many nodes, those most like its member."""


def neuron_sites(model: LanguageModel) -> list[Site]:
    if not (sites := [Site(layer, "post") for layer, block in enumerate(model.anatomy) if block.has("post")]):
        raise Refusal(f"{model.architecture} has no neurons that can be read. Use its heads and MLPs.")
    return sites


class NodeBasis(Basis):
    """Its elements are the columns of its targets, one target after another. An error is one element."""

    def __init__(self, contrast: Contrast, layers: Sequence[Site | Dictionary], errors: Sequence[Node]) -> None:
        """Other errors are never ablated."""
        self.layers = sorted(layers, key=lambda layer: site_of(layer).turn)
        self.targets: list[Target] = [*self.layers, *errors]
        widths = [*map(contrast.runner.coordinates.width, self.layers), *[1] * len(errors)]
        self._firsts = np.cumsum([0, *widths])
        self.columns = {t: slice(*self._firsts[n : n + 2].tolist()) for n, t in enumerate(self.targets)}
        super().__init__(contrast, np.ones(sum(widths), bool), self._firsts[len(self.layers) : -1].tolist())

    @property
    def values_a_token(self) -> tuple[int, int]:
        width = sum(map(self.contrast.runner.coordinates.width, self.targets))
        return 2 * width, 6 * width

    def _target(self, element: int) -> Target:
        return self.targets[int(np.searchsorted(self._firsts, element, "right")) - 1]

    def node(self, element: int) -> Node:
        index = element - self.columns[target := self._target(element)].start
        return target if isinstance(target, Node) else unit_of(target, index)

    def numbers(self, nodes: Iterable[Node]) -> Array:
        numbers = (self.columns[layer_of(node)].start + index for node in nodes for index in node.indices or [0])
        return np.array(list(dict.fromkeys(numbers)), int)

    @cached_property
    def baselines(self) -> Values:
        return self.contrast.baselines(self.targets)

    @cached_property
    def where(self) -> dict[Site, Tensor]:
        """[rows, tokens, 1]. No SAE models a special or an outlier token."""
        own, changeable = self.contrast.own, self.contrast.changeable
        own.record(gauge for layer in self.layers if isinstance(layer, Dictionary) for gauge in layer.site.gauges)
        return {
            site_of(layer): (changeable & own.ordinary(layer.site) if isinstance(layer, Dictionary) else changeable)[
                ..., None
            ]
            for layer in self.layers
        }

    def _change_in(self, stretch: Stretch) -> Callable[[Target, Tensor], Tensor]:
        """Gives what ablating would take away from a target's values. Unlike this, that can be called during a pass."""
        baselines, where = self.baselines, self.where
        return lambda target, values: (values - stretch.of(baselines[target])) * stretch.of(where[site_of(target)])

    def metric(self, stretch: Stretch, weights: Tensor) -> Tensor:
        change = self._change_in(stretch)

        def ablate(layer: Site | Dictionary, activation: Tensor) -> Tensor:
            def lost(target: Target, values: Tensor) -> Tensor:
                return (1 - weights[self.columns[target]]) * change(target, values)

            if isinstance(layer, Site):
                return activation - lost(layer, activation)
            sae = self.contrast.runner.saes[layer]
            ablated = activation - sae.decoded(activation, lost(layer, sae.activations(activation)), slice(None))
            keeps_error = layer.error not in self.columns or weights[self.columns[layer.error]] == 1
            return ablated if keeps_error else ablated - sae.as_change(lost(layer.error, sae.error(activation)))

        return stretch.score(stretch.run({site_of(layer): partial(ablate, layer) for layer in self.layers}))

    @cached_property
    @torch.no_grad()
    def movement(self) -> Array:
        """How much ablating changes each element, over all examples."""

        def measure(stretch: Stretch) -> Tensor:
            return torch.cat(
                [self.by_element(t, change.abs()).sum((0, 1)) for t, change in self.changes(stretch).items()]
            )

        moved: Array = torch.stack(list(self.contrast.in_stretches(measure, MEMORY_WEIGHT))).sum(0).cpu().numpy()
        return moved

    def changes(self, stretch: Stretch) -> Values:
        """Of every target, in the whole model."""
        seen = dict[Site, Tensor]()
        stretch.run({site: partial(seen.__setitem__, site) for site in self.where}, site_of(self.layers[-1]).layer)
        read, change = self.contrast.runner.coordinates.read, self._change_in(stretch)
        return {t: change(t, read([t], seen[site_of(t)])[t]) for t in self.targets}

    def by_element(self, target: Target, values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True) if isinstance(target, Node) else values

    def random_like(self, circuit: Array, rng: np.random.Generator) -> Array:
        """It keeps the errors. Each other node gives way to one of its layer that changes about as much."""
        sizes, is_free, drawn = 1 + self.movement.round(3), np.ones(len(self.exists), bool), []
        is_free[circuit] = False
        for element in circuit.tolist():
            own = self.columns[self._target(element)]
            options = draw_matched(sizes[own], is_free[own], sizes[element], STAND_INS, rng)
            drawn.append(own.start + int(rng.choice(options)) if options else element)
            is_free[drawn[-1]] = False
        return np.array(drawn)


def layer_of(node: Node) -> Target:
    """The target of a basis that holds this node."""
    return node if node.kind == "error" else node.holder
