"""A language model behind transformer-lens, reduced to one operation: run a range of blocks."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from mistudio_mcp.engine.devices import require_memory
from mistudio_mcp.errors import Refusal
from mistudio_mcp.evidence import describe_failure

Hook = Callable[[Tensor], Tensor | None]
"""Sees an activation and may return a replacement. It must not edit in place."""


class _LastBlockDone(Exception):
    pass


class LanguageModel:
    def __init__(self, folder: Path, dtype: str, device: torch.device) -> None:
        self.device = device
        self.dtype: torch.dtype = getattr(torch, dtype)
        try:
            self._load(folder)
        except (ValueError, OSError, KeyError, NotImplementedError, SafetensorError) as error:
            raise Refusal(
                f"{folder} does not hold a decoder-only model that transformer-lens can load without "
                f"remote code: {describe_failure(error)}"
            ) from error
        self.blocks: list[Any] = list(self._bridge.blocks)
        config = self._bridge.cfg
        self.d_model, self.n_heads, self.context_size = config.d_model, config.n_heads, config.n_ctx
        self.has_layer_norm = config.normalization_type in ("LN", "LNPre") and not config.final_rms
        self.architecture = type(self._bridge.original_model).__name__
        self.blocks_path: str = self.blocks[0].name.rpartition(".")[0]
        self._check_that_passes_resume()

    def _load(self, folder: Path) -> None:
        local: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(folder, **local), trust_remote_code=False
            )
        needed = outline.num_parameters() * self.dtype.itemsize
        require_memory(self.device, needed, "The model", 'Use dtype="bfloat16" or a smaller model.')
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=self.dtype, weights_only=True, output_loading_info=True, **local
        )
        weights, loading = loaded
        if missing := sorted(loading["missing_keys"]):
            # transformers would fill them with random numbers.
            raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}")
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, **local)
        if not self.tokenize(["a"])[0]:  # transformers makes up an empty one.
            raise ValueError("it has no tokenizer")
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise ValueError("its tokenizer cannot be written as a tokenizer.json")
        self._bridge: Any = TransformerBridge.boot_transformers(
            str(folder), hf_model=weights, tokenizer=copy.deepcopy(self.tokenizer), device=self.device
        )
        self._bridge.original_model.eval().requires_grad_(False)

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

    def run(
        self,
        tokens: Tensor,
        last_layer: int,
        on_residual: Mapping[int, Hook],
        on_attention: Mapping[int, Hook] | None = None,
        resume: tuple[int, Tensor] | None = None,
    ) -> None:
        """Runs the blocks up to `last_layer`, calling hooks on their outputs and attention patterns.

        With `resume = (layer, residual)` the blocks up to that layer are not computed, and its output
        is the given one. Pad `tokens` on the right: no token sees a later one, so no mask is needed.
        """

        def stop(_: Tensor) -> None:
            raise _LastBlockDone

        hooks = [(self.blocks[layer].hook_out, hook) for layer, hook in on_residual.items()]
        hooks += [(self.blocks[n].attn.hook_pattern, hook) for n, hook in (on_attention or {}).items()]
        hooks.append((self.blocks[last_layer].hook_out, stop))
        with ExitStack() as undo, suppress(_LastBlockDone):
            for point, hook in hooks:
                undo.enter_context(point.register_forward_hook(lambda _m, _i, value, h=hook: h(value)))
            if resume is not None:
                self._skip_blocks(*resume, undo)
            self._forward(tokens)

    def logits(self, residuals: Tensor) -> Tensor:
        """From rows of the last block's output, through the model's own final norm and head."""
        with ExitStack() as undo:
            self._skip_blocks(len(self.blocks) - 1, residuals[:, None], undo)
            return self._forward(residuals.new_zeros((len(residuals), 1), dtype=torch.long))[:, 0].float()

    def unembedding(self) -> Tensor:
        """[vocabulary, d_model]: what a direction adds to each logit, up to the final norm's scale."""
        rows: Tensor = self._bridge.original_model.get_output_embeddings().weight[: len(self.tokenizer)]
        if rows.shape[1] != self.d_model:  # A projection lies in between, as in OPT-350m.
            return rows.new_zeros((0, self.d_model))
        if norm := getattr(self._bridge, "ln_final", None):
            # A vector of mean 0 and variance 1 passes any norm unscaled, and so shows its gain.
            signs = rows.new_tensor([1, -1]).repeat(self.d_model)[None, None, : self.d_model]
            rows = rows * ((norm(signs) - norm(-signs)) / (2 * signs))[0, 0]
        return rows - rows.mean(1, keepdim=True) if self.has_layer_norm else rows

    def _forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._bridge.original_model(input_ids=tokens, use_cache=False).logits
        return logits

    def _skip_blocks(self, layer: int, residual: Tensor, undo: ExitStack) -> None:
        # transformer-lens's own start_at_layer still computes the earlier blocks.
        for index, block in enumerate(self.blocks[: layer + 1]):

            def stand_in(*_args: object, _last: bool = index == layer, **_kwargs: object) -> object:
                output = self.blocks[layer].hook_out(residual) if _last else residual
                return (output, *[None] * (self._tuple_length - 1)) if self._tuple_length else output

            vars(block)["forward"] = stand_in
            undo.callback(vars(block).pop, "forward")

    @torch.no_grad()
    def _check_that_passes_resume(self) -> None:
        """Refuses architectures whose blocks pass on more than the residual stream."""
        tokens = torch.arange(min(8, self.context_size), device=self.device)[None]
        outputs: list[Any] = []
        with ExitStack() as undo:
            for block in self.blocks:
                undo.enter_context(block.register_forward_hook(lambda _m, _i, out: outputs.append(out)))
            self._forward(tokens)
        self._tuple_length = 0 if isinstance(outputs[0], Tensor) else len(outputs[0])
        residuals = [output[0] if self._tuple_length else output for output in outputs]
        last = len(self.blocks) - 1
        start = max(0, last - 1)
        resumed: list[Tensor] = []
        self.run(tokens, last, {last: resumed.append}, resume=(start, residuals[start]))
        if not residuals[last].isfinite().all():
            raise Refusal(f'The model overflows in {self.dtype}. Register it with dtype="float32".')
        if resumed[0].shape[-1] != self.d_model or not torch.allclose(
            resumed[0], residuals[last], rtol=0.02, atol=1e-3
        ):
            raise Refusal(f"{self.architecture} is not supported: a pass cannot be resumed from its residual stream.")
