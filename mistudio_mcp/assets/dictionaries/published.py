"""SAELens's directory of published SAEs, read without importing sae-lens and with it torch."""

import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import yaml

from mistudio_mcp.schema import Json
from mistudio_mcp.store.records import ModelRecord

_NOT_RESIDUAL = re.compile(r"mlp|att|transcoder|clt|hook_z|resid_mid|embed|blocks\.0\.hook_resid_pre")
_HUB_NAMES = {"gpt2-small": "gpt2", "mistral-7b": "mistral-7b-v0.1"}


@cache
def releases() -> dict[str, Json]:
    text = Path(str(distribution("sae-lens").locate_file("sae_lens/pretrained_saes.yaml"))).read_bytes()
    directory: dict[str, Json] = yaml.load(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return directory


def same_model_name(first: str, second: str) -> bool:
    names = (re.split(r"[/\\]", name)[-1].lower() for name in (first, second))
    return len({_HUB_NAMES.get(name, name) for name in names}) == 1


def published_saes(model: ModelRecord) -> list[Json]:
    """Those whose names don't show them to be of a kind that is refused."""
    return [
        {"kind": "published_sae", "source": name, "sae_name": sae["id"], "l0": sae.get("l0")}
        for name, release in releases().items()
        if same_model_name(release["model"], model.source)
        for sae in release["saes"]
        if not _NOT_RESIDUAL.search(f"{name} {sae['id']}")
    ]


def as_release(source: str, sae_name: str | None) -> tuple[str, str] | None:
    """The release and id of an SAE that is named by either, or by its repository and path.

    A repository's own files can lack what the directory knows, such as centring or a scale factor.
    """
    for name, release in releases().items():
        if source in (name, release["repo_id"]):
            for sae in release["saes"]:
                if sae_name in (sae["id"], str(sae["path"])) or (not sae_name and len(release["saes"]) == 1):
                    return name, sae["id"]
    return None
