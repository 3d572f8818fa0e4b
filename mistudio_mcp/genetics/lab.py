"""Knockouts of components on one behaviour. Each distinct one is computed once, whichever measure asks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.behaviors.baseline import Baseline
from mistudio_mcp.behaviors.schemas import Behavior
from mistudio_mcp.engine.devices import require_memory
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sae import OUTLIER_FACTOR, SaeAdapter
from mistudio_mcp.engine.sites import Features, Head, Patch, Site, Whole
from mistudio_mcp.engine.sweeps import Outcome, Sweeper, Variant
from mistudio_mcp.experiments.donors import Donors, Rows
from mistudio_mcp.genetics.components import Part
from mistudio_mcp.genetics.schemas import Ablation
from mistudio_mcp.store.events import Array

NEGLIGIBLE = 0.05
MAJOR = 0.10
ROUNDING = 1e-4
"""These three are shares of the behaviour."""
COPIES = 6
"""Of a site's values: clean, donor, and the replacements made from those."""


@dataclass(frozen=True)
class Knockout:
    removed: frozenset[Part] = frozenset()
    restored: frozenset[Part] = frozenset()
    ablation: Ablation | None = None
    """Default: the lab's."""


def without(parts: Iterable[Part], restored: Iterable[Part] = ()) -> Knockout:
    return Knockout(frozenset(parts), frozenset(restored))


def names(parts: Iterable[Part]) -> str:
    return " ".join(sorted(part.name for part in parts))


