"""Half precision: what it would ruin is computed in float32, and the noise of the rest is measured."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

DITHERS = 4
"""Repeats of a pass from which its rounding noise is estimated."""
COARSEST_SCORE_STEP = 0.5
"""In nats."""


@torch.no_grad()
def protect_from_rounding(network: Any, blocks: Sequence[Any], dtype: torch.dtype, run: Callable[[], object]) -> None:
    """Watches one pass, and converts to float32 what feeds a softmax with large numbers.

    That is all that follows the last block, and any attention with large scores. In bfloat16, Pythia's logits of
    1,500 round to steps of 8, and its attention scores to steps of hundreds.
    """
    after_blocks: list[Any] = []
    coarse: list[Any] = []

    def check_scores(attention: Any, _module: object, _inputs: object, scores: Tensor) -> None:
        unmasked = scores.diagonal(dim1=-2, dim2=-1)
        if not unmasked.abs().max() * torch.finfo(dtype).eps <= COARSEST_SCORE_STEP:  # Also if it overflowed.
            coarse.append(attention)

    with ExitStack() as undo:
        undo.enter_context(blocks[-1].register_forward_hook(lambda *_: after_blocks.clear()))
        for module in network.modules():
            undo.enter_context(module.register_forward_pre_hook(lambda own, _: after_blocks.append(own)))
        for attention in (getattr(block, "attn", None) for block in blocks):
            if scores := getattr(attention, "hook_attn_scores", None):
                undo.enter_context(scores.register_forward_hook(partial(check_scores, attention)))
        run()
    for module in dict.fromkeys([*after_blocks, *coarse]):
        _to_float32(module)
    for attention in coarse:
        attention.register_forward_hook(lambda _m, _i, output: (_cast(output[0], dtype), *output[1:]))


def _to_float32(module: Any) -> None:
    def upcast(_module: object, args: tuple[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        cast = partial(_cast, dtype=torch.float32)
        return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}

    for part in module.modules():  # New parameters, since the unembedding may be tied to the embedding.
        for name, weight in list(part.named_parameters(recurse=False)):
            part.register_parameter(name, torch.nn.Parameter(weight.float(), requires_grad=False))
    module.float().register_forward_pre_hook(upcast, with_kwargs=True)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def dithers(values: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Random changes of up to one step of `dtype`, or none for float32. They mean nothing, and yet every later
    rounding falls anew, as it does after a real edit."""
    generator, step = torch.Generator().manual_seed(0), torch.finfo(dtype).eps * values.float()
    n = 0 if dtype == torch.float32 else DITHERS
    return [step * (2 * torch.rand(values.shape, generator=generator).to(values.device) - 1) for _ in range(n)]
