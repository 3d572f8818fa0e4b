"""Where a block's parts are read and edited. Heads and MLPs are taken as they reach the residual stream."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor

Point = Literal["input", "heads", "mlp", "output"]
"""`heads` is their values side by side, in units that `Anatomy.project_heads` takes linearly to the stream."""
Visit = Callable[[Tensor], Tensor | None]
Calls = Mapping[object, tuple[list[Any], Any]]
"""The inputs and the output of each module that a pass has called."""


def norm_gain(norm: Any, like: Tensor) -> Tensor:
    """A vector of mean 0 and variance 1 passes any norm unscaled, and so shows its gain."""
    width = like.shape[-1]
    signs = like.new_tensor([1, -1]).repeat(width)[None, None, :width]
    gain: Tensor = ((norm(signs) - norm(-signs)).to(like.device) / (2 * signs))[0, 0]
    return gain


class Anatomy:
    """Of one transformer-lens block. `learn` must see a pass before any part is used."""

    def __init__(self, block: Any, n_heads: int) -> None:
        self._block = block
        attention, linear_attention = getattr(block, "attn", None), getattr(block, "linear_attn", None)
        self._projection: Any = getattr(attention, "o", None) or getattr(linear_attention, "out_proj", None)
        self.n_heads: int = getattr(linear_attention, "num_v_heads", n_heads)
        self.pattern = getattr(attention, "hook_pattern", None)
        self.has_linear_attention = linear_attention is not None
        self._query, self._mlp = getattr(attention, "q", None), getattr(block, "mlp", None)
        self._attention_norm: Any = getattr(block, "ln1_post", None)
        self._mlp_norm = getattr(block, "ln2_post", None)
        self._head_gain: Tensor | float = getattr(block, "residual_contribution_scale", 1.0)
        self._mlp_gain: float = getattr(block, "mlp_contribution_scale", 1.0)

    def modules(self) -> list[Any]:
        """Those whose calls `learn` needs."""
        inner = [self._mlp.hook_out, getattr(self._mlp, "out", None)] if self._mlp else []
        parts = [self._block, self._projection, self._query, self._mlp, self._attention_norm, self._mlp_norm, *inner]
        return list(filter(None, parts))

    def learn(self, calls: Calls, tokens: Tensor) -> None:
        def is_tokenwise(module: object) -> bool:
            inputs, output = calls.get(module, ([], None))
            return len(inputs) == 1 and isinstance(output, Tensor) and inputs[0].shape[:-1] == tokens.shape

        self.tokenwise: list[Any] = list(filter(is_tokenwise, [self._projection, self._mlp, self._query]))
        """Modules that can be run on some tokens alone."""
        if self._mlp_norm in calls or self._mlp is None:
            mlp_output = self._mlp_norm
        elif is_tokenwise(self._mlp):
            mlp_output = self._mlp
        elif len(calls.get(self._mlp, ([],))[0]) > 1:  # Given the residual too, as BLOOM's is, it returns their sum.
            mlp_output = getattr(self._mlp, "out", None)
        else:
            mlp_output = self._mlp.hook_out
        self._points: dict[Point, Any] = {"input": self._block.hook_in, "output": self._block.hook_out}
        parts: dict[Point, Any] = {"heads": self._projection, "mlp": mlp_output}
        self._points |= {point: module for point, module in parts.items() if module in calls}
        self.head_width: int = calls[self._projection][0][0].shape[-1] // self.n_heads if self.has("heads") else 0
        if self._attention_norm in calls:
            self._head_gain = norm_gain(self._attention_norm, calls[self._attention_norm][1]).float()
        else:
            self._attention_norm = None

    @property
    def has_post_norm(self) -> bool:
        return bool(self._attention_norm or self._mlp_norm)

    def has(self, point: Point) -> bool:
        return point in self._points

    def project_heads(self, values: Tensor) -> Tensor:
        """What values at the point `heads` add to the stream, without the projection's bias."""
        inputs = values.to(next(self._projection.parameters()))
        written: Tensor = (self._projection(inputs) - self._projection(torch.zeros_like(inputs))).float()
        return (written * self._head_gain).to(values.device)

    def attach(self, point: Point, visit: Visit, undo: ExitStack) -> None:
        module, gain = self._points[point], self._mlp_gain if point == "mlp" else 1

        def on_output(_module: object, _inputs: object, value: Tensor) -> Tensor | None:
            if gain == 1:
                return visit(value)
            changed = visit(value * gain)
            return None if changed is None else changed / gain

        if point != "heads":
            undo.enter_context(module.register_forward_hook(on_output))
        elif self._attention_norm:
            self._attach_after_norm(visit, undo)
        else:
            undo.enter_context(module.register_forward_pre_hook(lambda _m, inputs: visit(inputs[0])))

    def _attach_after_norm(self, visit: Visit, undo: ExitStack) -> None:
        """The norm multiplies all heads by one factor a token. A head's values include that factor, and an edit is
        added after the norm, so that it leaves what the other heads add as it was."""
        unscaled: list[Tensor] = []

        def on_norm(_module: object, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
            gained = inputs[0].float() * self._head_gain
            factor = (output * gained).sum(-1, keepdim=True) / gained.square().sum(-1, keepdim=True).clamp(min=1e-30)
            values = unscaled[0] * factor
            # A copy, or a gradient at the values would cancel in the difference below.
            changed = visit(values.clone())
            return None if changed is None else (output + self.project_heads(changed - values)).to(output.dtype)

        undo.enter_context(self._projection.register_forward_pre_hook(lambda _m, inputs: unscaled.append(inputs[0])))
        undo.enter_context(self._attention_norm.register_forward_hook(on_norm))
