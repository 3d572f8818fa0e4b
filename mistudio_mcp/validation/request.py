"""Checks on a validation request, and the edges that it selects."""

from mistudio_mcp.discovery.pairs import Pair, RunView
from mistudio_mcp.discovery.request import top_pairs, usable_run
from mistudio_mcp.discovery.schemas import Ordering
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.store.workspace import Workspace
from mistudio_mcp.validation.schemas import ValidateEdges


def select(workspace: Workspace, arguments: ValidateEdges) -> tuple[RunView, dict[str, list[Pair]]]:
    """The run, and the chosen pairs under each ordering."""
    if arguments.run_id is None:
        raise Refusal(f"There is no circuit {arguments.circuit_id!r}. Pass the `run_id` of a discovery run.")
    run = usable_run(workspace, arguments.run_id, arguments.force)
    if arguments.candidate_keys:
        return run, {"selected": run.by_keys(arguments.candidate_keys)}
    orderings: list[Ordering] = ["coact", "attr"] if arguments.ordering == "both" else [arguments.ordering]
    return run, {name: top_pairs(run, name, arguments.edge_type, arguments.k) for name in orderings}


def admit(workspace: Workspace, arguments: ValidateEdges) -> Admission:
    run, selection = select(workspace, arguments)
    return Admission([run.record.id], run.record.last_attribution_task if "attr" in selection else None)
