"""What the runner runs, and the batches that it cuts from that."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mistudio_mcp.engine.splicing import Cells
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.schema import Array

Tokens = Sequence[int] | Array


@dataclass(frozen=True)
class Batch:
    """Some prompts, padded on the right."""

    indices: list[int]
    rows: Tensor
    tokens: Tensor
    lengths: list[int]
    cells: Cells
    """Those that are read, row after row."""
    known: tuple[int, Tensor] | None

    def unpadded(self) -> Tensor:
        positions = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        return positions < positions.new_tensor(self.lengths)[:, None]


@dataclass(frozen=True)
class Start:
    """What passes that edit one site of one row need of its clean pass."""

    activation: Tensor
    """At that site."""
    block: int
    output: Tensor | None
    """Of the last block before it, if there is one."""


def known_from(starts: Sequence[Start]) -> tuple[int, Sequence[Tensor]] | None:
    outputs = [start.output for start in starts if start.output is not None]
    return (starts[0].block, outputs) if outputs else None


@dataclass(frozen=True)
class Prompts:
    rows: Sequence[Tokens]
    end: Site | int
    """The last site that is computed, or the block whose output that is."""
    read: Sequence[Sequence[int]] = ()
    """For each row, the positions at which that site is read. No later token is run."""
    known: tuple[int, Sequence[Tensor]] | None = None
    """A block, and each row's clean output of it. Passes start there, so nothing earlier can be edited."""
    grouped: Sequence[range] = ()
    """The rows of each prompt, if some have several. They stay in one batch."""

    @property
    def layer(self) -> int:
        return self.end.layer if isinstance(self.end, Site) else self.end

    @cached_property
    def rows_of(self) -> Sequence[range]:
        return self.grouped or [range(row, row + 1) for row in range(len(self.rows))]

    @cached_property
    def lengths(self) -> list[int]:
        return [1 + max(positions) for positions in self.read] or list(map(len, self.rows))

    @cached_property
    def cells_of(self) -> list[range]:
        """Each row's numbers among all the cells that are read."""
        return list(starmap(range, pairwise(accumulate(map(len, self.read), initial=0))))

    @cached_property
    def sizes(self) -> list[int]:
        return [len(rows) * max(self.lengths[row] for row in rows) for rows in self.rows_of]

    def batch(self, indices: list[int], device: torch.device) -> Batch:
        rows = [row for index in indices for row in self.rows_of[index]]
        cut = [torch.tensor(np.asarray(self.rows[row][: self.lengths[row]]), dtype=torch.long) for row in rows]
        tokens = pad_sequence(cut, batch_first=True).to(device)
        read = [(place, at) for place, row in enumerate(rows) for at in self.read[row]] if self.read else []
        places, positions = tokens.new_tensor(read).view(-1, 2).T
        known = self.known and (self.known[0], pad_sequence([self.known[1][r][: self.lengths[r]] for r in rows], True))
        return Batch(indices, tokens.new_tensor(rows), tokens, list(map(len, cut)), (places, positions), known)
