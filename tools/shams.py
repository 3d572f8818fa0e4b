"""Edges known to be false, and the share of them among the edges that validate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from mistudio_mcp.discovery.pairs import Pair, RunView
from mistudio_mcp.discovery.schemas import PairFilter
from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.experiments.corpus import Sampler
from mistudio_mcp.schema import Progress
from mistudio_mcp.store.records import DiscoveryRecord, ModelRecord
from mistudio_mcp.store.workspace import Workspace
from mistudio_mcp.validation.edge_test import EdgeTest, run_tests
from mistudio_mcp.validation.request import ChosenEdge
from mistudio_mcp.validation.schemas import EdgeOptions

FAMILY = 200


@dataclass
class KeptTest(EdgeTest):
    """It keeps its measurements from one family to the next."""

    stand_in: int | None = None
    """For a sham: the unrelated feature whose direction the upstream one is given."""

    def measure(self, runner: Runner, n_nulls: int, progress: Progress = lambda _: None) -> None:
        if n_nulls <= self.n_nulls:
            return
        sae, feature = runner.saes[self.design.up.sae], self.design.up.index
        real = sae.decoder
        if self.stand_in is not None:
            sae.decoder = real.clone()
            sae.decoder[feature] = real[self.stand_in] * real[feature].norm() / real[self.stand_in].norm()
        super().measure(runner, n_nulls, progress)
        sae.decoder = real


class Pool:
    """Tests of a run's pairs, as they are or as shams. They change no evidence."""

    def __init__(self, run: RunView, runner: Runner, real: Sequence[Pair], shams: Sequence[Pair]) -> None:
        self._run_id, self._runner, self._sampler = run.record.id, runner, Sampler(run.capture)
        self._pairs, self._n_real = [*real, *shams], len(real)
        self._tests: dict[tuple[int, int], KeptTest] = {}

    def _test(self, number: int, seed: int) -> KeptTest:
        if (number, seed) in self._tests:
            return self._tests[number, seed]
        pair, stand_in = self._pairs[number], None
        arguments = EdgeOptions(run_id=self._run_id, seed=2 * number + seed)
        plan = EdgeTest.plan(self._sampler, ChosenEdge(pair.edge, pair.claim, pair.type, pair.standing), arguments)
        if number >= self._n_real:
            rng = np.random.default_rng(number)
            stand_in = int(rng.choice(self._sampler.controls(pair.edge, 20, rng)))
        design = plan.design.model_copy(
            update={"null_features": [f for f in plan.design.null_features if f != stand_in]}
        )
        return self._tests.setdefault((number, seed), KeptTest(**vars(replace(plan, design=design)), stand_in=stand_in))

    def _run(self, numbers: Sequence[int], seed: int = 0) -> list[KeptTest]:
        tests = [self._test(number, seed) for number in numbers]
        run_tests(self._runner, tests, lambda *_: lambda _: None)
        return tests

    def family(self, sham_share: float, seed: int) -> dict[str, float]:
        """The first real pairs, with shams drawn at random."""
        n_shams = round(FAMILY * sham_share)
        drawn = np.random.default_rng(seed).choice(range(self._n_real, len(self._pairs)), n_shams, replace=False)
        numbers = np.array([*range(FAMILY - n_shams), *drawn])
        tests, is_sham = self._run(numbers.tolist()), numbers >= self._n_real
        alone, passed = np.array([[test.passes_alone, test.passed] for test in tests]).T
        retested = passed.copy()
        for place in np.flatnonzero(alone & ~passed):
            retested[place] = self._run([int(numbers[place])], seed=1)[0].passed
        figures = {"shams that pass alone": float(alone[is_sham].mean())}
        for name, found in {"uncorrected": alone, "corrected": passed, "retested": retested}.items():
            figures[f"false share, {name}"] = float((found & is_sham).sum() / max(1, found.sum()))
            figures[f"real edges, {name}"] = float((found & ~is_sham).sum())
        return figures

    def averages(self, sham_share: float, n_families: int) -> dict[str, float]:
        families = [self.family(sham_share, seed) for seed in range(n_families)]
        return {name: round(float(np.mean([own[name] for own in families])), 3) for name in families[0]}


def pool_in(home: Path, n_shams: int) -> Pool:
    """The real edges are those with the highest attribution. A sham is a shortlisted pair with another direction."""
    workspace, cpu = Workspace(home), torch.device("cpu")
    run = RunView(workspace, workspace.catalog.find(DiscoveryRecord)[-1])
    model = workspace.catalog.get(ModelRecord, run.capture.record.model_id)
    records = map(run.capture.registered, run.capture.saes)
    saes = {sae.dictionary: SaeAdapter.load(workspace.folder(sae), sae.centered, cpu) for sae in records}
    runner = Runner(LanguageModel(Path(model.weights_folder), model.dtype, cpu), saes)
    return Pool(
        run, runner, run.select("attr", PairFilter())[:FAMILY], list(islice(cycle(run.first(n_shams)), n_shams))
    )
