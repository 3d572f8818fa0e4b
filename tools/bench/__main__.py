"""Runs each stage and its baseline in this process on the same work, checks that they agree, and prints the ratios.

make bench                                                    random weights of GPT-2's size; no downloads
make bench ARGS="--random 2b"
make bench ARGS="--model ID --corpus FILE --sae A --sae B"    and genetics and tracing on the real GPT-2
make bench ARGS=--trace                                       tracing alone, on the real GPT-2
"""

import argparse
import os
import tempfile
from pathlib import Path

os.environ.setdefault("TQDM_DISABLE", "1")

import numpy as np
import torch

from mistudio_mcp.demo.genetics import MODEL as GPT2
from mistudio_mcp.demo.loop import readable_folders
from mistudio_mcp.discovery.pairs import RunView
from mistudio_mcp.engine.devices import resolve_device
from mistudio_mcp.schema import Json
from mistudio_mcp.store.records import DiscoveryRecord, ModelRecord
from tools import ioi
from tools.bench import baselines
from tools.bench.harness import Bench, Cost
from tools.bench.random_assets import PRESETS, save_random_assets
from tools.bench.tracing import PROMPTS, tracing

AGREEMENT = {"float32": 0.01, "bfloat16": 0.25, "float16": 0.25}
SHUFFLE_NOISE = 0.1


def show(stage: str, cost: Cost, baseline: baselines.Baseline, tolerance: float) -> bool:
    agrees = baseline.difference is None or baseline.difference <= tolerance
    answers = "" if baseline.difference is None else f"{baseline.difference:.0e}{'' if agrees else ' DISAGREE'}"
    figures = (
        f"{cost.seconds:.1f}",
        f"{cost.peak_gb:.2f}",
        f"{baseline.seconds:.0f}",
        f"{baseline.seconds / cost.seconds:.1f}",
    )
    print(f"| {' | '.join([stage, *figures, answers, baseline.sample])} |", flush=True)
    return agrees


def loop(bench: Bench, options: argparse.Namespace, device: torch.device) -> tuple[ModelRecord, bool]:
    model_id = bench.job("register_model", source=options.model, dtype=options.dtype)["model_id"]
    layers = [{"sae_id": bench.job("register_sae", model_id=model_id, source=sae)["sae_id"]} for sae in options.sae]
    request = {"dataset_id": bench.job("register_dataset", source=options.corpus)["dataset_id"], "layers": layers}
    request |= {"sample_cap": options.documents, "min_variance_explained": 0}
    bench.job("start_circuit_capture", **request)  # Loads the SAEs, as the baselines' are loaded.
    capture_id = bench.job("start_circuit_capture", **request, confirm=True)["capture_run_id"]
    run_id = bench.job("run_circuit_discovery", capture_run_id=capture_id)["run_id"]
    bench.job("run_attribution_pass", run_id=run_id, k=options.candidates)
    manifest = bench.manifest(bench.job("validate_circuit_edges", run_id=run_id))

    model, run = (
        bench.workspace.catalog.get(ModelRecord, model_id),
        RunView(bench.workspace, bench.workspace.catalog.get(DiscoveryRecord, run_id)),
    )
    usual, tolerance, costs = baselines.Usual(run.capture, device), AGREEMENT[model.dtype], bench.costs
    n_pairs = run.record.report["fdr"]["n_tests"]
    print(f"{run.capture.record.n_tokens:,} tokens and {n_pairs:,} pairs, in {model.dtype} on {device}\n")
    print("| Stage | Seconds | Peak GB | Baseline seconds | Times faster | Answers differ by | Baseline timed on |")
    print("|---" * 7 + "|")
    agreements = [
        show("Capture, against the floor", costs["start_circuit_capture"], usual.capture_floor(), tolerance),
        show("Capture, against `run_with_cache`", costs["start_circuit_capture"], usual.cached_capture(), tolerance),
        show("Discovery", costs["run_circuit_discovery"], usual.discovery(run), SHUFFLE_NOISE),
        show("Attribution", costs["run_attribution_pass"], usual.attribution(run, options.candidates), tolerance),
        show("Validation", costs["validate_circuit_edges"], usual.validation(manifest), tolerance),
    ]
    return model, all(agreements)


