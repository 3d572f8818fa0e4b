from mistudio_mcp.circuits import schemas
from mistudio_mcp.circuits.formats import exporting, importing
from mistudio_mcp.circuits.pictures.render import render
from mistudio_mcp.server.tool import ADDS, CIRCUITS, CORE, Tool, hints, in_thread

TOOLS = [
    Tool(
        "render_circuit",
        "Draw a circuit",
        "Draw a circuit as an image, or write it as an interactive page, a Markdown report of its evidence, or a "
        "Neuronpedia graph.",
        schemas.RenderCircuit,
        schemas.Rendered,
        in_thread(render),
        ADDS,
        CORE,
    ),
    Tool(
        "export_circuit_definition",
        "Export a circuit",
        "Write a circuit as a miStudio circuit definition, with its evidence and what is needed to find the same "
        "model and SAEs elsewhere.",
        schemas.ExportDefinition,
        schemas.Exported,
        in_thread(exporting.export_definition),
        ADDS,
        CIRCUITS,
    ),
    Tool(
        "export_circuit_slices",
        "Export a circuit by layer",
        "Write one cluster definition per layer, for tools that steer a single layer. A slice is partial: it has no "
        "edges, and the circuit's rung does not apply to it.",
        schemas.ExportSlices,
        schemas.Slices,
        in_thread(exporting.export_slices),
        ADDS,
        CIRCUITS,
    ),
    Tool(
        "import_circuit_definition",
        "Import a definition",
        "Import a miStudio circuit definition, or a cluster definition or bundle as cluster profiles. Its rungs are "
        "claims until measured here. If its SAEs are unknown it is kept whole, and says how to bind them.",
        schemas.ImportDefinition,
        schemas.Imported,
        in_thread(importing.import_definition),
        hints(idempotent=False),
        CIRCUITS,
    ),
]
