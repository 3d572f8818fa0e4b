"""Reading recorded transcripts."""

from collections.abc import Sequence

from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import DEFAULT_PAGE_CHARACTERS, Json, call, leading
from mistudio_mcp.steering.schemas import GetSamples, Recording, Samples, Transcript
from mistudio_mcp.store.manifests import read_payload
from mistudio_mcp.store.records import CircuitRecord, ManifestRecord
from mistudio_mcp.store.workspace import Workspace

KIND = "steering_samples"


def recording(record: ManifestRecord, transcripts: Sequence[Json], characters: int) -> Recording:
    return Recording(
        manifest_id=record.id,
        created_at=record.created_at,
        artifact=record.summary["artifact"],
        transcripts=leading(map(Transcript.model_validate, transcripts), characters),
        n_transcripts=len(transcripts),
    )


def get_samples(workspace: Workspace, arguments: GetSamples) -> Samples:
    catalog = workspace.catalog
    if arguments.circuit_id:
        records = catalog.find(ManifestRecord, manifest_kind=KIND, circuit_id=arguments.circuit_id)
        if not records and not catalog.find(ManifestRecord, circuit_id=arguments.circuit_id):
            catalog.get(CircuitRecord, arguments.circuit_id)  # A deleted circuit keeps its records.
        found = (
            recording(r, read_payload(workspace, r)["transcripts"], DEFAULT_PAGE_CHARACTERS)
            for r in records[arguments.span]
        )
        shown, page = arguments.fit(found, len(records))
        return Samples(records=shown, next=None if records else "record_steering_samples makes one.", **page)
    record = catalog.get(ManifestRecord, arguments.manifest_id or "")
    if record.manifest_kind != KIND:
        raise Refusal(f"Manifest {record.id} is of kind {record.manifest_kind}. Read it with get_validation_manifest.")
    rows = read_payload(workspace, record)["transcripts"]
    transcripts, page = arguments.fit(map(Transcript.model_validate, rows[arguments.span]), len(rows))
    more = page["next_offset"] and call("get_steering_samples", manifest_id=record.id, offset=page["next_offset"])
    return Samples(
        manifest_id=record.id, artifact=record.summary["artifact"], transcripts=transcripts, next=more, **page
    )
