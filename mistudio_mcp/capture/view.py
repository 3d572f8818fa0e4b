"""Units, the things that edges join, and what a capture knows about them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from mistudio_mcp.assets.dictionaries.registered import why_outdated
from mistudio_mcp.assets.provenance import describe_assets
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Arguments, Id, Index, Json, Model, is_none
from mistudio_mcp.store.events import Array, EventStore
from mistudio_mcp.store.labels import labels_of
from mistudio_mcp.store.records import CaptureRecord, ClusterRecord, ModelRecord, SaeRecord
from mistudio_mcp.store.workspace import Workspace

SHOWN_TOKENS = 4
SHOWN_TOKEN_CHARACTERS = 16


class UnitRef(Arguments):
    layer: Index
    """The block whose output the SAE reads."""
    feature_idx: Index | None = None
    """A feature of that layer's SAE."""
    cluster_profile_id: Id | None = None
    """A cluster, in place of a feature."""

    @model_validator(mode="after")
    def _feature_or_cluster(self) -> Self:
        if (self.feature_idx is None) == (self.cluster_profile_id is None):
            raise ValueError("give either `feature_idx` or `cluster_profile_id`")
        return self

    @property
    def name(self) -> int | str:
        return self.cluster_profile_id or self.feature_idx or 0


class UnitView(Model):
    layer: int
    """The block whose output the SAE reads."""
    feature_idx: int | None = Field(default=None, exclude_if=is_none)
    """Absent for a cluster."""
    cluster_profile_id: str | None = Field(default=None, exclude_if=is_none)
    """Absent for a feature."""
    label: str | None = Field(default=None, exclude_if=is_none)
    """The feature's label or the cluster's name, if there is one."""
    top_tokens: list[str]
    """The tokens that hold most of its activation."""


@dataclass(frozen=True)
class Unit:
    """A feature or a cluster. Its value on a token is the maximum over its features."""

    layer: int
    features: tuple[int, ...]
    cluster_id: str | None = None
    label: str | None = field(default=None, compare=False)
    """Shown in place of the catalog's."""

    @property
    def name(self) -> int | str:
        return self.cluster_id or self.features[0]


def interleaved(lists: list[list[str]], n: int) -> list[str]:
    """A cluster's top tokens are its features' first tokens, then their second, and so on."""
    return list(dict.fromkeys(tokens[rank] for rank in range(n) for tokens in lists if rank < len(tokens)))[:n]


