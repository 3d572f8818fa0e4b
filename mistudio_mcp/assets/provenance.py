"""What a manifest says about its model and SAEs, finding them again from that, and storing the manifest."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING

from pydantic import BaseModel

from mistudio_mcp import __version__
from mistudio_mcp.assets.dictionaries.registered import load_sae
from mistudio_mcp.assets.models.registration import load_model
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json, Model, Number, abridged, call, recorded
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.manifests import write_manifest
from mistudio_mcp.store.records import METHODS_REVISION, ManifestRecord, ModelRecord, SaeRecord

if TYPE_CHECKING:
    from mistudio_mcp.engine.runner import Runner
    from mistudio_mcp.engine.sae import SaeAdapter

_LIBRARIES = ("torch", "transformers", "transformer-lens", "sae-lens", "numpy")
_SAE_FIELDS = {"id", "layer", "hook_name", "source", "sae_name", "fingerprint", "centered"}


class Delta(Model):
    name: str
    """What was compared. An edge reads layer:feature -> layer:feature."""
    original: Number
    """The recorded figure: an effect size, a ratio, a dial, or a share of the clean value."""
    reproduced: Number
    """The new one."""
    delta: Number
    """The largest absolute difference among the figures compared, nulls and controls included."""
    same_verdict: bool
    """Whether the new figures lead to the recorded verdict."""


def describe_assets(model: ModelRecord, saes: Sequence[SaeRecord]) -> Json:
    return {
        "model": model.model_dump(include={"id", "source", "revision", "dtype", "fingerprint"}),
        "saes": [sae.model_dump(include=_SAE_FIELDS) for sae in saes],
    }


def find_assets(catalog: Catalog, provenance: Json) -> tuple[ModelRecord, list[SaeRecord]]:
    wanted = provenance["model"]
    models = catalog.find(ModelRecord, fingerprint=wanted["fingerprint"], dtype=wanted["dtype"])
    if not models:
        arguments = {name: wanted[name] for name in ("source", "revision", "dtype") if wanted[name]}
        raise Refusal(f"The manifest's model is not registered. Call {call('register_model', **arguments)}.")
    saes = []
    for sae in provenance["saes"]:
        found = catalog.find(SaeRecord, fingerprint=sae["fingerprint"])
        if not found:
            origin = " ".join(filter(None, [sae["source"], sae["sae_name"]])) or "train_sae"
            raise Refusal(
                f"The manifest's SAE for layer {sae['layer']} (fingerprint {sae['fingerprint']}, from {origin}) "
                "is not registered. Register the same weights again."
            )
        saes.append(next((record for record in found if record.id == sae["id"]), found[0]))
    return models[0], saes


def load_assets(job: Job, provenance: Json) -> tuple["Runner", dict[int, "SaeAdapter"]]:
    from mistudio_mcp.engine.runner import Runner

    model, saes = find_assets(job.catalog, provenance)
    return Runner(load_model(job, model)), {sae.layer: load_sae(job, sae) for sae in saes}


def keep_manifest(
    job: Job,
    manifest_id: str,
    kind: str,
    arguments: BaseModel,
    provenance: Json,
    sections: Json,
    summary: Json,
    discovery_run_id: str | None = None,
    circuit_id: str | None = None,
) -> None:
    """Seals the job. `summary` is what lists show."""
    versions = {"mistudio-mcp": __version__, **{name: version(name) for name in _LIBRARIES}}
    provenance = provenance | {
        "device": str(job.device.device),
        "versions": versions,
        "methods_revision": METHODS_REVISION,
    }
    payload = {"config": arguments.model_dump(mode="json"), "provenance": provenance, **sections}
    record = ManifestRecord(
        id=manifest_id,
        arguments=abridged(recorded(arguments)),
        manifest_kind=kind,
        sha256=write_manifest(job.staging(manifest_id), manifest_id, kind, payload),
        fingerprints=[asset["fingerprint"] for asset in [provenance["model"], *provenance["saes"]]],
        discovery_run_id=discovery_run_id,
        circuit_id=circuit_id,
        summary=summary,
    )
    job.keep(record)
