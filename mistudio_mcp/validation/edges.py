"""Validating edges by intervention.

1. For each edge, draw prompts in which both units fire, held-out first, and matched null features.
2. Suppress the upstream unit, and each null direction in turn, and read the downstream unit.
3. Judge the drop against the null, and add the attempt to the edge's history.
4. Write a manifest from which step 2 can be run again.
"""

from collections import defaultdict

import numpy as np

from mistudio_mcp.assets.models import load_model
from mistudio_mcp.assets.saes import load_sae
from mistudio_mcp.discovery.pairs import RunView
from mistudio_mcp.discovery.sampling import EdgeSampler
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.evidence import ALPHA, SAME_POSITION_DISCLOSURE
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json, abridged, call, leading
from mistudio_mcp.store.attempts import record_attempt, standings
from mistudio_mcp.store.manifests import write_manifest
from mistudio_mcp.store.records import DiscoveryRecord, ManifestRecord, ModelRecord, new_id
from mistudio_mcp.validation.experiment import Experiment
from mistudio_mcp.validation.provenance import describe_assets, environment, find_assets, fingerprints
from mistudio_mcp.validation.request import select
from mistudio_mcp.validation.schemas import Delta, ValidateEdges, ValidationResult
from mistudio_mcp.validation.suppression import Design, PromptDesign, suppress
from mistudio_mcp.validation.survival import summarize_orderings, survival_of
from mistudio_mcp.validation.verdict import summarize

KIND = "edge_validation"
CHARACTERS_PER_20_EDGES = 16_000
MOST_CHARACTERS = 40_000


def validate(job: Job, arguments: ValidateEdges) -> ValidationResult:
    run, selection = select(job.workspace, arguments)
    job.progress(0.01, "Choosing prompts.")
    sampler = EdgeSampler(run.capture)
    tests: dict[str, Experiment] = {}
    for pair in (pair for pairs in selection.values() for pair in pairs):
        if pair.edge.identity not in tests:
            test = Experiment.plan(sampler, pair.edge, pair.row["skip_share"], pair.standing, arguments)
            tests[pair.edge.identity] = test

    job.progress(0.03, "Loading the model.")
    model = job.catalog.get(ModelRecord, run.capture.record.model_id)
    layers = sorted({unit.layer for test in tests.values() for unit in (test.edge.up, test.edge.down)})
    records = [run.capture.sae(layer) for layer in layers]
    runner, saes = Runner(load_model(job, model)), {sae.layer: load_sae(job, sae) for sae in records}
    for number, test in enumerate(tests.values()):
        start, end = (0.05 + 0.94 * done / len(tests) for done in (number, number + 1))
        progress = job.phase(start, end, f"Testing edge {number + 1} of {len(tests)}.")
        if not test.obstacle:
            test.measured = suppress(runner, saes, test.design, test.prompts, progress)

    provenance = {
        **describe_assets(model, records),
        "capture": run.capture.record.model_dump(include={"id", "dataset_id", "dataset_fingerprint", "split"}),
        **environment(runner.model.device),
    }
    chosen = {name: [pair.edge.identity for pair in pairs] for name, pairs in selection.items()}
    return _store(job, run, arguments, tests, chosen, provenance)


def _store(
    job: Job,
    run: RunView,
    arguments: ValidateEdges,
    tests: dict[str, Experiment],
    chosen: dict[str, list[str]],
    provenance: Json,
) -> ValidationResult:
    manifest_id = new_id("manifest")
    job.seal()
    for identity, test in tests.items():
        if attempt := test.attempt(manifest_id):
            record_attempt(job.catalog, identity, attempt)
    edges, rows = [], []
    for (identity, test), standing in zip(tests.items(), standings(job.catalog, list(tests)), strict=True):
        edges.append(test.result(run.capture, standing))
        rows.append(test.manifest_row(edges[-1], standing, [name for name in chosen if identity in chosen[name]]))

    latest = {name: survival_of([tests[e].passed for e in ids], manifest_id) for name, ids in chosen.items()}
    record = job.catalog.get(DiscoveryRecord, run.record.id)
    orderings = summarize_orderings(latest, arguments, record.report["validation"])
    record.report["validation"] = orderings.model_dump(mode="json")
    job.catalog.put(record)
    if "selected" in latest:
        orderings = summarize_orderings(latest, arguments, earlier=None)
    overall = survival_of([test.passed for test in tests.values()], manifest_id)
    summary = {
        "survival": {name: survival.rate for name, survival in orderings.by_ordering.items()},
        **orderings.model_dump(mode="json", exclude={"settings"}),
        "n_tested": overall.tested,
        "n_passed": overall.passed,
        "expected_by_chance": round(ALPHA * overall.tested, 2),
    }
    payload = {
        "config": arguments.model_dump(mode="json"),
        "provenance": provenance,
        "summary": summary,
        "edges": rows,
        "prompts": [row for number, test in enumerate(tests.values()) for row in test.prompt_rows(number)],
    }
    job.keep(
        ManifestRecord(
            id=manifest_id,
            arguments=abridged(arguments),
            manifest_kind=KIND,
            sha256=write_manifest(job.staging(manifest_id), manifest_id, KIND, payload),
            fingerprints=fingerprints(provenance),
            discovery_run_id=record.id,
            summary={name: summary[name] for name in ("survival", "uplift", "n_tested", "n_passed")},
        )
    )
    shown = leading(edges, min(MOST_CHARACTERS, CHARACTERS_PER_20_EDGES * max(20, len(edges)) // 20))
    advice = call("reproduce_validation", manifest_id=manifest_id)
    if len(shown) < len(edges):
        rest = call("get_validation_manifest", manifest_id=manifest_id, section="edges", offset=len(shown))
        advice = f"{rest} has the other edges. Then {advice}."
    return ValidationResult(
        manifest_id=manifest_id,
        lag0_disclosure=SAME_POSITION_DISCLOSURE,
        edges=shown,
        total=len(edges),
        next=advice,
        **summary,
    )


def rerun(job: Job, payload: Json) -> list[Delta]:
    """Measures every tested edge of a manifest again, and compares."""
    model, records = find_assets(job.catalog, payload["provenance"])
    runner, saes = Runner(load_model(job, model)), {sae.layer: load_sae(job, sae) for sae in records}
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
