"""Creating, promoting and deleting circuits."""

from mistudio_mcp.assets.schemas import Deleted
from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.drafting import MemberDrafter, draft_edge, draft_saes, one_model
from mistudio_mcp.circuits.formats.mistudio import CircuitDefinition
from mistudio_mcp.circuits.schemas import CircuitId, CircuitResult, CreateCircuit, PromoteCircuit
from mistudio_mcp.circuits.views import show
from mistudio_mcp.features.interchange import ModelRef, parse
from mistudio_mcp.jobs.tasks import Tasks
from mistudio_mcp.schema import Json
from mistudio_mcp.store.records import CircuitRecord, DiscoveryRecord, ModelRecord, new_id, now
from mistudio_mcp.store.workspace import Workspace


def new_record(definition: CircuitDefinition, bindings: dict[int, str], arguments: Json) -> CircuitRecord:
    has_cluster = any(member.member_kind == "cluster_ref" for member in definition.members)
    stated = definition.discovery.granularity if definition.discovery else None
    return CircuitRecord(
        id=new_id("circuit"),
        arguments=arguments,
        definition=definition.document(),
        bindings=bindings,
        granularity=stated or ("cluster" if has_cluster else "feature"),
    )


def draft_circuit(workspace: Workspace, arguments: CreateCircuit, discovery: Json | None = None) -> CircuitRecord:
    catalog = workspace.catalog
    run = catalog.get(DiscoveryRecord, arguments.discovery_run_id) if arguments.discovery_run_id else None
    refs, records = draft_saes(catalog, arguments.saes)
    model = catalog.get(ModelRecord, arguments.model_id or records[0].model_id)
    saes = one_model(records, model.id)
    drafter = MemberDrafter(workspace, saes, run.capture_run_id if run else None)
    document = {
        **arguments.model_dump(include={"name", "narrative", "budget"}),
        "model": ModelRef.of(model),
        "saes": refs,
        "members": [drafter.draft(member, number) for number, member in enumerate(arguments.members)],
        "edges": [draft_edge(edge) for edge in arguments.edges or []],
        "discovery": discovery,
        "provenance": {"created_at": now()},
    }
    recorded = arguments.model_dump(include={"name", "granularity", "discovery_run_id", "model_id"}, exclude_none=True)
    record = new_record(parse(CircuitDefinition, document), {layer: sae.id for layer, sae in saes.items()}, recorded)
    record.granularity = arguments.granularity or record.granularity
    if run:
        record.discovery_run_id, record.capture_run_id = run.id, run.capture_run_id
    return record


def create(workspace: Workspace, arguments: CreateCircuit) -> CircuitResult:
    record = draft_circuit(workspace, arguments)
    workspace.catalog.put(record)
    return show(Circuit(workspace, record))


def promote(workspace: Workspace, arguments: PromoteCircuit) -> CircuitResult:
    with workspace.catalog.transaction():
        record = workspace.catalog.get(CircuitRecord, arguments.circuit_id)
        record.promoted = arguments.promoted
        workspace.catalog.put(record)
    return show(Circuit(workspace, record))


def delete(workspace: Workspace, arguments: CircuitId) -> Deleted:
    with workspace.catalog.transaction():
        record = workspace.catalog.get(CircuitRecord, arguments.circuit_id)
        Tasks(workspace).require_unused(record.id)
        workspace.catalog.remove(record.id)
    return Deleted(deleted=record.id, note="Its manifests, its exports and the evidence on its edges stay.")
