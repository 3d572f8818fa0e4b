"""The copy of a dictionary that the home keeps, and its record."""

import hashlib
from typing import Any

import numpy as np
import torch

from mistudio_mcp.assets.dictionaries.placing import Placement, Placer
from mistudio_mcp.assets.dictionaries.weights import require_tested
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json, digest
from mistudio_mcp.store.files import require_disk_space, stamp
from mistudio_mcp.store.records import SaeRecord, new_id


def stage(
    job: Job,
    sae: Any,
    placer: Placer,
    placement: Placement,
    arguments: Json,
    source: str | None = None,
    sae_name: str | None = None,
    sae_id: str | None = None,
) -> SaeRecord:
    """Checks a dictionary and writes its files for `job.keep`. One that is already known keeps its id."""
    require_tested(sae.cfg.to_dict())
    if not all(torch.isfinite(weights).all() for weights in sae.state_dict().values()):
        raise Refusal("The SAE's weights hold NaN or infinity. Register another checkpoint.")
    metadata, site = sae.cfg.metadata, placement.site
    behaviour: Json = {
        **vars(site),
        "architecture": sae.cfg.architecture(),
        "normalization": sae.cfg.normalize_activations,
        "centered": placement.centered,
        "prepend_bos": metadata.prepend_bos is not False,
        "context_size": metadata.context_size,
    }
    record = SaeRecord(
        id=sae_id or new_id("sae"),
        arguments=arguments,
        model_id=placer.record.id,
        source=source,
        sae_name=sae_name,
        source_files=[],
        files=[],
        fingerprint=fingerprint_of(sae, placement),
        hook_name=metadata.hook_name,
        n_features=sae.cfg.d_sae,
        trained_on=metadata.model_name,
        neuronpedia_id=metadata.neuronpedia_id,
        **behaviour,
    )
    identity = record.model_dump(include={"model_id", "source", "sae_name", "fingerprint", *behaviour})
    for known in job.catalog.find(SaeRecord, **{key: identity[key] for key in identity.keys() - vars(site)}):
        record.id, record.created_at = known.id, known.created_at

    folder = job.staging(record.id)
    require_disk_space(folder, 12 * sae.W_dec.numel(), "Use a narrower SAE")
    record.files = stamp(sae.save_model(folder))
    adapter = SaeAdapter(sae, placement.centered, site.mlp_input)
    decoder = adapter.decoder
    if site.point in ("z", "raw_z", "raw_mlp_out"):
        model = placer.model
        with torch.no_grad():
            parts = (model.in_stream(site, adapter.as_change(rows.to(model.device))) for rows in decoder.split(4096))
            decoder = torch.cat([rows.cpu() for rows in parts])
    np.save(folder / "decoder.npy", decoder.half().contiguous().cpu().numpy())
    np.save(folder / "encoder.npy", adapter.encoder().half().contiguous().cpu().numpy())
    return record


def fingerprint_of(sae: Any, placement: Placement) -> str:
    """Evidence hangs on this, so only what changes the activations of a given pass counts."""
    weights = {
        name: hashlib.sha256(tensor.contiguous().cpu().numpy()).hexdigest() for name, tensor in sae.state_dict().items()
    }
    options = [getattr(sae.cfg, key, None) for key in ("k", "rescale_acts_by_decoder_norm", "apply_b_dec_to_input")]
    site, normalization = placement.site, sae.cfg.normalize_activations
    sees_mean = normalization == "constant_norm_rescale" or (
        normalization == "none" and bool(sae.W_enc.sum(0).abs().max() > 1e-4 * sae.W_enc.abs().max())
    )
    within_block = [] if site.point == "resid_post" else [site.point, site.mlp_input]
    kind = [site.layer, sae.cfg.architecture(), normalization, *within_block]
    return digest(weights, kind, options, placement.centered and sees_mean)
