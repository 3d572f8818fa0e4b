"""Which site a hook's name means, whether transformer-lens or transformers gave it."""

import re

from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.sites import EMBEDDINGS, MlpInput, Point, Site
from mistudio_mcp.store.records import ModelRecord

_IN_BLOCK = re.compile(r"(?:\w+\.)*?(?:blocks|layers|h)[._](\d+)(?:\.(.+?))??(?:\.output)?")
_EMBEDDING = re.compile(r"(?:\w+\.)*(?:hook_embed|embed\.hook_out|embed_tokens|embed_in|wte)(?:\.output)?")

# The first name of each is the one that is written.
_POINTS: dict[Point, tuple[str, ...]] = {
    "resid_pre": ("hook_resid_pre", "hook_in", "input"),
    "raw_z": ("attn.hook_z", "hook_z", "attn.o.hook_in", "self_attn.o_proj.input"),
    "attn_out": ("hook_attn_out", "attn.hook_out", "attn", "self_attn", "attention"),
    "resid_mid": ("hook_resid_mid",),
    "raw_mlp_out": ("mlp.hook_out", "mlp"),
    "mlp_out": ("hook_mlp_out", "post_feedforward_layernorm"),
    "resid_post": ("hook_resid_post", "hook_out", "output", ""),
}
_MLP_INPUTS: dict[MlpInput, tuple[str, ...]] = {
    "stream": ("hook_resid_mid", "hook_mlp_in", "ln2.hook_in"),
    "normalized": ("ln2.hook_normalized",),
    "gained": ("mlp.hook_in", "ln2.hook_out", "mlp.input", "pre_feedforward_layernorm"),
}

CROSS_LAYER = (
    "Cross-layer transcoders and crosscoders are not supported: each feature writes to several layers. "
    'Register per-layer transcoders, or call train_sae with site="transcoder".'
)


def block_and_part(hook: str) -> tuple[int, str] | None:
    match = _IN_BLOCK.fullmatch(hook)
    return match and (int(match[1]), match[2] or "")


def is_hook(name: str) -> bool:
    return bool(block_and_part(name) or _EMBEDDING.fullmatch(name))


def site_named(hook: str, output_hook: str | None = None) -> Site:
    """A raw point stands for the plain one in a block that has no norm after it. Only the loaded model shows that."""
    if output_hook:
        return _transcoder_site(hook, output_hook)
    if _EMBEDDING.fullmatch(hook):
        return Site(0, "embed")
    layer, part = block_and_part(hook) or (0, hook)
    point = next((point for point, names in _POINTS.items() if part in names and is_hook(hook)), None)
    if point is None:
        raise Refusal(
            f"An SAE on {hook} is not supported. It must read the residual stream, the embeddings, hook_z, or the "
            "output of the attention or the MLP, as blocks.3.hook_mlp_out does. Register another, or call train_sae."
        )
    if point == "resid_pre":
        return Site(layer - 1) if layer else EMBEDDINGS
    return Site(layer, point)


def _transcoder_site(hook: str, output_hook: str) -> Site:
    (layer, part), output = block_and_part(hook) or (0, ""), site_named(output_hook)
    mlp_input = next((form for form, names in _MLP_INPUTS.items() if part in names), None)
    if mlp_input is None or output.point not in ("raw_mlp_out", "mlp_out"):
        raise Refusal(
            f"A transcoder from {hook} to {output_hook} is not supported: it must go from an MLP's input to its output."
        )
    if layer != output.layer:
        raise Refusal(CROSS_LAYER)
    return Site(layer, output.point, mlp_input)


def is_attention_module(hook: str) -> bool:
    """Its output lies before any norm that follows the attention."""
    return (block_and_part(hook) or (0, ""))[1] in _POINTS["attn_out"][1:]


def hook_of(site: Site) -> str:
    """As transformer-lens names what a dictionary there reads."""
    if site.point == "embed":
        return "hook_embed"
    names = _MLP_INPUTS[site.mlp_input] if site.mlp_input else _POINTS["raw_z" if site.point == "z" else site.point]
    return f"blocks.{site.layer}.{names[0]}"


def require_layer(layer: int, model: ModelRecord) -> None:
    if layer >= model.n_layers:
        raise Refusal(f"Model {model.id} has layers 0 to {model.n_layers - 1}, and no layer {layer}.")


def require_width(width: int, expected: int, model: ModelRecord) -> None:
    if width != expected:
        raise Refusal(
            f"The SAE has a width of {width}, but model {model.id} ({model.source}) has a width of "
            f"{expected} at its site. Register an SAE that was trained on this model, or call train_sae."
        )
