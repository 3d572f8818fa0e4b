"""Arguments and results of list_assets and delete_asset."""

from typing import Literal

from mistudio_mcp.schema import Arguments, Id, Json, Name, Page, Paging, Result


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
