"""Finding the SAE that a source names, and checking what can be checked without loading it."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mistudio_mcp.assets.dictionaries.hooks import layer_of, require_width
from mistudio_mcp.assets.dictionaries.published import as_release, releases
from mistudio_mcp.assets.dictionaries.schemas import RegisterSae
from mistudio_mcp.errors import Refusal
from mistudio_mcp.store.records import ModelRecord
from mistudio_mcp.store.workspace import Workspace

CONFIG_FILE = "cfg.json"
SAE_LENS_WEIGHTS = "sae_weights.safetensors"
SPARSIFY_WEIGHTS = "sae.safetensors"


@dataclass(frozen=True)
class SaeSource:
    source: str
    """A release, a hub repository or the SAE's own folder."""
    name: str | None
    files: list[Path]
    """Empty unless the source is a folder."""


def find_source(workspace: Workspace, arguments: RegisterSae, model: ModelRecord) -> SaeSource:
    source, name = arguments.source, arguments.sae_name
    if folder := workspace.locate(source):
        folder = workspace.confine(folder / (name or ""))
        files = sae_files(folder)
        for path in files:
            workspace.confine(path)
        if files[1].name == SPARSIFY_WEIGHTS and (training := folder.parent / "config.json").exists():
            workspace.confine(training)  # sae-lens reads it too.
        _check_configuration(files[0], model, arguments.hook_name)
        return SaeSource(str(folder), None, files)
    if release := as_release(source, name):
        return SaeSource(*release, files=[])
    if source in releases():
        examples = ", ".join(sae["id"] for sae in releases()[source]["saes"][:4])
        raise Refusal(
            f"Release {source} needs a `sae_name` that it has, such as {examples}. "
            'list_assets(kind="published_sae") lists them.'
        )
    if "/" not in source:
        raise Refusal(
            f"{source!r} is not a SAELens release, a hub repository (owner/name) or a readable folder. "
            'list_assets(kind="published_sae") lists the releases for a model.'
        )
    if name and (PurePosixPath(name).is_absolute() or ".." in name):
        raise Refusal("`sae_name` must be a folder inside the repository.")
    return SaeSource(source, name, [])


def sae_files(folder: Path) -> list[Path]:
    """The configuration and the weights."""
    for weights in (SAE_LENS_WEIGHTS, SPARSIFY_WEIGHTS):
        if (folder / CONFIG_FILE).is_file() and (folder / weights).is_file():
            return [folder / CONFIG_FILE, folder / weights]
    inside = sorted(path.parent.name for path in folder.glob(f"[!.]*/{CONFIG_FILE}"))[:20]
    advice = f" Pass one of its subfolders as `sae_name`: {', '.join(inside)}." if inside else ""
    raise Refusal(
        f"{folder} holds no SAE: it needs {CONFIG_FILE} with {SAE_LENS_WEIGHTS} (SAELens) or "
        f"{SPARSIFY_WEIGHTS} (sparsify).{advice}"
    )


def _check_configuration(path: Path, model: ModelRecord, hook_name: str | None) -> None:
    try:
        config = json.loads(path.read_bytes())
        d_in = int(config["d_in"])
        hook_name = hook_name or (config.get("metadata") or config).get("hook_name")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refusal(f"{path} is not an SAE configuration: it must be a JSON object with `d_in`.") from error
    require_width(d_in, model)
    if hook_name:
        layer_of(hook_name, model)
