"""A behaviour's prompts as rows of tokens, and the clean values of nodes on them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mistudio_mcp.engine.devices import require_memory
from mistudio_mcp.engine.edits import Target, dictionary_of
from mistudio_mcp.engine.model import site_of
from mistudio_mcp.engine.runner import Values
from mistudio_mcp.engine.sae import gauge_norms, outlier_norm
from mistudio_mcp.engine.scoring import Scorer
from mistudio_mcp.graph.nodes import Dictionary, Node
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.schema import Array

COPIES = 6
"""Of a node's values: clean, donor, and the replacements made from those."""


class Activations:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer, rows_of, tokens = scorer, scorer.prompts.rows_of, scorer.tokens
        self.example = [number for number, rows in enumerate(rows_of) for _ in rows]
        self.first_rows = [rows[0] for rows in rows_of]
        self.prompt = tokens.new_tensor([len(scorer.questions[number].prompt) for number in self.example])
        self.length = tokens.new_tensor(scorer.prompts.lengths)
        self.positions = torch.arange(tokens.shape[1], device=tokens.device)
        self._values = Values()
        self._ordinary: dict[Site, Tensor] = {}

    def at(self, position: int | None) -> Tensor:
        """[rows, tokens]"""
        if position is None:
            return self.positions < self.length[:, None]
        return self.positions == (self.prompt * (position < 0) + position)[:, None]

    def cells(self, rows: Sequence[int], positions: Array) -> Tensor:
        """Indices into all rows laid end to end, for some positions of each row given. None lies in the padding."""
        chosen = self.length.new_tensor(rows)[:, None]
        return chosen * len(self.positions) + torch.from_numpy(positions).to(chosen).minimum(self.length[chosen] - 1)

    def record(self, targets: Iterable[Target]) -> None:
        """In one pass. A dictionary's nodes count as silent on special and outlier tokens."""
        wanted = list(targets)
        streams = [gauge for target in wanted if dictionary_of(target) for gauge in site_of(target).gauges]
        if not (missing := [target for target in dict.fromkeys([*streams, *wanted]) if target not in self._values]):
            return
        needed = 4 * COPIES * self.scorer.tokens.numel() * sum(map(self.scorer.runner.coordinates.width, missing))
        require_memory(
            self.scorer.model.device, needed, "Keeping these activations", "Use fewer components or examples."
        )
        self._values |= self.scorer.record(missing)
        for target in filter(dictionary_of, missing):
            self._values[target] *= self.ordinary(site_of(target))[..., None]

    def __getitem__(self, target: Target) -> Tensor:
        self.record([target])
        return self._values[target]

    def ordinary(self, site: Site) -> Tensor:
        """Marks the tokens that a capture would count."""
        if site not in self._ordinary:
            self.record(site.gauges)
            words, norms = (
                self.at(None) & ~self.scorer.model.is_special(self.scorer.tokens),
                gauge_norms(site, self._values),
            )
            self._ordinary[site] = words & (norms <= outlier_norm(norms[words]))
        return self._ordinary[site]

    def editable(self, node: Node, where: Tensor) -> Tensor:
        return where & self.ordinary(node.site) if node.dictionary else where

    def totals(self, sae: Dictionary, where: Tensor) -> Tensor:
        """Each feature's summed activation."""
        adapter = self.scorer.runner.saes[sae]
        return torch.stack([adapter.activations(rows).sum(0) for rows in self[sae.site][where].split(1024)]).sum(0)
