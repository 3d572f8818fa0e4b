"""Slow and obvious versions of what the product computes, on plain transformers and sae-lens."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM


class PlainModel:
    """One full pass per prompt, with ordinary hooks."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
        base = self.model.requires_grad_(False).base_model
        self.blocks = base.h if hasattr(base, "h") else base.layers

    def residuals(self, tokens, edits=None):
        """Every block's output. `edits` maps a layer to a function of that output."""
        seen = []

        def hook(_module, _inputs, output):
            residual = (output if torch.is_tensor(output) else output[0])[0]
            residual = (edits or {}).get(len(seen), lambda x: x)(residual)
            seen.append(residual)
            return residual[None] if torch.is_tensor(output) else (residual[None], *output[1:])

        handles = [block.register_forward_hook(hook) for block in self.blocks]
        self.model(torch.tensor([list(tokens)]))
        for handle in handles:
            handle.remove()
        return seen


class PlainSae:
    def __init__(self, sae):
        self.sae = sae
        self.centered = bool(sae.cfg.metadata.model_from_pretrained_kwargs)

    def view(self, residual):
        return residual - residual.mean(-1, keepdim=True) if self.centered else residual

    def encode(self, residual):
        return self.sae.encode(self.view(residual))

    def decode(self, activations, clean):
        """Encodes first, since a normalised SAE decodes with the statistics of its last input."""
        self.encode(clean)
        return self.sae.decode(activations)

    def error(self, residual):
        return residual - self.decode(self.encode(residual), residual)

    def splice(self, clean, activations):
        """The residual with other activations and the clean error."""
        return self.decode(activations, clean) + self.error(clean)

    def with_feature(self, clean, feature, positions, value):
        activations = self.encode(clean).clone()
        activations[positions, feature] = value
        return self.splice(clean, activations)


def shift_distribution(up, down, starts):
    """The exact null of a co-firing count, from every shift of every window."""
    distribution = np.ones(1)
    for start, end in zip(starts[:-1], starts[1:], strict=True):  # noqa: RUF007
        counts = [(np.roll(up[start:end], shift) & down[start:end]).sum() for shift in range(end - start)]
        distribution = np.convolve(distribution, np.bincount(counts) / len(counts))
    return distribution
