"""Where ablated values come from.

The donors are the counterfactual prompts, each lined up with its own prompt, or without those the prompts themselves.
A prompt draws on those of its own shape, position by position. Where there are too few, it is lined up with all.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor
from torch.nn.functional import embedding_bag

from mistudio_mcp.behaviors.alignment import align
from mistudio_mcp.behaviors.schemas import Ablation, Behavior
from mistudio_mcp.cancellation import checkpoint
from mistudio_mcp.engine.indices import as_index
from mistudio_mcp.experiments.activations import Activations
from mistudio_mcp.schema import Array

LEAST_OF_A_SHAPE = 5


class Donors:
    def __init__(self, behavior: Behavior, own: Activations, donor: Activations, seed: int) -> None:
        self._own, self._donor, self._items = own, donor, behavior.items
        self._width = len(own.positions)
        by_shape, rng = defaultdict(list), np.random.default_rng([seed, 1])
        for number, item in enumerate(self._items):
            by_shape[item.template, len(item.prompt)].append(number)
        everyone = list(range(len(self._items)))
        self._groups: list[tuple[list[int], list[int]]] = []
        """Examples that have one mean, and the examples that they draw on."""
        for alike in by_shape.values():
            self._groups += [(alike, alike)] if len(alike) >= LEAST_OF_A_SHAPE else [([n], everyone) for n in alike]
        pools = {number: pool for group, pool in self._groups for number in group}
        self._drawn = [
            int(rng.choice([n for n in pools[number] if behavior.has_counterfactuals or n != number] or [number]))
            for number in everyone
        ]
        self._mean_cells: dict[bool, list[Tensor]] = {}
        self._drawn_cells: dict[bool, Tensor] = {}

    @cached_property
    def _into_counterfactuals(self) -> Array:
        """Twice as wide as a row, for a short prompt's positions lined up with a long one's."""
        return np.stack([align(it.prompt, it.counterfactual or it.prompt, 2 * self._width) for it in self._items])

    def _cells(self, pairs: Sequence[tuple[int, int]], from_start: bool) -> Tensor:
        """[pairs, width]: for an example and its donor, where each position's value lies."""
        checkpoint()
        in_prompts = np.array(
            [
                np.arange(self._width)
                if from_start
                else align(self._items[number].prompt, self._items[donor].prompt, self._width)
                for number, donor in pairs
            ]
        )
        donors = [donor for _, donor in pairs]
        positions = np.take_along_axis(self._into_counterfactuals[donors], in_prompts, axis=1)
        return self._donor.cells([self._donor.first_rows[donor] for donor in donors], positions)

    def draw(self, ablation: Ablation) -> Callable[[Tensor, bool], Tensor]:
        return {"mean": self.mean, "resample": self.resample, "counterfactual": self.counterfactual}[ablation]

    def mean(self, values: Tensor, from_start: bool) -> Tensor:
        """With `from_start`, prompts of different lengths are lined up at their start."""
        if from_start not in self._mean_cells:
            self._mean_cells[from_start] = [
                self._cells([(group[0], donor) for donor in pool], from_start).T.contiguous()
                for group, pool in self._groups
            ]
        flat = values.flatten(0, 1)
        means = values.new_zeros((len(self._items), self._width, values.shape[-1]))
        for (group, _), cells in zip(self._groups, self._mean_cells[from_start], strict=True):
            means[as_index(group, values.device)] = embedding_bag(cells, flat, mode="mean")
        return means[as_index(self._own.example, values.device)]

    def resample(self, values: Tensor, from_start: bool) -> Tensor:
        if from_start not in self._drawn_cells:
            self._drawn_cells[from_start] = self._cells(list(enumerate(self._drawn)), from_start)[self._own.example]
        return values.flatten(0, 1)[self._drawn_cells[from_start]]

    def counterfactual(self, values: Tensor, from_start: bool) -> Tensor:
        return values.flatten(0, 1)[self._in_counterfactuals]

    @cached_property
    def _in_counterfactuals(self) -> Tensor:
        """Row by row, so that the tokens of an answer meet the same answer."""
        positions = self._into_counterfactuals[self._own.example, : self._width]
        return self._donor.cells(range(len(positions)), positions)

    @cached_property
    def _in_prompts(self) -> Tensor:
        width, items = len(self._donor.positions), [self._items[number] for number in self._own.example]
        positions = np.stack([align(item.counterfactual or item.prompt, item.prompt, width) for item in items])
        return self._own.cells(range(len(items)), positions)

    def on_counterfactuals(self, values: Tensor) -> Tensor:
        """The prompts' own values, or masks, moved to the positions of their counterfactuals."""
        return values.flatten(0, 1)[self._in_prompts]
