"""Path patching: what a behaviour loses when one edge alone carries another value.

A change of the source goes straight into the port of a head, into an MLP or into the output. From a neuron or a feature
to another, or to the output, it runs through the model, past the nodes in between, which are held fixed. For a neuron
those are all MLPs. Then only what it did to the target is passed on.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.engine.edits import Edit, Variant
from mistudio_mcp.engine.model import Inlet
from mistudio_mcp.engine.prompts import Prompts
from mistudio_mcp.engine.walk import steps_of
from mistudio_mcp.experiments.contrast import Contrast
from mistudio_mcp.experiments.edges import PathDesign, is_direct
from mistudio_mcp.graph.claims import Edge, Port
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.schema import Array, Progress

CHANGES_IN_MEMORY = 2**25
"""Numbers."""


class PathPatcher:
    def __init__(self, contrast: Contrast, nodes: Iterable[Node]) -> None:
        """`nodes` are recorded in one pass."""
        self.contrast, self._model, self._coordinates = contrast, contrast.model, contrast.runner.coordinates
        sources = [node for node in nodes if node.kind != "output"]
        contrast.record(sources)
        contrast.own.record(node.site for node in sources)
        self._holding = cache(self._hold)

    def change(self, node: Node) -> Tensor:
        """What ablating it adds to the stream or, for a dictionary's node, to its site: [rows, tokens, width]."""
        own = self.contrast.own
        values = (self.contrast.ablated_values(node) - own[node]) * own.editable(node, self.contrast.changeable)[
            ..., None
        ]
        added = self._coordinates.at_site if node.dictionary else self._coordinates.in_stream
        return added(node, own[node.site], values)

    def _in_stream(self, node: Node, changes: Tensor) -> Tensor:
        if not node.dictionary:
            return changes
        return torch.stack([self._model.in_stream(node.site, own, self.contrast.own[node.site]) for own in changes])

    def drops(self, patches: Iterable[tuple[PathDesign, Tensor]], progress: Progress = lambda _: None) -> Array:
        """Each patch is an edge and some changes of its source, [changes, rows, tokens, d_model]. For all those changes
        in order, [changes, examples]. `progress` gets the number of them that are done."""
        variants = (variant for design, changes in patches for variant in self._variants(design, changes))
        return self._drops(variants, progress)

    def direct_drops(self, edges: Sequence[Edge]) -> Array:
        """Of edges between the nodes of SAEs, through the skip connection alone."""
        changes = ((edge.down, self._in_stream(edge.up, self.change(edge.up)[None])) for edge in edges)
        return self._drops(self._passing_on(down, self._by_skip(down, change))[0] for down, change in changes)

    def _drops(self, variants: Iterator[Variant], progress: Progress = lambda _: None) -> Array:
        scorer, scores = self.contrast.scorer, list[Array]()
        at_once = max(1, CHANGES_IN_MEMORY // (scorer.tokens.numel() * self._model.d_model))
        while some := list(islice(variants, at_once)):
            outcomes = scorer.outcomes(some, lambda share: progress(len(scores) + share * len(some)))
            scores.extend(outcome.score for outcome in outcomes)
        drops: Array = scorer.clean.score - np.reshape(scores, (-1, self.contrast.n))
        return drops

    def _variants(self, design: PathDesign, changes: Tensor) -> list[Variant]:
        up, down, where, between = design.up, design.down, self.contrast.changeable, design.held
        is_summed = down.dictionary and not up.dictionary and up.site.carries_into(down.site)
        if is_summed and (up.is_component or not down.site.is_stream):
            return self._passing_on(down, self._by_skip(down, changes))
        if is_direct(design.edge):
            place, changes = self._entrance(down, design.port), self._in_stream(up, changes)
        elif up.kind == "neuron":
            place, mlps = Site(up.layer, "mlp_out"), (Node("mlp", layer) for layer in range(len(self._model.blocks)))
            between = [*between, *(mlp for mlp in mlps if up.precedes(mlp) and mlp.precedes(down))]
        else:
            place = up.site
        self.contrast.own.record(between)
        held = list(map(self._holding, between))
        if down.is_component:
            return [[Edit(place, where, "add", change), *held] for change in changes]
        return self._passing_on(down, self._arriving(down, place, changes, held))

    def _entrance(self, target: Node, port: Port | None) -> Site | Inlet:
        """Of a neuron or a feature only the value is passed on, so it is enough to change what its sublayer reads."""
        if target.is_component:
            return self._model.inlet(target, port)
        is_of_attention = target.site.feeds(Site(target.layer, "resid_mid"))
        return Site(target.layer, "resid_pre") if is_of_attention else self._model.inlet(Node("mlp", target.layer))

    def _hold(self, node: Node) -> Edit:
        return Edit(
            node, self.contrast.own.editable(node, self.contrast.changeable), "replace", self.contrast.own[node]
        )

    def _passing_on(self, target: Node, shifts: Tensor) -> list[Variant]:
        where = self.contrast.own.editable(target, self.contrast.changeable)
        return [[Edit(target, where, "add", shift)] for shift in shifts]

    def _by_skip(self, target: Node, changes: Tensor) -> Tensor:
        stream = self.contrast.own[target.site]
        before, *after = (self._coordinates.read([target], stream + change)[target] for change in (0, *changes))
        return torch.stack(after) - before

    def _arriving(self, target: Node, place: Site | Inlet, changes: Tensor, held: Variant) -> Tensor:
        """How far each change moves the target. The prompts are run once for each, and once unchanged."""
        contrast, n = self.contrast, 1 + len(changes)
        added = torch.cat([torch.zeros_like(changes[0]), *changes])
        edits = [
            Edit(place, contrast.changeable.repeat(n, 1), "add", added),
            *(replace(edit, doses=edit.doses.repeat(n, 1), values=edit.values.repeat(n, 1, 1)) for edit in held),
        ]
        trunk = (steps_of(edits)[0] - 1) // 2
        known = (trunk, list(contrast.own[Site(trunk)].to(self._model.dtype)) * n) if trunk >= 0 else None
        prompts = Prompts(list(contrast.scorer.prompts.rows) * n, target.layer, known=known)
        seen = added.new_zeros((*added.shape[:2], self._coordinates.width(target)))
        for batch, values in contrast.runner.scan(prompts, [target], lambda *both: both, edits):
            seen[batch.rows, : batch.tokens.shape[1]] = values[target]
        unchanged, *moved = seen.chunk(n)
        return torch.stack(moved) - unchanged
