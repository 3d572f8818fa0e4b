"""Training TopK SAEs with sae-lens's trainer.

1. Tokenise shuffled documents into windows, and keep a tenth of the documents back.
2. Run the model once, and write each layer's residuals to scratch files.
3. Train each layer on random rows, leaving out special and outlier tokens as captures do.
4. Measure each SAE on the documents kept back.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sae_lens import SAE, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import LoggingConfig, SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.sae_trainer import SAETrainer

from mistudio_mcp.assets.corpora.datasets import read_documents
from mistudio_mcp.assets.dictionaries.importing import stage
from mistudio_mcp.assets.dictionaries.schemas import SaeSummary, TrainedSae, TrainedSaes, TrainSae
from mistudio_mcp.assets.dictionaries.training import BATCH_TOKENS, default_steps, width
from mistudio_mcp.assets.models.registration import load_model
from mistudio_mcp.engine.devices import require_memory
from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.prompts import Prompts
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sae import SaeAdapter, outlier_norm
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.sites import Site
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Array, Progress, call, recorded
from mistudio_mcp.store.files import require_disk_space
from mistudio_mcp.store.records import DatasetRecord, ModelRecord

CONTEXT_TOKENS = 128
MAX_UNSEEN_TOKENS = 50_000
MIN_TOKENS = 200
LEARNING_RATE = 2e-3


class Residuals:
    """One layer's residuals in a scratch file, one row a token."""

    def __init__(self, path: Path, d_model: int) -> None:
        self.rows = np.memmap(path, np.float32, "r").reshape(-1, d_model)
        blocks = (self.rows[start : start + 8192] for start in range(0, len(self.rows), 8192))
        self.norms = np.concatenate([np.linalg.norm(block, axis=1) for block in blocks])

    def below(self, norm: float) -> Array:
        return np.flatnonzero(self.norms <= norm)


def train(job: Job, arguments: TrainSae) -> TrainedSaes:
    record = job.catalog.get(ModelRecord, arguments.model_id)
    job.progress(0.01, "Loading the model.")
    model = load_model(job, record)
    n_features, layers = width(arguments, record), sorted(arguments.layers)
    needed = 4 * n_features * (10 * model.d_model + 8 * BATCH_TOKENS)
    require_memory(model.device, needed, "Training", "Lower n_features.")
    context = min(CONTEXT_TOKENS, model.context_size)
    seen_text, unseen_text = _split_text(job, model, arguments, context)
    n_tokens = sum(map(len, [*seen_text, *unseen_text]))
    require_disk_space(job.scratch, 4 * n_tokens * model.d_model * len(layers), "Lower max_tokens")
    seen = _record(model, seen_text, layers, job.scratch / "seen", job.phase(0.03, 0.25, "Running the model."))
    unseen = _record(model, unseen_text, layers, job.scratch / "unseen", job.phase(0.25, 0.28, "Running the model."))

    staged, results = [], []
    for number, layer in enumerate(layers):
        start, end = (0.28 + 0.7 * done / len(layers) for done in (number, number + 1))
        limit = outlier_norm(torch.from_numpy(seen[layer].norms))
        config = TopKTrainingSAEConfig(
            d_in=model.d_model,
            d_sae=n_features,
            k=arguments.k,
            normalize_activations="expected_average_only_in",
            metadata=SAEMetadata(
                model_name=record.source,
                hook_name=f"blocks.{layer}.hook_resid_post",
                context_size=context,
                prepend_bos=bool(model.prefix(prepend_bos=True)),
            ),
        )
        progress = job.phase(start, end, f"Training the SAE for layer {layer}.")
        _fit(config, seen[layer], limit, arguments, model.device, progress).save_inference_model(
            job.scratch / f"trained-{layer}"
        )
        sae = SAE.load_from_disk(job.scratch / f"trained-{layer}")
        staged.append(stage(job, sae, record, recorded(arguments), source=None, centered=False))
        quality = _measure(SaeAdapter(sae.to(model.device), centered=False), unseen[layer], limit)
        results.append(TrainedSae(**SaeSummary.fields_of(staged[-1]), **quality))

    for sae_record in staged:
        job.keep(sae_record)
    layers_argument = [{"sae_id": sae.sae_id} for sae in results]
    return TrainedSaes(
        saes=results,
        n_training_tokens=len(seen[layers[0]].rows),
        n_unseen_tokens=len(unseen[layers[0]].rows),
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
    model: LanguageModel, windows: list[Array], layers: list[int], folder: Path, progress: Progress
) -> dict[int, Residuals]:
    folder.mkdir()
    runner, done, sites = Runner(model), 0, [Site(layer) for layer in layers]
    batches = runner.scan(Prompts(windows, layers[-1]), sites, lambda *both: (both[0], runner.ordinary_rows(*both)))
    for batch, residuals in batches:
        for site in sites:
            with (folder / str(site.layer)).open("ab") as file:
                residuals[site].cpu().numpy().tofile(file)
        done += len(batch.indices)
        progress(done / len(windows))
    if not (folder / str(layers[0])).stat().st_size:
        raise Refusal("The dataset has only special or unknown tokens for this model. Register other text.")
    return {layer: Residuals(folder / str(layer), model.d_model) for layer in layers}


def _fit(
    config: Any, data: Residuals, limit: float, arguments: TrainSae, device: torch.device, report: Progress
) -> Any:
    usable = data.below(limit)
    steps = arguments.steps or default_steps(len(usable))
    rng = np.random.default_rng([arguments.seed, 1])

    def batches() -> Iterator[torch.Tensor]:
        order = np.empty(0, np.int64)
        for step in range(steps):
            report(step / steps)
            while len(order) < BATCH_TOKENS:
                order = np.concatenate([order, rng.permutation(usable)])
            yield torch.from_numpy(data.rows[order[:BATCH_TOKENS]])
            order = order[BATCH_TOKENS:]

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(arguments.seed)
        sae = TopKTrainingSAE(config)
    scale = config.d_in**0.5 / float(data.norms[usable].mean())
    sae.b_dec.data = torch.from_numpy(data.rows[rng.choice(usable, 8192)].mean(0) * scale)
    trainer = SAETrainer(
        SAETrainerConfig(
            total_training_samples=steps * BATCH_TOKENS,
            train_batch_size_samples=BATCH_TOKENS,
            lr=LEARNING_RATE,
            lr_end=LEARNING_RATE / 10,
            lr_warm_up_steps=steps // 20,
            lr_decay_steps=steps // 4,
            dead_feature_window=200,
            feature_sampling_window=steps + 1,
            device=str(device),
            logger=LoggingConfig(log_to_wandb=False),
        ),
        sae.to(device),
        batches(),
    )
    trainer.activation_scaler.scaling_factor = scale
    return trainer.fit()


def _measure(sae: SaeAdapter, data: Residuals, limit: float) -> dict[str, float]:
    rows = torch.from_numpy(data.rows[data.below(limit)])
    fired = torch.zeros(sae.n_features)
    squared_error = 0.0
    for batch in rows.split(2048):
        encoding = sae.encode(batch.to(sae.decoder.device))
        fired += torch.bincount(encoding.feature.cpu(), minlength=sae.n_features)
        squared_error += float(encoding.error.square().sum())
    return {
        "variance_explained": 1 - squared_error / float((rows - rows.mean(0)).square().sum()),
        "l0": float(fired.sum()) / len(rows),
        "dead_fraction": float((fired == 0).float().mean()),
    }
