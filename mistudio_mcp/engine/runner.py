"""The one runner of clean passes, interventions and gradients.

It starts from cached residuals at the first edited block, and stops at the last block read, where it computes only
the positions read. Tokens before the first edit are computed once for all variants, and those after the last read
not at all. It halves its batches when the device runs out of memory.
"""

import copy
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from mistudio_mcp.cancellation import checkpoint
from mistudio_mcp.engine.anatomy import Point
from mistudio_mcp.engine.devices import release_cached_memory
from mistudio_mcp.engine.interventions import Intervention, apply_interventions
from mistudio_mcp.engine.model import Cells, Hook, LanguageModel
from mistudio_mcp.errors import Refusal, is_out_of_memory

BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}

T = TypeVar("T")
Tokens = Sequence[int] | NDArray[Any]


@dataclass(frozen=True)
class Batch:
    """A clean pass over some of the sequences given, padded on the right."""

    indices: list[int]
    tokens: Tensor
    lengths: list[int]
    residuals: dict[int, Tensor]
    attention: dict[int, Tensor]

    def unpadded(self) -> Tensor:
        positions = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        return positions < positions.new_tensor(self.lengths)[:, None]


@dataclass(frozen=True)
class CleanRun:
    tokens: Tensor
    residuals: dict[int, Tensor]


@dataclass(frozen=True)
class Trial:
    """Variants of one prompt, each a set of interventions, all read at one site."""

    clean: CleanRun
    """Holds the residual at the lowest edited layer."""
    variants: Sequence[Sequence[Intervention]]
    read_layer: int
    read_positions: Sequence[int]
    held_heads: Sequence[tuple[int, int]] = ()
    """Layers and numbers of heads that keep their clean output in every variant."""


@dataclass(frozen=True)
class Reading:
    clean: Tensor
    """[positions, d_model], computed in the same batch shape as the variants, since shape moves floats."""
    edited: Tensor
    """[variants, positions, d_model]"""


@dataclass(frozen=True)
class GradientRequest:
    clean: CleanRun
    positions: Sequence[int]
    """Where the gradient is taken."""
    read_positions: Sequence[int]
    """Where the objective is read. None lies before all of `positions`."""


