"""A language model behind transformer-lens, reduced to one operation: run a range of blocks."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.generalized_components import NormalizationBridge, RMSNormalizationBridge
from transformers import DynamicCache

from mistudio_mcp.engine.loading import load_tokenizer, load_weights, loading
from mistudio_mcp.engine.products import fast_products
from mistudio_mcp.errors import Refusal

Hook = Callable[[Tensor], Tensor | None]
"""Sees an activation, [rows, tokens, width], and may return a replacement. It must not edit in place."""
Point = Literal["input", "heads", "mlp", "output"]
"""In a block. `heads` is the attention heads' values side by side, before their output projection."""
Hooks = Mapping[tuple[int, Point], Hook]
Cells = tuple[Tensor, Tensor]
"""Rows and positions."""


class _LastBlockDone(Exception):
    pass


class LanguageModel:
    def __init__(self, folder: Path, dtype: str, device: torch.device, device_map: Any = None) -> None:
        """With a `device_map` the blocks lie on several devices, and hooks still see their values on `device`."""
        self.device = device
        self.dtype: torch.dtype = getattr(torch, dtype)
        with loading(folder):
            weights = load_weights(folder, self.dtype, device_map or device)
            self.tokenizer = load_tokenizer(folder)
            self._bridge: Any = TransformerBridge.boot_transformers(
                str(folder), hf_model=weights, tokenizer=copy.deepcopy(self.tokenizer)
            )
        self._network: Any = self._bridge.original_model.eval().requires_grad_(False)
        for module in self._network.modules():
            if type(module) in (NormalizationBridge, RMSNormalizationBridge):  # Its hooks cost the fused kernel.
                vars(module)["forward"] = module.original_component
        for weight in self._network.parameters():  # The bridge splits fused projections into strided views.
            if weight.dim() == 2 and not weight.T.is_contiguous():
                weight.data = weight.data.contiguous()
        self.blocks: list[Any] = list(self._bridge.blocks)
        config = self._bridge.cfg
        self.d_model, self.n_heads, self.context_size = config.d_model, config.n_heads, config.n_ctx
        self.has_layer_norm = config.normalization_type in ("LN", "LNPre") and not config.final_rms
        self.has_parallel_blocks = bool(config.parallel_attn_mlp)
        """Whether an MLP reads its block's input, and so does not see that block's heads."""
        self.architecture = type(self._network).__name__
        self.blocks_path: str = self.blocks[0].name.rpartition(".")[0]
        self._examine_passes()

    def prefix(self, prepend_bos: bool) -> list[int]:
        """What each window starts with. As in transformer-lens, EOS serves a model that has no BOS token."""
        ids = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        return [token for token in ids if token is not None and prepend_bos][:1]

    @cached_property
    def _special_ids(self) -> Tensor:
        added = (index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special)
        return torch.tensor([*self.tokenizer.all_special_ids, *added], dtype=torch.long, device=self.device)

    def is_special(self, tokens: Tensor) -> Tensor:
        return torch.isin(tokens, self._special_ids)

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Without BOS, and never truncated."""
        ids: list[list[int]] = self.tokenizer(texts, add_special_tokens=False, truncation=False, verbose=False)[
            "input_ids"
        ]
        return ids

    def vocabulary(self) -> list[str]:
        """Each token as it reads in running text. Decoded alone, some lose their leading space."""
        anchor = self.tokenize(["a"])[0][:1]
        pairs = [[*anchor, token] for token in range(len(self.tokenizer))]
        prefix = self.tokenizer.decode(anchor)
        decoded = self.tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        return [text.removeprefix(prefix) for text in decoded]

    @cached_property
    def stop_ids(self) -> list[int]:
        stated = self._network.generation_config.eos_token_id
        ids = [self.tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
        return [token for token in ids if token is not None]

    def run(
        self,
        tokens: Tensor,
        last_layer: int,
        hooks: Hooks,
        on_attention: Mapping[int, Hook] | None = None,
        resume: tuple[int, Tensor] | None = None,
        needed: Cells | None = None,
        cache: DynamicCache | None = None,
    ) -> Tensor:
        """Runs the blocks up to `last_layer`, calling the hooks on the way, and returns that block's output.

        With `resume = (layer, residual)` the blocks up to that layer are not computed, and its output is the
        given one. With `needed`, the last block's output is right in those cells alone. `cache` holds the keys
        and values of the tokens before these, and gains theirs.
        Pad `tokens` on the right: no token sees a later one, so no mask is needed.
        """
        outputs: list[Tensor] = []

        def stop(_module: object, _inputs: object, output: Tensor) -> None:
            outputs.append(output.to(self.device))
            raise _LastBlockDone

        with ExitStack() as undo, suppress(_LastBlockDone):
            self._attach(hooks, len(tokens), undo)
            for layer, hook in (on_attention or {}).items():
                pattern = self.blocks[layer].attn.hook_pattern
                undo.enter_context(pattern.register_forward_hook(lambda _m, _i, v, h=hook: h(v.to(self.device))))
            undo.enter_context(self.blocks[last_layer].hook_out.register_forward_hook(stop))
            if resume is not None:
                self._skip_blocks(*resume, cache, undo)
            if needed:
                for module in self._tokenwise[last_layer]:
                    _replace_forward(module, partial(_in_cells, module.forward, needed), undo)
            self._forward(tokens, past_key_values=cache, use_cache=cache is not None)
        return outputs.pop()

    def next_logits(self, tokens: Tensor, mask: Tensor, cache: Any, hooks: Hooks) -> tuple[Tensor, Any]:
        """One step of decoding rows that are padded on the left. `mask` also covers the tokens in `cache`."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        with ExitStack() as undo:
            self._attach(hooks, len(tokens), undo)
            head = self._network.get_output_embeddings()
            undo.enter_context(head.register_forward_pre_hook(lambda _m, inputs: inputs[0][:, -1:]))
            output = self._forward(
                tokens, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
            )
        if "past_key_values" not in output:
            raise Refusal(f"{self.architecture} keeps no keys and values, so text cannot be generated from it here.")
        return output.logits[:, -1].to(self.device).float(), output.past_key_values

    def logits(self, residuals: Tensor, of_tokens: Tensor | None = None) -> Tensor:
        """From rows of the last block's output, through the model's own final norm and head."""
        with ExitStack() as undo:
            self._skip_blocks(len(self.blocks) - 1, residuals[:, None], None, undo)
            if of_tokens is not None:
                head = self._network.get_output_embeddings()
                full, chosen = head.original_component, of_tokens.to(head.weight.device)
                weight, bias = full.weight[chosen], None if full.bias is None else full.bias[chosen]
                _replace_forward(head, lambda hidden: linear(hidden.to(weight.device), weight, bias), undo)
            tokens = residuals.new_zeros((len(residuals), 1), dtype=torch.long)
            logits: Tensor = self._forward(tokens, use_cache=False).logits
        return logits[:, 0].to(self.device).float()

    def project_heads(self, layer: int, values: Tensor) -> Tensor:
        """What values at the point `heads` add to the attention's output, without its bias."""
        project, values = self.blocks[layer].attn.o, values.to(self.dtype)
        output: Tensor = project(values) - project(torch.zeros_like(values))
        return output.to(self.device).float()

    def has_point(self, layer: int, point: Point) -> bool:
        return self._points[layer][point] is not None

    def unembedding(self, tokens: list[int] | None = None) -> Tensor:
        """[vocabulary or tokens, d_model]: what a direction adds to each logit, up to the final norm's scale."""
        rows: Tensor = self._network.get_output_embeddings().weight[
            slice(len(self.tokenizer)) if tokens is None else tokens
        ]
        if rows.shape[1] != self.d_model:  # A projection lies in between, as in OPT-350m.
            return rows.new_zeros((0, self.d_model))
        if norm := getattr(self._bridge, "ln_final", None):
            # A vector of mean 0 and variance 1 passes any norm unscaled, and so shows its gain.
            signs = rows.new_tensor([1, -1]).repeat(self.d_model)[None, None, : self.d_model]
            rows = rows * ((norm(signs) - norm(-signs)) / (2 * signs))[0, 0]
        rows = rows.to(self.device)
        return rows - rows.mean(1, keepdim=True) if self.has_layer_norm else rows

    def _forward(self, tokens: Tensor, **options: Any) -> Any:
        with fast_products(self.device):
            return self._network(input_ids=tokens, **options)

    def _attach(self, hooks: Hooks, n_rows: int, undo: ExitStack) -> None:
        def visit(hook: Hook, value: Tensor) -> Tensor:
            # Some families fold the rows and the tokens into one dimension.
            changed = hook(value.reshape(n_rows, -1, value.shape[-1]).to(self.device))
            return value if changed is None else changed.to(value).reshape(value.shape)

        for (layer, point), hook in hooks.items():
            if (module := self._points[layer].get(point)) is None:
                raise Refusal(f"Block {layer} of {self.architecture} has no {point} that can be read. Leave it out.")
            if point == "heads":
                handle = module.register_forward_pre_hook(lambda _m, inputs, h=hook: visit(h, inputs[0]))
            else:
                handle = module.register_forward_hook(lambda _m, _i, value, h=hook: visit(h, value))
            undo.enter_context(handle)

    def _skip_blocks(self, layer: int, residual: Tensor, cache: DynamicCache | None, undo: ExitStack) -> None:
        # transformer-lens's own start_at_layer still computes the earlier blocks.
        def stand_in(index: int, *_args: object, **_kwargs: object) -> object:
            if cache is not None:  # The model takes its positions and masks from the first block's cache.
                placeholder = residual.new_zeros((len(residual), 1, residual.shape[1], 1))
                cache.update(placeholder, placeholder, index)
            output = self.blocks[layer].hook_out(residual) if index == layer else residual
            return (output, *[None] * (self._tuple_length - 1)) if self._tuple_length else output

        for index, block in enumerate(self.blocks[: layer + 1]):
            _replace_forward(block, partial(stand_in, index), undo)

    @torch.no_grad()
    def _examine_passes(self) -> None:
        """Finds out from one pass which points and shortcuts this architecture has."""
        tokens = torch.arange(min(8, self.context_size), device=self.device)[None]
        parts = [(getattr(getattr(b, "attn", None), "o", None), getattr(b, "mlp", None)) for b in self.blocks]
        queries = [getattr(getattr(block, "attn", None), "q", None) for block in self.blocks]
        calls: dict[object, tuple[list[Any], Any]] = {}

        def note(module: object, args: tuple[Any], kwargs: dict[str, Any], output: Any) -> None:
            calls[module] = [*args, *kwargs.values()], output

        with ExitStack() as undo:
            for block, (projection, mlp), query in zip(self.blocks, parts, queries, strict=True):
                for module in filter(
                    None, [block, projection, query, mlp, mlp and mlp.hook_out, getattr(mlp, "out", None)]
                ):
                    undo.enter_context(module.register_forward_hook(note, with_kwargs=True))
            self._forward(tokens, use_cache=False)

        def is_tokenwise(module: object) -> bool:
            inputs, output = calls.get(module, ([], None))
            return len(inputs) == 1 and isinstance(output, Tensor) and inputs[0].shape[:-1] == tokens.shape

        def mlp_output(mlp: Any) -> Any:
            # An MLP that is also given the residual, as BLOOM's is, returns their sum.
            adds_residual = len(calls.get(mlp, ([],))[0]) > 1
            module = mlp if is_tokenwise(mlp) else getattr(mlp, "out", None) if adds_residual else mlp.hook_out
            return module if module in calls else None

        self._tokenwise: list[list[Any]] = [
            list(filter(is_tokenwise, [*pair, q])) for pair, q in zip(parts, queries, strict=True)
        ]
        self._points: list[dict[Point, Any]] = [
            {
                "input": block.hook_in,
                "heads": projection if projection in calls else None,
                "mlp": mlp_output(mlp) if mlp else None,
                "output": block.hook_out,
            }
            for block, (projection, mlp) in zip(self.blocks, parts, strict=True)
        ]
        outputs = [calls[block][1] for block in self.blocks]
        self._tuple_length = 0 if isinstance(outputs[0], Tensor) else len(outputs[0])
        self._check_resuming(tokens, [(out[0] if self._tuple_length else out).to(self.device) for out in outputs])

    def _check_resuming(self, tokens: Tensor, residuals: list[Tensor]) -> None:
        """Refuses architectures whose blocks pass on more than the residual stream."""
        last, start = len(self.blocks) - 1, max(0, len(self.blocks) - 2)
        if not residuals[last].isfinite().all():
            raise Refusal(f'The model overflows in {self.dtype}. Register it with dtype="float32".')

        def agrees(output: Tensor, expected: Tensor) -> bool:
            difference = (output - expected).float().norm(dim=-1)
            return output.shape[-1] == self.d_model and bool((difference <= 0.02 * expected.norm(dim=-1) + 1e-3).all())

        if not agrees(self.run(tokens, last, {}, resume=(start, residuals[start])), residuals[last]):
            raise Refusal(f"{self.architecture} is not supported: a pass cannot be resumed from its residual stream.")
        self.can_share_prefixes = False
        """False where a block keeps more than keys and values, as a recurrent one does."""
        with suppress(AttributeError, IndexError, TypeError, ValueError, RuntimeError):
            cache = DynamicCache()
            for part in (slice(0, tokens.shape[1] // 2), slice(tokens.shape[1] // 2, None)):
                output = self.run(tokens[:, part], last, {}, resume=(start, residuals[start][:, part]), cache=cache)
            self.can_share_prefixes = agrees(output, residuals[last][:, part])


def _replace_forward(module: Any, forward: Callable[..., object], undo: ExitStack) -> None:
    earlier = vars(module).get("forward")  # accelerate keeps its own there.
    vars(module)["forward"] = forward
    undo.callback(lambda: vars(module).update(forward=earlier) if earlier else vars(module).pop("forward"))


def _in_cells(forward: Callable[[Tensor], Tensor], cells: Cells, inputs: Tensor) -> Tensor:
    computed = forward(inputs[tuple(index.to(inputs.device) for index in cells)][None])[0]
    output = computed.new_zeros((*inputs.shape[:2], computed.shape[-1]))
    return output.index_put_(tuple(index.to(output.device) for index in cells), computed)
