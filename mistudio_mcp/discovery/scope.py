"""Which units a run mines, and how its stored pairs number them."""

from dataclasses import dataclass

import numpy as np

from mistudio_mcp.capture.view import CaptureView, Unit
from mistudio_mcp.discovery.schemas import RunDiscovery
from mistudio_mcp.errors import Refusal
from mistudio_mcp.store.events import Array
from mistudio_mcp.store.records import ClusterRecord


@dataclass(frozen=True)
class Numbering:
    """A layer's features keep their indices, and its clusters follow them."""

    capture: CaptureView
    clusters: dict[int, list[str]]

    def size(self, layer: int) -> int:
        return self.capture.record.at(layer).n_features + len(self.clusters.get(layer, []))

    def cluster_units(self, layer: int) -> list[Unit]:
        return [self.capture.resolve(layer, cluster_id) for cluster_id in self.clusters.get(layer, [])]

    def unit(self, layer: int, number: int) -> Unit:
        beyond = number - self.capture.record.at(layer).n_features
        return self.capture.resolve(layer, number if beyond < 0 else self.clusters[layer][beyond])

    def number(self, unit: Unit) -> int:
        if unit.cluster_id is None:
            return unit.features[0]
        if unit.cluster_id not in self.clusters.get(unit.layer, []):
            raise Refusal(
                f"Cluster {unit.cluster_id} was not mined in this run. Call run_circuit_discovery with "
                'granularity="cluster", or with it as a seed.'
            )
        return self.capture.record.at(unit.layer).n_features + self.clusters[unit.layer].index(unit.cluster_id)


@dataclass(frozen=True)
class Scope:
    numbering: Numbering
    seeds: list[Unit]
    """Every pair has one of these. Empty when all pairs are mined."""

    @classmethod
    def of(cls, capture: CaptureView, arguments: RunDiscovery) -> "Scope":
        seeds = [capture.resolve(ref.layer, ref.name) for ref in arguments.seed_refs or []]
        default = "cluster" if any(seed.cluster_id for seed in seeds) else "feature"
        if (arguments.granularity or default) == "feature":
            features = (Unit(seed.layer, (feature,)) for seed in seeds for feature in seed.features)
            return cls(Numbering(capture, {}), list(dict.fromkeys(features)))
        clusters = {
            layer: [
                cluster.id for cluster in reversed(capture.workspace.catalog.find(ClusterRecord, sae_fingerprint=sae))
            ]
            for layer, sae in capture.record.fingerprints.items()
        }
        numbering = Numbering(capture, clusters)
        saved = [unit for layer in capture.layers for unit in numbering.cluster_units(layer)]
        if not saved:
            raise Refusal(
                'No cluster is saved for this capture\'s SAEs. Call save_cluster_profile, or use granularity="feature".'
            )
        return cls(numbering, list(dict.fromkeys(seeds or saved)))

    @property
    def capture(self) -> CaptureView:
        return self.numbering.capture

    def seed_masks(self) -> dict[int, Array] | None:
        masks = {layer: np.zeros(self.numbering.size(layer), bool) for layer in self.capture.layers}
        for seed in self.seeds:
            masks[seed.layer][self.numbering.number(seed)] = True
        return masks if self.seeds else None

    def absorbed(self, layer: int) -> set[int]:
        """The features that a cluster stands in for. A seed stays a unit of its own."""
        members = {feature for unit in self.numbering.cluster_units(layer) for feature in unit.features}
        return {feature for feature in members if Unit(layer, (feature,)) not in self.seeds}
