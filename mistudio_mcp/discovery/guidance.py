"""A mined run's next step. The top of the list is mostly words carried forward and common phrases, so it leads past
those, to the edges that compute."""

from mistudio_mcp.discovery.pairs import RunView
from mistudio_mcp.discovery.schemas import PairFilter
from mistudio_mcp.schema import call

BEYOND_THE_OBVIOUS = {
    "same": PairFilter(min_token_adjusted_pmi=1),
    "attention": PairFilter(min_distance=2, min_token_adjusted_pmi=1),
}
EDGES_TESTED = 20


def next_step(run: RunView) -> str:
    record = run.record
    if not record.n_candidates:
        return "No pair survived. Capture more text, or lower s_min."
    if record.report["validation"]:
        return call("build_circuit_from_discovery", run_id=record.id, name="...")
    if record.last_attribution_task:
        return validation_step(run)
    wanted = BEYOND_THE_OBVIOUS[record.report["positions"]]
    return call("run_attribution_pass", run_id=record.id, **(wanted.limits if len(run.ranks(wanted)) else {}))


def validation_step(run: RunView) -> str:
    """After attribution. Where it has found nothing but persistence, the two orderings are compared."""
    limits, is_across = run.record.attribution_limits, run.record.report["positions"] == "attention"
    wanted = PairFilter(edge_type=None if is_across else "computed", **limits)
    n_supported = sum(bool(pair.attribution and pair.attribution["supported"]) for pair in run.select("coact", wanted))
    if n_supported:
        k = min(EDGES_TESTED, n_supported)
        return call("validate_circuit_edges", run_id=run.record.id, ordering="attr", k=k, **wanted.filters)
    n_scored = sum(pair.attribution is not None for pair in run.select("coact", PairFilter(**limits)))
    return call(
        "validate_circuit_edges", run_id=run.record.id, ordering="both", k=min(EDGES_TESTED, n_scored), **limits
    )
