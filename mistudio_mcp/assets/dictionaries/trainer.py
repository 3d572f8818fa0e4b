"""Training TopK SAEs and transcoders.

1. Tokenise shuffled documents into windows, and keep a tenth of the documents back.
2. Run the model once, and write each site's activations to scratch files.
3. Train each on random rows, leaving out special and outlier tokens as captures do.
4. Measure each on the documents kept back.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from mistudio_mcp.assets.corpora.datasets import read_documents
from mistudio_mcp.assets.dictionaries.hooks import hook_of
from mistudio_mcp.assets.dictionaries.placing import Placement, Placer
from mistudio_mcp.assets.dictionaries.schemas import SaeSummary, TrainedSae, TrainedSaes, TrainSae
from mistudio_mcp.assets.dictionaries.storing import stage
from mistudio_mcp.assets.dictionaries.topk import Pair, fit
from mistudio_mcp.assets.dictionaries.training import BATCH_TOKENS, default_steps, sites_of, width
from mistudio_mcp.assets.dictionaries.weights import assemble
from mistudio_mcp.engine.devices import require_memory
from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.prompts import Prompts
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sae import SaeAdapter, gauge_norms, outlier_norm
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Array, Progress, call, recorded
from mistudio_mcp.store.files import require_disk_space
from mistudio_mcp.store.records import DatasetRecord, ModelRecord

CONTEXT_TOKENS = 128
MAX_UNSEEN_TOKENS = 50_000
MIN_TOKENS = 200
SAMPLE_TOKENS = 8192


class ScratchRows:
    """One site's activations in a scratch file, one row a token, and the norms that show outliers."""

    def __init__(self, path: Path, width: int) -> None:
        self.rows = np.memmap(path, np.float32, "r").reshape(-1, width)
        self.norms = np.fromfile(path.with_suffix(".norms"), np.float32)

    def below(self, norm: float) -> Array:
        return np.flatnonzero(self.norms <= norm)


def train(job: Job, arguments: TrainSae) -> TrainedSaes:
    record = job.catalog.get(ModelRecord, arguments.model_id)
    job.progress(0.01, "Loading the model.")
    placer, sites = Placer(job, record), sites_of(arguments)
    model, n_features = placer.model, width(arguments, record)
    needed = 4 * n_features * (12 * model.d_model + 2 * BATCH_TOKENS)
    require_memory(model.device, needed, "Training", "Lower n_features.")
    context = min(CONTEXT_TOKENS, model.context_size)
    seen_text, unseen_text = _split_text(job, model, arguments, context)
    n_tokens = sum(map(len, [*seen_text, *unseen_text]))
    require_disk_space(job.scratch, 4 * n_tokens * sum(map(model.width_at, sites)), "Lower max_tokens")
    seen = _record(model, seen_text, sites, job.scratch / "seen", job.phase(0.03, 0.35, "Running the model."))
    unseen = _record(model, unseen_text, sites, job.scratch / "unseen", job.phase(0.35, 0.4, "Running the model."))

    staged, results = [], []
    for number, site in enumerate(sites):
        start, end = (0.4 + 0.58 * done / len(sites) for done in (number, number + 1))
        limit = outlier_norm(torch.from_numpy(seen[site].norms))
        progress = job.phase(start, end, f"Training layer {site.layer}.")
        tensors = _fit(seen[site], limit, n_features, arguments, model, progress)
        metadata = {
            "model_name": record.source,
            "hook_name": hook_of(site),
            **({"hook_name_out": hook_of(Site(site.layer, site.point))} if site.mlp_input else {}),
            "context_size": context,
            "prepend_bos": bool(model.prefix(prepend_bos=True)),
        }
        sae = assemble({name: own.cpu() for name, own in tensors.items()}, metadata, bool(site.mlp_input), arguments.k)
        staged.append(stage(job, sae, placer, Placement(site, centered=False), recorded(arguments)))
        quality = _measure(SaeAdapter(sae.to(model.device), False, site.mlp_input), unseen[site], limit)
        results.append(TrainedSae(**SaeSummary.fields_of(staged[-1]), **quality))

    for sae_record in staged:
        job.keep(sae_record)
    layers_argument = [{"sae_id": sae.sae_id} for sae in results]
    return TrainedSaes(
        saes=results,
        n_training_tokens=len(seen[sites[0]].rows),
        n_unseen_tokens=len(unseen[sites[0]].rows),
        next=call("start_circuit_capture", dataset_id=arguments.dataset_id, layers=layers_argument),
    )


