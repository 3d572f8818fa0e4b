"""Where a block's parts are read and edited. Heads, neurons and MLPs are taken as they reach the residual stream."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mistudio_mcp.engine.heads import PORT_POINTS, Heads, matrix_of, selected
from mistudio_mcp.engine.splicing import replace_forward
from mistudio_mcp.graph.sites import Point

Hook = Callable[[Tensor], Tensor | None]
"""Sees an activation, [rows, tokens, width], and may return a replacement. It must not edit in place."""
Calls = Mapping[object, tuple[list[Any], Any]]
"""The inputs and the output of each module that a pass has called."""


def norm_gain(norm: Any, like: Tensor) -> Tensor:
    """A vector of mean 0 and variance 1 passes any norm unscaled, and so shows its gain."""
    width = like.shape[-1]
    signs = like.new_tensor([1, -1]).repeat(width)[None, None, :width]
    gain: Tensor = ((norm(signs) - norm(-signs)).to(like.device) / (2 * signs))[0, 0]
    return gain


@dataclass(frozen=True)
class Outlet:
    """The projection that takes heads or neurons to the stream, and the norm that may follow it."""

    projection: Any
    forward: Callable[[Tensor], Tensor]
    """The projection's own, which a pass may replace."""
    norm: Any
    gain: Tensor | float
    width: int

    def project(self, values: Tensor) -> Tensor:
        """What these values add to the stream, without the projection's bias."""
        inputs = values.to(next(self.projection.parameters()))
        written: Tensor = (self.forward(inputs) - self.forward(torch.zeros_like(inputs))).float()
        return (written * self.gain).to(values.device)

    def written(self, values: Tensor, units: Sequence[int]) -> Tensor:
        """What each of some heads or neurons adds. [units, tokens, own width] gives [units, tokens, d_model]."""
        rows = matrix_of(self.projection).unflatten(0, (-1, values.shape[-1]))
        written = (values.to(rows) @ selected(rows, units)).float()
        return (written if self.norm is None and self.gain == 1 else written * self.gain).to(values.device)

    def attach(self, hook: Hook, undo: ExitStack) -> None:
        """A norm multiplies all units by one factor a token. A unit's values include that factor, and an edit is
        added after the norm, so that it leaves what the others add as it was."""
        unscaled: list[Tensor] = []

        def on_norm(_module: object, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
            gained = inputs[0].float() * self.gain
            factor = (output * gained).sum(-1, keepdim=True) / gained.square().sum(-1, keepdim=True).clamp(min=1e-30)
            values = unscaled[0] * factor
            # A copy, or a gradient at the values would cancel in the difference below.
            changed = hook(values.clone())
            return None if changed is None else (output + self.project(changed - values)).to(output.dtype)

        on_values = unscaled.append if self.norm else hook
        undo.enter_context(self.projection.register_forward_pre_hook(lambda _m, inputs: on_values(inputs[0])))
        if self.norm:
            undo.enter_context(self.norm.register_forward_hook(on_norm))


class Anatomy:
    """Of one transformer-lens block. `learn` must see a pass before any part is used."""

    def __init__(self, block: Any, n_heads: int) -> None:
        self._block = block
        self._attention: Any = getattr(block, "attn", None)
        linear_attention = getattr(block, "linear_attn", None)
        self._projection: Any = getattr(self._attention, "o", None) or getattr(linear_attention, "out_proj", None)
        self.n_heads: int = getattr(linear_attention, "num_v_heads", n_heads)
        self.pattern = getattr(self._attention, "hook_pattern", None)
        self.has_linear_attention = linear_attention is not None
        self._mlp: Any = getattr(block, "mlp", None)
        self._mlp_projection = getattr(self._mlp, "out", None)
        query, key, value = (getattr(self._attention, name, None) for name in "qkv")
        self._readers: dict[Point, Any] = {"q_input": query, "k_input": key, "v_input": value, "mlp_in": self._mlp}
        self._readers["attn_in"] = linear_attention or self._attention
        self._norms = {name: getattr(block, name, None) for name in ("ln1", "ln2", "ln1_post", "ln2_post")}
        self._mlp_gain: float = getattr(block, "mlp_contribution_scale", 1.0)

    def modules(self) -> list[Any]:
        """Those whose calls `learn` needs."""
        inner = [self._projection, self._mlp_projection, getattr(self._mlp, "hook_out", None)]
        return list(filter(None, [self._block, *inner, *self._readers.values(), *self._norms.values()]))

    def learn(self, calls: Calls, tokens: Tensor) -> None:
        def is_tokenwise(module: object) -> bool:
            inputs, output = calls.get(module, ([], None))
            return len(inputs) == 1 and isinstance(output, Tensor) and inputs[0].shape[:-1] == tokens.shape

        def outlet(projection: Any, norm: Any, gain: float) -> Outlet:
            own_gain = norm_gain(norm, calls[norm][1]).float() if norm else gain
            return Outlet(projection, projection.forward, norm, own_gain, calls[projection][0][0].shape[-1])

        self.tokenwise: list[Any] = list(filter(is_tokenwise, [self._projection, self._mlp, self._readers["q_input"]]))
        """Modules that can be run on some tokens alone."""
        norms = {name: norm for name, norm in self._norms.items() if norm in calls}
        self.has_post_norm = "ln1_post" in norms or "ln2_post" in norms
        self.outlets: dict[Point, Outlet] = {}
        if self._projection in calls:
            gain = getattr(self._block, "residual_contribution_scale", 1.0)
            self.outlets["z"] = outlet(self._projection, norms.get("ln1_post"), gain)
        if is_tokenwise(self._mlp_projection):
            self.outlets["post"] = outlet(self._mlp_projection, norms.get("ln2_post"), self._mlp_gain)
        if "ln2_post" in norms or is_tokenwise(self._mlp):
            mlp_output = norms.get("ln2_post", self._mlp)
        elif len(calls.get(self._mlp, ([],))[0]) > 1:  # Given the residual too, as BLOOM's is, it returns their sum.
            mlp_output = self._mlp_projection
        else:
            mlp_output = getattr(self._mlp, "hook_out", None)
        self._outputs: dict[Point, Any] = {"resid_pre": self._block.hook_in, "resid_post": self._block.hook_out}
        self._outputs |= {"mlp_out": mlp_output} if mlp_output in calls else {}
        self._outputs |= {"pattern": self.pattern} if self.pattern else {}
        self._input_norms: dict[Point, Any] = {}
        """For each reader, the norm between it and the stream, or None in a block that has its norms after."""
        for point, reader in (item for item in self._readers.items() if item[1] in calls):
            given = next(value for value in calls[reader][0] if isinstance(value, Tensor))
            before = [norm for norm in norms.values() if torch.equal(calls[norm][1].float(), given.float())]
            if before or self.has_post_norm:
                self._input_norms[point] = before[-1 if point == "mlp_in" else 0] if before else None
        self.heads: Heads | None = None
        if self.has("z") and self.has("attn_in"):
            ports = [self._readers[point] for point in PORT_POINTS] if all(map(self.has, PORT_POINTS)) else []
            attention, norm = self._readers["attn_in"], self._input_norms["attn_in"]
            self.heads = Heads(attention, norm, ports, self._projection, self.n_heads)

    def skip(self, needs_heads: bool, needs_mlp: bool, d_model: int, undo: ExitStack) -> None:
        """For a pass in which nothing reads the stream: leaves out what only serves that."""
        idle = [*[self._mlp] * (not needs_mlp), *[self._projection] * (not self.has_post_norm or not needs_heads)]
        widths = {module: d_model for module in idle if module in self.tokenwise}
        if self.heads and self.heads.are_separable and not needs_heads:
            widths |= {port: matrix_of(port).shape[1] for port in self.heads.ports}
        for module, width in widths.items():
            replace_forward(module, lambda given, width=width: given.new_zeros((*given.shape[:-1], width)), undo)

    def has(self, point: Point) -> bool:
        return point in self._outputs or point in self.outlets or point in self._input_norms

    def attach(self, point: Point, hook: Hook, undo: ExitStack) -> None:
        gain = self._mlp_gain if point == "mlp_out" else 1

        def on_output(_module: object, _inputs: object, value: Tensor) -> Tensor | None:
            changed = hook(value if gain == 1 else value * gain)
            return changed if changed is None or gain == 1 else changed / gain

        if point in self.outlets:
            self.outlets[point].attach(hook, undo)
        elif point in self._outputs:
            undo.enter_context(self._outputs[point].register_forward_hook(on_output))
        else:
            self._attach_to_reader(point, hook, self._watch_norm(point, undo), undo)

    def _watch_norm(self, point: Point, undo: ExitStack) -> list[Tensor]:
        streams: list[Tensor] = []
        if norm := self._input_norms[point]:
            undo.enter_context(norm.register_forward_pre_hook(lambda _m, inputs: streams.append(inputs[0])))
        return streams

    def _attach_to_reader(self, point: Point, hook: Hook, streams: list[Tensor], undo: ExitStack) -> None:
        """The hook sees the stream before the norm, and what it returns goes to this reader alone."""
        norm = self._input_norms[point]

        def on_input(_module: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            if (changed := hook(streams[-1] if norm else inputs[0])) is None:
                return None
            return (norm.forward(changed) if norm else changed).to(inputs[0].dtype), *inputs[1:]

        undo.enter_context(self._readers[point].register_forward_pre_hook(on_input))
