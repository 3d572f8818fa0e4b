from mistudio_mcp.assets.schemas import Deleted
from mistudio_mcp.circuits import building, editing, lifecycle, schemas, views
from mistudio_mcp.server.tool import ADDS, CIRCUITS, READS, Tool, hints, in_thread
from mistudio_mcp.server.waiting import job_tool
from mistudio_mcp.validation.faithfulness_request import FaithfulnessResult, RunFaithfulness

TOOLS = [
    Tool(
        "build_circuit_from_discovery",
        "Build a circuit from a run",
        "Make a circuit of a run's validated edges, or of those you choose. All their evidence comes along, "
        "failures included.",
        schemas.BuildCircuit,
        schemas.CircuitResult,
        in_thread(building.build),
        hints(idempotent=False),
        CIRCUITS,
    ),
    Tool(
        "create_circuit",
        "Create a circuit",
        "Make a circuit by hand from features or clusters and ascending edges. Edges show the evidence that this "
        "catalog holds on them; a rung that you give is only a claim.",
        schemas.CreateCircuit,
        schemas.CircuitResult,
        in_thread(lifecycle.create),
        hints(idempotent=False),
        CIRCUITS,
    ),
    Tool(
        "get_circuit",
        "Read a circuit",
        "A circuit with the current evidence on each edge, its rung, and the step that would raise it. Describe it "
        "only in its rung_language.",
        schemas.GetCircuit,
        schemas.CircuitResult,
        in_thread(views.get_circuit),
        READS,
        CIRCUITS,
    ),
    Tool(
        "list_circuits",
        "List circuits",
        "List the circuits with their rungs.",
        schemas.ListCircuits,
        schemas.Circuits,
        in_thread(views.list_circuits),
        READS,
        CIRCUITS,
    ),
    Tool(
        "update_circuit",
        "Edit a circuit",
        "Replace the parts that you give. Changing features, edges or SAEs retires its faithfulness and "
        "calibration; changing a strength retires the calibration; names, labels and binding an import retire nothing.",
        schemas.UpdateCircuit,
        schemas.CircuitResult,
        in_thread(editing.update),
        hints(destructive=True),
        CIRCUITS,
    ),
    job_tool(
        "run_circuit_faithfulness",
        "Test a circuit's faithfulness",
        "Ablate a circuit's lower members, and everything but them, to measure how necessary and sufficient they "
        "are for its top members, against random feature sets. With every edge at rung 2, a pass earns rung 3. A job.",
        RunFaithfulness,
        FaithfulnessResult,
        CIRCUITS,
    ),
    Tool(
        "promote_circuit",
        "Promote a circuit",
        "Mark a circuit as reviewed, or unmark it. This is a badge: it needs no rung and gates nothing.",
        schemas.PromoteCircuit,
        schemas.CircuitResult,
        in_thread(lifecycle.promote),
        ADDS,
        CIRCUITS,
    ),
    Tool(
        "delete_circuit",
        "Delete a circuit",
        "Delete a circuit. Its manifests, its exports and the evidence on its edges stay.",
        schemas.CircuitId,
        Deleted,
        in_thread(lifecycle.delete),
        hints(destructive=True),
        CIRCUITS,
    ),
]
