"""Writing a circuit's picture into the home."""

from hashlib import sha256
from pkgutil import resolve_name

from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.formats.exporting import export_file
from mistudio_mcp.circuits.schemas import RenderCircuit, Rendered
from mistudio_mcp.store.workspace import Workspace

# Imported on use: matplotlib and the layout would add most of a second to the server's start.
_WRITERS = {
    "png": ("pictures.png:draw_png", ".png"),
    "html": ("pictures.pages:write_html", ".html"),
    "markdown": ("pictures.pages:write_markdown", ".md"),
    "neuronpedia": ("formats.neuronpedia:write_graph", ".json"),
}


def render(workspace: Workspace, arguments: RenderCircuit) -> Rendered:
    from mistudio_mcp.circuits.pictures.scene import Scene

    circuit = Circuit.load(workspace, arguments.circuit_id)
    writer, suffix = _WRITERS[arguments.format]
    content: bytes = resolve_name(f"mistudio_mcp.circuits.{writer}")(Scene(circuit))
    path = export_file(circuit, arguments.format, suffix, content, sha256(content).hexdigest())
    return Rendered(format=arguments.format, path=str(path), images=[content] if arguments.format == "png" else [])
