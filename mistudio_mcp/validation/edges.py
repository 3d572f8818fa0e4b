"""Validating edges by intervention.

1. For each edge, draw prompts in which both units fire, held-out first, and matched null features.
2. Suppress the upstream unit, and each null direction in turn, and read the downstream unit.
3. Judge the change against the null, and correct for the number of edges, which can take more nulls.
4. Add each attempt to its edge's history, and write a manifest from which step 2 can be run again.
"""

from itertools import groupby
from typing import cast

import numpy as np

from mistudio_mcp.assets.provenance import Delta, keep_manifest, runner_for
from mistudio_mcp.discovery.schemas import Survival
from mistudio_mcp.experiments.corpus import Sampler
from mistudio_mcp.graph.claims import Edge, edge_claim
from mistudio_mcp.graph.evidence import ALPHA, UNDECIDED, Rung, disclosure
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import call, leading
from mistudio_mcp.store.attempts import record_attempt, standings
from mistudio_mcp.store.manifests import Origin, StoredManifest
from mistudio_mcp.store.records import DiscoveryRecord, new_id
from mistudio_mcp.validation.edge_report import EdgeReport
from mistudio_mcp.validation.edge_test import EdgeTest, correct, run_tests
from mistudio_mcp.validation.payloads import EdgeValidation, TestedEdge
from mistudio_mcp.validation.request import SELECTED, Selection, select
from mistudio_mcp.validation.schemas import ValidateEdges, ValidationResult
from mistudio_mcp.validation.survival import summarize_orderings, survival_of
from mistudio_mcp.validation.verdict import Effect

KIND = "edge_validation"
CHARACTERS_PER_20_EDGES = 18_000
MOST_CHARACTERS = 40_000


def validate(job: Job, arguments: ValidateEdges) -> ValidationResult:
    selection = select(job.workspace, arguments)
    job.progress(0.01, "Choosing prompts.")
    sampler = Sampler(selection.capture)
    targets = list({target.edge: target for own in selection.orderings.values() for target in own}.values())
    # Two clusters of the same features are one claim, and make one test.
    tests = {target.claim: EdgeTest.plan(sampler, target, arguments) for target in targets}
    provenance = selection.capture.provenance(unit.sae for t in targets for unit in (t.edge.up, t.edge.down))
    run_tests(runner_for(job, provenance), list(tests.values()), job.phase)

    manifest_id, earlier = new_id("manifest"), standings(job.catalog, [target.claim for target in targets])
    reports = {
        target.edge: EdgeReport(target, tests[target.claim], sampler.cofire_rate(target.edge), before, manifest_id)
        for target, before in zip(targets, earlier, strict=True)
    }
    return _store(job, selection, arguments, manifest_id, reports, provenance)


def _add_to_run(
    job: Job, run_id: str, selection: Selection, latest: dict[str, Survival], arguments: ValidateEdges
) -> None:
    record = job.catalog.get(DiscoveryRecord, run_id)
    ranks = {target.rank for targets in selection.orderings.values() for target in targets if target.rank is not None}
    record.report["validation"] = summarize_orderings(latest, arguments, record.report["validation"]).model_dump(
        mode="json"
    )
    record.tested_ranks = sorted({*record.tested_ranks, *ranks})
    job.catalog.put(record)


