"""Checks on requests for discovery and attribution."""

from mistudio_mcp.capture.links import require_links
from mistudio_mcp.capture.listing import usable_capture
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.discovery.guidance import next_step
from mistudio_mcp.discovery.pairs import Pair, RunView
from mistudio_mcp.discovery.schemas import Ordering, PairFilter, RunAttribution, RunDiscovery
from mistudio_mcp.discovery.scope import Scope
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.schema import Json, call
from mistudio_mcp.store.records import DiscoveryRecord, TraceRecord
from mistudio_mcp.store.workspace import Workspace


def admit_discovery(workspace: Workspace, arguments: RunDiscovery) -> Admission:
    capture = CaptureView(workspace, usable_capture(workspace, arguments.capture_run_id, arguments.force))
    if not capture.pairs:
        raise Refusal(
            "An edge needs one SAE to write before another reads, and this capture has no two layers of that kind. "
            "Call start_circuit_capture with more."
        )
    if arguments.positions == "attention":
        require_links(capture, [(capture.saes[up].site, capture.saes[down].site) for up, down in capture.pairs])
    clusters = [cluster for ids in Scope.of(capture, arguments).numbering.clusters.values() for cluster in ids]

    def evidence(result: Json) -> object:
        run = RunView(workspace, workspace.catalog.get(DiscoveryRecord, result["run_id"]))
        shown = [run.describe(pair).model_dump(mode="json") for pair in run.first(len(result["candidates"]))]
        return shown, run.record.report, next_step(run)

    return Admission([capture.record.id, *clusters], clusters, evidence=evidence)


def usable_run(workspace: Workspace, run_id: str, force: bool) -> RunView:
    """A run whose edges can be put to the model. One that was mined with `force` keeps that choice."""
    if workspace.catalog.kind_of(run_id) == TraceRecord.kind:
        raise Refusal(
            f"{run_id} is a trace, whose edges have their scores. Call {call('validate_circuit_edges', run_id=run_id)}."
        )
    record = workspace.catalog.get(DiscoveryRecord, run_id)
    usable_capture(workspace, record.capture_run_id, force or bool(record.report["stale_override"]))
    return RunView(workspace, record)


def top_pairs(run: RunView, ordering: Ordering, wanted: PairFilter, k: int) -> list[Pair]:
    pairs = run.select(ordering, wanted)
    if not pairs and wanted.limits:
        raise Refusal(f"No pair of run {run.record.id} meets {wanted.filters}. Lower those limits, or leave them out.")
    of_type = wanted.edge_type
    if not pairs:
        raise Refusal(
            f"Run {run.record.id} has no candidates{f' of type {of_type}' if of_type else ''}. "
            "Its report shows where pairs dropped out; capture more text, or mine with other settings."
        )
    return pairs[:k]


def admit_attribution(workspace: Workspace, arguments: RunAttribution) -> Admission:
    run = usable_run(workspace, arguments.run_id, arguments.force)
    top_pairs(run, "coact", arguments, arguments.k)

    def evidence(_result: Json) -> object:
        return [(pair.rank, pair.type) for pair in run.select("coact", arguments)[: arguments.k]]

    return Admission([run.record.id], None, lambda task: task.id == run.record.last_attribution_task, evidence)