class Runner:
    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.batch_tokens = BATCH_TOKENS.get(model.device.type, BATCH_TOKENS["cpu"])

    def scan(
        self,
        sequences: Sequence[Tokens],
        layers: Sequence[int],
        reduce: Callable[[Batch], T],
        attention_layers: Sequence[int] = (),
    ) -> Iterator[T]:
        """Clean passes in batches of similar length, each boiled down by `reduce`."""

        @torch.no_grad()
        def run(indices: list[int]) -> T:
            rows = [torch.tensor(np.asarray(sequences[index]), dtype=torch.long) for index in indices]
            tokens = pad_sequence(rows, batch_first=True).to(self.model.device)
            batch = Batch(indices, tokens, [len(row) for row in rows], {}, {})
            self.model.run(
                tokens,
                max([*layers, *attention_layers]),
                {(layer, "output"): partial(batch.residuals.__setitem__, layer) for layer in layers},
                {layer: partial(batch.attention.__setitem__, layer) for layer in attention_layers},
            )
            return reduce(batch)

        return self.in_batches([len(sequence) for sequence in sequences], run)

    def ordinary_residuals(self, batch: Batch) -> dict[int, Tensor]:
        """One row for each token that is neither padding nor special."""
        keep = batch.unpadded() & ~self.model.is_special(batch.tokens)
        return {layer: residual[keep].float() for layer, residual in batch.residuals.items()}

    def clean_runs(self, sequences: Sequence[Tokens], layers: Sequence[int]) -> list[CleanRun]:
        def split(batch: Batch) -> dict[int, CleanRun]:
            return {
                index: CleanRun(batch.tokens[row, :n], {at: batch.residuals[at][row, :n] for at in layers})
                for row, (index, n) in enumerate(zip(batch.indices, batch.lengths, strict=True))
            }

        return _in_order(self.scan(sequences, layers, split))

    @torch.no_grad()
    def read(self, trials: Sequence[Trial]) -> list[Reading]:
        return [self._read(trial) for trial in trials]

    def _read(self, trial: Trial) -> Reading:
        rows = [(), *trial.variants]
        used = [*trial.read_positions, *(p for row in rows for i in row for p in i.positions)]
        start = min(intervention.layer for variant in trial.variants for intervention in variant)
        span = slice(min(used) if self.model.can_share_prefixes and start < trial.read_layer else 0, 1 + max(used))
        while True:
            # The shared tokens are not computed again, but each row has a copy of their keys and values.
            length = span.stop - span.start + span.start // 4
            n_batches = 1 if trial.held_heads else math.ceil(len(rows) / max(1, self.batch_tokens // length))
            size = math.ceil(len(rows) / n_batches)
            padded = [*rows, *[()] * (size * n_batches - len(rows))]
            batches = [padded[n * size :][:size] for n in range(n_batches)]
            try:
                values = self._read_batches(trial, batches, start, span)
            except (RuntimeError, MemoryError) as error:
                self.halve_batches(error, 1 if trial.held_heads else size, length)
            else:
                return Reading(values[0], values[1 : len(rows)])

    def _read_batches(
        self, trial: Trial, batches: Sequence[Sequence[Sequence[Intervention]]], start: int, span: slice
    ) -> Tensor:
        prefix = self._prefix(trial, start, span.start) if span.start else None
        return torch.cat([self._read_rows(trial, rows, start, span, prefix) for rows in batches])

    def _prefix(self, trial: Trial, start: int, length: int) -> DynamicCache:
        cache, tokens = DynamicCache(), trial.clean.tokens[None, :length]
        resume, first = (start, trial.clean.residuals[start][None, :length]), tokens.new_zeros(1)
        self.model.run(tokens, trial.read_layer, {}, resume=resume, needed=(first, first), cache=cache)
        return cache

    def _read_rows(
        self, trial: Trial, rows: Sequence[Sequence[Intervention]], start: int, span: slice, prefix: DynamicCache | None
    ) -> Tensor:
        hooks: dict[tuple[int, Point], Hook] = {
            (layer, "output"): partial(apply_interventions, layer=layer, rows=rows, first_position=span.start)
            for layer in {intervention.layer for row in rows for intervention in row}
        }
        for layer in {layer for layer, _ in trial.held_heads}:
            hooks[layer, "heads"] = partial(
                self._as_in_first_row, layer, [n for at, n in trial.held_heads if at == layer]
            )
        if (cache := copy.deepcopy(prefix)) is not None:
            cache.batch_repeat_interleave(len(rows))
        tokens = trial.clean.tokens[span].expand(len(rows), -1)
        resume = start, trial.clean.residuals[start][span].expand(len(rows), -1, -1)
        read = tokens.new_tensor(trial.read_positions) - span.start
        cells = torch.arange(len(rows), device=read.device).repeat_interleave(len(read)), read.repeat(len(rows))
        # An edit of the last block's output may depend on it, at positions that are not read.
        needed = None if (trial.read_layer, "output") in hooks else cells
        return self.model.run(tokens, trial.read_layer, hooks, resume=resume, needed=needed, cache=cache)[:, read]

    def _as_in_first_row(self, layer: int, heads: list[int], values: Tensor) -> Tensor:
        by_head = values.reshape(*values.shape[:2], self.model.anatomy[layer].n_heads, -1).clone()
        by_head[1:, :, heads] = by_head[:1, :, heads]
        return by_head.reshape(values.shape)

    def gradients(
        self,
        requests: Sequence[GradientRequest],
        layer: int,
        read_layer: int,
        objective: Callable[[Sequence[int], Sequence[Tensor]], Tensor],
    ) -> list[tuple[Tensor, Tensor]]:
        """For each request, the gradients at `layer` and at `read_layer`, each [its positions, d_model].

        `objective` gets the indices of some requests and their residuals at `read_layer`, and returns the
        sum of their objectives. Rows of a batch don't interact, so one backward pass serves them all.
        """
        lengths = [1 + max(request.read_positions) for request in requests]

        @torch.enable_grad()
        def run(indices: list[int]) -> dict[int, tuple[Tensor, Tensor]]:
            cleans = [(requests[index].clean, lengths[index]) for index in indices]
            tokens = pad_sequence([clean.tokens[:n] for clean, n in cleans], batch_first=True)
            start = pad_sequence([clean.residuals[layer][:n] for clean, n in cleans], batch_first=True)
            sources, source_counts = _cells([requests[index].positions for index in indices], tokens)
            cells, counts = _cells([requests[index].read_positions for index in indices], tokens)
            read = self.model.run(tokens, read_layer, {}, resume=(layer, start.requires_grad_()), needed=cells)[cells]
            at_start, at_read = torch.autograd.grad(objective(indices, read.split(counts)), [start, read])
            both = zip(at_start[sources].float().split(source_counts), at_read.float().split(counts), strict=True)
            return dict(zip(indices, both, strict=True))

        return _in_order(self.in_batches(lengths, run))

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
                self.halve_batches(error, len(indices), length)
            else:
                done += len(indices)
                yield result

    def halve_batches(self, error: Exception, n_rows: int, length: int) -> None:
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


def _cells(positions: Sequence[Sequence[int]], like: Tensor) -> tuple[Cells, list[int]]:
    """From each row's positions. Also gives how many each row has."""
    rows, columns = like.new_tensor([(row, at) for row, own in enumerate(positions) for at in own]).unbind(1)
    return (rows, columns), [len(own) for own in positions]


def _in_order(parts: Iterator[dict[int, T]]) -> list[T]:
    merged = {index: value for part in parts for index, value in part.items()}
    return [merged[index] for index in range(len(merged))]
