"""Reading recorded transcripts."""

from pydantic_core import to_json

from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json, call, leading
from mistudio_mcp.steering.payloads import Transcripts, strengths_of
from mistudio_mcp.steering.schemas import GetSamples, Recording, Samples, Transcript
from mistudio_mcp.store.manifests import StoredManifest
from mistudio_mcp.store.records import CircuitRecord, ManifestRecord
from mistudio_mcp.store.workspace import Workspace

KIND = "steering_samples"
SHOWN_CHARACTERS = 12_000


def _fitting(row: Json) -> Transcript:
    transcript = Transcript.model_validate(row)
    if len(to_json(row, ensure_ascii=True)) > SHOWN_CHARACTERS:
        each = SHOWN_CHARACTERS * len(to_json(row)) // len(to_json(row, ensure_ascii=True)) // (3 + len(row["samples"]))
        transcript.prompt, transcript.unsteered_output = transcript.prompt[:each], transcript.unsteered_output[:each]
        transcript.shortened = True
        for sample in transcript.samples:
            sample.steered_output = sample.steered_output[:each]
    return transcript


def _is_current(workspace: Workspace, manifest: StoredManifest) -> bool | None:
    stored = workspace.catalog.get_if_present(CircuitRecord, manifest.record.circuit_id)
    strengths = strengths_of(manifest.payload(Transcripts))
    return Circuit(workspace, stored).structure.strengths() == strengths if stored else None


def recording(workspace: Workspace, record: ManifestRecord) -> Recording:
    manifest = StoredManifest(workspace, record)
    transcripts = manifest.section("transcripts")
    return Recording(
        current=_is_current(workspace, manifest),
        manifest_id=record.id,
        created_at=record.created_at,
        artifact=record.summary["artifact"],
        transcripts=leading(map(_fitting, transcripts), SHOWN_CHARACTERS),
        n_transcripts=len(transcripts),
    )


def get_samples(workspace: Workspace, arguments: GetSamples) -> Samples:
    catalog = workspace.catalog
    if arguments.circuit_id:
        records = catalog.find(ManifestRecord, manifest_kind=KIND, circuit_id=arguments.circuit_id)
        if not records and not catalog.find(ManifestRecord, circuit_id=arguments.circuit_id):
            catalog.get(CircuitRecord, arguments.circuit_id)  # A deleted circuit keeps its records.
        found = (recording(workspace, record) for record in records[arguments.span])
        shown, page = arguments.fit(found, len(records))
        return Samples(records=shown, next=None if records else "record_steering_samples makes one.", **page)
    record = catalog.get(ManifestRecord, arguments.manifest_id or "")
    if record.manifest_kind != KIND:
        raise Refusal(f"Manifest {record.id} is of kind {record.manifest_kind}. Read it with get_validation_manifest.")
    rows = StoredManifest(workspace, record).section("transcripts")
    transcripts, page = arguments.fit(map(_fitting, rows[arguments.span]), len(rows))
    more = page["next_offset"] and call("get_steering_samples", manifest_id=record.id, offset=page["next_offset"])
    return Samples(
        manifest_id=record.id, artifact=record.summary["artifact"], transcripts=transcripts, next=more, **page
    )