@dataclass
class Lab:
    runner: Runner
    behavior: Behavior
    saes: Mapping[str, SaeAdapter]
    ablation: Ablation
    seed: int
    progress: Callable[[float], None] = lambda _: None
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """Everything measured, by name."""

    def __post_init__(self) -> None:
        self.model = self.runner.model
        self.baseline = Baseline(self.runner, self.behavior)
        self.sweeper = self.baseline.sweeper
        self._donor_sweeper = self.baseline.counterfactual_sweeper or self.sweeper
        self.layout, self._donor_layout = (Rows(s) for s in (self.sweeper, self._donor_sweeper))
        self._donors = Donors(self.behavior, self.layout, self._donor_layout, self.seed)
        self._clean: dict[Site, Tensor] = {}
        self._donor: dict[Site, Tensor] = {}
        self._ordinary: dict[tuple[Sweeper, int], Tensor] = {}
        self._patches: dict[tuple[Part, str], Patch] = {}

    def on(self, examples: list[int]) -> "Lab":
        return replace(self, behavior=self.behavior.subset(examples), outcomes={})

    @property
    def n(self) -> int:
        return len(self.behavior.items)

    @cached_property
    def size(self) -> float:
        return self.baseline.size

    @property
    def resolution(self) -> float:
        """A mean effect below this is rounding."""
        return max(ROUNDING * self.size, self.baseline.noise_floor or 0)

    def removable_share(self, ablation: Ablation) -> float:
        """Of the behaviour, what ablating the whole stream moves. No set of components can be shown to carry more."""
        lab, last = self.on(list(range(self.n))), Whole((len(self.model.blocks) - 1, "output"))
        everything = Patch(last, lab.layout.at(None), lab.ablated_values(last, ablation))
        (ablated,) = lab.sweeper.sweep([[everything]], lambda _: None)
        return float(abs((self.clean - ablated.score).mean()) / self.size)

    @cached_property
    def clean(self) -> Array:
        return self.outcomes.setdefault("clean", self.baseline.clean).score

    @cached_property
    def halves(self) -> tuple[list[int], list[int]]:
        """The examples on which something is chosen, and those on which it is then tested."""
        order = np.random.default_rng([self.seed, 0]).permutation(self.n).tolist()
        return sorted(order[: self.n // 2]), sorted(order[self.n // 2 :])

    def site(self, part: Part) -> Site:
        if part.kind == "feature":
            return Features(self.saes[part.sae_id], part.layer, (part.index,))
        if part.kind == "head":
            return Head(part.layer, part.index, self.model.anatomy[part.layer].n_heads)
        return Whole((part.layer, "mlp"))

    def record(self, sites: Iterable[Site]) -> None:
        """Keeps the sites' clean and donor values. An SAE's features count as silent on special and outlier tokens."""
        if not (missing := [site for site in dict.fromkeys(sites) if site not in self._clean]):
            return
        outputs = {site.place: Whole(site.place) for site in missing if isinstance(site, Features)}
        needed = 4 * COPIES * self.sweeper.readout.tokens.numel() * sum(map(self._width, [*missing, *outputs.values()]))
        require_memory(self.model.device, needed, "Keeping these activations", "Use fewer components or examples.")
        for sweeper, layout, store in (
            (self.sweeper, self.layout, self._clean),
            (self._donor_sweeper, self._donor_layout, self._donor),
        ):
            if store is self._donor and sweeper is self.sweeper:
                store |= self._clean
                continue
            values = sweeper.record([*missing, *outputs.values()])[1]
            words = layout.at(None) & ~self.model.is_special(sweeper.readout.tokens)
            for (layer, _), output in outputs.items():
                norms = values[output].norm(dim=-1)
                self._ordinary[sweeper, layer] = words & (norms <= OUTLIER_FACTOR * norms[words].median())
            for site in (site for site in missing if isinstance(site, Features)):
                values[site] *= self._ordinary[sweeper, site.layer][..., None]
            store |= values
            self.progress(0)

    def _width(self, site: Site) -> int:
        if isinstance(site, Features):
            return site.sae.n_features if site.indices is None else len(site.indices)
        return self.model.anatomy[site.layer].head_width if isinstance(site, Head) else self.model.d_model

    def clean_values(self, site: Site) -> Tensor:
        self.record([site])
        return self._clean[site]

    def ablated_values(self, site: Site, ablation: Ablation | None = None, from_start: bool = False) -> Tensor:
        clean = self.clean_values(site)
        if (ablation or self.ablation) == "zero":
            return clean.new_zeros(()).expand_as(clean)
        draw = self._donors.mean if (ablation or self.ablation) == "mean" else self._donors.resample
        return draw(self._donor[site], from_start)

    def ordinary_tokens(self, layer: int) -> Tensor:
        """At a layer of which features have been recorded."""
        return self._ordinary[self.sweeper, layer]

    def where(self, part: Part) -> Tensor:
        self.record([self.site(part)])
        where = self.layout.at(part.position)
        return where & self.ordinary_tokens(part.layer) if part.kind == "feature" else where

    def ablating(self, part: Part, ablation: Ablation | None = None) -> Patch:
        key, site = (part, ablation or self.ablation), self.site(part)
        if key not in self._patches:
            self._patches[key] = Patch(site, self.where(part), self.ablated_values(site, ablation, part.from_start))
        return self._patches[key]

    def restoring(self, part: Part) -> Patch:
        site = self.site(part)
        return self._patches.setdefault((part, "clean"), Patch(site, self.where(part), self.clean_values(site)))

    def run(self, knockouts: Sequence[Knockout]) -> list[Outcome]:
        self.record(self.site(part) for knockout in knockouts for part in knockout.removed | knockout.restored)
        variants = []
        for knockout in knockouts:
            removed, restored = (sorted(ps, key=lambda p: p.name) for ps in (knockout.removed, knockout.restored))
            name = f"{knockout.ablation or self.ablation} {names(removed)}" if removed else "clean"
            patches = [*(self.ablating(part, knockout.ablation) for part in removed), *map(self.restoring, restored)]
            variants.append((f"{name}, restoring {names(restored)}" if restored else name, patches))
        return self.run_named(variants)

    def effects(self, knockouts: Sequence[Knockout]) -> list[Array]:
        """Per example, how far each lowers the metric."""
        return [self.clean - outcome.score for outcome in self.run(knockouts)]

    def run_named(self, variants: Sequence[tuple[str, Variant]], sweeper: Sweeper | None = None) -> list[Outcome]:
        self.outcomes["clean"] = self.baseline.clean
        new = {name: patches for name, patches in variants if name not in self.outcomes}
        self.outcomes |= zip(new, (sweeper or self.sweeper).sweep(list(new.values()), self.progress), strict=True)
        return [self.outcomes[name] for name, _ in variants]

    def run_counterfactual(self, restored: Sequence[Sequence[Part]]) -> list[Outcome]:
        """The counterfactual prompts, with each set of parts given its values from the real prompt."""
        parts = list(dict.fromkeys(part for parts in restored for part in parts))
        self.record(map(self.site, parts))
        moved, patches = self._donors.on_counterfactuals, {}
        for part in parts:
            site, where = self.site(part), moved(self.layout.at(part.position)) & self._donor_layout.at(None)
            ordinary = self._ordinary[self._donor_sweeper, part.layer] if part.kind == "feature" else where
            patches[part] = Patch(site, where & ordinary, moved(self._clean[site]))
        variants = [
            (f"counterfactual, restoring {names(ps) or 'nothing'}", [patches[p] for p in ps]) for ps in restored
        ]
        return self.run_named(variants, self._donor_sweeper)

    def by_row(self, values: Array) -> Tensor:
        """From one value an example to [rows, 1]."""
        return torch.tensor(values[self.layout.example].tolist(), device=self.model.device)[:, None]
