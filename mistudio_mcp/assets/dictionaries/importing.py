"""Loading an SAE through sae-lens, and storing a copy of it in the home."""

import hashlib
from glob import escape
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from sae_lens import SAE
from sae_lens.loading.pretrained_sae_loaders import NAMED_PRETRAINED_SAE_LOADERS, sparsify_disk_loader
from safetensors import SafetensorError

from mistudio_mcp.assets.dictionaries.hooks import layer_of, require_width
from mistudio_mcp.assets.dictionaries.published import releases
from mistudio_mcp.assets.dictionaries.schemas import RegisteredSae, RegisterSae, SaeSummary
from mistudio_mcp.assets.dictionaries.sources import SPARSIFY_WEIGHTS, SaeSource, find_source, sae_files
from mistudio_mcp.assets.hub import download, hub_access
from mistudio_mcp.engine.sae import ARCHITECTURES, NORMALIZATIONS, SaeAdapter, without_loading_advice
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.evidence import describe_failure
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json, digest, recorded
from mistudio_mcp.store.files import require_disk_space, stamp
from mistudio_mcp.store.records import ModelRecord, SaeRecord, new_id

# Formats for which sae-lens has a hub loader only, by the name of their weights.
_HUB_LOADERS = {"params.npz": "gemma_2", "ae.pt": "dictionary_learning_1"}


def register(job: Job, arguments: RegisterSae) -> RegisteredSae:
    model = job.catalog.get(ModelRecord, arguments.model_id)
    source = find_source(job.workspace, arguments, model)
    job.progress(0.1, "Loading the SAE.")
    source_files = stamp(source.files)
    sae = _load(source)
    if arguments.hook_name:
        sae.cfg.metadata.hook_name = arguments.hook_name
    job.progress(0.7, "Storing the SAE.")
    record = stage(job, sae, model, recorded(arguments), source, arguments.centered)
    record.source_files = source_files

    job.seal()
    replaces = []
    for known in job.catalog.find(SaeRecord, model_id=model.id, source=source.source, sae_name=source.name):
        if known.id != record.id:
            replaces.append(known.id)
            job.catalog.put(known.model_copy(update={"replaced_by": record.id}))
    job.keep(record)
    return RegisteredSae(
        **SaeSummary.fields_of(record),
        replaces=replaces,
        next="start_circuit_capture, once there is a dataset and, for edges, an SAE on another layer.",
    )


def stage(
    job: Job, sae: Any, model: ModelRecord, arguments: Json, source: SaeSource | None, centered: bool | None
) -> SaeRecord:
    """Checks an SAE and writes its files for `job.keep`. One that is already known keeps its id."""
    _refuse_untested_kinds(sae)
    require_width(sae.cfg.d_in, model)
    metadata = sae.cfg.metadata
    if centered is None:
        # transformer-lens ignores center_writing_weights where the model uses RMSNorm.
        asked = (metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights")
        centered = bool(asked) and model.has_layer_norm
    behaviour: Json = {
        "layer": layer_of(metadata.hook_name, model),
        "architecture": sae.cfg.architecture(),
        "normalization": sae.cfg.normalize_activations,
        "centered": centered,
        "prepend_bos": metadata.prepend_bos is not False,
        "context_size": metadata.context_size,
    }
    record = SaeRecord(
        id=new_id("sae"),
        arguments=arguments,
        model_id=model.id,
        source=source.source if source else None,
        sae_name=source.name if source else None,
        source_files=[],
        files=[],
        fingerprint=_fingerprint(sae, behaviour),
        hook_name=metadata.hook_name,
        n_features=sae.cfg.d_sae,
        trained_on=metadata.model_name,
        neuronpedia_id=metadata.neuronpedia_id,
        **behaviour,
    )
    identity = record.model_dump(include={"model_id", "source", "sae_name", "fingerprint", *behaviour})
    for known in job.catalog.find(SaeRecord, **identity):
        record.id, record.created_at = known.id, known.created_at

    folder = job.staging(record.id)
    require_disk_space(folder, 12 * sae.W_dec.numel(), "Use a narrower SAE")
    record.files = stamp(sae.save_model(folder))
    adapter = SaeAdapter(sae, centered)
    np.save(folder / "decoder.npy", adapter.decoder.half().contiguous().cpu().numpy())
    np.save(folder / "encoder.npy", adapter.encoder().half().contiguous().cpu().numpy())
    return record


def _load(source: SaeSource) -> Any:
    try:
        with without_loading_advice():
            if source.files:
                return _load_folder(Path(source.source))
            if source.source in releases():
                with hub_access(source.source):
                    return SAE.from_pretrained(source.source, source.name)
            return _load_repository(source.source, source.name)
    except UnpicklingError as error:
        raise Refusal(
            f"The weights of {source.source} hold objects other than tensors, which are never loaded."
        ) from error
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise Refusal(f"sae-lens cannot load {source.source}: {describe_failure(error)}") from error


def _load_repository(repo: str, name: str | None) -> Any:
    inside = f"{escape(name)}/" if name else ""
    wanted = [inside + file for file in ("cfg.json", "sae*.safetensors", *_HUB_LOADERS)]
    parent_config = Path(inside or "-").parent.joinpath("config.json").as_posix()
    folder = download(repo, [*wanted, parent_config], []) / (name or "")
    for weights, loader in _HUB_LOADERS.items():
        if (folder / weights).exists():
            with hub_access(repo):
                return SAE.from_pretrained(repo, name, converter=NAMED_PRETRAINED_SAE_LOADERS[loader])
    if not (folder / "cfg.json").exists():
        raise Refusal(f"{repo} has no SAE at {name or 'its top level'}. Pass the SAE's folder as `sae_name`.")
    return _load_folder(folder)


def _load_folder(folder: Path) -> Any:
    is_sparsify = sae_files(folder)[1].name == SPARSIFY_WEIGHTS
    converter = {"converter": sparsify_disk_loader} if is_sparsify else {}
    return SAE.load_from_disk(folder, dtype="float32", **converter)


def _refuse_untested_kinds(sae: Any) -> None:
    architecture, normalization = sae.cfg.architecture(), sae.cfg.normalize_activations
    if architecture not in ARCHITECTURES:
        raise Refusal(f"The {architecture} architecture is not supported. Use {', '.join(ARCHITECTURES)}.")
    if normalization not in NORMALIZATIONS:
        raise Refusal(
            f"The SAE is marked {normalization}, so it needs statistics of its training data that it does "
            "not hold. Fold them into the weights with sae-lens and register the result."
        )
    if not all(torch.isfinite(weights).all() for weights in sae.state_dict().values()):
        raise Refusal("The SAE's weights hold NaN or infinity. Register another checkpoint.")


def _fingerprint(sae: Any, behaviour: Json) -> str:
    """Evidence hangs on this, so only what changes the activations of a given residual counts."""
    weights = {
        name: hashlib.sha256(tensor.contiguous().cpu().numpy()).hexdigest() for name, tensor in sae.state_dict().items()
    }
    options = [getattr(sae.cfg, key, None) for key in ("k", "rescale_acts_by_decoder_norm", "apply_b_dec_to_input")]
    sees_mean = behaviour["normalization"] == "constant_norm_rescale" or (
        behaviour["normalization"] == "none" and bool(sae.W_enc.sum(0).abs().max() > 1e-4 * sae.W_enc.abs().max())
    )
    kind = [behaviour[key] for key in ("layer", "architecture", "normalization")]
    return digest(weights, kind, options, behaviour["centered"] and sees_mean)
