"""Testing whether a circuit's lower members are necessary and sufficient for its top ones.

1. Draw prompts on which the top members fire, held-out first, and matched random feature sets.
2. Read the top members with the members ablated, the non-members ablated, and everything ablated.
3. Compare the two ratios with those of the random sets, and add the attempt to the circuit's history.
"""

import math
from dataclasses import fields
from itertools import chain, zip_longest

import numpy as np

from mistudio_mcp.capture.units import CaptureView, Unit
from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.discovery.controls import draw_matched
from mistudio_mcp.discovery.sampling import EdgeSampler, own_stream
from mistudio_mcp.errors import Refusal
from mistudio_mcp.evidence import MIN_NULL_SAMPLES, MIN_PROMPTS, Attempt, Rung
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json, call, rounded
from mistudio_mcp.store.attempts import record_attempt
from mistudio_mcp.store.files import digest
from mistudio_mcp.store.records import CircuitRecord, new_id
from mistudio_mcp.validation.ablation import CircuitDesign, CircuitPrompt, ablate
from mistudio_mcp.validation.faithfulness_request import FaithfulnessResult, RunFaithfulness, TopMember, resolve
from mistudio_mcp.validation.provenance import describe_sources, keep_manifest, load_assets
from mistudio_mcp.validation.ratios import Outcomes, Ratio, Verdict, judge
from mistudio_mcp.validation.schemas import Delta

KIND = "faithfulness"
METRIC = "top_member_activation"
CONTROLS = 20


def run_faithfulness(job: Job, arguments: RunFaithfulness) -> FaithfulnessResult:
    circuit, capture = resolve(job.workspace, arguments)
    job.progress(0.01, "Choosing prompts.")
    *lower, top_layer = layers = circuit.definition.features_by_layer()
    top = [member.unit for member in circuit.members if member.layer == top_layer]
    rng = own_stream(circuit.identity, arguments.seed, arguments.n_prompts)
    prompts = _prompts(EdgeSampler(capture), top, arguments.n_prompts, rng)
    design = CircuitDesign(
        lower={layer: layers[layer] for layer in lower},
        top_layer=top_layer,
        top_units=[list(unit.features) for unit in top],
        controls=[{layer: _stand_ins(capture, layer, layers[layer], rng) for layer in lower} for _ in range(CONTROLS)],
        with_sufficiency=arguments.mode == "both",
        k_nonmembers=arguments.k_nonmembers,
        ablate_all_n=arguments.ablate_all_n,
    )
    job.progress(0.03, "Loading the model.")
    provenance = describe_sources(job, capture, list(layers))
    rows = ablate(*load_assets(job, provenance), design, prompts, job.phase(0.05, 0.99, "Ablating."))
    verdict = judge(_outcomes(rows), arguments.seed)
    summary, details = _summary(verdict, rows, arguments), _details(verdict, rows, capture, top)

    manifest_id = new_id("manifest")
    sections = {
        "summary": summary | details,
        "design": design.model_dump(mode="json"),
        "prompts": [prompt.model_dump() | row for prompt, row in zip(prompts, rows, strict=True)],
    }
    keep_manifest(job, manifest_id, KIND, arguments, provenance, sections, summary, circuit_id=circuit.record.id)
    draw = digest(sorted(prompt.tokens for prompt in prompts), design.controls)
    why_uncounted = _why_uncounted(circuit, design)
    passed = None if why_uncounted else verdict.passed
    attempt = Attempt(Rung.FAITHFUL, manifest_id, draw, passed, bool(passed), True, {"mode": arguments.mode})
    record_attempt(job.catalog, circuit.identity, attempt)
    record = job.catalog.get(CircuitRecord, circuit.record.id)
    advice = "The circuit was edited during the test, so this result does not count for it. Test it again."
    if record.structure_revision == circuit.record.structure_revision:
        record.faithfulness_manifests.append(manifest_id)
        job.catalog.put(record)
        advice = call("render_circuit", circuit_id=record.id)
    now = Circuit(job.workspace, record)
    return FaithfulnessResult(
        manifest_id=manifest_id,
        capture_run_id=capture.record.id,
        rung=now.rung,
        rung_note=why_uncounted or now.next_step,
        next=advice,
        **summary,
        **details,
    )


def _why_uncounted(circuit: Circuit, design: CircuitDesign) -> str | None:
    """A milder test is reported, but must not outvote the full one."""
    fewest = min(design.ablate_all_n or math.inf, (design.with_sufficiency and design.k_nonmembers) or math.inf)
    if any(fewest < circuit.saes[layer].n_features for layer in design.lower):
        return "This test does not count towards rung 3, as k_nonmembers or ablate_all_n makes it milder."
    full = [a.passed for a in circuit.history.attempts if a.details["mode"] == "both" and a.passed is not None]
    if not design.with_sufficiency and full and 2 * sum(full) <= len(full):
        return "This test does not count towards rung 3, as it leaves out sufficiency after the full test failed."
    return None


