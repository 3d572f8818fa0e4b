"""Changing the course of a pass."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

from torch import Tensor
from transformers import DynamicCache

Cells = tuple[Tensor, Tensor]
"""Rows and positions."""


class StopPass(Exception):
    """Ends a pass once what was wanted of it has been seen."""


def replace_forward(module: Any, forward: Callable[..., object], undo: ExitStack) -> None:
    earlier = vars(module).get("forward")  # accelerate keeps its own there.
    vars(module)["forward"] = forward
    undo.callback(lambda: vars(module).update(forward=earlier) if earlier else vars(module).pop("forward"))


def fork(cache: DynamicCache) -> DynamicCache:
    """A pass replaces a cache's tensors and changes none, so these can be shared."""
    forked = copy.copy(cache)
    forked.layers = list(map(copy.copy, cache.layers))
    return forked


def rows_of_cache(cache: DynamicCache, rows: Tensor, computed: range, length: int | None = None) -> DynamicCache:
    """For a pass over these of its rows, after so many of its tokens. Of a block that is not computed, only the length
    counts."""
    forked: Any = fork(cache)
    for number, layer in enumerate(forked.layers):
        # A skipped block adds its placeholders on the model's first device, which need not be its own.
        kept, device = (slice(None), layer.keys.device) if number in computed else (slice(1), rows.device)
        parts = (part[:, kept, :length, kept].to(device) for part in (layer.keys, layer.values))
        layer.keys, layer.values = (part.index_select(0, rows.to(device)) for part in parts)
    return cast(DynamicCache, forked)


def in_cells(
    forward: Callable[[Tensor], Tensor], cells: Cells, inputs: Tensor, elsewhere: Tensor | None = None
) -> Tensor:
    """Runs a tokenwise module on some tokens alone. The others get zeros, or are left as they are in `elsewhere`."""
    computed = forward(inputs[tuple(index.to(inputs.device) for index in cells)][None])[0]
    output = computed.new_zeros((*inputs.shape[:2], computed.shape[-1])) if elsewhere is None else elsewhere
    return output.index_put_(tuple(index.to(output.device) for index in cells), computed)
