"""Random dictionaries, saved under the names and in the orientation that each library gives its files and tensors."""

import json

import numpy as np
import torch
import yaml
from safetensors.torch import save_file

from tests.support import planted

WIDTH, N_FEATURES, K = planted.RANDOM_WIDTH, 48, 5


def random_weights(width=WIDTH, seed=0):
    """As sae-lens has them."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "W_enc": (width, N_FEATURES),
        "W_dec": (N_FEATURES, width),
        "b_enc": (N_FEATURES,),
        "b_dec": (width,),
        "threshold": (N_FEATURES,),
        "W_skip": (width, width),
    }
    weights = {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return weights | {"threshold": weights["threshold"].abs()}


def chosen(weights, *names):
    return {name: weights[name] for name in ("W_enc", "W_dec", "b_enc", "b_dec", *names)}


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".json", ".yaml"):
        path.write_text(json.dumps(content) if path.suffix == ".json" else yaml.safe_dump(content))
    elif path.suffix == ".npz":
        np.savez(path, **{name: tensor.numpy() for name, tensor in content.items()})
    elif path.suffix == ".pt":
        torch.save(content, path)
    else:
        save_file({name: tensor.contiguous().clone() for name, tensor in content.items()}, path)


def save_sae_lens(folder, weights, architecture, hook, output_hook=None, **options):
    width = len(weights["W_enc"])
    if output_hook:
        options |= {"d_out": width, "apply_b_dec_to_input": False, "metadata": {"hook_name_out": output_hook}}
    sae = planted.make_sae(architecture, width, len(weights["W_dec"]), hook, **options)
    sae.load_state_dict({name: weights[name] for name in sae.state_dict()})
    sae.save_model(folder)
    return folder


def save_sparsify(folder, weights, **options):
    tensors = {"encoder.weight": weights["W_enc"].T, "encoder.bias": weights["b_enc"]}
    kept = ("W_dec", "b_dec", *["W_skip"] * options.get("skip_connection", False))
    _write(folder / "sae.safetensors", tensors | {name: weights[name] for name in kept})
    sizes = {"d_in": len(weights["W_enc"]), "num_latents": len(weights["W_dec"]), "k": K}
    _write(folder / "cfg.json", sizes | options)
    return folder


def save_dictionary_learning(folder, weights, dict_class="AutoEncoder", io="out", **trainer):
    linear = {"encoder.weight": weights["W_enc"].T, "decoder.weight": weights["W_dec"].T}
    top = {**linear, "encoder.bias": weights["b_enc"], "b_dec": weights["b_dec"], "k": torch.tensor(K)}
    gates = {"gate_bias": weights["b_enc"], "mag_bias": weights["b_enc"] + 0.1, "r_mag": weights["b_enc"].flip(0)}
    tensors = {
        "AutoEncoder": lambda: {**linear, "encoder.bias": weights["b_enc"], "bias": weights["b_dec"]},
        "AutoEncoderTopK": lambda: {**top, "threshold": torch.tensor(-1.0)},
        "BatchTopKSAE": lambda: {**top, "threshold": weights["threshold"][0]},
        "GatedAutoEncoder": lambda: {**linear, **gates, "decoder_bias": weights["b_dec"]},
        "JumpReluAutoEncoder": lambda: chosen(weights, "threshold"),
    }
    _write(folder / "ae.pt", tensors[dict_class]())
    sizes = {"activation_dim": len(weights["W_enc"]), "dict_size": len(weights["W_dec"]), "k": K}
    trainer = {"layer": 1, "dict_class": dict_class, "lm_name": "m", "submodule_name": None, **sizes, **trainer}
    _write(folder / "config.json", {"trainer": trainer, "buffer": {"ctx_len": 64, "io": io}})
    return folder


def save_gemma_scope(folder, weights):
    _write(folder / "params.npz", chosen(weights, "threshold"))


def save_gemma_scope_2(folder, weights):
    tensors = {name.lower(): tensor for name, tensor in chosen(weights, "threshold").items()}
    is_affine = "affine" in folder.name
    _write(
        folder / "params.safetensors", tensors | ({"affine_skip_connection": weights["W_skip"].T} if is_affine else {})
    )
    config = {"architecture": "jump_relu", "model_name": "gemma-v3-1b-pt", "affine_connection": is_affine}
    _write(folder / "config.json", config)


def save_qwen_scope(path, weights):
    _write(path, chosen(weights) | {"W_enc": weights["W_enc"].T, "W_dec": weights["W_dec"].T})


def save_transcoder_set(folder, by_layer, *extras, **config):
    """As circuit-tracer has them. `extras` may be W_skip and threshold."""
    for layer, weights in enumerate(by_layer):
        tensors = chosen(weights, *extras) | {"W_enc": weights["W_enc"].T}
        renamed = {name.replace("threshold", "activation_function.threshold"): own for name, own in tensors.items()}
        _write(folder / f"layer_{layer}.safetensors", renamed)
    hooks = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}
    _write(folder / "config.yaml", {"model_name": "m", "model_kind": "transcoder_set", **hooks, **config})
    return folder
