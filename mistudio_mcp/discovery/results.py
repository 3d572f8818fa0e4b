"""Reading discovery runs."""

from collections.abc import Iterable

from mistudio_mcp.discovery.guidance import next_step
from mistudio_mcp.discovery.pairs import Pair, RunView
from mistudio_mcp.discovery.schemas import DiscoveryResults, GetDiscoveryResults, Report, RunSummary
from mistudio_mcp.discovery.tracing.view import TraceView
from mistudio_mcp.errors import Refusal
from mistudio_mcp.store.records import DiscoveryRecord, TraceRecord
from mistudio_mcp.store.workspace import Workspace


def get_results(workspace: Workspace, arguments: GetDiscoveryResults) -> DiscoveryResults:
    if arguments.run_id is None:
        return _list_runs(workspace, arguments)
    if trace := TraceView.find(workspace, arguments.run_id):
        return _of_trace(trace, arguments)
    run = RunView(workspace, workspace.catalog.get(DiscoveryRecord, arguments.run_id))
    involving = run.capture.resolve(arguments.involving) if arguments.involving else None
    pairs: Iterable[Pair]
    if involving or arguments.filters or arguments.ordering == "attr":
        selected = run.select(arguments.ordering, arguments, involving)
        pairs, total = selected[arguments.span], len(selected)
    else:
        pairs, total = run.shortlisted(arguments.span), run.record.n_candidates
    shown, page = arguments.fit(map(run.describe, pairs), total)
    if not arguments.include_candidates:
        shown, page = [], {"total": total}
    return DiscoveryResults(
        run_id=run.record.id,
        capture_run_id=run.record.capture_run_id,
        report=Report.model_validate(run.record.report),
        candidates=shown,
        next=next_step(run),
        **page,
    )


def _of_trace(trace: TraceView, arguments: GetDiscoveryResults) -> DiscoveryResults:
    arguments.require_no_limits("a trace")
    node = trace.resolve(arguments.involving) if arguments.involving else None
    links = [n for n in trace.links if arguments.edge_type in (None, n.type) and node in (None, n.edge.up, n.edge.down)]
    shown, page = arguments.fit(map(trace.describe, links[arguments.span]), len(links))
    if not arguments.include_candidates:
        shown, page = [], {"total": len(links)}
    return DiscoveryResults(run_id=trace.record.id, report=trace.report, candidates=shown, next=trace.next_step, **page)


def _list_runs(workspace: Workspace, arguments: GetDiscoveryResults) -> DiscoveryResults:
    if arguments.involving or arguments.filters:
        raise Refusal(
            "`involving`, `edge_type` and the other filters need a `run_id`. Call get_discovery_results() for the ids."
        )
    runs: list[DiscoveryRecord | TraceRecord] = [
        *workspace.catalog.find(DiscoveryRecord),
        *workspace.catalog.find(TraceRecord),
    ]
    runs.sort(key=lambda run: run.created_at, reverse=True)
    summaries = (
        RunSummary(
            run_id=run.id,
            has_attribution=isinstance(run, TraceRecord) or bool(run.last_attribution_task),
            has_validation=bool(run.validation if isinstance(run, TraceRecord) else run.report["validation"]),
            **run.model_dump(include={"capture_run_id", "behavior_id", "created_at", "arguments", "n_candidates"}),
        )
        for run in runs[arguments.span]
    )
    shown, page = arguments.fit(summaries, len(runs))
    advice = "get_discovery_results with a run_id." if runs else "trace_behavior or run_circuit_discovery makes one."
    return DiscoveryResults(runs=shown, next=advice, **page)
