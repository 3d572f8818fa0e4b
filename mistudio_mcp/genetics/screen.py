"""The forward screen: attribution patching with integrated gradients (Hanna et al., arXiv 2403.17806).

1. Move the embeddings in 5 steps from their ablated values to the clean ones, and average each site's gradient.
   A single gradient, at the clean end, misses heads that are saturated there.
2. A component's estimate is that gradient times what its ablation removes.
3. Really knock out those with the largest estimates.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.engine.edits import Edit, Target
from mistudio_mcp.engine.runner import Values
from mistudio_mcp.genetics.lab import Lab, without
from mistudio_mcp.genetics.results import Screened, Screening
from mistudio_mcp.genetics.schemas import ScreenedKind
from mistudio_mcp.graph.evidence import UNRESOLVED
from mistudio_mcp.graph.nodes import Dictionary, Node
from mistudio_mcp.graph.placed import PlacedNode
from mistudio_mcp.graph.sites import EMBEDDINGS
from mistudio_mcp.intervals import interval_if_several

STEPS = 5
RANKED_TOKENS = 2048


def heads_and_mlps(lab: Lab) -> list[Node]:
    blocks = list(enumerate(lab.model.anatomy))
    return [
        *(Node("head", layer, (n,)) for layer, block in blocks if block.has("z") for n in range(block.n_heads)),
        *(Node("mlp", layer) for layer, block in blocks if block.has("mlp_out")),
    ]


def screen(lab: Lab, kinds: Sequence[ScreenedKind], top: int) -> Screening:
    """With all features of the lab's SAEs."""
    parts = [PlacedNode(node) for node in heads_and_mlps(lab) if node.kind in kinds]
    ranked = rank_parts(lab, parts, list(lab.runner.saes), top)
    effects = lab.effects([without([part]) for part, _ in ranked])
    floor = lab.baseline.noise_floor
    return Screening(
        components=[
            Screened(
                component=part.name,
                estimate=estimate,
                effect=effect.mean(),
                interval=interval_if_several(effect),
                note=UNRESOLVED if floor and abs(effect.mean()) <= floor else None,
            )
            for (part, estimate), effect in zip(ranked, effects, strict=True)
        ],
        n_screened=len(parts) + sum(sae.n_features for sae in lab.runner.saes.values()),
        n_examples_ranked=len(_ranked_examples(lab)),
    )


def _ranked_examples(lab: Lab) -> list[int]:
    n = max(32, lab.n * RANKED_TOKENS // lab.own.scorer.tokens.numel())
    return sorted(np.random.default_rng([lab.seed, 2]).permutation(lab.n)[:n].tolist())


def rank_parts(
    lab: Lab, parts: Sequence[PlacedNode], saes: Sequence[Dictionary], top: int
) -> list[tuple[PlacedNode, float]]:
    """The `top` estimates by magnitude, among these parts and all features of these SAEs."""
    lab = lab.on(_ranked_examples(lab))  # Its own, so that every site's values are freed on return.
    targets: list[Target] = [*(part.node for part in parts), *saes]
    lab.record([EMBEDDINGS, *targets])
    start, gradients = lab.ablated_values(EMBEDDINGS, "resample"), Values()
    for step in range(STEPS):
        between = torch.lerp(start, lab.own[EMBEDDINGS], (step + 0.5) / STEPS)
        lab.own.scorer.add_gradients(gradients, targets, [Edit(EMBEDDINGS, lab.own.at(None), "replace", between)])
        lab.progress(step / STEPS)

    def estimates(target: Target, where: Tensor) -> Tensor:
        return ((lab.own[target] - lab.ablated_values(target)) * gradients.pop(target))[where].sum(0) / (STEPS * lab.n)

    ranked = [(part, float(estimates(part.node, lab.where(part)).sum())) for part in parts]
    for sae in saes:
        values = estimates(sae, lab.own.ordinary(sae.site))
        best = values.abs().argsort(descending=True, stable=True)[:top]
        ranked += [(PlacedNode(sae.feature(n)), float(values[n])) for n in best.tolist() if values[n]]
    return sorted(ranked, key=lambda item: -abs(item[1]))[:top]