def _prompts(sampler: EdgeSampler, top: list[Unit], n: int, rng: np.random.Generator) -> list[CircuitPrompt]:
    """The top members take turns, so that a frequent one does not crowd out a rare one. Strong firings come first:
    most of a feature's firings are faint, and say little about what it stands for."""
    windows, chosen = sampler.windows, dict[int, CircuitPrompt]()
    queues = [
        chain(*(sampler.windows_with(tokens, rng, heldout_first=True) for tokens in (strong, sampler.tokens(unit))))
        for unit, strong in zip(top, sampler.strong_tokens(top), strict=True)
    ]
    for window in chain.from_iterable(zip_longest(*queues)):
        if window is not None and (document := int(windows.document[window])) not in chosen:
            read = [sampler.positions(window, unit) for unit in top]
            length = 1 + max(chain.from_iterable(read))
            tokens = windows.tokens(window)[:length].tolist()
            if any(tokens == other.tokens for other in chosen.values()):
                continue
            chosen[document] = CircuitPrompt(
                document=document,
                heldout=bool(windows.heldout[window]),
                tokens=tokens,
                ablated_positions=[position for position in sampler.positions(window) if position < length],
                read_positions=read,
            )
        if len(chosen) == n:
            break
    if len(chosen) < MIN_PROMPTS:
        raise Refusal(
            f"Not testable: the top members fire in {len(chosen)} distinct contexts of this capture, and "
            f"{MIN_PROMPTS} are needed. Capture text on which they fire."
        )
    return list(chosen.values())


def _stand_ins(capture: CaptureView, layer: int, members: list[int], rng: np.random.Generator) -> list[int]:
    """For each member, another live feature that fires about as often."""
    counts = capture.statistic(layer, "events")
    allowed = (counts > 0) & ~np.isin(np.arange(len(counts)), members)
    if allowed.sum() < max(MIN_NULL_SAMPLES, len(members)):
        raise Refusal(
            f"Not testable: layer {layer} has only {allowed.sum()} other live features to draw controls from."
        )
    drawn = []
    for member in members:
        drawn.append(int(rng.choice(draw_matched(counts, allowed, counts[member], CONTROLS, rng))))
        allowed[drawn[-1]] = False
    return drawn


def _outcomes(rows: list[Json]) -> Outcomes:
    columns = {field.name: [row[field.name] for row in rows] for field in fields(Outcomes)}
    present: Json = {name: None if values[0] is None else np.array(values) for name, values in columns.items()}
    return Outcomes(**present)


def _summary(verdict: Verdict, rows: list[Json], arguments: RunFaithfulness) -> Json:
    """What the circuit shows of this test."""
    summary: Json = {"metric_id": METRIC, "passed": verdict.passed, "reason": verdict.reason, "n_prompts": len(rows)}
    for name, ratio in _ratios(verdict).items():
        summary[name] = rounded(ratio.value) if ratio else None
        summary[f"{name}_interval"] = [rounded(end) for end in ratio.interval] if ratio else None
    clean, without_all = (sum(row[name] for row in rows) for name in ("clean", "without_all"))
    return summary | {
        "mode": arguments.mode,
        "sufficiency_k": arguments.k_nonmembers if arguments.mode == "both" else None,
        "ablate_all_n": arguments.ablate_all_n,
        "all_ablated_drop": rounded(1 - without_all / clean) if clean else 0.0,
    }


def _ratios(verdict: Verdict) -> dict[str, Ratio | None]:
    return {"necessity": verdict.necessity, "sufficiency": verdict.sufficiency}


def _details(verdict: Verdict, rows: list[Json], capture: CaptureView, top: list[Unit]) -> Json:
    clean, ablated = (np.sum([row[name] for row in rows], axis=0) for name in ("units_clean", "units_without_members"))
    firing = np.count_nonzero([row["units_clean"] for row in rows], axis=0).tolist()
    shifts = np.mean([row["output_kl"] for row in rows], axis=0)
    controls = {
        name: ratio and {"mean": float(np.mean(ratio.controls)), "max": max(ratio.controls), "p_value": ratio.p_value}
        for name, ratio in _ratios(verdict).items()
    }
    members = (
        TopMember(
            **capture.describe(unit).model_dump(), drop_share=1 - after / before if before > 0 else None, n_prompts=n
        )
        for unit, before, after, n in zip(top, clean, ablated, firing, strict=True)
    )
    return {
        "control": {"n": CONTROLS, **controls},
        "top_members": [member.model_dump() for member in members],
        "output_shift": {"members": float(shifts[0]), "controls": float(shifts[1:].mean())},
    }


def rerun(job: Job, payload: Json) -> list[Delta]:
    """Compares the ratios, and B under each ablation as a share of its clean value, which a null ratio has too."""
    design = CircuitDesign.model_validate(payload["design"])
    prompts = [CircuitPrompt.model_validate(row) for row in payload["prompts"]]
    rows = ablate(*load_assets(job, payload["provenance"]), design, prompts, job.phase(0.05, 1, "Ablating again."))
    before, after = _outcomes(payload["prompts"]), _outcomes(rows)
    first, second = (judge(outcomes, payload["config"]["seed"]) for outcomes in (before, after))
    scale = float(before.clean.sum()) or 1.0
    figures = {
        name: [np.atleast_1d(values.sum(axis=0) / scale) for values in (recorded, vars(after)[name])]
        for name, recorded in vars(before).items()
        if recorded is not None
    }
    for name, recorded_ratio in _ratios(first).items():
        if recorded_ratio and (new_ratio := _ratios(second)[name]):
            figures[name] = [np.array([ratio.value, *ratio.controls]) for ratio in (recorded_ratio, new_ratio)]
    return [
        Delta(
            name=name,
            original=old[0],
            reproduced=new[0],
            delta=np.abs(new - old).max(),
            same_verdict=first.reason == second.reason,
        )
        for name, (old, new) in figures.items()
    ]
