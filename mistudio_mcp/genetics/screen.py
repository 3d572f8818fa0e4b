"""The forward screen: attribution patching with integrated gradients (Hanna et al., arXiv 2403.17806).

1. Move the embeddings in 5 steps from their ablated values to the clean ones, and average each site's gradient.
   A single gradient, at the clean end, misses heads that are saturated there.
2. A component's estimate is that gradient times what its ablation removes.
3. Really knock out those with the largest estimates.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.engine.sites import Features, Site
from mistudio_mcp.engine.sweeps import EMBEDDING
from mistudio_mcp.genetics.components import Kind, Part
from mistudio_mcp.genetics.lab import Lab, without
from mistudio_mcp.genetics.results import Screened, Screening
from mistudio_mcp.graph.evidence import UNRESOLVED
from mistudio_mcp.intervals import interval_if_several

STEPS = 5
RANKED_TOKENS = 2048


def heads_and_mlps(lab: Lab) -> list[Part]:
    blocks = list(enumerate(lab.model.anatomy))
    return [
        *(Part("head", layer, head) for layer, block in blocks if block.has("heads") for head in range(block.n_heads)),
        *(Part("mlp", layer) for layer, block in blocks if block.has("mlp")),
    ]


def screen(lab: Lab, kinds: Sequence[Kind], sae_layers: Mapping[str, int], top: int) -> Screening:
    parts = [part for part in heads_and_mlps(lab) if part.kind in kinds]
    ranked = rank_parts(lab, parts, sae_layers, top)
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
        n_screened=len(parts) + sum(lab.saes[sae_id].n_features for sae_id in sae_layers),
        n_examples_ranked=len(_ranked_examples(lab)),
    )


def _ranked_examples(lab: Lab) -> list[int]:
    n = max(32, lab.n * RANKED_TOKENS // lab.sweeper.readout.tokens.numel())
    return sorted(np.random.default_rng([lab.seed, 2]).permutation(lab.n)[:n].tolist())


def rank_parts(lab: Lab, parts: Sequence[Part], sae_layers: Mapping[str, int], top: int) -> list[tuple[Part, float]]:
    """The `top` estimates by magnitude, among these parts and all features of these SAEs."""
    lab = lab.on(_ranked_examples(lab))  # Its own, so that every site's values are freed on return.
    dictionaries = {sae_id: Features(lab.saes[sae_id], layer, None) for sae_id, layer in sae_layers.items()}
    sites = [*map(lab.site, parts), *dictionaries.values()]
    lab.record([EMBEDDING, *sites])
    clean, gradients = lab.clean_values(EMBEDDING), dict[Site, Tensor]()
    start = lab.ablated_values(EMBEDDING, "resample")
    for step in range(STEPS):
        lab.sweeper.gradients(sites, torch.lerp(start, clean, (step + 0.5) / STEPS).to(lab.model.dtype), gradients)
        lab.progress(step / STEPS)

    def estimates(site: Site, where: Tensor) -> Tensor:
        removed = lab.clean_values(site) - lab.ablated_values(site)
        return (removed * gradients.pop(site))[where].sum(0) / (STEPS * lab.n)

    ranked = [(part, float(estimates(lab.site(part), lab.where(part)).sum())) for part in parts]
    for sae_id, site in dictionaries.items():
        values = estimates(site, lab.ordinary_tokens(site.layer))
        best = values.abs().argsort(descending=True, stable=True)[:top]
        ranked += [(Part("feature", site.layer, n, sae_id), float(values[n])) for n in best.tolist() if values[n]]
    return sorted(ranked, key=lambda item: -abs(item[1]))[:top]