def _store(
    job: Job,
    selection: Selection,
    arguments: ValidateEdges,
    manifest_id: str,
    reports: dict[Edge, EdgeReport],
    provenance: Origin,
) -> ValidationResult:
    chosen = {name: [target.edge for target in targets] for name, targets in selection.orderings.items()}
    edges = [report.result(selection) for report in reports.values()]
    rows = [
        report.manifest_row(result, [name for name in chosen if edge in chosen[name]])
        for (edge, report), result in zip(reports.items(), edges, strict=True)
    ]
    latest = {name: survival_of([reports[e].passed for e in ids], manifest_id) for name, ids in chosen.items()}
    run = job.catalog.get(DiscoveryRecord, arguments.run_id) if arguments.run_id and SELECTED not in latest else None
    orderings = summarize_orderings(latest, arguments, run.report["validation"] if run else None)
    overall = survival_of([report.passed for report in reports.values()], manifest_id)
    summary = {
        "survival": {name: survival.rate for name, survival in orderings.by_ordering.items()},
        **orderings.model_dump(mode="json", exclude={"settings"}),
        "n_tested": overall.tested,
        "n_passed": overall.passed,
        "n_undecided": sum(report.verdict == UNDECIDED for report in reports.values()),
        "fdr_q": arguments.fdr_q,
        "expected_by_chance": round(ALPHA * overall.tested, 2),
    }
    prompts = [row for number, report in enumerate(reports.values()) for row in report.prompt_rows(number)]
    payload = EdgeValidation(provenance=provenance, summary=summary, edges=rows, prompts=prompts)
    headline = {name: summary[name] for name in ("survival", "uplift", "n_tested", "n_passed")}
    keep_manifest(job, manifest_id, KIND, arguments, payload, headline, arguments.run_id, arguments.circuit_id)
    for claim, attempt in {r.chosen.claim: r.attempt for r in reports.values() if r.attempt}.items():
        record_attempt(job.catalog, claim, attempt)
    if arguments.run_id:
        _add_to_run(job, arguments.run_id, selection, latest, arguments)

    shown = leading(
        edges,
        min(MOST_CHARACTERS, CHARACTERS_PER_20_EDGES * max(20, arguments.k, len(arguments.candidate_keys or [])) // 20),
    )
    advice = call("reproduce_validation", manifest_id=manifest_id)
    if arguments.circuit_id:
        advice = call("get_circuit", circuit_id=arguments.circuit_id)
    elif any(edge.rung >= Rung.VALIDATED for edge in edges):
        advice += f" checks this; {call('build_circuit_from_discovery', run_id=arguments.run_id, name='...')} goes on"
    if len(shown) < len(edges):
        rest = call("get_validation_manifest", manifest_id=manifest_id, section="edges", offset=len(shown))
        advice = f"{rest} has the other edges. Then {advice}."
    return ValidationResult(
        manifest_id=manifest_id,
        capture_run_id=selection.capture.record.id,
        lag0_disclosure=disclosure(edge.positions for edge in reports),
        edges=shown,
        total=len(edges),
        next=advice,
        **summary,
    )


def rerun(job: Job, manifest: StoredManifest) -> list[Delta]:
    """Measures every tested edge of a manifest again, with the nulls that it had, and compares."""
    payload, runner = manifest.payload(EdgeValidation), runner_for(job, manifest.provenance)
    arguments, measured = ValidateEdges.model_validate(payload.config), []
    for number, prompts in groupby(payload.prompts, key=lambda prompt: prompt.edge):
        row, n = payload.edges[number], len(payload.edges)
        test, n_nulls = EdgeTest(row.design, list(prompts), arguments), len(row.null_effects or [])
        progress = job.phase(number / n, (number + 1) / n, "Testing the edges again.")
        test.measure(runner, min(n_nulls, arguments.null_samples), progress)
        if test.n_nulls < n_nulls:
            test.measure(runner, n_nulls)
        measured.append((row, test))
    family = {edge_claim("", row.design.edge): test for row, test in measured}
    correct(list(family.values()))
    return [_compare(row, family[edge_claim("", row.design.edge)]) for row, _ in measured]


def _compare(row: TestedEdge, test: EdgeTest) -> Delta:
    effect = cast(Effect, test.effect)
    before, after = [row.effect_size or 0, *(row.null_effects or [])], [effect.effect_size, *effect.null_effects]
    if row.passed_here is None:  # It ran when only a drop could pass, and nothing was corrected.
        same_verdict = row.passed == (test.passes_alone and effect.sign > 0)
    else:
        same_verdict = row.passed_here == test.passed
    return Delta(
        name=" -> ".join(f"{u.layer}:{'+'.join(map(str, u.indices))}" for u in (row.design.up, row.design.down)),
        original=before[0],
        reproduced=after[0],
        delta=float(np.abs(np.subtract(after, before)).max()),
        same_verdict=same_verdict,
    )
