"""Loading a Hugging Face folder, without remote code or arbitrary pickles."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.activations import NewGELUActivation

_LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


def weight_bytes(folder: Path, dtype: torch.dtype) -> int:
    with torch.device("meta"):
        configuration = AutoConfig.from_pretrained(folder, **_LOCAL)
        outline = AutoModelForCausalLM.from_config(configuration, trust_remote_code=False)
    return int(outline.num_parameters()) * dtype.itemsize


def load_weights(folder: Path, dtype: torch.dtype, device_map: Any) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map=device_map, weights_only=True, output_loading_info=True, **_LOCAL
    )
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        # transformers would fill them with random numbers.
        raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}")
    for module in model.modules():
        if isinstance(module, NewGELUActivation):  # The same function, in one kernel and not eight.
            vars(module)["forward"] = torch.nn.GELU("tanh").forward
    return model.eval().requires_grad_(False)


def load_tokenizer(folder: Path) -> Any:
    tokenizer: Any = AutoTokenizer.from_pretrained(folder, **_LOCAL)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # transformers makes up an empty one.
        raise ValueError("it has no tokenizer")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("its tokenizer cannot be written as a tokenizer.json")
    return tokenizer
