"""The one runner: prompts under variants of edits give readings or gradients.

It halves its batches when the device runs out of memory.
"""

import traceback
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from typing import TypeVar

import torch
from torch import Tensor

from mistudio_mcp.cancellation import checkpoint
from mistudio_mcp.engine.devices import release_cached_memory
from mistudio_mcp.engine.edits import Coordinates, Editor, Target, Variant
from mistudio_mcp.engine.indices import as_index
from mistudio_mcp.engine.model import Hooks, LanguageModel, chained, site_of
from mistudio_mcp.engine.prompts import Batch, Prompts, Start, Tokens
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.engine.walk import Packing, Walk
from mistudio_mcp.errors import Refusal, is_out_of_memory
from mistudio_mcp.graph.nodes import Dictionary
from mistudio_mcp.graph.sites import Site

BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}
SHARED_PER_COMPUTED = 4
"""A shared token is not computed again, but each row has a copy of its keys and values. So many weigh as one."""
CALLS_PER_BATCH = 16
"""So many calls of a block cost as much, in themselves, as the work on a full batch."""

T = TypeVar("T")
Values = dict[Target, Tensor]
"""Each [rows, tokens, width]."""


class Runner:
    def __init__(self, model: LanguageModel, saes: Mapping[Dictionary, SaeAdapter] | None = None) -> None:
        self.model, self.saes = model, saes or {}
        self.coordinates = Coordinates(model, self.saes)
        self.batch_tokens = BATCH_TOKENS.get(model.device.type, BATCH_TOKENS["cpu"])

    def scan(
        self, prompts: Prompts, watched: Sequence[Target], reduce: Callable[[Batch, Values], T], edits: Variant = ()
    ) -> Iterator[T]:
        """One pass in batches, each boiled down by `reduce`. A target is seen before the edits at its site."""

        @torch.no_grad()
        def run(batch: Batch) -> T:
            values = Values()

            def note(site: Site, activation: Tensor) -> None:
                values.update(self.coordinates.read((t for t in watched if site_of(t) == site), activation))

            watching: Hooks = {site: partial(note, site) for site in map(site_of, watched)}
            self.model.run(
                batch.tokens, prompts.end, chained(watching, self._editor(batch).hooks([edits])), batch.known
            )
            return reduce(batch, values)

        return self._in_batches_of(prompts, run)

    def starts(self, rows: Sequence[Tokens], site: Site) -> list[Start]:
        block = site.last_whole_block

        def split(batch: Batch, values: Values) -> dict[int, Start]:
            outputs = values[Site(block)].to(self.model.dtype) if block >= 0 else None
            return {
                index: Start(values[site][row, :n], block, None if outputs is None else outputs[row, :n])
                for row, (index, n) in enumerate(zip(batch.indices, batch.lengths, strict=True))
            }

        found = dict(ChainMap(*self.scan(Prompts(rows, site), [site, *[Site(block)] * (block >= 0)], split)))
        return [found[row] for row in range(len(rows))]

    def ordinary_rows(self, batch: Batch, values: Values) -> Values:
        """One row for each token that is neither padding nor special."""
        keep = batch.unpadded() & ~self.model.is_special(batch.tokens)
        return {target: rows[keep] for target, rows in values.items()}

    def gradients(
        self,
        prompts: Prompts,
        targets: Sequence[Target],
        objective: Callable[[Batch, Tensor], Tensor],
        edits: Variant = (),
    ) -> Iterator[tuple[Batch, Values]]:
        """Of the sum of `objective`, which gets the residuals that are read, at each target after the edits there.
        Rows don't interact, so one backward pass serves a batch."""

        @torch.enable_grad()
        def run(batch: Batch) -> tuple[Batch, Values]:
            seen = dict[Site, Tensor]()

            def note(site: Site, activation: Tensor) -> Tensor:
                return seen.setdefault(
                    site, activation if activation.requires_grad else activation.detach().requires_grad_()
                )

            hooks = chained(
                self._editor(batch).hooks([edits]), {site: partial(note, site) for site in map(site_of, targets)}
            )
            output = self.model.run(batch.tokens, prompts.end, hooks, batch.known, batch.cells)
            gradients = torch.autograd.grad(objective(batch, output[batch.cells]).sum(), list(seen.values()))
            at = {site: (seen[site].detach(), own.float()) for site, own in zip(seen, gradients, strict=True)}
            return batch, {target: self.coordinates.pull_back(target, *at[site_of(target)]) for target in targets}

        return self._in_batches_of(prompts, run)

    @torch.no_grad()
    def sweep(
        self, prompts: Prompts, variants: Sequence[Variant], on_read: Callable[[Batch, int, Tensor], None]
    ) -> None:
        """Gives `on_read` each batch under each variant, by its number, with the residuals that are read.
        Compare variants of one call only: the shape of a batch moves floats."""
        shareable = self._shareable_tokens(prompts, variants)

        def run(batch: Batch) -> None:
            shared = int(shareable[batch.rows].min())
            size = len(batch.tokens) * (batch.tokens.shape[1] - shared + shared // SHARED_PER_COMPUTED)
            while True:
                packing = self._cheapest_packing(variants, size, prompts.layer)
                try:
                    for number, read in Walk(self._editor(batch, shared), batch, prompts.end, packing).readings():
                        on_read(batch, number, read)
                    return
                except (RuntimeError, MemoryError) as error:
                    if packing.width == 1:
                        raise
                    self._halve_batches(error, packing.width, size)

        list(self._in_batches_of(prompts, run))

    def read(self, prompts: Prompts, variants: Sequence[Variant]) -> Tensor:
        """[1 + variants, cells, width], with the clean pass first."""
        width = self.model.width_at(prompts.end) if isinstance(prompts.end, Site) else self.model.d_model
        readings = torch.empty((1 + len(variants), prompts.cells_of[-1].stop, width), device=self.model.device)

        @cache
        def cells_of(indices: tuple[int, ...]) -> Tensor:
            cells = [cell for n in indices for row in prompts.rows_of[n] for cell in prompts.cells_of[row]]
            return as_index(cells, readings.device)

        def keep(batch: Batch, number: int, read: Tensor) -> None:
            readings[number][cells_of(tuple(batch.indices))] = read.float()

        self.sweep(prompts, [(), *variants], keep)
        return readings

    def _editor(self, batch: Batch, shared: int = 0) -> Editor:
        return Editor(self.coordinates, batch.rows, slice(shared, batch.tokens.shape[1]))

    def _shareable_tokens(self, prompts: Prompts, variants: Sequence[Variant]) -> Tensor:
        """For each row, those before the first that is edited or read."""
        edits = {edit for variant in variants for edit in variant}
        first_read = torch.tensor(list(map(min, prompts.read)), device=self.model.device)
        if not self.model.can_share_prefixes or all(site_of(edit.target) == Site(prompts.layer) for edit in edits):
            return torch.zeros_like(first_read)
        is_edited = reduce(torch.logical_or, (edit.doses != 0 for edit in edits))
        return (is_edited.cumsum(1) == 0).sum(1).minimum(first_read)

    def _cheapest_packing(self, variants: Sequence[Variant], size: int, last_layer: int) -> Packing:
        def cost(packing: Packing) -> int:
            return packing.block_passes(last_layer) * (packing.width * size + self.batch_tokens // CALLS_PER_BATCH)

        room = self.batch_tokens // size
        return min(Packing(variants, 1), Packing(variants, room), key=cost) if room > 1 else Packing(variants, 1)

    def _in_batches_of(self, prompts: Prompts, run: Callable[[Batch], T]) -> Iterator[T]:
        return self.in_batches(prompts.sizes, lambda indices: run(prompts.batch(indices, self.model.device)))

    def in_batches(self, lengths: Sequence[int], run: Callable[[list[int]], T]) -> Iterator[T]:
        """Calls `run` with the indices of items of similar length, as many as fit."""
        waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        done = 0
        while done < len(waiting):
            checkpoint()
            length = lengths[waiting[done]]
            indices = waiting[done : done + max(1, self.batch_tokens // length)]
            try:
                result = run(indices)
            except (RuntimeError, MemoryError) as error:
                self._halve_batches(error, len(indices), length)
            except Refusal as refusal:  # From batches within this one, for which its own tensors left no room.
                if not isinstance(inner := refusal.__context__, Exception) or not is_out_of_memory(inner):
                    raise
                traceback.clear_frames(refusal.__traceback__)
                self._halve_batches(inner, len(indices), length)
            else:
                done += len(indices)
                yield result

    def _halve_batches(self, error: Exception, n_rows: int, length: int) -> None:
        if not is_out_of_memory(error):
            raise error
        traceback.clear_frames(error.__traceback__)  # They hold the batch's tensors.
        release_cached_memory(self.model.device)
        if n_rows == 1:
            raise Refusal(
                f"One sequence of {length} tokens does not fit in the memory of {self.model.device}. "
                'Capture with a lower max_tokens, or register the model with dtype="bfloat16".'
            ) from error
        self.batch_tokens = n_rows * length // 2
