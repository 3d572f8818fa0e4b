"""Reading manifests."""

from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json, call
from mistudio_mcp.store.manifests import manifest_path, read_payload
from mistudio_mcp.store.records import CircuitRecord, DiscoveryRecord, ManifestRecord
from mistudio_mcp.store.workspace import Workspace
from mistudio_mcp.validation.schemas import GetManifest, ListManifests, Manifest, Manifests, ManifestSummary


def get_manifest(workspace: Workspace, arguments: GetManifest) -> Manifest:
    record = workspace.catalog.get(ManifestRecord, arguments.manifest_id)
    payload = read_payload(workspace, record)
    sections = {name: len(value) if isinstance(value, list) else None for name, value in payload.items()}
    if arguments.section is None:
        main = next((name for name, length in sections.items() if length is not None), None)
        shown = {name: value for name, value in payload.items() if sections[name] is None or name == main}
    elif arguments.section in payload:
        main, shown = arguments.section, {arguments.section: payload[arguments.section]}
    else:
        raise Refusal(f"The manifest has no section {arguments.section!r}. It has: {', '.join(sections)}.")
    page: Json = {}
    if main and sections[main] is not None:
        shown[main], page = arguments.fit(payload[main][arguments.span], len(payload[main]))
    more = page.get("next_offset")
    return Manifest(
        id=record.id,
        kind=record.manifest_kind,
        created_at=record.created_at,
        payload=shown,
        sections=sections,
        path=str(manifest_path(workspace, record)),
        next=call("get_validation_manifest", manifest_id=record.id, section=main, offset=more) if more else None,
        **page,
    )


def list_manifests(workspace: Workspace, arguments: ListManifests) -> Manifests:
    wanted = {
        "discovery_run_id": arguments.discovery_run_id,
        "circuit_id": arguments.circuit_id,
        "manifest_kind": arguments.kind,
    }
    records = workspace.catalog.find(ManifestRecord, **{name: value for name, value in wanted.items() if value})
    # A deleted run or circuit keeps its manifests, so an id is only unknown if it has none either.
    for record_type, field in ((DiscoveryRecord, "discovery_run_id"), (CircuitRecord, "circuit_id")):
        if (origin := wanted[field]) and not workspace.catalog.find(ManifestRecord, **{field: origin}):
            workspace.catalog.get(record_type, origin)
    summaries = (
        ManifestSummary(kind=record.manifest_kind, **record.model_dump()) for record in records[arguments.span]
    )
    shown, page = arguments.fit(summaries, len(records))
    advice = "get_validation_manifest reads one." if records else "validate_circuit_edges writes one."
    return Manifests(manifests=shown, next=advice, **page)
