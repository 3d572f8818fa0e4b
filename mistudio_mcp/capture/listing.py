"""Listing captures, and telling whether one can be used."""

from mistudio_mcp.capture.schemas import Captures, CaptureSummary, LayerSummary
from mistudio_mcp.capture.view import CaptureView, why_stale
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.tasks import Tasks
from mistudio_mcp.schema import Paging, call
from mistudio_mcp.store.events import EventStore
from mistudio_mcp.store.records import CaptureRecord
from mistudio_mcp.store.workspace import Workspace

_COPIED = {"id", "split", "created_at", "model_id", "dataset_id", "n_documents", "n_tokens", "attention"}


def usable_capture(workspace: Workspace, capture_id: str, force: bool) -> CaptureRecord:
    capture = workspace.catalog.get(CaptureRecord, capture_id)
    if not capture.complete:
        raise Refusal(
            f"Capture {capture.id} is unfinished. Wait for it or resume it with "
            f"{call('start_circuit_capture', **capture.arguments)}."
        )
    if not force and (reason := why_stale(workspace, capture)):
        raise Refusal(
            f"Capture {capture.id} is stale: {reason}. Capture again with the current SAE, or pass "
            "force=true to work with the SAE as it was."
        )
    return capture


def readable_capture(workspace: Workspace, capture_id: str) -> CaptureView:
    """What a stale capture recorded can still be read."""
    return CaptureView(workspace, usable_capture(workspace, capture_id, force=True))


def layer_summaries(capture: CaptureRecord) -> list[LayerSummary]:
    return [LayerSummary(**layer.model_dump(), site=layer.site.kind) for layer in capture.layers]


def list_captures(workspace: Workspace, arguments: Paging) -> Captures:
    captures = workspace.catalog.find(CaptureRecord)
    shown, page = arguments.fit((_summary(workspace, c) for c in captures[arguments.span]), len(captures))
    advice = "run_circuit_discovery on a completed capture." if captures else "start_circuit_capture makes one."
    return Captures(captures=shown, next=advice, **page)


def _summary(workspace: Workspace, capture: CaptureRecord) -> CaptureSummary:
    folder, stale, layers = workspace.folder(capture), why_stale(workspace, capture), layer_summaries(capture)
    if not capture.complete:
        unmeasured = {"events": 0, "l0": None, "variance_explained": None}
        layers = [layer.model_copy(update=unmeasured) for layer in layers]
    finished = "damaged" if EventStore(folder).is_marked_damaged else "completed"
    return CaptureSummary(
        status=finished if capture.complete else Tasks(workspace).get(capture.task_id).status,
        stale=stale is not None,
        stale_reason=stale,
        bytes=capture.bytes if capture.complete else EventStore(folder).bytes(),
        path=str(folder),
        layers=layers,
        arguments=capture.arguments,
        **capture.model_dump(include=_COPIED),
    )
