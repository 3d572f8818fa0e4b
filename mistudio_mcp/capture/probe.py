"""A pass over a few random windows that fixes the thresholds, checks the SAEs and estimates the cost."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.assets.dictionaries.published import same_model_name
from mistudio_mcp.capture.feature_table import STRONGEST_EVENTS, TYPICAL_EVENTS
from mistudio_mcp.capture.plan import shards
from mistudio_mcp.capture.quality import with_quality
from mistudio_mcp.capture.recorder import Recorder
from mistudio_mcp.capture.request import CaptureRequest
from mistudio_mcp.capture.schemas import Estimate
from mistudio_mcp.engine.prompts import Prompts
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sae import SaeAdapter, gauge_norms, outlier_norm
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.schema import Array, Progress
from mistudio_mcp.store.events import Windows, stored_name
from mistudio_mcp.store.records import CapturedSae, SaeRecord

PROBE_TOKENS = 4096
MIN_PROBE_WINDOWS = 8
BYTES_PER_FILE = 1500
BYTES_PER_SELECTED = 5
BYTES_PER_FEATURE = 40


@dataclass(frozen=True)
class Pilot:
    layers: list[CapturedSae]
    """With the quality measured on the probe, and the events projected to the whole capture."""
    estimate: Estimate


def run_probe(request: CaptureRequest, runner: Runner, windows: Windows, progress: Progress) -> Pilot:
    order = np.random.default_rng([request.arguments.seed, 2]).permutation(len(windows))
    enough = int(np.searchsorted(np.cumsum(np.diff(windows.starts)[order]), PROBE_TOKENS)) + 1
    chosen = sorted(order[: max(enough, MIN_PROBE_WINDOWS)].tolist())
    saes = {record.dictionary: record for record in request.saes}
    residuals = _ordinary_residuals(runner, [windows.tokens(window) for window in chosen], [sae.site for sae in saes])
    norms = {sae.site: gauge_norms(sae.site, residuals) for sae in saes}
    counted = torch.stack([own <= outlier_norm(own) for own in norms.values()]).all(0)
    layers = [
        CapturedSae(
            **vars(sae.site),
            sae_id=sae.id,
            sae_fingerprint=sae.fingerprint,
            stored_as=stored_name(sae, list(saes)),
            n_features=record.n_features,
            threshold=request.arguments.epsilon
            * _median_activation(record, runner.saes[sae], residuals[sae.site][counted]),
            median_norm=float(norms[sae.site].median()),
            outlier_norm=outlier_norm(norms[sae.site]),
        )
        for sae, record in saes.items()
    ]
    progress(0.5)

    started = time.perf_counter()
    recorder = Recorder(runner, layers, request.attention, windows)
    shard = recorder.record(chosen, lambda fraction: progress(0.5 + fraction / 2))
    size = shard.encoded_bytes()
    seconds = time.perf_counter() - started

    growth = len(windows.token_ids) / len(shard.tokens["window"])
    layers = [with_quality(layer, shard.sums[layer.stored_as]) for layer in layers]
    for layer, sae in zip(layers, request.saes, strict=True):
        layer.events = round(layer.events * growth)
        explained, wanted = layer.variance_explained, request.arguments.least_explained(sae.site)
        if wanted and explained is not None and explained < wanted:
            mismatch = _likely_mismatch(
                request, sae, runner.saes[sae.dictionary], residuals[sae.dictionary.site][counted]
            )
            raise Refusal(
                f"SAE {sae.id} explains {explained:.0%} of the variance at layer {sae.layer}, under the "
                f"{wanted:.0%} required. {mismatch} To capture anyway, lower min_variance_explained."
            )
    n_files = (len(shards(windows)) + 1) * (len(layers) + 1) + 2 * len(layers)
    fixed = BYTES_PER_FILE * n_files + BYTES_PER_FEATURE * sum(layer.n_features for layer in layers)
    selected = (min(at.events, n * at.n_features) for at in layers for n in (STRONGEST_EVENTS, TYPICAL_EVENTS))
    fixed += BYTES_PER_SELECTED * sum(selected)
    estimate = Estimate(
        events=sum(layer.events for layer in layers),
        bytes=round(size * growth + 2 * len(windows.token_ids) + fixed),
        seconds=seconds * (growth + 2),
    )
    return Pilot(layers, estimate)


def _ordinary_residuals(runner: Runner, sequences: list[Array], sites: list[Site]) -> dict[Site, Tensor]:
    sites = list(dict.fromkeys([*sites, *(gauge for site in sites for gauge in site.gauges)]))
    batches = list(runner.scan(Prompts(sequences, max(site.layer for site in sites)), sites, runner.ordinary_rows))
    residuals = {site: torch.cat([batch[site] for batch in batches]) for site in sites}
    if not len(residuals[sites[0]]):
        raise Refusal("The dataset has only special or unknown tokens for this model. Register other text.")
    if not all(math.isfinite(float(rows.abs().max())) for rows in residuals.values()):
        raise Refusal('The model overflowed on this text. Register it with dtype="float32".')
    return residuals


def _median_activation(record: SaeRecord, sae: SaeAdapter, residuals: Tensor) -> float:
    values = torch.cat([sae.encode(rows).value for rows in residuals.split(1024)])
    if not len(values):
        raise Refusal(f"No feature of SAE {record.id} fires on this text. Check that it is for this model.")
    return float(values.median())


def _likely_mismatch(request: CaptureRequest, record: SaeRecord, sae: SaeAdapter, residuals: Tensor) -> str:
    def squared_error(centered: bool) -> float:
        return float(SaeAdapter(sae.sae, centered, sae.mlp_input).error(residuals[:1024]).square().sum())

    if squared_error(not sae.centered) < 0.7 * squared_error(sae.centered):
        return f"Its centring looks wrong: call register_sae with centered={str(not sae.centered).lower()}."
    if record.trained_on and not same_model_name(record.trained_on, request.model.source):
        return f"It says that it was trained on {record.trained_on}, and the model is {request.model.source}."
    return f"Either this text is unlike its training text, or it is not for {record.hook_name} of this checkpoint."
