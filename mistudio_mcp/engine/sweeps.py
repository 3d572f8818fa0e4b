"""Running many variants of the same questions.

Variants that agree up to some block share the pass up to there. They form a tree, which is walked depth first, so
memory holds one residual a level. In the last block only the cells that are read are computed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.engine.anatomy import Point
from mistudio_mcp.engine.model import Hook
from mistudio_mcp.engine.readout import Metric, Question, Readout
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sites import Patch, Seen, Site, Whole, apply_patches
from mistudio_mcp.errors import Refusal
from mistudio_mcp.store.events import Array

Variant = Sequence[Patch]
Place = tuple[int, Point]
T = TypeVar("T")

EMBEDDING = Whole((0, "input"))


@dataclass(frozen=True)
class Outcome:
    """One value a question."""

    score: Array
    norm: Array
    """Of the last block's output at the end of the prompt."""


@dataclass(frozen=True)
class _Chunk:
    questions: list[int]
    rows: Tensor
    """Among all questions' rows."""
    readout: Readout


class Sweeper:
    def __init__(self, runner: Runner, questions: Sequence[Question], metric: Metric) -> None:
        self.model = runner.model
        self.questions = questions
        self.readout = Readout(self.model, questions, metric)
        self._runner = runner
        self._last = len(self.model.blocks) - 1

        @cache
        def chunk(indices: tuple[int, ...]) -> _Chunk:
            rows = self.readout.tokens.new_tensor([row for n in indices for row in self.readout.rows_of[n]])
            return _Chunk(list(indices), rows, Readout(self.model, [questions[n] for n in indices], metric))

        self._chunk = chunk

    def _in_chunks(self, run: Callable[[_Chunk], T]) -> Iterator[T]:
        sizes = [len(rows) * max(len(self.readout.rows[row]) for row in rows) for rows in self.readout.rows_of]
        return self._runner.in_batches(sizes, lambda indices: run(self._chunk(tuple(indices))))

    def clean(self) -> Outcome:
        return self.sweep([[]], lambda _: None)[0]

    @torch.no_grad()
    def sweep(self, variants: Sequence[Variant], progress: Callable[[float], None]) -> list[Outcome]:
        results = torch.zeros((len(variants), 2, len(self.questions)), device=self.model.device)
        stages = [_by_stage(variant) for variant in variants]
        done = 0

        def run(chunk: _Chunk) -> int:
            leaves = self._descend(chunk, stages, list(range(len(variants))), 0, -1, None)
            for count, (members, read) in enumerate(leaves):
                values = torch.stack([chunk.readout.score(read), _norms(chunk, read)])
                for member in members:
                    results[member][:, chunk.questions] = values
                progress((done + len(chunk.questions) * count / len(variants)) / len(self.questions))
            return len(chunk.questions)

        for n_questions in self._in_chunks(run) if variants else ():
            done += n_questions
        return [Outcome(*values) for values in _on_host(results)]

    def _descend(
        self,
        chunk: _Chunk,
        stages: Sequence[dict[int, tuple[Patch, ...]]],
        members: list[int],
        first_stage: int,
        layer: int,
        residual: Tensor | None,
    ) -> Iterator[tuple[list[int], Tensor]]:
        """For variants that agree before `first_stage`, given their output of block `layer`."""

        def advance(to: int, patches: Variant = ()) -> Tensor | None:
            if to == layer:
                return residual
            return self.model.run(
                chunk.readout.tokens,
                to,
                _patching(patches, chunk.rows),
                resume=None if residual is None else (layer, residual),
                needed=chunk.readout.cells if to == self._last else None,
            )

        stage = min((at for member in members for at in stages[member] if at >= first_stage), default=None)
        if stage is None:
            final = advance(self._last)
            assert final is not None
            yield members, final[chunk.readout.cells]
            return
        block, at_output = divmod(stage, 2)
        residual, layer = advance(block - 1 + at_output), block - 1 + at_output
        groups = defaultdict(list)
        for member in members:
            groups[stages[member].get(stage, ())].append(member)
        for patches, group in groups.items():
            if not patches:
                yield from self._descend(chunk, stages, group, stage + 1, layer, residual)
            elif at_output and residual is not None:
                yield from self._descend(
                    chunk, stages, group, stage + 1, block, apply_patches(patches, chunk.rows, residual)
                )
            else:
                yield from self._descend(chunk, stages, group, stage + 1, block, advance(block, patches))

    @torch.no_grad()
    def record(self, sites: Sequence[Site], patches: Variant = ()) -> tuple[Outcome, dict[Site, Tensor]]:
        """One whole pass, and each site's values in it, [rows, tokens, width], before the patches at its place."""
        results = torch.zeros((2, len(self.questions)), device=self.model.device)
        recorded: dict[Site, Tensor] = {}

        def run(chunk: _Chunk) -> None:
            hooks = _patching(patches, chunk.rows)

            def note(place: Place, then: Hook | None, activation: Tensor) -> Tensor | None:
                seen = Seen(activation)
                for site in (site for site in sites if site.place == place):
                    self._store(recorded, site, chunk, site.read(seen))
                return then(activation) if then else None

            hooks |= {site.place: partial(note, site.place, hooks.get(site.place)) for site in sites}
            read = self.model.run(chunk.readout.tokens, self._last, hooks)[chunk.readout.cells]
            results[:, chunk.questions] = torch.stack([chunk.readout.score(read), _norms(chunk, read)])

        list(self._in_chunks(run))
        return Outcome(*_on_host(results)), recorded

    @torch.enable_grad()
    def gradients(self, sites: Sequence[Site], embedding: Tensor, totals: dict[Site, Tensor]) -> None:
        """Adds to `totals` the gradient of each question's score at each site, in a pass from this embedding."""

        def run(chunk: _Chunk) -> tuple[_Chunk, list[Tensor]]:
            seen: dict[Place, Tensor] = {}
            start = embedding[chunk.rows, : chunk.readout.tokens.shape[1]].requires_grad_()

            def note(place: Place, activation: Tensor) -> Tensor:
                return seen.setdefault(place, activation)

            hooks: dict[Place, Hook] = {site.place: partial(note, site.place) for site in sites}
            hooks[EMBEDDING.place] = lambda _: start
            output = self.model.run(chunk.readout.tokens, self._last, hooks, needed=chunk.readout.cells)
            total = chunk.readout.score(output[chunk.readout.cells]).sum()
            found = dict(zip(seen, torch.autograd.grad(total, list(seen.values())), strict=True))
            return chunk, [site.pull_back(Seen(seen[site.place].detach()), found[site.place].float()) for site in sites]

        for chunk, gradients in self._in_chunks(run):
            for site, gradient in zip(sites, gradients, strict=True):
                earlier = totals[site][chunk.rows, : gradient.shape[1]] if site in totals else 0
                self._store(totals, site, chunk, gradient + earlier)

    @torch.no_grad()
    def answer_ranks(self, most: int) -> list[list[list[int]]]:
        ranks: dict[int, list[list[int]]] = {}

        def run(chunk: _Chunk) -> None:
            readout = chunk.readout
            read = self.model.run(readout.tokens, self._last, {}, needed=readout.cells)[readout.cells]
            ranks.update(zip(chunk.questions, readout.answer_ranks(read, most), strict=True))

        list(self._in_chunks(run))
        return [ranks[number] for number in range(len(ranks))]

    def _store(self, store: dict[Site, Tensor], site: Site, chunk: _Chunk, values: Tensor) -> None:
        if site not in store:
            store[site] = values.new_zeros((*self.readout.tokens.shape, values.shape[-1]))
        store[site][chunk.rows, : values.shape[1]] = values


def _by_stage(variant: Variant) -> dict[int, tuple[Patch, ...]]:
    """Stage 2L is inside block L, and stage 2L + 1 is its output."""
    stages = defaultdict(list)
    for patch in variant:
        layer, point = patch.site.place
        stages[2 * layer + (point == "output")].append(patch)
    return {stage: tuple(patches) for stage, patches in stages.items()}


def _patching(patches: Variant, rows: Tensor) -> dict[Place, Hook]:
    places = {patch.site.place for patch in patches}
    return {at: partial(apply_patches, [p for p in patches if p.site.place == at], rows) for at in places}


def _norms(chunk: _Chunk, read: Tensor) -> Tensor:
    norms: Tensor = read[chunk.readout.prompt_end_cells].float().norm(dim=-1)
    return norms


def _on_host(results: Tensor) -> Array:
    values = results.cpu().numpy().astype(np.float64)
    if not np.isfinite(values).all():
        raise Refusal('The model overflowed on these prompts. Register it with dtype="float32".')
    return values
