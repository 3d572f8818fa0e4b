from anyio.to_thread import run_sync

from mistudio_mcp.bundles import writing
from mistudio_mcp.bundles.request import is_bundle
from mistudio_mcp.circuits.formats import exporting, importing
from mistudio_mcp.circuits.pictures.render import render, runs_the_model
from mistudio_mcp.circuits.schemas import ImportDefinition, Imported, RenderCircuit, Rendered
from mistudio_mcp.schema import call
from mistudio_mcp.server.tool import ADDS, CIRCUITS, CORE, Call, Tool, hints, quick_tool
from mistudio_mcp.server.waiting import finished_within_call, result_within_call


async def render_circuit(context: Call, arguments: RenderCircuit) -> Rendered:
    workspace = context.executor.workspace
    if await run_sync(runs_the_model, workspace, arguments):
        return Rendered.model_validate(await finished_within_call(context, "render_circuit", arguments))
    return await run_sync(render, workspace, arguments)


async def import_definition(context: Call, arguments: ImportDefinition) -> Imported:
    workspace = context.executor.workspace
    if not await run_sync(is_bundle, workspace, arguments):
        return await run_sync(importing.import_definition, workspace, arguments)
    task = await result_within_call(context, "import_circuit_definition", arguments)
    return Imported.model_validate(
        task.result or {"task_id": task.id, "next": call("get_task_status", task_id=task.id)}
    )


TOOLS = [
    Tool(
        "render_circuit",
        "Draw a circuit",
        "Draw a circuit as an image, or write it as an interactive page, a Markdown report of its evidence, or a "
        "Neuronpedia graph.",
        RenderCircuit,
        Rendered,
        render_circuit,
        ADDS,
        CORE,
    ),
    quick_tool(
        "export_circuit_definition",
        "Export a circuit",
        "Write a circuit as a bundle that a colleague can verify, with its manifests and weights; as a miStudio "
        "definition; or as a MIB graph.",
        writing.export,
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
    Tool(
        "import_circuit_definition",
        "Import a definition",
        "Import a bundle, a miStudio circuit, a MIB graph, or miStudio clusters. Rungs are claims until validated "
        "here. If SAEs are unknown, it says how to get them.",
        ImportDefinition,
        Imported,
        import_definition,
        hints(idempotent=False),
        CIRCUITS,
    ),
]
