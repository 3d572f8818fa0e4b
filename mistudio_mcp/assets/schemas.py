"""Arguments and results of the asset tools."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from mistudio_mcp.schema import Arguments, Id, Index, Json, Model, Name, Number, Page, Paging, Result, Seed
from mistudio_mcp.store.records import SaeRecord

MAX_DOCUMENTS = 1_000_000

SplitOn = Literal["auto", "line", "paragraph", "file"]


class RegisterModel(Arguments):
    source: Name
    """A Hugging Face id, such as EleutherAI/pythia-70m-deduped, or a folder in that format."""
    revision: Name | None = None
    """A hub branch, tag or commit. Default: main."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto: bfloat16 on CUDA for a model saved that way, else float32. SAE arithmetic is always float32."""


class RegisteredModel(Result):
    model_id: str
    """Pass this to the other tools."""
    n_layers: int
    """Blocks. Layer L is the output of block L, from 0."""
    d_model: int
    """The width of the residual stream."""
    n_heads: int
    """In each block."""
    dtype: str
    """Of the weights, as loaded."""
    revision: str | None
    """The hub commit; null for a folder."""


class RegisterSae(Arguments):
    model_id: Id
    """From register_model."""
    source: Name
    """A SAELens release (see list_assets kind="published_sae"), a hub repository, or a folder."""
    sae_name: Name | None = None
    """Which SAE of the release, or which subfolder."""
    hook_name: Name | None = None
    """Such as blocks.3.hook_resid_post. Only needed when the SAE's configuration names no hook."""
    centered: bool | None = None
    """Whether it was trained on residuals minus their mean. Default: as its configuration says."""


class SaeSummary(Model):
    sae_id: str
    """Pass this to start_circuit_capture."""
    layer: int
    """The block whose output it reads."""
    hook_name: str
    """The site as the SAE names it."""
    n_features: int
    """The size of its dictionary."""
    architecture: str
    """standard, gated, jumprelu or topk."""

    @staticmethod
    def fields_of(sae: SaeRecord) -> Json:
        return {"sae_id": sae.id, **sae.model_dump(include=set(SaeSummary.model_fields))}


class RegisteredSae(Result, SaeSummary):
    replaces: list[str]
    """Earlier SAEs from the same source with other weights. Their captures are now stale."""


class TrainSae(Arguments):
    model_id: Id
    """From register_model."""
    dataset_id: Id
    """From register_dataset. A tenth of its documents is kept back to measure the SAEs."""
    layers: list[Index] = Field(min_length=1, max_length=32)
    """One TopK SAE is trained on the output of each of these blocks."""
    n_features: int | None = Field(default=None, ge=2, le=262_144)
    """Default: 4 times d_model."""
    k: int = Field(default=24, ge=1, le=1024)
    """Active features per token."""
    max_tokens: int = Field(default=1_000_000, ge=500, le=200_000_000)
    """The most tokens of text to train on."""
    steps: int | None = Field(default=None, ge=10, le=1_000_000)
    """Optimiser steps of 512 tokens. Default: 4 passes over a small corpus, 1 over a large one."""
    seed: Seed = 0
    """For the choice of text, the initial weights and the batches."""


class TrainedSae(SaeSummary):
    variance_explained: Number
    """On unseen documents."""
    l0: Number
    """Mean active features per token, on unseen documents."""
    dead_fraction: Number
    """The share of features that never fired on the unseen documents."""


class TrainedSaes(Result):
    saes: list[TrainedSae]
    """One a layer."""
    n_training_tokens: int
    """Tokens of text trained on."""
    n_unseen_tokens: int
    """Tokens on which the figures were measured."""


class RegisterDataset(Arguments):
    source: Name | None = None
    """A txt, md, jsonl, json, csv, tsv or parquet file, a folder of them, or a hub dataset (owner/name)."""
    texts: Annotated[list[str], Field(max_length=100_000)] | None = None
    """The documents themselves, in place of `source`."""
    text_column: Name | None = None
    """The column or key with the text. Default: the one called text, content or similar."""
    split: Name | None = None
    """A hub dataset's split. Default: train."""
    config: Name | None = None
    """A hub dataset's configuration, if it has several."""
    split_on: SplitOn = "auto"
    """What a document is in txt and md files. auto: paragraphs if lines are wrapped, else lines."""
    max_documents: int = Field(default=100_000, ge=1, le=MAX_DOCUMENTS)
    """A hub dataset is read this far. A file with more is refused."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.source is None) == (self.texts is None):
            raise ValueError("give exactly one of `source` and `texts`")
        return self


class RegisteredDataset(Result):
    dataset_id: str
    """Pass this to start_circuit_capture or train_sae."""
    n_documents: int
    """Documents kept."""
    n_skipped: int
    """Rows that held no text."""
    preview: list[str]
    """The beginnings of the first documents."""
    notes: list[str]
    """How the source was read, and anything left out."""


class UpdateLabel(Arguments):
    sae_id: Id
    """The SAE that has the feature."""
    feature_idx: Index
    """The feature."""
    label: str = Field(max_length=200)
    """What you take it to mean. Empty removes the label."""


class ClusterMember(Arguments):
    feature_idx: Index
    """A feature of the SAE."""
    strength: float | None = Field(default=None, ge=-300, le=300)
    """For steering. Default: 0.15 of its maximum in a capture."""
    sign: Literal[1, -1] | None = None
    """-1 subtracts it when steering."""
    label: str | None = Field(default=None, max_length=200)
    """Default: the feature's own label."""


class SaveCluster(Arguments):
    name: str = Field(min_length=1, max_length=120)
    """What the features have in common."""
    sae_id: Id
    """The SAE that has them."""
    members: list[ClusterMember] = Field(min_length=1, max_length=20)
    """The cluster fires wherever any of them does."""
    narrative: str | None = Field(default=None, max_length=10_000)
    """Your notes."""


class SavedCluster(Result):
    cluster_profile_id: str
    """With `layer`, this is a unit."""
    layer: int
    """The SAE's layer."""
    members: list[Json]
    """Each feature with its strength and top tokens. Check that they belong together."""


class ListAssets(Paging):
    kind: Literal["model", "sae", "dataset", "cluster", "behavior", "published_sae"] | None = None
    """Default: all that is registered. published_sae lists what SAELens has for `model_id`."""
    model_id: Id | None = None
    """Only this model and its SAEs."""
    query: Name | None = None
    """Only assets that contain this text, such as a release's name."""


class Assets(Page):
    assets: list[Json]
    """Newest first. Each has its `kind`; registered ones have `id`, `created_at` and `arguments`."""
    device: str
    """Where jobs run. `auto` until the first job has chosen."""


class DeleteAsset(Arguments):
    id: Id
    """Of a model, SAE, dataset, cluster, behaviour, capture or discovery run."""


class Deleted(Result):
    deleted: str
    """The id."""
    note: str | None = None
    """What the deletion means for stored evidence."""
