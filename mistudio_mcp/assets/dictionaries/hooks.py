"""Which layer an SAE's hook name means, and whether the SAE fits a model."""

import re

from mistudio_mcp.errors import Refusal
from mistudio_mcp.store.records import ModelRecord


def layer_of(hook_name: str | None, model: ModelRecord) -> int:
    """The block whose output the hook reads."""
    if not hook_name:
        raise Refusal('The SAE does not name its hook. Pass one, such as hook_name="blocks.3.hook_resid_post".')
    if match := re.fullmatch(r"blocks\.(\d+)\.hook_(?:resid_pre|in)", hook_name):
        layer = int(match[1]) - 1
    elif match := re.fullmatch(r"blocks\.(\d+)\.hook_(?:resid_post|out)", hook_name) or re.fullmatch(
        rf"{re.escape(model.blocks_path)}\.(\d+)", hook_name
    ):
        layer = int(match[1])
    else:
        raise Refusal(
            f"An SAE on {hook_name} is not supported: it must read the residual stream between blocks "
            "(hook_resid_post or hook_resid_pre). Register one of those, or call train_sae."
        )
    if layer < 0:
        raise Refusal(
            f"An SAE on {hook_name} reads the embeddings, and layer L always means the output of block L. "
            "Register an SAE on a later site."
        )
    require_layer(layer, model)
    return layer


def require_layer(layer: int, model: ModelRecord) -> None:
    if layer >= model.n_layers:
        raise Refusal(f"Model {model.id} has layers 0 to {model.n_layers - 1}, and no layer {layer}.")


def require_width(d_in: int, model: ModelRecord) -> None:
    if d_in != model.d_model:
        raise Refusal(
            f"The SAE has an input width of {d_in}, but model {model.id} ({model.source}) has a width of "
            f"{model.d_model}. Register an SAE that was trained on this model, or call train_sae."
        )
