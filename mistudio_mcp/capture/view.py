"""What a finished capture knows about its features and clusters. None of it needs torch."""

from collections.abc import Callable, Collection, Iterable
from functools import cache, cached_property
from itertools import combinations
from typing import Self

import numpy as np
import pyarrow as pa

from mistudio_mcp.assets.dictionaries.registered import why_outdated
from mistudio_mcp.assets.nodes import resolve_node, saved_cluster
from mistudio_mcp.assets.provenance import describe_assets
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.nodes import Dictionary, Node, features_by_dictionary, in_order, only_dictionary
from mistudio_mcp.graph.schemas import NodeRef, NodeView, reference
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.schema import Array, Json
from mistudio_mcp.store.events import EventStore
from mistudio_mcp.store.labels import Labels
from mistudio_mcp.store.manifests import Origin
from mistudio_mcp.store.records import CaptureRecord, ClusterRecord, ModelRecord, SaeRecord
from mistudio_mcp.store.workspace import Workspace

SHOWN_TOKENS = 4
SHOWN_TOKEN_CHARACTERS = 16
HABITS = ("follows", "preceded_by")


def interleaved(lists: list[list[str]], n: int) -> list[str]:
    """A cluster's top tokens are its features' first tokens, then their second, and so on."""
    return list(dict.fromkeys(tokens[rank] for rank in range(n) for tokens in lists if rank < len(tokens)))[:n]


def why_stale(workspace: Workspace, capture: CaptureRecord) -> str | None:
    saes = (workspace.catalog.get(SaeRecord, captured.sae_id) for captured in capture.layers)
    return next((reason for sae in saes if (reason := why_outdated(workspace, sae))), None)


class CaptureView:
    def __init__(self, workspace: Workspace, record: CaptureRecord) -> None:
        self.workspace, self.record = workspace, record
        self.store = EventStore(workspace.folder(record))
        self.captured = {captured.dictionary: captured for captured in record.layers}
        self.saes = list(self.captured)
        """By site."""
        self.table: Callable[[Dictionary], pa.Table] = cache(
            lambda sae: self.store.features(self.captured[sae].stored_as)
        )
        self.labels = Labels(workspace.catalog)
        self._cluster = cache(lambda cluster_id: workspace.catalog.get_if_present(ClusterRecord, cluster_id))

    @classmethod
    def find(
        cls,
        workspace: Workspace,
        saes: Collection[Dictionary],
        model: str,
        preferred: str | None = None,
        wants_attention: bool = False,
    ) -> Self | None:
        """A finished capture of that model and those SAEs: the preferred one, or the largest that is not stale."""

        def merit(record: CaptureRecord) -> tuple[bool, bool, bool, int]:
            is_fresh = not why_stale(workspace, record)
            return wants_attention and bool(record.attention), record.id == preferred, is_fresh, record.n_tokens

        records = workspace.catalog.find(CaptureRecord, complete=True)
        suitable = [record for record in records if record.covers(model, saes)]
        return cls(workspace, max(suitable, key=merit)) if suitable else None

    @cached_property
    def model(self) -> ModelRecord:
        return self.workspace.catalog.get(ModelRecord, self.record.model_id)

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """The numbers of each two SAEs of which the first writes before the second reads."""
        numbered = combinations(enumerate(sae.site for sae in self.saes), 2)
        return [(i, j) for (i, up), (j, down) in numbered if up.feeds(down, self.model.has_parallel_blocks)]

    def attention_between(self, up: Site, down: Site) -> range:
        return up.attention_until(down, self.model.has_parallel_blocks)

    def registered(self, sae: Dictionary) -> SaeRecord:
        return self.workspace.catalog.get(SaeRecord, self.captured[sae].sae_id)

    def provenance(self, saes: Iterable[Dictionary]) -> Origin:
        origin = describe_assets(self.model, map(self.registered, in_order(saes)))
        origin.capture = self.record.model_dump(include={"id", "dataset_id", "dataset_fingerprint", "split"})
        return origin

    def statistic(self, sae: Dictionary, name: str) -> Array:
        """A column of the feature table."""
        column: Array = self.table(sae)[name].to_numpy()
        return column

    def frequencies(self, sae: Dictionary) -> Array:
        """Per feature, the share of counted tokens on which it fires."""
        return self.statistic(sae, "events") / self.record.n_counted_tokens

    def on_layer(self, layer: int) -> list[Dictionary]:
        if not (found := [sae for sae in self.saes if sae.site.layer == layer]):
            layers = [sae.site.layer for sae in self.saes]
            raise Refusal(f"Capture {self.record.id} has the layers {layers}, and no layer {layer}.")
        return found

    def resolve(self, ref: NodeRef) -> Node:
        layer, catalog = ref.layer or 0, self.workspace.catalog
        if ref.node:
            node, saes = resolve_node(catalog, ref.node), self.saes
        else:
            saes = [only_dictionary(self.on_layer(layer), layer)]
            cluster_id = ref.cluster_profile_id
            node = saved_cluster(catalog, cluster_id) if cluster_id else saes[0].feature(ref.feature_idx or 0)
        if not node.is_unit or node.sae not in saes:
            raise Refusal(
                f"{node.name} is not of SAE {' or '.join(sae.id for sae in saes)}, whose features capture "
                f"{self.record.id} has there. list_assets shows each cluster's SAE and layer."
            )
        ref.require_fit(node)
        if max(node.indices) >= (n_features := self.captured[node.sae].n_features):
            raise Refusal(f"Layer {node.layer} has features 0 to {n_features - 1}, and no feature {node.index}.")
        return node

    def top_tokens(self, unit: Node, n: int = SHOWN_TOKENS) -> list[str]:
        lists = [self.table(unit.sae)["top_tokens"][feature].as_py() for feature in unit.indices]
        return [token[:SHOWN_TOKEN_CHARACTERS] for token in interleaved(lists, n)]

    def habit(self, feature: Node) -> Json:
        """What it follows, and what precedes it. Captures before version 3 don't say."""
        table = self.table(feature.sae)
        return {name: table[name][feature.index].as_py() for name in HABITS if name in table.column_names}

    def context_of(self, unit: Node) -> Json:
        """The habit of a feature whose top tokens would mislead. Empty for any other unit."""
        habit = self.habit(unit) if unit.kind == "feature" else {}
        return habit if habit.get("follows") == "context" else {}

    def describe(self, unit: Node, label: str | None = None) -> NodeView:
        if unit.cluster_id and (cluster := self._cluster(unit.cluster_id)):
            label = label or cluster.definition["name"]
        seen = self.labels.shown(unit, label) | self.context_of(unit)
        return NodeView(**reference(unit), top_tokens=self.top_tokens(unit), **seen)

    def events(self, units: Iterable[Node]) -> dict[Node, tuple[Array, Array]]:
        """Where each unit fires, as ascending indices into the windows' tokens, and its values there."""
        found, wanted = {}, list(units)
        for sae, indices in features_by_dictionary(wanted).items():
            needed = np.isin(np.arange(self.captured[sae].n_features), indices)
            shards = self.store.events(self.captured[sae].stored_as, self.record.n_shards, ["feature", "value"], needed)
            parts = [(at, columns["feature"], columns["value"]) for at, columns in shards]
            tokens, features, values = (np.concatenate(column) for column in zip(*parts, strict=True))
            for unit in (unit for unit in wanted if unit.sae == sae):
                own = np.isin(features, unit.indices)
                distinct, firsts = np.unique(tokens[own], return_index=True)
                found[unit] = distinct, np.maximum.reduceat(values[own], firsts)
        return found
