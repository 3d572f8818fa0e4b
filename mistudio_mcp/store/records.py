"""What the catalog knows about each thing. These are stored formats: change them by migration."""

import secrets
from datetime import UTC, datetime
from typing import ClassVar

from pydantic import Field

from mistudio_mcp.schema import Json, Model
from mistudio_mcp.store.files import Stamp


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(5)}"


class Record(Model):
    kind: ClassVar[str]
    lookup: ClassVar[str]
    """The call that lists records of this kind."""

    id: str
    created_at: str = Field(default_factory=now)
    arguments: Json

    def needs(self) -> list[str]:
        """Ids of the records that may not be deleted before this one."""
        return []


class ModelRecord(Record):
    kind = "model"
    lookup = 'list_assets(kind="model")'

    source: str
    revision: str | None
    """The hub commit; None for a folder."""
    weights_folder: str
    files: list[Stamp]
    fingerprint: str
    dtype: str
    architecture: str
    n_layers: int
    n_heads: int
    d_model: int
    context_size: int
    has_layer_norm: bool
    blocks_path: str
    """Where transformers keeps the blocks, such as `model.layers`."""


class SaeRecord(Record):
    kind = "sae"
    lookup = 'list_assets(kind="sae")'

    model_id: str
    source: str | None
    """A release, repository or folder; None for an SAE that was trained here."""
    sae_name: str | None
    source_files: list[Stamp]
    """Empty unless the source is a folder."""
    files: list[Stamp]
    """Of the copy in the home, which is the one that is loaded."""
    fingerprint: str
    replaced_by: str | None = None
    layer: int
    hook_name: str
    n_features: int
    architecture: str
    normalization: str
    centered: bool
    prepend_bos: bool
    context_size: int | None
    trained_on: str | None
    neuronpedia_id: str | None

    def needs(self) -> list[str]:
        return [self.model_id]


class DatasetRecord(Record):
    kind = "dataset"
    lookup = 'list_assets(kind="dataset")'

    source: str | None
    fingerprint: str
    n_documents: int
    n_skipped: int
    preview: list[str]
    notes: list[str]


class CapturedLayer(Model):
    layer: int
    sae_id: str
    sae_fingerprint: str
    n_features: int
    threshold: float
    outlier_norm: float
    events: int = 0
    l0: float | None = None
    variance_explained: float | None = None
    mean_scale: float = 1.0
    """The mean over tokens of the factor by which the SAE undoes its normalisation."""


class CaptureRecord(Record):
    kind = "capture"
    lookup = "list_circuit_captures()"

    format_version: int
    plan_key: str
    """Equal for calls that would write the same store."""
    task_id: str
    complete: bool = False
    model_id: str
    model_fingerprint: str
    dataset_id: str
    dataset_fingerprint: str
    layers: list[CapturedLayer]
    attention: Json | None
    split: Json
    window_tokens: int
    n_shards: int
    n_documents: int
    n_windows: int
    n_duplicate_windows: int
    n_tokens: int
    n_tokens_cut: int
    n_special_tokens: int = 0
    n_outlier_tokens: int = 0
    bytes: int = 0

    def needs(self) -> list[str]:
        return [self.model_id, self.dataset_id, *(layer.sae_id for layer in self.layers)]

    def at(self, layer: int) -> CapturedLayer:
        return next(captured for captured in self.layers if captured.layer == layer)


class DiscoveryRecord(Record):
    kind = "run"
    lookup = "get_discovery_results()"

    format_version: int
    capture_run_id: str
    n_candidates: int
    report: Json
    last_attribution_task: str | None = None

    def needs(self) -> list[str]:
        return [self.capture_run_id]


class ManifestRecord(Record):
    """A manifest needs nothing: it stands alone, and finds its model and SAEs by fingerprint."""

    kind = "manifest"
    lookup = "list_validation_manifests()"

    manifest_kind: str
    sha256: str
    fingerprints: list[str]
    discovery_run_id: str | None
    circuit_id: str | None = None
    summary: Json
