"""Where ablated values come from.

The donors are the counterfactual prompts, or without those the prompts themselves. A prompt draws on the donors of
its own shape, position by position. Where there are too few, it draws on all, lined up at the prompt's end.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.assets.behavior_schemas import Behavior
from mistudio_mcp.engine.sweeps import Sweeper

LEAST_OF_A_SHAPE = 5


class Layout:
    """For each row of a sweeper: its example, and the lengths of its prompt and of the whole row."""

    def __init__(self, sweeper: Sweeper) -> None:
        readout = sweeper.readout
        self.example = [number for number, rows in enumerate(readout.rows_of) for _ in rows]
        self.first_rows = [rows[0] for rows in readout.rows_of]
        self.prompt = readout.tokens.new_tensor([len(sweeper.questions[number].prompt) for number in self.example])
        self.length = readout.tokens.new_tensor([len(row) for row in readout.rows])
        self.positions = torch.arange(readout.tokens.shape[1], device=readout.tokens.device)

    def at(self, position: int | None) -> Tensor:
        """[rows, tokens]"""
        if position is None:
            return self.positions < self.length[:, None]
        return self.positions == (self.prompt * (position < 0) + position)[:, None]

    def lined_up(self, values: Tensor, rows: list[int], prompt: Tensor, width: int, from_start: bool) -> Tensor:
        """`values` of these rows, moved so that the prompts end where prompts of the given lengths do, unless
        `from_start`. The first token stays apart, BOS or not: its activations are unlike any other's."""
        target = torch.arange(width, device=values.device)
        source = (target + (self.prompt[rows] - prompt)[:, None] * (not from_start)).clamp(min=1)
        source = torch.where(target == 0, 0, source).minimum(self.length[rows, None] - 1)
        return values[source.new_tensor(rows)[:, None], source]


class Donors:
    def __init__(self, behavior: Behavior, own: Layout, donor: Layout, seed: int) -> None:
        self._own, self._donor = own, donor
        items, rng = behavior.items, np.random.default_rng([seed, 1])
        by_shape, self._rows_of_shape = defaultdict(list), defaultdict(list)
        for number, item in enumerate(items):
            by_shape[item.template, len(item.counterfactual or item.prompt)].append(number)
        shapes = [(item.template, len(item.prompt)) for item in items]
        everyone = list(range(len(items)))
        self._pools = {s: by_shape[s] if len(by_shape[s]) >= LEAST_OF_A_SHAPE else everyone for s in shapes}
        for row, number in enumerate(own.example):
            self._rows_of_shape[shapes[number]].append(row)
        self._drawn = [
            int(rng.choice([n for n in self._pools[shape] if behavior.has_counterfactuals or n != number] or [number]))
            for number, shape in enumerate(shapes)
        ]

    def mean(self, values: Tensor, from_start: bool) -> Tensor:
        width = len(self._own.positions)
        means = values.new_zeros((len(self._own.example), width, values.shape[-1]))
        for shape, rows in self._rows_of_shape.items():
            donors = [self._donor.first_rows[number] for number in self._pools[shape]]
            means[rows] = self._donor.lined_up(values, donors, self._own.prompt[rows[0]], width, from_start).mean(0)
        return means

    def resample(self, values: Tensor, from_start: bool) -> Tensor:
        donors = [self._donor.first_rows[self._drawn[number]] for number in self._own.example]
        return self._donor.lined_up(values, donors, self._own.prompt, len(self._own.positions), from_start)
