"""The one way to change a pass, and how edits at one site compose.

Dictionaries take turns, each on the stream as the one before has left it, so a direction that two of them hold is
removed once. Edits of the activation itself come last. Within one turn all values are read first, and where two edits
meet, the later one starts from the earlier one's result. A path edit sees all of those and changes none.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mistudio_mcp.engine.anatomy import Hook
from mistudio_mcp.engine.indices import as_index
from mistudio_mcp.engine.model import Inlet, LanguageModel, order_of, site_of
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.nodes import Dictionary, Node, features_by_dictionary, in_order
from mistudio_mcp.graph.sites import Site

Target = Node | Dictionary | Site
"""A node, all features of a dictionary, or the whole activation at a site."""


@dataclass(frozen=True, eq=False)
class Edit:
    """Edits are equal only to themselves. Variants that hold the same ones share that part of the pass."""

    target: Target | Inlet
    """An inlet is the stream as that reader alone gets it."""
    doses: Tensor
    """[rows, tokens]: how much of the edit each token gets. Mostly a mask."""
    operation: Literal["replace", "add", "scale"]
    values: Tensor
    """[rows, tokens, width], or [width] for all tokens."""
    into: Inlet | None = None
    """For a path: the one reader that gets the change in what the target adds to the stream."""

    @property
    def places(self) -> list[Site | Inlet]:
        own = self.target if isinstance(self.target, Inlet) else site_of(self.target)
        return [own, *([self.into] if self.into else [])]

    def applied(self, values: Tensor) -> Tensor:
        doses, own = self.doses[..., None].to(values.dtype), self.values.to(values.dtype)
        if self.operation == "add":
            return values + doses * own
        return torch.lerp(values, own if self.operation == "replace" else values * own, doses)


Variant = Sequence[Edit]


def dictionary_of(target: Target | Inlet) -> Dictionary | None:
    return target.dictionary if isinstance(target, Node) else target if isinstance(target, Dictionary) else None


def _is_error(target: Target | Inlet) -> bool:
    return isinstance(target, Node) and target.kind == "error"


@dataclass(frozen=True)
class Coordinates:
    """How the values of a target lie in the activation at its site. All tensors are float32."""

    model: LanguageModel
    saes: Mapping[Dictionary, SaeAdapter]

    def _columns(self, target: Target | Inlet) -> slice | list[int]:
        """Among the dictionary's features if it has one, or else in the activation."""
        if not isinstance(target, Node) or not target.indices:
            return slice(None)
        if target.is_unit:
            return list(target.indices)
        block = self.model.block_with(target.site)
        total = block.outlets[target.site.point].width
        width = total // block.n_heads if target.kind == "head" else 1
        if target.index * width >= total:
            raise Refusal(f"There is no {target.name}: that block has {target.kind}s 0 to {total // width - 1}.")
        return slice(target.index * width, (target.index + 1) * width)

    def _index(self, columns: slice | list[int]) -> slice | Tensor:
        return columns if isinstance(columns, slice) else as_index(columns, self.model.device)

    def _features(self, target: Target) -> SaeAdapter | None:
        return self.saes[sae] if (sae := dictionary_of(target)) and not _is_error(target) else None

    def _error_of(self, target: Target) -> SaeAdapter | None:
        return self.saes[target.sae] if isinstance(target, Node) and target.kind == "error" else None

    def width(self, target: Target) -> int:
        if explaining := self._error_of(target):
            return explaining.decoder.shape[1]
        sae, columns = self._features(target), self._columns(target)
        total = sae.n_features if sae else self.model.width_at(site_of(target))
        return len(range(total)[columns] if isinstance(columns, slice) else columns)

    def read(self, targets: Iterable[Target], activation: Tensor) -> dict[Target, Tensor]:
        """Each dictionary encodes once, however many of its features are read."""
        encoded: dict[SaeAdapter, Tensor] = {}

        def whole(target: Target) -> Tensor:
            if explaining := self._error_of(target):
                return explaining.error(activation)
            if (sae := self._features(target)) and sae not in encoded:
                encoded[sae] = sae.activations(activation)
            return encoded[sae] if sae else activation.float()

        return {target: whole(target)[..., self._index(self._columns(target))] for target in targets}

    def pull_back(self, target: Target, activation: Tensor, gradient: Tensor) -> Tensor:
        """From a gradient at the activation to one at the target's values."""
        if explaining := self._error_of(target):
            return explaining.written_part(gradient)
        sae, columns = self._features(target), self._index(self._columns(target))
        return sae.pulled_back(activation, gradient, columns) if sae else gradient[..., columns]

    def at_site(self, node: Node, activation: Tensor, values: Tensor) -> Tensor:
        """What a node with these values adds to the activation at its site."""
        if explaining := self._error_of(node):
            return explaining.as_change(values)
        if sae := self._features(node):
            return sae.decoded(activation, values, self._index(self._columns(node)))
        whole = torch.zeros_like(activation)
        whole[..., self._index(self._columns(node))] = values
        return whole

    def in_stream(self, node: Node, activation: Tensor, values: Tensor) -> Tensor:
        return self.model.in_stream(node.site, self.at_site(node, activation, values), activation)

    def directions(self, layer: Dictionary | Site, indices: Sequence[int]) -> Tensor:
        """In which some features write at their site, or some neurons in the stream. Each has the norm 1."""
        if isinstance(layer, Dictionary):
            return self.saes[layer].directions(indices)
        ones = torch.ones((len(indices), 1, 1), device=self.model.device)
        return normalize(self.model.block_with(layer).outlets[layer.point].written(ones, indices)[:, 0], dim=-1)

    def edited(self, activation: Tensor, edits: Variant) -> Tensor:
        for sae in in_order(filter(None, (dictionary_of(edit.target) for edit in edits))):
            own = [edit for edit in edits if dictionary_of(edit.target) == sae]
            of_errors, of_features = (
                [edit for edit in own if _is_error(edit.target) == flag] for flag in (True, False)
            )
            change = self._change_of_features(sae, activation, of_features) if of_features else 0
            if of_errors:
                error = self.saes[sae].error(activation)
                change = change + self.saes[sae].as_change(self.applied(error, of_errors) - error)
            activation = activation + change
        return self.applied(activation, [edit for edit in edits if not dictionary_of(edit.target)])

    def applied(self, values: Tensor, edits: Variant, among: list[int] | None = None) -> Tensor:
        """`values` has all columns, or those in `among`."""
        values = values.clone() if edits else values
        for edit in edits:
            columns = self._columns(edit.target)
            index = self._index(list(map(among.index, columns)) if among and isinstance(columns, list) else columns)
            values[..., index] = edit.applied(values[..., index])
        return values

    def _change_of_features(self, dictionary: Dictionary, activation: Tensor, edits: Variant) -> Tensor:
        """Only the difference is decoded, so the dictionary's error stays as it was."""
        sae, nodes = self.saes[dictionary], [edit.target for edit in edits if isinstance(edit.target, Node)]
        among = features_by_dictionary(nodes)[dictionary] if len(nodes) == len(edits) else None
        index = self._index(among or slice(None))
        if among and all(edit.operation == "add" for edit in edits):
            before = activation.new_zeros((*activation.shape[:-1], len(among)))
        else:
            before = sae.activations(activation)[..., index]
        return sae.decoded(activation, self.applied(before, edits, among) - before, index)


