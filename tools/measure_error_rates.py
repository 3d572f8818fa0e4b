"""Measures how often discovery and validation pass what they should not, on a real capture. Changes no evidence.

python -m tools.measure_error_rates HOME     (a home that the benchmark or measure_attention has filled)
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mistudio_mcp.capture.matrix import Firings
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.discovery.mining.partitions import load_partition
from mistudio_mcp.discovery.mining.significance import MiningOptions, Partition, mine
from mistudio_mcp.discovery.pairs import RunView
from mistudio_mcp.discovery.scope import Numbering, Scope
from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.experiments.corpus import Sampler
from mistudio_mcp.store.records import DiscoveryRecord, ModelRecord
from mistudio_mcp.store.workspace import Workspace
from mistudio_mcp.validation.edge_test import EdgeTest
from mistudio_mcp.validation.request import ChosenEdge
from mistudio_mcp.validation.schemas import ValidateEdges
from mistudio_mcp.validation.suppression import suppress


def seeds_with_findings(capture: CaptureView, n_seeds: int, positions: str, side: int) -> int:
    """Mines the lowest two layers with one of them shifted at random within each window."""
    real = load_partition(Scope(Numbering(capture, {}), []), False, positions)
    text, layers = real.text, {number: real.saes[number] for number in (0, 1)}
    lengths, starts = np.diff(text.starts), text.starts[text.window_of]
    found = 0
    for seed in range(n_seeds):
        offsets = np.random.default_rng(seed).integers(lengths)[text.window_of]
        order = starts + (np.arange(text.n_tokens) - starts + offsets) % lengths[text.window_of]
        shifted = Partition(text, layers | {side: Firings(layers[side].by_token[order])}, real.links)
        found += len(mine(shifted, MiningOptions(null_shuffles=2)).survivors["up"]) > 0
    return found


def passing_shams(run: RunView, n_edges: int) -> tuple[int, int]:
    """Tests the top edges with the upstream feature's direction swapped for that of an unrelated feature."""
    capture, cpu = run.capture, torch.device("cpu")
    workspace, sampler = capture.workspace, Sampler(capture)
    model = workspace.catalog.get(ModelRecord, capture.record.model_id)
    records = map(capture.registered, capture.saes)
    saes = {sae.dictionary: SaeAdapter.load(workspace.folder(sae), sae.centered, cpu) for sae in records}
    runner = Runner(LanguageModel(Path(model.weights_folder), model.dtype, cpu), saes)
    verdicts = []
    for pair in run.first(n_edges):
        test = EdgeTest.plan(
            sampler, ChosenEdge(pair.edge, pair.claim, pair.type, pair.standing), ValidateEdges(run_id=run.record.id)
        )
        if test.obstacle:
            continue
        others = sampler.controls(pair.edge, 40, np.random.default_rng(pair.rank))
        unrelated = np.random.default_rng(pair.rank).choice(sorted(set(others) - set(test.design.null_features)))
        sae, feature = saes[pair.edge.up.sae], pair.edge.up.index
        real = sae.decoder
        sae.decoder = real.clone()
        sae.decoder[feature] = real[unrelated] * real[feature].norm() / real[unrelated].norm()
        verdicts.append(replace(test, measured=suppress(runner, test.design, test.prompts, lambda _: None)).passed)
        sae.decoder = real
    return sum(map(bool, verdicts)), len(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path)
    parser.add_argument("--shams", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=100)
    options = parser.parse_args()
    workspace = Workspace(options.home)
    run = RunView(workspace, workspace.catalog.find(DiscoveryRecord)[-1])
    print("Sham edges that passed: {} of {}".format(*passing_shams(run, options.shams)), flush=True)
    positions = run.record.arguments["positions"]
    for side, name in list(enumerate(("Upstream", "Downstream")))[positions == "same" :]:
        found = seeds_with_findings(run.capture, options.seeds, positions, side)
        print(f"{name} layer shifted, seeds with any finding: {found} of {options.seeds}", flush=True)


if __name__ == "__main__":
    main()
