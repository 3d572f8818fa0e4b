"""Planning the tests of edges on a corpus, and running their manifest again."""

from collections.abc import Sequence
from itertools import groupby

from mistudio_mcp.assets.provenance import Delta, runner_for
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.experiments.corpus import Sampler
from mistudio_mcp.graph.claims import Edge, edge_claim
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json
from mistudio_mcp.store.manifests import StoredManifest
from mistudio_mcp.validation.edge_test import EdgeTest, run_tests
from mistudio_mcp.validation.examination import correct
from mistudio_mcp.validation.payloads import EdgeValidation
from mistudio_mcp.validation.request import Selection
from mistudio_mcp.validation.schemas import EdgeOptions


class CorpusTests:
    def __init__(self, job: Job, capture: CaptureView, selection: Selection) -> None:
        self._job, sampler = job, Sampler(capture)
        # Two clusters of the same features are one claim, and make one test.
        self.tests = {target.claim: EdgeTest.plan(sampler, target, selection.options) for target in selection.targets}
        self.provenance = capture.provenance(unit.sae for target in selection.targets for unit in target.edge.ends)

    def run(self) -> None:
        run_tests(runner_for(self._job, self.provenance), list(self.tests.values()), self._job.phase)

    def payload(self, summary: Json, rows: list[Json], claims: Sequence[str]) -> EdgeValidation:
        prompts = [row for number, claim in enumerate(claims) for row in self.tests[claim].prompt_rows(number)]
        return EdgeValidation(provenance=self.provenance, summary=summary, edges=rows, prompts=prompts)


def rerun_on_corpus(job: Job, manifest: StoredManifest) -> list[Delta]:
    """Measures every tested edge again, with the nulls that it had."""
    payload, runner = manifest.payload(EdgeValidation), runner_for(job, manifest.provenance)
    arguments, measured = EdgeOptions.model_validate(payload.config), []
    for number, prompts in groupby(payload.prompts, key=lambda prompt: prompt.edge):
        row, n = payload.edges[number], len(payload.edges)
        test, n_nulls = EdgeTest(row.design, list(prompts), arguments=arguments), len(row.null_effects or [])
        progress = job.phase(number / n, (number + 1) / n, "Testing the edges again.")
        test.measure(runner, min(n_nulls, arguments.null_samples), progress)
        if test.n_nulls < n_nulls:
            test.measure(runner, n_nulls)
        measured.append((row, test))
    family = {edge_claim("", row.design.edge): test for row, test in measured}
    correct(list(family.values()))
    return [family[edge_claim("", row.design.edge)].beside(row, _name(row.design.edge)) for row, _ in measured]


def _name(edge: Edge) -> str:
    return " -> ".join(f"{unit.layer}:{'+'.join(map(str, unit.indices))}" for unit in edge.ends)
