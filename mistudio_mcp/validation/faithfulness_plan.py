"""Choosing the prompts and the controls of a faithfulness test."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from mistudio_mcp.assets.provenance import describe_assets, load_assets
from mistudio_mcp.behaviors.baseline import Baseline
from mistudio_mcp.behaviors.drafting import load_behavior
from mistudio_mcp.capture.view import CaptureView, Unit
from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.discovery.sampling import EdgeSampler, own_stream
from mistudio_mcp.errors import Refusal
from mistudio_mcp.experiments.controls import draw_matched
from mistudio_mcp.graph.evidence import MIN_NULL_SAMPLES, MIN_PROMPTS
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json
from mistudio_mcp.store.events import Array
from mistudio_mcp.store.records import METHODS_REVISION, BehaviorRecord
from mistudio_mcp.validation.ablation import CircuitDesign, total_activations
from mistudio_mcp.validation.faithfulness_request import RunFaithfulness
from mistudio_mcp.validation.subjects import CircuitPrompt, behavior_examples

CONTROLS = 20


@dataclass(frozen=True)
class Plan:
    provenance: Json
    design: CircuitDesign
    prompts: list[Json]
    """Circuit prompts, or a behaviour's items."""
    behavior: Json | None
    """The rest of that behaviour."""


def plan_on_capture(circuit: Circuit, capture: CaptureView, arguments: RunFaithfulness) -> Plan:
    *lower, top_layer = layers = circuit.definition.features_by_layer()
    top = [member.unit for member in circuit.members if member.layer == top_layer]
    rng = own_stream(circuit.identity, arguments.seed, arguments.n_prompts)
    prompts = _prompts(EdgeSampler(capture), top, arguments.n_prompts, rng)
    design = _design(layers, {layer: capture.statistic(layer, "events") for layer in lower}, top, arguments, rng)
    return Plan(capture.provenance(layers), design, [prompt.model_dump() for prompt in prompts], None)


def plan_on_behavior(job: Job, circuit: Circuit, record: BehaviorRecord, arguments: RunFaithfulness) -> Plan:
    """A stand-in takes its member's activations, so one that is silent on these few prompts serves too."""
    layers, rng = (
        circuit.definition.features_by_layer(),
        own_stream(circuit.identity, arguments.seed, arguments.n_prompts),
    )
    chosen = sorted(rng.permutation(record.n_examples)[: arguments.n_prompts].tolist())
    whole = load_behavior(job.workspace, record)
    behavior = whole.subset(chosen)
    provenance = describe_assets(circuit.require_model(), list(circuit.require_saes().values()))
    runner, saes = load_assets(job, provenance)
    if record.methods_revision < METHODS_REVISION and (why := Baseline(runner, whole).why_not_shown):
        raise Refusal(f"Not testable: the model does not show behaviour {record.id}: {why}.")
    subjects = behavior_examples(runner, list(layers), behavior)
    totals = {layer: 1 + total_activations(saes[layer], layer, subjects).cpu().numpy().round(3) for layer in layers}
    rest = {"id": record.id, "name": record.name, **behavior.model_dump(exclude={"items"})}
    return Plan(
        provenance, _design(layers, totals, [], arguments, rng), [item.model_dump() for item in behavior.items], rest
    )


def _design(
    layers: Mapping[int, list[int]],
    counts: Mapping[int, Array],
    top: list[Unit],
    arguments: RunFaithfulness,
    rng: np.random.Generator,
) -> CircuitDesign:
    return CircuitDesign(
        lower={layer: layers[layer] for layer in counts},
        top_layer=max(layers),
        top_units=[list(unit.features) for unit in top],
        controls=[{at: _stand_ins(counts[at], at, layers[at], rng) for at in counts} for _ in range(CONTROLS)],
        with_sufficiency=arguments.mode == "both",
        k_nonmembers=arguments.k_nonmembers,
        ablate_all_n=arguments.ablate_all_n,
    )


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


def _stand_ins(counts: Array, layer: int, members: list[int], rng: np.random.Generator) -> list[int]:
    """For each member, another live feature that fires about as much."""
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
