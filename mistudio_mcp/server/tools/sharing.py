from mistudio_mcp.circuits.formats import exporting, importing
from mistudio_mcp.circuits.pictures.render import render
from mistudio_mcp.server.tool import ADDS, CIRCUITS, CORE, hints, quick_tool

TOOLS = [
    quick_tool(
        "render_circuit",
        "Draw a circuit",
        "Draw a circuit as an image, or write it as an interactive page, a Markdown report of its evidence, or a "
        "Neuronpedia graph.",
        render,
        ADDS,
        CORE,
    ),
    quick_tool(
        "export_circuit_definition",
        "Export a circuit",
        "Write a circuit as a miStudio definition, with its evidence and what identifies its model and SAEs, or as a "
        "MIB graph.",
        exporting.export_definition,
        ADDS,
        CIRCUITS,
    ),
    quick_tool(
        "export_circuit_slices",
        "Export a circuit by layer",
        "Write one cluster definition per layer, for tools that steer a single layer. A slice is partial: it has no "
        "edges, and the circuit's rung does not apply to it.",
        exporting.export_slices,
        ADDS,
        CIRCUITS,
    ),
    quick_tool(
        "import_circuit_definition",
        "Import a definition",
        "Import a miStudio circuit or a MIB graph, or a cluster definition or bundle as cluster profiles. Rungs are "
        "claims until measured here. If its SAEs are unknown it is kept whole, and says how to bind them.",
        importing.import_definition,
        hints(idempotent=False),
        CIRCUITS,
    ),
]
