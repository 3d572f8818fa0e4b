"""Writing a circuit's picture into the home."""

from pathlib import Path
from pkgutil import resolve_name

from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.formats.exporting import as_measured, export_file
from mistudio_mcp.circuits.schemas import RenderCircuit, Rendered
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.store.workspace import Workspace

# Imported on use: matplotlib and the layout would add most of a second to the server's start.
_WRITERS = {
    "png": ("png:draw_png", ".png"),
    "html": ("pages:write_html", ".html"),
    "markdown": ("pages:write_markdown", ".md"),
}


def render(workspace: Workspace, arguments: RenderCircuit) -> Rendered:
    from mistudio_mcp.circuits.formats.neuronpedia.on_corpus import render_graph
    from mistudio_mcp.circuits.pictures.scene import Scene

    scene = Scene(Circuit.load(workspace, arguments.circuit_id))
    if arguments.format == "neuronpedia":
        return render_graph(scene)
    writer, suffix = _WRITERS[arguments.format]
    content: bytes = resolve_name(f"mistudio_mcp.circuits.pictures.{writer}")(scene)
    path = export_file(scene.circuit, arguments.format, suffix, content)
    return Rendered(format=arguments.format, path=str(path), images=[content] if arguments.format == "png" else [])


def runs_the_model(workspace: Workspace, arguments: RenderCircuit) -> bool:
    """A Neuronpedia graph needs activations on one prompt, and only a capture has those stored."""
    if arguments.format != "neuronpedia":
        return False
    circuit = Circuit.load(workspace, arguments.circuit_id)
    return bool(circuit.record.behavior_id) and not (circuit.has_only_units and circuit.capture)


def admit(workspace: Workspace, arguments: RenderCircuit) -> Admission:
    circuit = Circuit.load(workspace, arguments.circuit_id)
    return Admission(
        [circuit.record.id],
        [as_measured(circuit).model_dump_json(), circuit.record.behavior_id],
        lambda task: Path((task.result or {})["path"]).exists(),
        brief_on=circuit.require_model(),
    )