def _split_text(job: Job, model: LanguageModel, arguments: TrainSae, context: int) -> tuple[list[Array], list[Array]]:
    dataset = job.catalog.get(DatasetRecord, arguments.dataset_id)
    order = np.random.default_rng(arguments.seed).permutation(dataset.n_documents).tolist()
    prefix = model.prefix(prepend_bos=True)
    body = context - len(prefix)
    known: set[bytes] = set()

    def windows(documents: list[int], budget: int) -> Iterator[Array]:
        for _, texts in read_documents(job.workspace, dataset, documents):
            job.progress(0.02, "Tokenising.")
            for ids in model.tokenize(texts):
                for start in range(0, len(ids), body):
                    window = np.array([*prefix, *ids[start : start + min(body, budget)]], np.int32)
                    if window.tobytes() not in known:  # A repeated passage would not be unseen.
                        known.add(window.tobytes())
                        budget -= len(window) - len(prefix)
                        yield window
                    if budget <= 0:
                        return

    kept_back = max(1, len(order) // 10)
    unseen = list(windows(order[:kept_back], min(MAX_UNSEEN_TOKENS, arguments.max_tokens // 4)))
    seen = list(windows(order[kept_back:], arguments.max_tokens))
    if sum(map(len, seen)) < MIN_TOKENS or sum(map(len, unseen)) < 10:
        raise Refusal(
            f"The dataset has only {sum(map(len, [*seen, *unseen]))} tokens of distinct text, too few to "
            "train an SAE. Register a larger one; 100,000 tokens give a rough SAE."
        )
    return seen, unseen


def _record(
    model: LanguageModel, windows: list[Array], sites: list[Site], folder: Path, progress: Progress
) -> dict[Site, ScratchRows]:
    folder.mkdir()
    runner, done = Runner(model), 0
    watched = list(dict.fromkeys([*sites, *(gauge for site in sites for gauge in site.gauges)]))
    prompts = Prompts(windows, sites[-1].layer)
    for batch, values in runner.scan(prompts, watched, lambda *both: (both[0], runner.ordinary_rows(*both))):
        for site in sites:
            for suffix, rows in (("", values[site]), (".norms", gauge_norms(site, values))):
                with (folder / f"{site.layer}{suffix}").open("ab") as file:
                    rows.float().cpu().numpy().tofile(file)
        done += len(batch.indices)
        progress(done / len(windows))
    if not (folder / str(sites[0].layer)).stat().st_size:
        raise Refusal("The dataset has only special or unknown tokens for this model. Register other text.")
    return {site: ScratchRows(folder / str(site.layer), model.width_at(site)) for site in sites}


def _fit(
    data: ScratchRows, limit: float, n_features: int, arguments: TrainSae, model: LanguageModel, report: Progress
) -> dict[str, torch.Tensor]:
    usable = data.below(limit)
    rng = np.random.default_rng([arguments.seed, 1])

    def pair(tokens: Array) -> Pair:
        rows = torch.from_numpy(data.rows[tokens]).to(model.device)
        return rows[:, : model.d_model], rows[:, -model.d_model :]

    def batches() -> Iterator[Pair]:
        order = np.empty(0, np.int64)
        while True:
            while len(order) < BATCH_TOKENS:
                order = np.concatenate([order, rng.permutation(usable)])
            yield pair(order[:BATCH_TOKENS])
            order = order[BATCH_TOKENS:]

    sample = pair(np.resize(rng.permutation(usable), max(SAMPLE_TOKENS, n_features)))
    return fit(sample, batches(), n_features, arguments.k, arguments.steps or default_steps(len(usable)), report)


def _measure(sae: SaeAdapter, data: ScratchRows, limit: float) -> dict[str, float]:
    rows = torch.from_numpy(data.rows[data.below(limit)])
    fired, targets = torch.zeros(sae.n_features), sae.target(rows)
    squared_error = 0.0
    for batch in rows.split(2048):
        encoding = sae.encode(batch.to(sae.decoder.device))
        fired += torch.bincount(encoding.feature.cpu(), minlength=sae.n_features)
        squared_error += float(encoding.error.square().sum())
    return {
        "variance_explained": 1 - squared_error / max(1e-12, float((targets - targets.mean(0)).square().sum())),
        "l0": float(fired.sum()) / len(rows),
        "dead_fraction": float((fired == 0).float().mean()),
    }
