"""Changing the course of a pass."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from transformers import DynamicCache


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
