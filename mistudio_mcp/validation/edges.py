"""Validating edges by intervention.

1. For each edge, draw prompts in which both units fire, held-out first, and matched null features.
2. Suppress the upstream unit, and each null direction in turn, and read the downstream unit.
3. Judge the drop against the null, and add the attempt to the edge's history.
4. Write a manifest from which step 2 can be run again.
"""

from itertools import groupby

import numpy as np

from mistudio_mcp.assets.provenance import Delta, keep_manifest, runner_for
from mistudio_mcp.discovery.schemas import Survival
from mistudio_mcp.experiments.corpus import Sampler
from mistudio_mcp.graph.claims import Edge
from mistudio_mcp.graph.evidence import ALPHA, Rung, Standing, disclosure
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import call, leading
from mistudio_mcp.store.attempts import record_attempt, standings
from mistudio_mcp.store.manifests import Origin, StoredManifest
from mistudio_mcp.store.records import DiscoveryRecord, new_id
from mistudio_mcp.validation.edge_test import EdgeTest
from mistudio_mcp.validation.payloads import EdgeValidation
from mistudio_mcp.validation.request import SELECTED, Selection, select
from mistudio_mcp.validation.schemas import ValidateEdges, ValidationResult
from mistudio_mcp.validation.suppression import suppress
from mistudio_mcp.validation.survival import summarize_orderings, survival_of
from mistudio_mcp.validation.verdict import summarize

KIND = "edge_validation"
CHARACTERS_PER_20_EDGES = 16_000
MOST_CHARACTERS = 40_000


def validate(job: Job, arguments: ValidateEdges) -> ValidationResult:
    selection = select(job.workspace, arguments)
    job.progress(0.01, "Choosing prompts.")
    sampler = Sampler(selection.capture)
    targets = {target.edge: target for targets in selection.orderings.values() for target in targets}
    tests = {edge: EdgeTest.plan(sampler, target, arguments) for edge, target in targets.items()}

    provenance = selection.capture.provenance(unit.sae for edge in tests for unit in (edge.up, edge.down))
    runner = runner_for(job, provenance)
    for number, test in enumerate(tests.values()):
        start, end = (0.05 + 0.94 * done / len(tests) for done in (number, number + 1))
        progress = job.phase(start, end, f"Testing edge {number + 1} of {len(tests)}.")
        if not test.obstacle:
            test.measured = suppress(runner, test.design, test.prompts, progress)
    return _store(job, selection, arguments, tests, provenance)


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
    job: Job, selection: Selection, arguments: ValidateEdges, tests: dict[Edge, EdgeTest], provenance: Origin
) -> ValidationResult:
    manifest_id = new_id("manifest")
    chosen = {name: [target.edge for target in targets] for name, targets in selection.orderings.items()}
    # Two clusters of the same features are one claim, and make one attempt.
    attempts = {test.chosen.claim: attempt for test in tests.values() if (attempt := test.attempt(manifest_id))}
    edges, rows = [], []
    for (edge, test), before in zip(
        tests.items(), standings(job.catalog, [t.chosen.claim for t in tests.values()]), strict=True
    ):
        standing = Standing([*before.attempts, *filter(None, [attempts.get(test.chosen.claim)])])
        edges.append(test.result(selection, standing))
        rows.append(test.manifest_row(edges[-1], standing, [name for name in chosen if edge in chosen[name]]))

    latest = {name: survival_of([tests[e].passed for e in ids], manifest_id) for name, ids in chosen.items()}
    run = job.catalog.get(DiscoveryRecord, arguments.run_id) if arguments.run_id and SELECTED not in latest else None
    orderings = summarize_orderings(latest, arguments, run.report["validation"] if run else None)
    overall = survival_of([test.passed for test in tests.values()], manifest_id)
    summary = {
        "survival": {name: survival.rate for name, survival in orderings.by_ordering.items()},
        **orderings.model_dump(mode="json", exclude={"settings"}),
        "n_tested": overall.tested,
        "n_passed": overall.passed,
        "expected_by_chance": round(ALPHA * overall.tested, 2),
    }
    prompts = [row for number, test in enumerate(tests.values()) for row in test.prompt_rows(number)]
    payload = EdgeValidation(provenance=provenance, summary=summary, edges=rows, prompts=prompts)
    headline = {name: summary[name] for name in ("survival", "uplift", "n_tested", "n_passed")}
    keep_manifest(job, manifest_id, KIND, arguments, payload, headline, arguments.run_id, arguments.circuit_id)
    for claim, attempt in attempts.items():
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
        lag0_disclosure=disclosure(edge.positions for edge in tests),
        edges=shown,
        total=len(edges),
        next=advice,
        **summary,
    )


def rerun(job: Job, manifest: StoredManifest) -> list[Delta]:
    """Measures every tested edge of a manifest again, and compares."""
    payload, runner, deltas = manifest.payload(EdgeValidation), runner_for(job, manifest.provenance), []
    for number, prompts in groupby(payload.prompts, key=lambda prompt: prompt.edge):
        row, n = payload.edges[number], len(payload.edges)
        progress = job.phase(number / n, (number + 1) / n, "Testing the edges again.")
        effect = summarize(suppress(runner, row.design, list(prompts), progress), row.design.scale)
        passed = effect.shortfall(payload.config["sign_frac"], payload.config["min_effect"]) is None
        before, after = [row.effect_size or 0, *(row.null_effects or [])], [effect.effect_size, *effect.null_effects]
        deltas.append(
            Delta(
                name=" -> ".join(
                    f"{u.layer}:{'+'.join(map(str, u.indices))}" for u in (row.design.up, row.design.down)
                ),
                original=before[0],
                reproduced=after[0],
                delta=float(np.abs(np.subtract(after, before)).max()),
                same_verdict=passed == row.passed,
            )
        )
    return deltas
