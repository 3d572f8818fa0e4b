"""Many small changes to many prompts, each on a few tokens, with the prompts' clean pass shared.

1. The **trunk** is one clean pass, which keeps every block's keys and values.
2. A **branch** is one variant of one prompt. It computes only the tokens that its edit can reach before they are read.
3. Short branches of one prompt lie side by side in one row. A mask lets each see its own tokens, and the trunk's for
   the rest, so the row needs one copy of the keys and values.
4. Up to the first attention only the edited tokens differ, so projections of the others are taken from the trunk.

A model that takes no such mask, as with ALiBi or recurrent blocks, runs each branch as a whole prompt.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from mistudio_mcp.engine.edits import Editor, Variant
from mistudio_mcp.engine.model import Hooks, agree, holds
from mistudio_mcp.engine.runner import SHARED_PER_COMPUTED, Runner
from mistudio_mcp.engine.splicing import Cells, in_cells, replace_forward, rows_of_cache
from mistudio_mcp.graph.sites import EMBEDDINGS, Site
from mistudio_mcp.schema import Array

ROW_TOKENS = 48
"""A fuller row shares more keys and values, and wastes more attention between its branches."""

Route = tuple[Site, Site]
"""Where branches are edited, and where they are read."""


@dataclass(frozen=True)
class Stem:
    """Branches of one of the trunk's rows that are edited, and read, at the same ascending positions."""

    row: int
    edited: Sequence[int]
    read: Sequence[int]
    n_branches: int


@dataclass(frozen=True)
class BranchBatch:
    """What each token of a batch is, as [rows, tokens]. Branches and edited cells are numbered through all stems."""

    row: Tensor
    """In the trunk."""
    position: Tensor
    branch: Tensor
    edited_cell: Tensor
    """0 where `is_edited` is false."""
    is_edited: Tensor


