"""Which units a run mines, and how its stored pairs number them."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.discovery.schemas import RunDiscovery
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.nodes import Dictionary, Node
from mistudio_mcp.schema import Array
from mistudio_mcp.store.events import Columns
from mistudio_mcp.store.records import ClusterRecord


@dataclass(frozen=True)
class Numbering:
    """SAEs are numbered as in the capture. An SAE's features keep their indices, and its clusters follow them."""

    capture: CaptureView
    clusters: dict[str, list[str]]

    def size(self, sae: Dictionary) -> int:
        return self.capture.captured[sae].n_features + len(self.clusters.get(sae.id, []))

    @cached_property
    def cluster_units(self) -> dict[Dictionary, list[Node]]:
        catalog = self.capture.workspace.catalog
        return {
            sae: [
                sae.cluster(name, catalog.get(ClusterRecord, name).features) for name in self.clusters.get(sae.id, [])
            ]
            for sae in self.capture.saes
        }

    def unit(self, sae_number: int, number: int) -> Node:
        sae = self.capture.saes[sae_number]
        beyond = number - self.capture.captured[sae].n_features
        return sae.feature(number) if beyond < 0 else self.cluster_units[sae][beyond]

    def number(self, unit: Node) -> tuple[int, int]:
        sae_number, clusters = self.capture.saes.index(unit.sae), self.cluster_units[unit.sae]
        if unit.cluster_id is None:
            return sae_number, unit.index
        if unit not in clusters:
            raise Refusal(
                f"Cluster {unit.cluster_id} was not mined in this run. Call run_circuit_discovery with "
                'granularity="cluster", or with it as a seed.'
            )
        return sae_number, self.capture.captured[unit.sae].n_features + clusters.index(unit)

    def rows_with(self, table: Columns, end: str, unit: Node) -> Array:
        """Marks the pairs that have this unit as their `up` or their `down`."""
        sae_number, number = self.number(unit)
        return np.asarray((table[end] == number) & (table[f"{end}_sae"] == sae_number))


@dataclass(frozen=True)
class Scope:
    numbering: Numbering
    seeds: list[Node]
    """Every pair has one of these. Empty when all pairs are mined."""

    @classmethod
    def of(cls, capture: CaptureView, arguments: RunDiscovery) -> "Scope":
        seeds = list(map(capture.resolve, arguments.seed_refs or []))
        default = "cluster" if any(seed.cluster_id for seed in seeds) else "feature"
        if (arguments.granularity or default) == "feature":
            features = (seed.sae.feature(index) for seed in seeds for index in seed.indices)
            return cls(Numbering(capture, {}), list(dict.fromkeys(features)))
        find = partial(capture.workspace.catalog.find, ClusterRecord)
        clusters = {sae.id: [c.id for c in reversed(find(sae_fingerprint=sae.fingerprint))] for sae in capture.saes}
        numbering = Numbering(capture, clusters)
        if not (saved := [unit for units in numbering.cluster_units.values() for unit in units]):
            raise Refusal(
                'No cluster is saved for this capture\'s SAEs. Call save_cluster_profile, or use granularity="feature".'
            )
        return cls(numbering, list(dict.fromkeys(seeds or saved)))

    @property
    def capture(self) -> CaptureView:
        return self.numbering.capture

    def seed_masks(self) -> dict[int, Array] | None:
        masks = [np.zeros(self.numbering.size(sae), bool) for sae in self.capture.saes]
        for sae_number, number in map(self.numbering.number, self.seeds):
            masks[sae_number][number] = True
        return dict(enumerate(masks)) if self.seeds else None

    def absorbed(self, sae: Dictionary) -> set[int]:
        """The features that a cluster stands in for. A seed stays a unit of its own."""
        members = {index for unit in self.numbering.cluster_units[sae] for index in unit.indices}
        return {index for index in members if sae.feature(index) not in self.seeds}
