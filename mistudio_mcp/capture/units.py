"""Units, the things that edges join, and what a capture knows about them."""

from dataclasses import dataclass
from functools import cache

import pyarrow as pa

from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Arguments, Index, Model
from mistudio_mcp.store.events import Array, EventStore
from mistudio_mcp.store.records import CaptureRecord, SaeRecord
from mistudio_mcp.store.workspace import Workspace

SHOWN_TOKENS = 4
SHOWN_TOKEN_CHARACTERS = 16


class UnitRef(Arguments):
    layer: Index
    """The block whose output the SAE reads."""
    feature_idx: Index
    """A feature of that layer's SAE."""


class UnitView(Model):
    layer: int
    """The block whose output the SAE reads."""
    feature_idx: int
    """The feature."""
    top_tokens: list[str]
    """The tokens that hold most of its activation."""


@dataclass(frozen=True)
class Unit:
    """Its value on a token is the maximum over its features."""

    layer: int
    features: tuple[int, ...]

    @property
    def name(self) -> int:
        return self.features[0]


class CaptureView:
    """Reads of one finished capture that need neither torch nor its events."""

    def __init__(self, workspace: Workspace, record: CaptureRecord) -> None:
        self.workspace = workspace
        self.record = record
        self.store = EventStore(workspace.folder(record))
        self.layers = [captured.layer for captured in record.layers]
        self._features = cache(self.store.features)

    def sae(self, layer: int) -> SaeRecord:
        return self.workspace.catalog.get(SaeRecord, self.record.at(layer).sae_id)

    def table(self, layer: int) -> pa.Table:
        return self._features(layer)

    def statistic(self, layer: int, name: str) -> Array:
        """A column of the feature table."""
        column: Array = self.table(layer)[name].to_numpy()
        return column

    def resolve(self, layer: int, name: int) -> Unit:
        if layer not in self.layers:
            raise Refusal(f"Capture {self.record.id} has the layers {self.layers}, and no layer {layer}.")
        n_features = self.record.at(layer).n_features
        if name >= n_features:
            raise Refusal(f"Layer {layer} has features 0 to {n_features - 1}, and no feature {name}.")
        return Unit(layer, (name,))

    def describe(self, unit: Unit) -> UnitView:
        tokens = self.table(unit.layer)["top_tokens"][unit.name].as_py()[:SHOWN_TOKENS]
        shown = [token[:SHOWN_TOKEN_CHARACTERS] for token in tokens]
        return UnitView(layer=unit.layer, feature_idx=unit.name, top_tokens=shown)