@dataclass
class Editor:
    """Turns variants into hooks, for a batch that holds the same rows once for each variant."""

    coordinates: Coordinates
    rows: Tensor | slice = field(default_factory=lambda: slice(None))
    span: slice = field(default_factory=lambda: slice(None))
    """These two say which part of each edit the batch has."""
    _carried: dict[tuple[int, Edit], Tensor] = field(default_factory=dict)

    def hooks(self, variants: Sequence[Variant]) -> dict[Site | Inlet, Hook]:
        edits = [edit for variant in variants for edit in variant]
        for source, end in ((site_of(edit.target), edit.into.site) for edit in edits if edit.into):
            model = self.coordinates.model
            if end != model.last_site and not source.feeds(end, model.has_parallel_blocks):
                raise Refusal(f"No path leads from {source} to {end}.")
        places = sorted({place for edit in edits for place in edit.places}, key=order_of)
        return {place: partial(self._visit, place, variants) for place in places}

    def _visit(self, place: Site | Inlet, variants: Sequence[Variant], activation: Tensor) -> Tensor:
        parts = list(activation.float().chunk(len(variants)))
        for slot, variant in enumerate(variants):
            edits = [edit for edit in variant if place in edit.places]
            if isinstance(place, Inlet):
                for edit in edits:
                    parts[slot] = (
                        parts[slot] + self._carried[slot, edit] if edit.into else self._here(edit).applied(parts[slot])
                    )
                continue
            parts[slot] = self.coordinates.edited(parts[slot], [self._here(edit) for edit in edits if not edit.into])
            for edit in (edit for edit in edits if edit.into):
                change = self.coordinates.edited(parts[slot], [self._here(edit)]) - parts[slot]
                self._carried[slot, edit] = self.coordinates.model.in_stream(place, change, parts[slot])
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(activation.dtype)

    def _here(self, edit: Edit) -> Edit:
        values = edit.values if edit.values.dim() == 1 else edit.values[self.rows, self.span]
        return replace(edit, doses=edit.doses[self.rows, self.span], values=values)