@torch.no_grad()
def made_up_task(
    model: ModelRecord, device: torch.device, n: int = 48, changed: slice = slice(None)
) -> tuple[list[Json], list[str]]:
    """For random weights: IOI's shape, with the model's own best word as the answer, and heads at IOI's depths."""
    prompts, others = np.random.default_rng(0).integers(3, 1000, (2, n, 14))
    donors, bridge = prompts.copy(), baselines.load_bridge(model, device)
    donors[:, changed] = others[:, changed]
    batches = torch.tensor(np.c_[np.zeros(n, int), prompts], device=device).split(48)
    logits = torch.cat([bridge(batch)[:, -1, 3:].clone() for batch in batches])

    def text(tokens: object) -> str:
        return " ".join(f"w{token - 3}" for token in tokens)

    examples = [
        {"prompt": text(p), "counterfactual": text(c), "answer": f"w{row.argmax()}", "distractor": f"w{row.argmin()}"}
        for p, c, row in zip(prompts, donors, logits.float().cpu().numpy(), strict=True)
    ]
    layers = [layer * model.n_layers // 12 for layer in (5, 7, 8, 8, 9, 9, 10, 10)]
    return examples, [f"head:{layer}.{layers[:n].count(layer)}" for n, layer in enumerate(layers)]


def real_gpt2(bench: Bench) -> ModelRecord:
    return bench.workspace.catalog.get(ModelRecord, bench.job("register_model", source=GPT2)["model_id"])


def trace(bench: Bench, random_model: ModelRecord | None, device: torch.device) -> None:
    """A made-up counterfactual changes one word, as late as IOI's does."""
    if not random_model:
        return tracing(bench, real_gpt2(bench), {"builtin": "ioi_flip", "n_examples": PROMPTS}, device)
    examples = made_up_task(random_model, device, PROMPTS, changed=slice(8, 9))[0]
    return tracing(bench, random_model, {"examples": examples}, device)


def genetics(bench: Bench, random_model: ModelRecord | None, device: torch.device) -> bool:
    model = random_model or real_gpt2(bench)
    examples, heads = made_up_task(model, device) if random_model else (ioi.examples(), ioi.EIGHT)
    behavior_id = bench.job("define_behavior", model_id=model.id, name="Benchmark", examples=examples)["behavior_id"]
    manifest = bench.manifest(bench.job("run_genetics_protocol", behavior_id=behavior_id, components=heads))
    baseline = baselines.knockouts(baselines.load_bridge(model, device), manifest, device)
    return show("Genetics protocol", bench.costs["run_genetics_protocol"], baseline, AGREEMENT[model.dtype])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--random", choices=PRESETS, default="gpt2")
    parser.add_argument("--trace", action="store_true")
    parser.add_argument("--model")
    parser.add_argument("--corpus")
    parser.add_argument("--sae", action="append")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--documents", type=int, default=2000)
    parser.add_argument("--candidates", type=int, default=500)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--home", type=Path, help="A new folder in which to keep the results.")
    options = parser.parse_args()
    if options.model and not (options.corpus and options.sae):
        parser.error("--model needs --corpus and --sae")
    with tempfile.TemporaryDirectory() as temporary:
        if options.trace:
            bench = Bench(options.home or Path(temporary, "home"), [], options.device)
            trace(bench, None, resolve_device(options.device))
            bench.executor.close()
            return
        if is_random := not options.model:
            options.model, options.corpus, options.sae = save_random_assets(
                Path(temporary), options.random, options.documents
            )
        readable = readable_folders([options.model, options.corpus, *options.sae])
        bench, device = (
            Bench(options.home or Path(temporary, "home"), readable, options.device),
            resolve_device(options.device),
        )
        model, agrees = loop(bench, options, device)
        agrees &= genetics(bench, model if is_random else None, device)
        trace(bench, model if is_random else None, device)
        if device.type == "cuda":
            print(f"\nPeak on the card, baselines included: {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB")
        bench.executor.close()
    raise SystemExit(0 if agrees else "Some answers disagree.")


main()
