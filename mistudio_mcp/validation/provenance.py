"""What a manifest says about its model and SAEs, and finding them again from that."""

from collections.abc import Sequence
from importlib.metadata import version

from mistudio_mcp import __version__
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json, call
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.records import ModelRecord, SaeRecord

_LIBRARIES = ("torch", "transformers", "transformer-lens", "sae-lens", "numpy")


def environment(device: object) -> Json:
    versions = {"mistudio-mcp": __version__, **{name: version(name) for name in _LIBRARIES}}
    return {"device": str(device), "versions": versions}


def describe_assets(model: ModelRecord, saes: Sequence[SaeRecord]) -> Json:
    return {
        "model": model.model_dump(include={"id", "source", "revision", "dtype", "fingerprint"}),
        "saes": [
            sae.model_dump(include={"id", "layer", "hook_name", "source", "sae_name", "fingerprint"}) for sae in saes
        ],
    }


def fingerprints(provenance: Json) -> list[str]:
    return [asset["fingerprint"] for asset in [provenance["model"], *provenance["saes"]]]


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
        saes.append(found[0])
    return models[0], saes