class CaptureView:
    """Reads of one finished capture that need no torch."""

    def __init__(self, workspace: Workspace, record: CaptureRecord) -> None:
        self.workspace = workspace
        self.record = record
        self.store = EventStore(workspace.folder(record))
        self.layers = [captured.layer for captured in record.layers]
        self._features = cache(self.store.features)
        self._labels = cache(lambda layer: labels_of(workspace.catalog, record.at(layer).sae_fingerprint))
        self._cluster = cache(lambda cluster_id: workspace.catalog.get(ClusterRecord, cluster_id))

    @classmethod
    def find(
        cls,
        workspace: Workspace,
        fingerprints: Mapping[int, str],
        model: str,
        preferred: str | None = None,
        wants_attention: bool = False,
    ) -> Self | None:
        """A finished capture of that model and those SAEs: the preferred one, or the largest that is not stale."""

        def merit(record: CaptureRecord) -> tuple[bool, bool, bool, int]:
            saes = (workspace.catalog.get(SaeRecord, captured.sae_id) for captured in record.layers)
            is_fresh = not any(why_outdated(workspace, sae) for sae in saes)
            return wants_attention and bool(record.attention), record.id == preferred, is_fresh, record.n_tokens

        records = workspace.catalog.find(CaptureRecord, complete=True)
        suitable = [record for record in records if record.covers(model, fingerprints)]
        return cls(workspace, max(suitable, key=merit)) if suitable else None

    def sae(self, layer: int) -> SaeRecord:
        return self.workspace.catalog.get(SaeRecord, self.record.at(layer).sae_id)

    def provenance(self, layers: Iterable[int]) -> Json:
        model = self.workspace.catalog.get(ModelRecord, self.record.model_id)
        origin = self.record.model_dump(include={"id", "dataset_id", "dataset_fingerprint", "split"})
        return describe_assets(model, [self.sae(layer) for layer in layers]) | {"capture": origin}

    def table(self, layer: int) -> pa.Table:
        return self._features(layer)

    def statistic(self, layer: int, name: str) -> Array:
        """A column of the feature table."""
        column: Array = self.table(layer)[name].to_numpy()
        return column

    def frequencies(self, layer: int) -> Array:
        """Per feature, the share of counted tokens on which it fires."""
        return self.statistic(layer, "events") / self.record.n_counted_tokens

    def labels(self, layer: int) -> dict[int, str]:
        return self._labels(layer)

    def require_layer(self, layer: int) -> None:
        if layer not in self.layers:
            raise Refusal(f"Capture {self.record.id} has the layers {self.layers}, and no layer {layer}.")

    def resolve(self, layer: int, name: int | str) -> Unit:
        self.require_layer(layer)
        captured = self.record.at(layer)
        if isinstance(name, str):
            cluster = self._cluster(name)
            if cluster.sae_fingerprint != captured.sae_fingerprint:
                raise Refusal(
                    f"Cluster {name} is not of SAE {captured.sae_id}, which capture {self.record.id} has at layer "
                    f'{layer}. list_assets(kind="cluster") shows each cluster\'s SAE and layer.'
                )
            return Unit(layer, cluster.features, name, cluster.definition["name"])
        if name >= captured.n_features:
            raise Refusal(f"Layer {layer} has features 0 to {captured.n_features - 1}, and no feature {name}.")
        return Unit(layer, (name,))

    def top_tokens(self, unit: Unit, n: int = SHOWN_TOKENS) -> list[str]:
        lists = [self.table(unit.layer)["top_tokens"][feature].as_py() for feature in unit.features]
        return [token[:SHOWN_TOKEN_CHARACTERS] for token in interleaved(lists, n)]

    def describe(self, unit: Unit) -> UnitView:
        feature = None if unit.cluster_id else unit.features[0]
        return UnitView(
            layer=unit.layer,
            feature_idx=feature,
            cluster_profile_id=unit.cluster_id,
            label=unit.label or (None if feature is None else self.labels(unit.layer).get(feature)),
            top_tokens=self.top_tokens(unit),
        )

    def events(self, units: Iterable[Unit]) -> dict[Unit, tuple[Array, Array]]:
        """Where each unit fires, as ascending indices into the windows' tokens, and its values there."""
        found, wanted = {}, list(units)
        for layer in {unit.layer for unit in wanted}:
            needed = np.zeros(self.record.at(layer).n_features, bool)
            needed[[feature for unit in wanted if unit.layer == layer for feature in unit.features]] = True
            shards = self.store.events(layer, self.record.n_shards, ["feature", "value"], needed)
            parts = [(at, columns["feature"], columns["value"]) for at, columns in shards]
            tokens, features, values = (np.concatenate(column) for column in zip(*parts, strict=True))
            for unit in (unit for unit in wanted if unit.layer == layer):
                own = np.isin(features, unit.features)
                distinct, firsts = np.unique(tokens[own], return_index=True)
                found[unit] = distinct, np.maximum.reduceat(values[own], firsts)
        return found


def labels_now(capture: CaptureView, shown: Sequence[Json]) -> list[str | None]:
    """The current labels of units as an earlier result showed them."""
    layers = {unit["layer"] for unit in shown}
    labels = {layer: labels_of(capture.workspace.catalog, capture.record.fingerprints[layer]) for layer in layers}
    return [labels[unit["layer"]].get(unit.get("feature_idx", -1)) for unit in shown]
