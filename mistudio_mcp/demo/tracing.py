"""The tracing demo: from the built-in IOI behaviour to a tested, drawn circuit."""

from rich import box
from rich.table import Table

from mistudio_mcp.demo.client import Session
from mistudio_mcp.demo.report import show_facts
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json

EXAMPLES = 240
SHOWN_EDGES = 20


async def tracing_demo(session: Session, model_source: str) -> None:
    model = await session.job("Load the model", "register_model", source=model_source)
    task = {"model_id": model["model_id"], "name": "IOI", "builtin": "ioi_flip", "n_examples": EXAMPLES}
    behavior = await session.job("Define IOI", "define_behavior", **task)
    if not behavior["shown"]:
        raise Refusal(behavior["warning"])
    trace = await session.job("Trace it", "trace_behavior", behavior_id=behavior["behavior_id"])
    tested = await session.job("Validate the edges", "validate_circuit_edges", run_id=trace["run_id"])
    built = await session.call(
        "build_circuit_from_discovery", run_id=trace["run_id"], name="Indirect object identification"
    )
    circuit = {"circuit_id": built["id"]}
    faithfulness = await session.job("Test the circuit", "run_circuit_faithfulness", **circuit)
    edges = (await session.call("get_discovery_results", run_id=trace["run_id"], limit=SHOWN_EDGES))["candidates"]

    console, example = session.console, behavior["preview"][0]
    facts = {
        "Example": f"{example['prompt']} -> {example['answer'][0]!r}, not {example['distractor'][0]!r}",
        "Counterfactual": example["counterfactual"],
        "Logit difference": f"{trace['m_full']:.2f} in the whole model, and {trace['m_empty']:.2f} with no edge",
        "Circuit": f"{trace['n_edges']} edges between {trace['n_nodes']} nodes, chosen on {trace['n_fitted']} prompts",
        "Faithfulness": f"{trace['faithfulness']:.2f}, with error {trace['error']:.2f}, on {trace['n_scored']} others",
    }
    if figures := tested.get("faithfulness"):
        facts["Validated edges alone"] = (
            f"{figures['validated']['faithfulness']:.2f}: edges that back each other up fail singly"
        )
    show_facts(console, "Trace", facts | {f"Note {n}": note for n, note in enumerate(trace["notes"], start=1)})
    table = Table("Source", "Target", "Acts at", "Estimate", "Effect", "Evidence", box=box.SIMPLE_HEAD)
    for edge in edges:
        table.add_row(*_row(edge))
    console.print(table)
    facts = {"Claim": faithfulness["claim"], "Manifests": f"{tested['manifest_id']}, {faithfulness['manifest_id']}"}
    show_facts(console, "What may be said", facts)
    console.print(f"  Curve: {trace['pictures'][0]}", soft_wrap=True)
    for name, kind in (("Picture", "png"), ("Page", "html")):
        console.print(
            f"  {name}: {(await session.call('render_circuit', **circuit, format=kind))['path']}", soft_wrap=True
        )


def _row(edge: Json) -> list[str]:
    test, target = edge["validation"], " ".join(filter(None, [edge["down"]["node"], edge["port"]]))
    evidence = test["verdict"] if test and edge["rung"] < 2 else edge["rung_language"]
    effect = f"{test['effect_size']:+.2f}" if test else ""
    return [edge["up"]["node"], target, ", ".join(edge["roles"]), f"{edge['score']:+.2f}", effect, evidence]
