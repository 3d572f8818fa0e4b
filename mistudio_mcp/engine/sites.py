"""Components of a model, and patches: interventions on one component in many prompts at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from mistudio_mcp.engine.anatomy import Point
from mistudio_mcp.engine.products import fast_products
from mistudio_mcp.engine.sae import SaeAdapter


class Site(Protocol):
    """Some linear coordinates of the activation at a point. All tensors are [rows, tokens, width] in float32."""

    @property
    def place(self) -> tuple[int, Point]: ...

    def read(self, seen: "Seen") -> Tensor:
        """The site's values."""

    def write(self, seen: "Seen", change: Tensor) -> Tensor:
        """What to add to the activation, to change the values by that much."""

    def pull_back(self, seen: "Seen", gradient: Tensor) -> Tensor:
        """From a gradient at the activation to one at the values."""


class Seen:
    """An activation, encoded once by each SAE however many of its features are read."""

    def __init__(self, activation: Tensor) -> None:
        self.activation = activation.float()
        self._encoded: dict[SaeAdapter, Tensor] = {}

    def encoded(self, sae: SaeAdapter) -> Tensor:
        if sae not in self._encoded:
            self._encoded[sae] = sae.activations(self.activation)
        return self._encoded[sae]


@dataclass(frozen=True)
class Whole:
    place: tuple[int, Point]

    def read(self, seen: Seen) -> Tensor:
        return seen.activation

    def write(self, seen: Seen, change: Tensor) -> Tensor:
        return change

    def pull_back(self, seen: Seen, gradient: Tensor) -> Tensor:
        return gradient


@dataclass(frozen=True)
class Head:
    layer: int
    index: int
    n_heads: int

    @property
    def place(self) -> tuple[int, Point]:
        return self.layer, "heads"

    def read(self, seen: Seen) -> Tensor:
        return self.pull_back(seen, seen.activation)

    def write(self, seen: Seen, change: Tensor) -> Tensor:
        width = change.shape[-1]
        return torch.nn.functional.pad(change, (self.index * width, (self.n_heads - 1 - self.index) * width))

    def pull_back(self, seen: Seen, gradient: Tensor) -> Tensor:
        return gradient.chunk(self.n_heads, dim=-1)[self.index]


@dataclass(frozen=True)
class Features:
    sae: SaeAdapter
    layer: int
    indices: tuple[int, ...] | None
    """None for all of them."""

    @property
    def place(self) -> tuple[int, Point]:
        return self.layer, "output"

    @property
    def _chosen(self) -> slice | list[int]:
        return slice(None) if self.indices is None else list(self.indices)

    def read(self, seen: Seen) -> Tensor:
        return seen.encoded(self.sae)[..., self._chosen]

    def write(self, seen: Seen, change: Tensor) -> Tensor:
        return change @ self.sae.decoder[self._chosen] * self.sae.scale(seen.activation)[..., None]

    def pull_back(self, seen: Seen, gradient: Tensor) -> Tensor:
        with fast_products(gradient.device):
            return gradient @ self.sae.decoder[self._chosen].T * self.sae.scale(seen.activation)[..., None]


@dataclass(frozen=True, eq=False)
class Patch:
    """Patches are equal only to themselves. Variants that hold the same ones share that part of the pass."""

    site: Site
    where: Tensor
    """[rows, tokens], boolean."""
    values: Tensor
    edit: Literal["replace", "add"] = "replace"


def apply_patches(patches: Sequence[Patch], rows: Tensor, activation: Tensor) -> Tensor:
    """All read the activation as it came, so the features of one SAE don't disturb each other's ablation.
    Where two patches of one site overlap, the later one sees the earlier one's values."""
    seen, length = Seen(activation), activation.shape[1]
    changes: dict[Site, Tensor] = {}
    for patch in patches:
        earlier = changes.get(patch.site, activation.new_zeros(()))
        values = patch.values[rows, :length]
        change = values - patch.site.read(seen) if patch.edit == "replace" else values + earlier
        changes[patch.site] = torch.where(patch.where[rows, :length, None], change, earlier)
    return sum((site.write(seen, change) for site, change in changes.items()), seen.activation).to(activation.dtype)
