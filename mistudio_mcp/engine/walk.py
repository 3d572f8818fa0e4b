"""Many variants of one batch, with as little computed as can be.

1. Blocks before the first edit are computed once, and so are the tokens before it, as keys and values.
2. If the batch leaves room, and that costs less, variants are stacked in packs. All packs have one shape, since shape
   moves floats.
3. Packs that agree up to some block share the pass up to there. They form a tree, which is walked depth first, so
   memory holds one residual a level.
4. In the last block only the cells that are read are computed.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers import DynamicCache

from mistudio_mcp.engine.edits import Edit, Editor, Variant
from mistudio_mcp.engine.model import Hooks, Inlet, site_of
from mistudio_mcp.engine.prompts import Batch
from mistudio_mcp.engine.splicing import rows_of_cache
from mistudio_mcp.graph.sites import Site

Pack = dict[int, tuple[tuple[Edit, ...], ...]]
"""By step, the edits of each of its variants. Step 2L is inside block L, and step 2L + 1 is that block's output."""


def step_of(place: Site | Inlet) -> int:
    return 2 * site_of(place).layer + (site_of(place).point == "resid_post")


def steps_of(variant: Variant) -> list[int]:
    return sorted({step_of(place) for edit in variant for place in edit.places})


class Packing:
    def __init__(self, variants: Sequence[Variant], most: int) -> None:
        """At most `most` variants a pack. Those that start at one step go together."""
        self.width = math.ceil(len(variants) / math.ceil(len(variants) / most))
        order = sorted(range(len(variants)), key=lambda number: steps_of(variants[number]) or [sys.maxsize])
        self.members = [order[start : start + self.width] for start in range(0, len(order), self.width)]
        self.packs: list[Pack] = []
        for members in self.members:
            slots = [*(variants[number] for number in members), *[()] * (self.width - len(members))]
            steps = sorted({step for variant in slots for step in steps_of(variant)})
            self.packs.append(
                {at: tuple(tuple(e for e in slot if at in map(step_of, e.places)) for slot in slots) for at in steps}
            )
        self.first_step = min((step for pack in self.packs for step in pack), default=None)

    def block_passes(self, last_layer: int) -> int:
        blocks = range(((self.first_step or 0) + 1) // 2, last_layer + 1)
        return sum(len({tuple(i for i in pack.items() if i[0] <= 2 * at) for pack in self.packs}) for at in blocks)


class Walk:
    def __init__(self, editor: Editor, batch: Batch, end: Site | int, packing: Packing) -> None:
        """The editor's span has the tokens that are not shared."""
        self._editor, self._batch, self._end, self._packing = editor, batch, end, packing
        self._last = end.layer if isinstance(end, Site) else end
        self._model, self._shared = editor.coordinates.model, editor.span.start
        self._prefix = DynamicCache() if self._shared else None
        width, (rows, positions) = packing.width, batch.cells
        self._tokens = batch.tokens[:, editor.span].repeat(width, 1)
        self._rows = torch.arange(len(batch.tokens), device=rows.device).repeat(width)
        offsets = len(batch.tokens) * rows.new_tensor(range(width))[:, None]
        self._cells = (offsets + rows).flatten(), (positions - self._shared).repeat(width)

    def readings(self) -> Iterator[tuple[int, Tensor]]:
        """Each variant's number, and the last site's activation in the batch's cells."""
        batch, packing, start = self._batch, self._packing, self._batch.known
        if packing.first_step and (trunk := (packing.first_step - 1) // 2) > (start[0] if start else -1):
            start = trunk, self._model.run(batch.tokens, trunk, {}, resume=start)
        if self._prefix is not None:
            resume, first = start and (start[0], start[1][:, : self._shared]), batch.tokens.new_zeros(1)
            self._model.run(batch.tokens[:, : self._shared], self._last, {}, resume, (first, first), self._prefix)
        start = start and (start[0], start[1][:, self._editor.span].repeat(packing.width, 1, 1))
        for packs, output in self._descend(list(range(len(packing.packs))), 0, start):
            read = output[self._cells].unflatten(0, (packing.width, -1))
            yield from (pair for pack in packs for pair in zip(packing.members[pack], read, strict=False))

    def _descend(
        self, packs: list[int], first_step: int, start: tuple[int, Tensor] | None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """For packs that agree before `first_step`, given their output of some block."""
        step = min((at for pack in packs for at in self._packing.packs[pack] if at >= first_step), default=None)
        if step is None:
            yield packs, self._advance(start, self._last, {})
            return
        before, block = (step - 1) // 2, step // 2
        start = (before, self._advance(start, before, {})) if before >= 0 else None
        branches = defaultdict(list)
        for pack in packs:
            branches[self._packing.packs[pack].get(step, ())].append(pack)
        for variants, branch in branches.items():
            hooks = {place: hook for place, hook in self._editor.hooks(variants).items() if step_of(place) == step}
            yield from self._descend(branch, step + 1, (block, self._advance(start, block, hooks)) if hooks else start)

    def _advance(self, start: tuple[int, Tensor] | None, layer: int, hooks: Hooks) -> Tensor:
        if start and start[0] == layer:
            residual: Any = start[1]
            for hook in hooks.values():
                residual = hook(residual)
            return cast(Tensor, residual)
        computed = range(start[0] + 1 if start else 0, layer + 1)
        cache = None if self._prefix is None else rows_of_cache(self._prefix, self._rows, computed)
        end, cells = (self._end, self._cells) if layer == self._last else (layer, None)
        return self._model.run(self._tokens, end, hooks, start, cells, cache)
