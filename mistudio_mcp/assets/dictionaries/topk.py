"""Fitting a TopK dictionary (Gao et al., arXiv 2406.04093) from inputs to targets, which for an SAE are the same.

1. Centre both, and scale them to a variance of 1 a dimension.
2. Start each feature from a random token: its input for the encoder, its target for the decoder.
3. Lower the squared error with Adam, keeping the decoder's rows at length 1. Only the choice of the k features is a
   dense product: the gradients touch those alone.
4. Now and then, start the features that no longer fire again from the tokens that are explained worst.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear, normalize

from mistudio_mcp.engine.products import fast_products
from mistudio_mcp.engine.sae import top_indices

ROW_STEP = 0.07
"""How far a step can move a row of length 1. Adam moves each entry alike, so its rate falls with the width's root."""
FIRST_ENCODER_NORM = 0.1
REVIVE_EVERY = 100
DECAYING_SHARE = 0.4
"""Of the steps, at the end. Nothing is revived in those."""

Pair = tuple[Tensor, Tensor]
"""Inputs and targets, one row a token."""


@dataclass(frozen=True)
class Weights:
    """One row a feature."""

    encoder: Tensor
    encoder_bias: Tensor
    decoder: Tensor
    decoder_bias: Tensor


@dataclass(frozen=True)
class Descent:
    gradients: Weights
    """Of half the summed squared error."""
    firings: Tensor
    errors: Tensor
    """Target less output."""


def take_step(weights: Weights, inputs: Tensor, targets: Tensor, k: int) -> Descent:
    with fast_products(inputs.device):
        scores = linear(inputs, weights.encoder, weights.encoder_bias)
    features = top_indices(scores, k)
    values = scores.gather(1, features).relu()
    with torch.enable_grad():
        weighing = values.clone().requires_grad_()
        outputs = embedding_bag(features, weights.decoder, mode="sum", per_sample_weights=weighing)
    excess = outputs.detach() + weights.decoder_bias - targets
    at_values = torch.autograd.grad(outputs, weighing, excess)[0] * (values > 0)

    by_feature, order = features.flatten().sort(stable=True)
    starts = torch.searchsorted(by_feature, torch.arange(len(weights.encoder), device=inputs.device))

    def summed(rows: Tensor, factors: Tensor) -> Tensor:
        """For each feature, over the tokens on which it was chosen."""
        return embedding_bag(order // k, rows, starts, mode="sum", per_sample_weights=factors.flatten()[order])

    ones = inputs.new_ones((len(inputs), 1))
    gradients = Weights(summed(inputs, at_values), summed(ones, at_values)[:, 0], summed(excess, values), excess.sum(0))
    return Descent(gradients, summed(ones, values.sign())[:, 0], -excess)


@torch.no_grad()
def fit(
    sample: Pair, batches: Iterator[Pair], n_features: int, k: int, n_steps: int, report: Callable[[float], None]
) -> dict[str, Tensor]:
    """`sample` has at least a row for each feature, in random order. Gives sae-lens's tensors, for the raw data."""
    means = [rows.mean(0) for rows in sample]
    scales = [(rows - mean).square().mean().sqrt().clamp(min=1e-12) for rows, mean in zip(sample, means, strict=True)]

    def standard(pair: Pair) -> list[Tensor]:
        return [(rows - mean) / scale for rows, mean, scale in zip(pair, means, scales, strict=True)]

    inputs, targets = (normalize(rows[:n_features]) for rows in standard(sample))
    weights = Weights(FIRST_ENCODER_NORM * inputs, inputs.new_zeros(n_features), targets, torch.zeros_like(means[1]))
    adam = torch.optim.Adam(vars(weights).values(), fused=True)
    firings = torch.zeros_like(weights.encoder_bias)
    for number in range(1, n_steps + 1):
        report(number / n_steps)
        inputs, targets = standard(next(batches))
        step = take_step(weights, inputs, targets, k)
        along = torch.linalg.vecdot(step.gradients.decoder, weights.decoder)
        step.gradients.decoder.addcmul_(weights.decoder, along[:, None], value=-1)
        for name, tensor in vars(weights).items():
            tensor.grad = getattr(step.gradients, name)
        remaining = (n_steps - number + 1) / (DECAYING_SHARE * n_steps)
        adam.param_groups[0]["lr"] = ROW_STEP / inputs.shape[1] ** 0.5 * min(1, 20 * number / n_steps, remaining)
        adam.step()
        weights.decoder.div_(weights.decoder.norm(dim=1, keepdim=True).clamp(min=1e-12))
        firings += step.firings
        if number % REVIVE_EVERY == 0 and remaining > 1:
            _revive(weights, firings == 0, inputs, step.errors)
            firings.zero_()

    encoder = weights.encoder * scales[1] / scales[0]
    return {
        "W_enc": encoder.T,
        "b_enc": weights.encoder_bias * scales[1] - encoder @ means[0],
        "W_dec": weights.decoder.clone(),
        "b_dec": weights.decoder_bias * scales[1] + means[1],
    }


def _revive(weights: Weights, is_dead: Tensor, inputs: Tensor, errors: Tensor) -> None:
    dead = is_dead.nonzero()[: len(inputs), 0]
    worst = errors.norm(dim=1).topk(len(dead)).indices
    weights.encoder[dead] = normalize(inputs[worst]) * FIRST_ENCODER_NORM
    weights.encoder_bias[dead] = 0
    weights.decoder[dead] = normalize(errors[worst])
