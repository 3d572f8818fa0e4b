"""Registered SAEs: whether they are current, and loading them."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from mistudio_mcp.assets.dictionaries.schemas import RegisterSae
from mistudio_mcp.assets.dictionaries.sources import find_source
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.job import Admission, Job
from mistudio_mcp.schema import Array
from mistudio_mcp.store.files import changed_file, signature
from mistudio_mcp.store.records import ModelRecord, SaeRecord
from mistudio_mcp.store.workspace import Workspace

if TYPE_CHECKING:
    from mistudio_mcp.engine.sae import SaeAdapter


def admit(workspace: Workspace, arguments: RegisterSae) -> Admission:
    model = workspace.catalog.get(ModelRecord, arguments.model_id)
    source = find_source(workspace, arguments, model)
    return Admission(
        [model.id],
        [source.source, [signature(path) for path in source.files(source.outlines)]],
        lambda task: not any(why_outdated(workspace, workspace.catalog.get(SaeRecord, own)) for own in task.outputs),
    )


def why_outdated(workspace: Workspace, sae: SaeRecord) -> str | None:
    if sae.replaced_by:
        return f"SAE {sae.id} was registered again with other contents, as {sae.replaced_by}"
    if name := changed_file(workspace.folder(sae), sae.files):
        return f"the file {name} of SAE {sae.id} has changed"
    # A source that was moved away has not changed: the home has its own copy.
    source = Path(sae.source or "")
    if name := changed_file(source, (file for file in sae.source_files if (source / file.name).exists())):
        return f"the file {source / name} of SAE {sae.id} has changed"
    return None


def load_sae(job: Job, sae: SaeRecord) -> "SaeAdapter":
    folder = job.workspace.folder(sae)
    if name := changed_file(folder, sae.files):
        raise Refusal(
            f"{folder / name} is missing or has changed since SAE {sae.id} was stored. "
            "Restore it, or register or train the SAE again."
        )
    return job.device.sae(sae.fingerprint, folder, sae.centered, sae.mlp_input)


def directions(workspace: Workspace, sae: SaeRecord, side: Literal["encoder", "decoder"]) -> Array:
    """One row a feature, memory-mapped, in half precision: for estimates that need no torch. A decoder's rows
    are as they reach the residual stream."""
    rows: Array = np.load(workspace.folder(sae) / f"{side}.npy", mmap_mode="r")
    return rows