class _Stems:
    """As tables, with one row a stem and one column a computed token."""

    def __init__(self, stems: Sequence[Stem], computed: Sequence[Sequence[int]], shares_rows: bool) -> None:
        self.row, self.n_branches, n_edited, self.n_read = np.array(
            [(stem.row, stem.n_branches, len(stem.edited), len(stem.read)) for stem in stems]
        ).T
        self.length = np.array(list(map(len, computed)))
        self.first_branch, first_edited, self.first_reading = (
            np.cumsum(counts) - counts for counts in (self.n_branches, n_edited, self.n_branches * self.n_read)
        )
        self.position, self.edited_cell, self.read_slot = np.full((3, len(stems), self.length.max()), -1)
        self.from_trunk = np.arange(1 + max(own[-1] for own in computed)) <= np.array([own[-1:] for own in computed])
        for number, (stem, own) in enumerate(zip(stems, computed, strict=True)):
            self.position[number, : len(own)], self.from_trunk[number, own] = own, False
            self.edited_cell[number, np.searchsorted(own, stem.edited)] = first_edited[number] + np.arange(
                len(stem.edited)
            )
            self.read_slot[number, np.searchsorted(own, stem.read)] = np.arange(len(stem.read))
        self.reach = (self.from_trunk * np.arange(self.from_trunk.shape[1])).max(1) + 1
        self.rows = self._rows((ROW_TOKENS // self.length).clip(min=1) if shares_rows else 1)

    def _rows(self, most: Array | int) -> Array:
        """Each row's stem, first branch and number of branches. Neighbours need about as much of the trunk."""
        order = np.argsort(self.reach, kind="stable")
        n_rows = -(-self.n_branches // most)
        stem = np.repeat(order, n_rows[order])
        part = np.concatenate([np.arange(n) for n in n_rows[order]])
        first, end = ((part + n) * self.n_branches[stem] // n_rows[stem] for n in (0, 1))
        return np.stack([stem, first, end - first], axis=1)


class Trunk:
    def __init__(
        self, runner: Runner, tokens: Tensor, routes: Sequence[Route], watched: Sequence[Site], shares_rows: bool
    ) -> None:
        """`tokens` is padded on the right. `shares_rows` must come from `can_share_rows`."""
        self._runner, self._model, self._tokens = runner, runner.model, tokens
        self._cache = DynamicCache() if shares_rows else None
        self._projected: dict[Any, Tensor] = {}
        self.values: dict[Site, Tensor] = {}
        """At the ends of the routes and at the watched sites."""
        starts = [Site(up.last_whole_block) for up, _ in routes if up.last_whole_block >= 0]
        sites = {*starts, *watched, *(site for route in routes for site in route)}
        with ExitStack() as undo:
            for module in {module for route in routes for module in self._before_attention(route)}:
                undo.enter_context(module.register_forward_hook(self._keep_projection))
            hooks: Hooks = {site: partial(self.values.__setitem__, site) for site in sites}
            self._model.run(tokens, max(sites, key=lambda site: site.turn), hooks, cache=self._cache)

    def _keep_projection(self, module: object, _inputs: object, output: Tensor) -> None:
        self._projected[module] = output

    def _attention(self, route: Route) -> range:
        return route[0].attention_until(route[1], self._model.has_parallel_blocks)

    def _before_attention(self, route: Route) -> list[Any]:
        """Modules that are given unedited tokens as the trunk was."""
        if len(blocks := self._attention(route)) < 2:
            return []
        return self._model.anatomy[blocks[0]].reading_its_input(self._model.has_parallel_blocks)

    def _computed(self, route: Route, stem: Stem) -> Sequence[int]:
        """A token in between passes the change on only if a second attention reads it."""
        touched = sorted({*stem.edited, *stem.read})
        if self._cache is None:
            return range(touched[-1] + 1)
        return touched if len(self._attention(route)) < 2 else range(touched[0], touched[-1] + 1)

    def branch(
        self,
        route: Route,
        stems: Sequence[Stem],
        edits_for: Callable[[BranchBatch], Variant],
        reduce: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """One row for each reading: by stem, then by branch, then by position. `reduce` makes those rows from some
        readings' stems and activations."""
        tables = _Stems(stems, [self._computed(route, stem) for stem in stems], self._cache is not None)
        stem, _, count = tables.rows.T
        sizes = np.maximum(count * tables.length[stem], tables.reach[stem] // SHARED_PER_COMPUTED).tolist()
        parts = self._runner.in_batches(sizes, lambda rows: self._run(route, tables, rows, edits_for, reduce))
        numbers, readings = map(torch.cat, zip(*parts, strict=True))
        return readings[numbers.argsort()]

    def _run(
        self,
        route: Route,
        stems: _Stems,
        rows: list[int],
        edits_for: Callable[[BranchBatch], Variant],
        reduce: Callable[[Tensor, Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """A row is padded with further branches, which are neither edited nor read."""
        stem, first, count = stems.rows[rows].T[..., None]
        place, column = np.divmod(np.arange((count * stems.length[stem]).max()), stems.length[stem])
        is_real, branch = place < count, first + np.minimum(place, count - 1)
        edited_cell, read_slot = (
            np.where(is_real, own[stem, column], -1) for own in (stems.edited_cell, stems.read_slot)
        )
        number = stems.first_reading[stem] + branch * stems.n_read[stem] + read_slot
        row, position, of_all, cell, in_row, stem_of, reading = self._on_device(
            stems.row[stem],
            stems.position[stem, column],
            stems.first_branch[stem] + branch,
            edited_cell,
            place,
            stem,
            number,
        )
        layout = BranchBatch(row, position, of_all, cell.clamp(min=0), cell >= 0)
        edited, read = self._cells(edited_cell >= 0), self._cells(read_slot >= 0)

        start, end = route[0].last_whole_block, route[1]
        resume = (start, self.values[Site(start)][row, position]) if start >= 0 else None
        hooks = Editor(self._runner.coordinates).hooks([edits_for(layout)])
        cache, placement = None, {}
        if self._cache is not None:
            (from_trunk,) = self._on_device(stems.from_trunk[stem[:, 0], : stems.reach[stem].max()])
            cache = rows_of_cache(self._cache, row[:, 0], range(start + 1, end.layer + 1), from_trunk.shape[1])
            placement = self._placement(position, in_row, from_trunk)
        with ExitStack() as undo:
            for module in self._before_attention(route):
                clean = self._projected[module]
                elsewhere = clean[row.to(clean.device), position.to(clean.device)]
                replace_forward(module, partial(in_cells, module.forward, edited, elsewhere=elsewhere), undo)
            output = self._model.run(self._tokens[row, position], end, hooks, resume, read, cache, **placement)
        return reading[read], reduce(stem_of[read], output[read].float())

    def _on_device(self, *arrays: Array) -> Sequence[Tensor]:
        return torch.from_numpy(np.stack(np.broadcast_arrays(*arrays))).to(self._model.device).unbind()

    def _cells(self, is_chosen: Array) -> Cells:
        rows, columns = self._on_device(*np.nonzero(is_chosen))
        return rows, columns

    def _placement(self, position: Tensor, place: Tensor, from_trunk: Tensor) -> dict[str, Any]:
        """The keys are the trunk's, and then the row's own."""
        earlier = torch.arange(from_trunk.shape[1], device=position.device).expand_as(from_trunk)
        distance = position[:, :, None] - torch.cat([earlier, position], 1)[:, None]
        is_shared = from_trunk[:, None].expand(-1, position.shape[1], -1)
        is_seen = torch.cat([is_shared, place[:, :, None] == place[:, None]], 2) & (distance >= 0)
        return {"position_ids": position, "attention_mask": self._model.masks(is_seen, distance)}


@torch.no_grad()
def can_share_rows(runner: Runner, length: int) -> bool:
    """Whether unedited branches equal their trunk, on a prompt of this length and in the widest row that it makes."""
    model, last = runner.model, length - 1
    if not model.can_share_prefixes or length + max(length, ROW_TOKENS) > model.most_keys:
        return False
    tokens, route = (
        torch.arange(length, device=model.device)[None] % len(model.tokenizer),
        (EMBEDDINGS, model.last_site),
    )
    stems = [Stem(0, [first], [last], 2) for first in (min(1, last), last // 2, last)]

    def branches_agree() -> bool:
        trunk = Trunk(runner, tokens, [route], [], shares_rows=True)
        return agree(trunk.branch(route, stems, lambda _: [], lambda _, read: read), trunk.values[route[1]][0, last:])

    return holds(branches_agree)
