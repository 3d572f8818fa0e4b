"""Validating edges by intervention.

1. For each edge, draw prompts in which both units fire, held-out first, and matched null features.
2. Suppress the upstream unit, and each null direction in turn, and read the downstream unit.
3. Judge the drop against the null, and add the attempt to the edge's history.
4. Write a manifest from which step 2 can be run again.
"""

from collections import defaultdict

import numpy as np

from mistudio_mcp.assets.provenance import Delta, keep_manifest, load_assets
from mistudio_mcp.discovery.pairs import Edge
from mistudio_mcp.discovery.sampling import EdgeSampler
from mistudio_mcp.discovery.schemas import Survival, ValidationSummary
from mistudio_mcp.graph.evidence import ALPHA, Rung, disclosure
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json, call, leading
from mistudio_mcp.store.attempts import record_attempt, standings
from mistudio_mcp.store.records import DiscoveryRecord, new_id
from mistudio_mcp.validation.experiment import Experiment
from mistudio_mcp.validation.request import SELECTED, Selection, select
from mistudio_mcp.validation.schemas import ValidateEdges, ValidationResult
from mistudio_mcp.validation.suppression import Design, PromptDesign, suppress
from mistudio_mcp.validation.survival import summarize_orderings, survival_of
from mistudio_mcp.validation.verdict import summarize

KIND = "edge_validation"
CHARACTERS_PER_20_EDGES = 16_000
MOST_CHARACTERS = 40_000


def validate(job: Job, arguments: ValidateEdges) -> ValidationResult:
    selection = select(job.workspace, arguments)
    job.progress(0.01, "Choosing prompts.")
    sampler = EdgeSampler(selection.capture)
    targets = {target.edge: target for targets in selection.orderings.values() for target in targets}
    tests = {edge: Experiment.plan(sampler, target, arguments) for edge, target in targets.items()}

    job.progress(0.03, "Loading the model.")
    layers = sorted({unit.layer for test in tests.values() for unit in (test.edge.up, test.edge.down)})
    provenance = selection.capture.provenance(layers)
    runner, saes = load_assets(job, provenance)
    for number, test in enumerate(tests.values()):
        start, end = (0.05 + 0.94 * done / len(tests) for done in (number, number + 1))
        progress = job.phase(start, end, f"Testing edge {number + 1} of {len(tests)}.")
        if not test.obstacle:
            test.measured = suppress(runner, saes, test.design, test.prompts, progress)
    return _store(job, selection, arguments, tests, provenance)


def _add_to_run(
    job: Job, run_id: str, selection: Selection, latest: dict[str, Survival], arguments: ValidateEdges
) -> ValidationSummary:
    record = job.catalog.get(DiscoveryRecord, run_id)
    summary = summarize_orderings(latest, arguments, record.report["validation"])
    ranks = {target.rank for targets in selection.orderings.values() for target in targets if target.rank is not None}
    record.report["validation"] = summary.model_dump(mode="json")
    record.tested_ranks = sorted({*record.tested_ranks, *ranks})
    job.catalog.put(record)
    return summary


def _store(
    job: Job, selection: Selection, arguments: ValidateEdges, tests: dict[Edge, Experiment], provenance: Json
) -> ValidationResult:
    manifest_id = new_id("manifest")
    chosen = {name: [target.edge for target in targets] for name, targets in selection.orderings.items()}
    job.seal()
    # Two clusters of the same features are one edge, and make one attempt.
    for identity, test in {edge.identity: test for edge, test in tests.items()}.items():
        if attempt := test.attempt(manifest_id):
            record_attempt(job.catalog, identity, attempt)
    edges, rows = [], []
    for test, standing in zip(tests.values(), standings(job.catalog, [edge.identity for edge in tests]), strict=True):
        edges.append(test.result(selection.capture, standing))
        rows.append(test.manifest_row(edges[-1], standing, [name for name in chosen if test.edge in chosen[name]]))

    latest = {name: survival_of([tests[e].passed for e in ids], manifest_id) for name, ids in chosen.items()}
    of_run = _add_to_run(job, arguments.run_id, selection, latest, arguments) if arguments.run_id else None
    orderings = of_run if of_run and SELECTED not in latest else summarize_orderings(latest, arguments, earlier=None)
    overall = survival_of([test.passed for test in tests.values()], manifest_id)
    summary = {
        "survival": {name: survival.rate for name, survival in orderings.by_ordering.items()},
        **orderings.model_dump(mode="json", exclude={"settings"}),
        "n_tested": overall.tested,
        "n_passed": overall.passed,
        "expected_by_chance": round(ALPHA * overall.tested, 2),
    }
    prompts = [row for number, test in enumerate(tests.values()) for row in test.prompt_rows(number)]
    sections = {"summary": summary, "edges": rows, "prompts": prompts}
    headline = {name: summary[name] for name in ("survival", "uplift", "n_tested", "n_passed")}
    keep_manifest(
        job, manifest_id, KIND, arguments, provenance, sections, headline, arguments.run_id, arguments.circuit_id
    )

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


def rerun(job: Job, payload: Json) -> list[Delta]:
    """Measures every tested edge of a manifest again, and compares."""
    runner, saes = load_assets(job, payload["provenance"])
    prompts: dict[int, list[PromptDesign]] = defaultdict(list)
    for row in payload["prompts"]:
        prompts[row["edge"]].append(PromptDesign.model_validate(row))
    deltas = []
    for done, number in enumerate(prompts):
        row = payload["edges"][number]
        design = Design.model_validate(row["design"])
        progress = job.phase(done / len(prompts), (done + 1) / len(prompts), "Testing the edges again.")
        effect = summarize(suppress(runner, saes, design, prompts[number], progress), design.scale)
        passed = effect.shortfall(payload["config"]["sign_frac"], payload["config"]["min_effect"]) is None
        before, after = [row["effect_size"], *row["null_effects"]], [effect.effect_size, *effect.null_effects]
        ends = ((design.up_layer, design.up_features), (design.down_layer, design.down_features))
        deltas.append(
            Delta(
                name=" -> ".join(f"{layer}:{'+'.join(map(str, features))}" for layer, features in ends),
                original=before[0],
                reproduced=after[0],
                delta=float(np.abs(np.subtract(after, before)).max()),
                same_verdict=passed == row["passed"],
            )
        )
    return deltas
