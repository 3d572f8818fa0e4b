"""Checks on a validation request, and the edges that it selects."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mistudio_mcp.assets.nodes import labels_now
from mistudio_mcp.capture.links import require_links
from mistudio_mcp.capture.listing import usable_capture
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.discovery.pairs import Pair, RunView
from mistudio_mcp.discovery.request import top_pairs, usable_run
from mistudio_mcp.discovery.schemas import Ordering
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.claims import Edge, EdgeType
from mistudio_mcp.graph.nodes import Node
from mistudio_mcp.graph.schemas import NodeView
from mistudio_mcp.graph.standing import Standing
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.schema import Json, call
from mistudio_mcp.store.attempts import latest_attempt
from mistudio_mcp.store.records import DiscoveryRecord
from mistudio_mcp.store.workspace import Workspace
from mistudio_mcp.validation.schemas import ValidateEdges

SELECTED = "selected"


@dataclass(frozen=True)
class ChosenEdge:
    edge: Edge
    claim: str
    type: EdgeType
    standing: Standing
    rank: int | None = None
    """Among its run's pairs."""


@dataclass(frozen=True)
class Selection:
    capture: CaptureView
    orderings: dict[str, list[ChosenEdge]]
    labels: Mapping[Node, str | None] = field(default_factory=dict)
    """A circuit's own."""

    def describe(self, unit: Node) -> NodeView:
        return self.capture.describe(unit, self.labels.get(unit))


def select(workspace: Workspace, arguments: ValidateEdges) -> Selection:
    if arguments.run_id is None:
        return _from_circuit(Circuit.load(workspace, arguments.circuit_id or ""), arguments)
    run = usable_run(workspace, arguments.run_id, arguments.force)
    if arguments.candidate_keys:
        chosen = {SELECTED: run.by_keys(arguments.candidate_keys)}
    else:
        orderings: list[Ordering] = ["coact", "attr"] if arguments.ordering == "both" else [arguments.ordering]
        chosen = {name: top_pairs(run, name, arguments.edge_type, arguments.k) for name in orderings}
        _require_scores(run, chosen.get("attr", []), arguments)
    targets = {
        name: [ChosenEdge(p.edge, p.claim, p.type, p.standing, p.rank) for p in pairs] for name, pairs in chosen.items()
    }
    return Selection(run.capture, targets)


def _require_scores(run: RunView, pairs: list[Pair], arguments: ValidateEdges) -> None:
    """Filled up with unscored pairs, the attribution ordering would be the PMI ordering."""
    if (scored := sum(pair.attribution is not None for pair in pairs)) < len(pairs):
        options = {"k": max(500, arguments.k)} | arguments.model_dump(include={"edge_type"}, exclude_none=True)
        raise Refusal(
            f"Only {scored} of these candidates have an attribution score, and k is {arguments.k}. "
            f"Lower k, or call {call('run_attribution_pass', run_id=run.record.id, **options)}."
        )


def _from_circuit(circuit: Circuit, arguments: ValidateEdges) -> Selection:
    """All of its edges, whatever `k` is, unless `edge_type` or `candidate_keys` narrows them."""
    circuit.require_model()
    links = circuit.links_named(arguments.candidate_keys) if arguments.candidate_keys else circuit.links
    targets = [ChosenEdge(n.edge, n.claim, n.type, n.standing) for n in links if arguments.edge_type in (None, n.type)]
    if not targets:
        raise Refusal(f"Circuit {circuit.record.id} has no such edges to test. Add edges with update_circuit.")
    if edge := next((target.edge for target in targets if not target.edge.joins_units), None):
        raise Refusal(
            f"Only edges between features or clusters can be validated, and not {edge.up.name} -> {edge.down.name}. "
            "Choose others with `candidate_keys`, or test the members with run_genetics_protocol."
        )
    capture = circuit.require_capture(arguments.capture_run_id)
    usable_capture(circuit.workspace, capture.record.id, arguments.force)
    for edge in (target.edge for target in targets if target.edge.positions == "attention"):
        require_links(capture, edge.up.layer, edge.down.layer)
    return Selection(capture, {SELECTED: targets}, {member.node: member.label for member in circuit.members})


def admit(workspace: Workspace, arguments: ValidateEdges) -> Admission:
    selection, catalog = select(workspace, arguments), workspace.catalog
    needs = [arguments.run_id or arguments.circuit_id or "", selection.capture.record.id]
    # All that could be chosen, since their types and scores decide which are.
    edges = [target.claim for targets in selection.orderings.values() for target in targets]
    inputs: object = None
    if arguments.circuit_id:
        links = Circuit.load(workspace, arguments.circuit_id).links
        inputs = [
            needs,
            [(link.claim, link.edge.up.name, link.edge.down.name, link.edge.heads, link.stated.type) for link in links],
        ]
        edges = [link.claim for link in links] if arguments.edge_type else edges
    elif not arguments.candidate_keys:
        edges = [pair.claim for pair in usable_run(workspace, needs[0], arguments.force).select()]

    def evidence(result: Json) -> object:
        ends = [edge[end]["node"] for edge in result["edges"] for end in ("up", "down")]
        run = catalog.get(DiscoveryRecord, needs[0]) if arguments.run_id and not arguments.candidate_keys else None
        uplift = run and run.report["validation"]["uplift"]
        return latest_attempt(catalog, edges), labels_now(catalog, ends), uplift

    return Admission(needs, inputs, evidence=evidence)
