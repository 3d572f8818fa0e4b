"""The attribution pass: a gradient estimate of what validation would measure.

Write the residual as the SAE's reconstruction plus an error that is held constant. The forward pass
is then the clean one, and a_u * d(a_d)/d(a_u) is the gradient at the residual, dotted with the
upstream feature's contribution. So one backward pass per prompt gives the score and its controls.

1. Draw discovery-partition prompts in which the two units fire together.
2. Differentiate the downstream activation, summed over the tokens where the upstream unit fires or,
   across positions, over the queries linked to those.
3. Dot it with the contribution, and with control directions of the same norm.
   The gradient at the downstream site gives the part that the skip connection carries.
4. Divide by the number of tokens and the downstream scale, so that scores compare across edges.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from mistudio_mcp.assets.dictionaries.registered import load_sae
from mistudio_mcp.assets.models.registration import load_model
from mistudio_mcp.discovery.pairs import Edge
from mistudio_mcp.discovery.request import top_pairs, usable_run
from mistudio_mcp.discovery.sampling import EdgeSampler, Prompt, own_stream
from mistudio_mcp.discovery.schemas import AttributionResult, RunAttribution
from mistudio_mcp.engine.runner import GradientRequest, Runner
from mistudio_mcp.engine.sae import SaeAdapter
from mistudio_mcp.experiments.controls import rank_test
from mistudio_mcp.graph.evidence import ALPHA, DEFAULT_SIGN_FRACTION, ROUNDING_FLOOR, Attempt, Rung
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import call
from mistudio_mcp.store.attempts import record_attempt
from mistudio_mcp.store.events import Array, Windows
from mistudio_mcp.store.files import digest
from mistudio_mcp.store.records import DiscoveryRecord, ModelRecord

CONTROLS = 20
MIN_PROMPTS = 3
CACHED_TOKENS = 16_384
ENCODED_TOGETHER = 64


@dataclass
class Scoring:
    edge: Edge
    prompts: list[Prompt]
    controls: list[int]
    sums: dict[int, Array] = field(default_factory=dict)
    """Per window, summed over its tokens: the upstream unit, each control, and the skip connection alone."""


def attribute(job: Job, arguments: RunAttribution) -> AttributionResult:
    run = usable_run(job.workspace, arguments.run_id, arguments.force)
    job.progress(0.01, "Choosing prompts.")
    sampler = EdgeSampler(run.capture)
    scorings = []
    for pair in top_pairs(run, "coact", arguments.edge_type, arguments.k):
        rng = own_stream(pair.edge.identity, "attribution", arguments.seed, arguments.prompt_limit)
        prompts = list(islice(sampler.prompts(pair.edge, rng, heldout_first=False), arguments.prompt_limit))
        controls = sampler.controls(pair.edge, CONTROLS, rng)
        scorings.append(Scoring(pair.edge, prompts, controls))
        job.progress(0.02, "Choosing prompts.")

    job.progress(0.03, "Loading the model.")
    runner = Runner(load_model(job, job.catalog.get(ModelRecord, run.capture.record.model_id)))
    saes = {layer: load_sae(job, run.capture.sae(layer)) for layer in run.capture.layers}
    measure(runner, saes, sampler.windows, scorings, job.phase(0.05, 0.99, "Taking gradients."))
    attempts = [_judge(scoring, sampler, job.task_id) for scoring in scorings]

    job.seal()
    for scoring, attempt in zip(scorings, attempts, strict=True):
        record_attempt(job.catalog, scoring.edge.identity, attempt)
    record = job.catalog.get(DiscoveryRecord, run.record.id)
    job.catalog.put(record.model_copy(update={"last_attribution_task": job.task_id}))
    return AttributionResult(
        run_id=record.id,
        n_scored=len(attempts),
        n_supported=sum(bool(attempt.passed) for attempt in attempts),
        next=call("validate_circuit_edges", run_id=record.id, ordering="both"),
    )


def measure(
    runner: Runner,
    saes: Mapping[int, SaeAdapter],
    windows: Windows,
    scorings: Sequence[Scoring],
    progress: Callable[[float], None],
) -> None:
    """Fills in the sums. A window's clean pass is shared by all the edges that use it."""
    uses: dict[int, dict[int, list[tuple[Scoring, Prompt]]]] = defaultdict(lambda: defaultdict(list))
    for scoring in scorings:
        for prompt in scoring.prompts:
            uses[scoring.edge.up.layer][prompt.window].append((scoring, prompt))
    done, total = 0, sum(len(scoring.prompts) for scoring in scorings)
    for layer, by_window in uses.items():
        lengths = {window: 1 + max(p.read_positions[-1] for _, p in used) for window, used in by_window.items()}
        ordered = sorted(lengths, key=lengths.__getitem__)
        for chunk in np.array_split(ordered, min(len(ordered), 1 + sum(lengths.values()) // CACHED_TOKENS)):
            cleans = runner.clean_runs([windows.tokens(window)[: lengths[window]] for window in chunk], [layer])
            by_target: dict[int, list[tuple[Scoring, Prompt, GradientRequest]]] = defaultdict(list)
            for window, clean in zip(chunk, cleans, strict=True):
                for scoring, prompt in by_window[window]:
                    request = GradientRequest(clean, prompt.positions, prompt.read_positions)
                    by_target[scoring.edge.down.layer].append((scoring, prompt, request))
            for read_layer, items in by_target.items():
                edges, requests = [item[0].edge for item in items], [item[2] for item in items]
                objective = partial(_downstream_total, saes[read_layer], edges, partial(progress, done / total))
                gradients = runner.gradients(requests, layer, read_layer, objective)
                for start in range(0, len(items), ENCODED_TOGETHER):
                    part = slice(start, start + ENCODED_TOGETHER)
                    _add_sums(saes[layer], layer, items[part], gradients[part])
                done += len(items)


def _downstream_total(
    sae: SaeAdapter,
    edges: Sequence[Edge],
    check_in: Callable[[], None],
    indices: Sequence[int],
    residuals: Sequence[Tensor],
) -> Tensor:
    check_in()
    parts = sae.activations(torch.cat(list(residuals))).split([len(rows) for rows in residuals])
    values = [part[:, list(edges[n].down.features)].amax(-1) for n, part in zip(indices, parts, strict=True)]
    return torch.cat(values).sum()


def _add_sums(
    sae: SaeAdapter,
    layer: int,
    items: Sequence[tuple[Scoring, Prompt, GradientRequest]],
    gradients: Sequence[tuple[Tensor, Tensor]],
) -> None:
    residuals = [request.clean.residuals[layer][prompt.positions] for _, prompt, request in items]
    encodings, sums = sae.activations(torch.cat(residuals)).split(list(map(len, residuals))), []
    for (scoring, _, _), residual, encoded, (at_source, at_read) in zip(
        items, residuals, encodings, gradients, strict=True
    ):
        vectors = sae.matched_vectors(
            sae.contribution(residual, scoring.edge.up.features, encoded=encoded), scoring.controls
        )
        skipped = at_read if scoring.edge.positions == "same" else 0
        sums.append(torch.cat([vectors * at_source, vectors[:1] * skipped]).sum((1, 2)))
    for (scoring, prompt, _), values in zip(items, torch.cat(sums).cpu().split(list(map(len, sums))), strict=True):
        scoring.sums[prompt.window] = values.numpy()


def _judge(scoring: Scoring, sampler: EdgeSampler, task_id: str) -> Attempt:
    sums = np.array([scoring.sums[prompt.window] for prompt in scoring.prompts], np.float64)
    n_tokens = sum(len(prompt.read_positions) for prompt in scoring.prompts)
    scores = sums.sum(axis=0) / (n_tokens * sampler.scale(scoring.edge.down))
    score, sign_consistency = float(scores[0]), float(np.mean(sums[:, 0] > 0))
    p_value, threshold = rank_test(score, scores[1:-1])
    failures = {
        "the score is not positive": score <= ROUNDING_FLOOR,
        f"fewer than {MIN_PROMPTS} prompts": len(sums) < MIN_PROMPTS,
        "the sign is not consistent": sign_consistency < DEFAULT_SIGN_FRACTION,
        "too few control features": threshold is None,
        "not above the controls": p_value > ALPHA,
    }
    reason = next((text for text, failed in failures.items() if failed), None)
    prompts = [sampler.windows.fingerprint(prompt.window) for prompt in scoring.prompts]
    details = {
        "score": score,
        "sum": float(sums[:, 0].sum()),
        "direct_share": float(scores[-1]) / score if reason is None and scoring.edge.positions == "same" else None,
        "n_tokens": n_tokens,
        "sign_consistency": sign_consistency,
        "control_threshold": threshold,
        "supported": reason is None,
        "reason": reason,
        "prompts": prompts,
        "controls": scoring.controls,
    }
    draw = digest(sorted(prompts), scoring.controls)
    passed = reason is None if len(sums) >= MIN_PROMPTS and threshold is not None else None
    return Attempt(Rung.ATTRIBUTION, task_id, draw, passed, bool(passed), True, details)
