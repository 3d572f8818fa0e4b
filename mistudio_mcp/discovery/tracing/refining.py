"""Reordering the best estimates by really running circuits.

1. Each candidate has a logit, which starts at the log of its estimate's magnitude.
2. A step draws a size, and runs some examples under a soft mask that keeps so many of the highest logits. The soft
   top-k is that of aryamanarora/matryoshka-attribution.
3. The loss is the squared distance from the whole model's metric. Raising the metric instead would drop what works
   against it.
4. Noise on the logits lets elements from below the cut be tried. It and the learning rate fall to 0 on the way.
"""

import math

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.experiments.basis import Basis
from mistudio_mcp.schema import Array, Progress

CANDIDATES = 2000
STEPS = 400
EXAMPLES = 4
SIZES = 24, 160
"""For the full number of candidates."""
TEMPERATURE = 0.15
JITTER = 0.3
LEARNING_RATE = 0.08
FAINTEST = 0.01
"""A weight under this counts as 0, so that most nodes need not be computed."""
BISECTIONS = 30


def sizes_for(n_candidates: int) -> tuple[float, float]:
    least, most = (max(1, size * min(1, n_candidates / CANDIDATES)) for size in SIZES)
    return least, most


def soft_top(logits: Tensor, size: float) -> Tensor:
    """Sigmoids that are shifted to add up to `size`. The gradient allows for the shift."""
    fixed = logits.detach()
    low, high = fixed.min() - 20 * TEMPERATURE, fixed.max() + 20 * TEMPERATURE
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        mask = torch.sigmoid((fixed - middle) / TEMPERATURE)
        low, high = torch.where(mask.sum() > size, torch.stack([middle, high]), torch.stack([low, middle]))
    slopes = mask * (1 - mask)
    shift = middle + (slopes * (logits - fixed)).sum() / slopes.sum().clamp(min=1e-12)
    return torch.sigmoid((logits - shift) / TEMPERATURE)


@torch.enable_grad()
def refine(basis: Basis, order: Array, magnitudes: Array, rng: np.random.Generator, progress: Progress) -> Array:
    """`order` has the elements by their estimates' magnitudes."""
    candidates, device = order[:CANDIDATES], basis.model.device
    candidates = candidates[magnitudes[candidates] > 0]
    if len(candidates) < 3:
        return order
    least, most = sizes_for(len(candidates))
    places, kept = torch.from_numpy(candidates).to(device), basis.weights(basis.unranked)
    logits = kept.new_tensor(np.log(magnitudes[candidates])).requires_grad_()
    optimizer, full = torch.optim.Adam([logits], betas=(0.9, 0.99)), kept.new_tensor(basis.full)
    n_steps = min(STEPS, len(candidates))
    for step in range(n_steps):
        left, examples = 1 - step / n_steps, rng.permutation(basis.contrast.n)[:EXAMPLES].tolist()
        jittered = logits + kept.new_tensor(rng.normal(0, JITTER * left, len(candidates)))
        mask = soft_top(jittered, math.exp(rng.uniform(math.log(least), math.log(most))))
        metric = basis.metric(basis.contrast.stretch(examples), kept.index_put((places,), mask * (mask > FAINTEST)))
        optimizer.zero_grad()
        ((metric - full[examples]) / basis.span).square().mean().backward()
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * left
        optimizer.step()
        progress((step + 1) / n_steps)
    return np.concatenate(
        [candidates[np.argsort(-logits.detach().cpu().numpy(), kind="stable")], order[len(candidates) :]]
    )
