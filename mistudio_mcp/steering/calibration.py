"""Calibrating a circuit's dial.

1. Onset: the least dial that moves the next-token distribution on fixed text. No judge is asked.
2. Test the judge on answers known to be right and known to be wrong.
3. Choose probes that the unsteered model answers rightly.
4. Cliff: the greatest dial at which every probe is still judged right.
5. Clamp the circuit's dial to that band. A reproduction stops before this.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from mistudio_mcp.assets.models.registration import fetch_model
from mistudio_mcp.assets.provenance import Delta, keep_manifest
from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.notes import Budget, Calibration
from mistudio_mcp.features.interchange import parse
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json, call, leading, rounded
from mistudio_mcp.steering.artifacts import Recipe, of_circuit
from mistudio_mcp.steering.band import MAX_DIAL, ONSET_KL, Cliff, find_cliff, find_onset
from mistudio_mcp.steering.core import SteeredModel
from mistudio_mcp.steering.endpoint_judge import EndpointJudge
from mistudio_mcp.steering.judge import Answer, Hearing, Judge, Unreliable
from mistudio_mcp.steering.local_judge import LocalJudge
from mistudio_mcp.steering.payloads import DialSearch, strength_rows, strengths_of
from mistudio_mcp.steering.probes import ProbeChoice, rounds, theme_of
from mistudio_mcp.steering.request import JudgeChoice, allowed_endpoint, choose_judge
from mistudio_mcp.steering.schemas import ANSWER_TOKENS, Band, Calibrate, Calibrated, Probe, Status
from mistudio_mcp.store.manifests import StoredManifest
from mistudio_mcp.store.records import new_id

KIND = "calibration"
LOW_CLIFF = 0.2
SHOWN_PROBES = 8000
"""Characters."""
LEAST_ANSWER_TOKENS = 8

Candidates = Callable[[Judge], Iterator[tuple[str, list[Probe]]]]


@dataclass
class Search:
    job: Job
    model: SteeredModel
    arguments: Calibrate
    choice: JudgeChoice
    drift: dict[float, float] = field(default_factory=dict)
    selection: ProbeChoice = field(default_factory=ProbeChoice)
    steps: list[Json] = field(default_factory=list)
    hearing: Hearing | None = None
    onset: float | None = None
    cliff: Cliff | None = None

    def run(self, candidates: Candidates) -> tuple[Status, str]:
        meter, progress = self.model.drift_meter(), self.job.phase(0.05, 0.15, "Finding the onset.")

        def drift(dial: float) -> float:
            progress(len(self.drift) / 12)
            return self.drift.setdefault(dial, rounded(meter(dial)))

        if (onset := find_onset(drift)) is None:
            most = max(self.drift.values())
            return (
                "no_band",
                f"up to dial 2 the output drifts by {most:.2g} nats at most, under {ONSET_KL}; raise the strengths",
            )
        self.onset = onset
        self.job.progress(0.15, "Testing the judge.")
        self.hearing = Hearing(_open(self.job, self.choice), lambda: self.job.progress(0, "Judging."))
        try:
            return self._judge(self.hearing, candidates, onset)
        except Unreliable as problem:
            return "judge_unreliable", f"{problem}; use a stronger judge_model, or an endpoint"
        finally:
            self.choice.greedy = getattr(self.hearing.judge, "is_greedy", True)

    def _judge(self, hearing: Hearing, candidates: Candidates, onset: float) -> tuple[Status, str]:
        hearing.examine()
        self.job.progress(0.25, "Choosing probes.")
        n = len(self.arguments.probes or []) or self.arguments.probe_count
        fitting = (
            (source, [probe for probe in probes if self.model.room_after(probe.prompt) >= LEAST_ANSWER_TOKENS])
            for source, probes in candidates(hearing.judge)
        )
        self.selection.fill(n, fitting, lambda probes: self._answers(probes, [0])[0], self.model.confidence, hearing)
        if not (probes := self.selection.probes):
            return (
                "no_usable_probes",
                f"the unsteered model answered none of {len(self.selection.tried)} probes; give easier ones",
            )

        def holds(dials: Sequence[float]) -> list[bool]:
            self.job.progress(0.35 + 0.6 * len(self.steps) / self.arguments.step_budget, "Finding the cliff.")
            for dial, outputs in self._answers(probes, dials).items():
                verdicts = [
                    hearing.is_correct(Answer(p.prompt, p.expected, out))
                    for p, out in zip(probes, outputs, strict=True)
                ]
                self.steps.append({"dial": dial, "outputs": outputs, "correct": verdicts})
            return [all(step["correct"]) for step in self.steps[-len(dials) :]]

        cliff = find_cliff(holds, onset, self.arguments.step_budget)
        if cliff.dial < onset:
            return "no_band", f"a probe is already wrong at the onset, dial {onset:g}"
        self.cliff = cliff
        end = f"they break at {cliff.first_failure:g}" if cliff.first_failure else "no cliff was found"
        caveat = "; they hold again at a higher dial" * cliff.non_monotone
        caveat += f"; it rests on {len(probes)} of them, so read transcripts before using it" * (len(probes) < 3)
        caveat += "; the band is too low to resolve well, so lower the strengths" * (cliff.dial < LOW_CLIFF)
        return (
            "calibrated",
            f"of {len(self.steps)} dials judged, the probes hold up to {cliff.dial:g}, and {end}{caveat}",
        )

    def _answers(self, probes: Sequence[Probe], dials: Sequence[float]) -> dict[float, list[str]]:
        length = max(1, min(ANSWER_TOKENS, *(self.model.room_after(probe.prompt) for probe in probes)))
        prompts = [self.model.tokens(probe.prompt, length) for probe in probes]
        return self.model.outputs(prompts, dials, length, lambda _: self.job.progress(0, "Generating."))

    @property
    def figures(self) -> dict[str, float]:
        if self.onset is None:
            return {"greatest drift": max(self.drift.values())}
        if self.cliff is None:
            return {"onset": self.onset}
        sweet_spot = rounded(max(self.onset, self.cliff.dial - self.arguments.margin))
        return {"onset": self.onset, "sweet_spot": sweet_spot, "cliff": self.cliff.dial}


def _open(job: Job, choice: JudgeChoice) -> Judge:
    if choice.endpoint is None:
        folder, choice.revision, files = fetch_model(job, choice.model, choice.revision)
        return LocalJudge(job.device.instruction_model(folder, files))
    settings, url = job.workspace.judges, allowed_endpoint(job.workspace, choice.endpoint)
    key = settings.judge_api_key if url == settings.judge_endpoint else None
    judge = EndpointJudge(url, choice.model, key, settings.judge_timeout)
    job.cleanup.callback(judge.close)
    return judge


def calibrate(job: Job, arguments: Calibrate) -> Calibrated:
    circuit = Circuit.load(job.workspace, arguments.circuit_id)
    recipe, choice = of_circuit(circuit), choose_judge(job.workspace, arguments.judge_endpoint, arguments.judge_model)
    search = Search(job, SteeredModel(job, recipe.provenance, recipe.strengths), arguments, choice)
    given, theme = arguments.probes or [], theme_of(circuit)
    status, reason = search.run(
        lambda judge: rounds(given, judge, len(given) or arguments.probe_count, theme, arguments.seed)
    )

    manifest_id, band = new_id("manifest"), None
    if search.cliff:
        band = Band(
            **search.figures,
            cliff_reached=search.cliff.first_failure is not None,
            first_failure=search.cliff.first_failure,
            non_monotone=search.cliff.non_monotone,
            probe_set=[probe.model_dump() for probe in search.selection.probes],
            judge_metric_id=choice.metric_id,
            step_budget=arguments.step_budget,
            onset_kl=ONSET_KL,
            manifest_ref=manifest_id,
        )
    summary = {"calibration_status": status, "reason": reason, "figures": search.figures, "judge": choice.model_dump()}
    payload = DialSearch(
        provenance=recipe.provenance,
        summary=summary,
        steps=sorted(search.steps, key=lambda step: step["dial"]),
        probes=search.selection.tried,
        drift=[{"dial": dial, "kl": kl} for dial, kl in sorted(search.drift.items())],
        verdicts=search.hearing.rows if search.hearing else [],
        strengths=strength_rows(recipe.strengths),
    )
    keep_manifest(job, manifest_id, KIND, arguments, payload, circuit_id=circuit.record.id)
    is_current = _apply(job, recipe, arguments.circuit_id, manifest_id, band)
    section = (
        "steps" if search.steps else "probes" if search.selection.tried else "verdicts" if search.hearing else "drift"
    )
    advice = f"{call('get_validation_manifest', manifest_id=manifest_id, section=section)} shows what this rests on."
    return Calibrated(
        manifest_id=manifest_id,
        calibration_status=status,
        reason=reason,
        calibration=band and band.model_copy(update={"probe_set": leading(band.probe_set, SHOWN_PROBES)}),
        applied=is_current and band is not None,
        judge=choice.model_dump(),
        steps=[
            {"dial": step["dial"], "correct": sum(step["correct"]), "of": len(step["correct"])}
            for step in payload.steps
        ],
        replaced_probes=[
            probe.prompt[:200] for probe in given if search.selection.tried and probe not in search.selection.probes
        ],
        next=advice
        if is_current
        else "The circuit was edited meanwhile, so this does not count for it. Calibrate again.",
    )


def _apply(job: Job, recipe: Recipe, circuit_id: str, manifest_id: str, band: Band | None) -> bool:
    """Returns whether the circuit still is the one that was measured."""
    circuit = Circuit.load(job.workspace, circuit_id)
    record, about, measured = circuit.record, circuit.structure.about, recipe.circuit
    is_same = measured and measured.record.structure_revision == record.structure_revision
    if not is_same or circuit.structure.strengths() != recipe.strengths:
        return False
    record.calibration_manifests.append(manifest_id)
    if band:
        about.calibration, about.budget = parse(Calibration, band.model_dump()), about.budget or Budget()
        about.budget.set_dial(band.sweet_spot, band.onset, band.cliff)
        circuit.structure.write_into(record)
    job.catalog.put(record)
    return True


def rerun(job: Job, manifest: StoredManifest) -> list[Delta]:
    """With the probes that were tried then, in the same rounds."""
    payload = manifest.payload(DialSearch)
    summary, by_source = payload.summary, dict[str, list[Probe]]()
    for row in payload.probes:
        by_source.setdefault(row["source"], []).append(Probe(prompt=row["prompt"], expected=row["expected"]))
    model = SteeredModel(job, payload.provenance, strengths_of(payload))
    search = Search(job, model, Calibrate.model_validate(payload.config), JudgeChoice.model_validate(summary["judge"]))
    status, _ = search.run(lambda _: iter(by_source.items()))
    return [
        Delta(
            name=name if name in search.figures else f"{name} (not found again: {status})",
            original=before,
            reproduced=(after := search.figures.get(name, 0)),
            delta=min(MAX_DIAL, abs(after - before)),
            same_verdict=status == summary["calibration_status"],
        )
        for name, before in summary["figures"].items()
    ]
