"""The steps of the demo."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import anyio
from rich.console import Console

from mistudio_mcp.demo import genetics, report, steering, tracing
from mistudio_mcp.demo.client import Session, connect
from mistudio_mcp.demo.corpus import python_reference
from mistudio_mcp.demo.upstream import upstream_of_best_target
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json
from mistudio_mcp.settings import Settings

MODEL = "EleutherAI/pythia-70m-deduped"
TRAINING_TOKENS = 150_000
ATTRIBUTED = 200
EDGES_PER_ORDERING = 10


def run_demo(
    settings: Settings,
    topic: Literal["circuits", "trace", "genetics", "steering"],
    model: str | None,
    corpus: str | None,
    saes: Sequence[str],
    theme: str,
) -> None:
    if topic == "circuits" and len(saes) == 1:
        raise Refusal("Edges join two layers: give --sae twice or more, or leave it out to train SAEs.")
    if topic in ("trace", "genetics") and (corpus or saes):
        raise Refusal(f"The {topic} demo tests attention heads, and takes no --corpus or --sae.")
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = max(console.width, 130)

    async def run() -> None:
        async with connect(settings, readable_folders([model or "", corpus or "", *saes]), console) as session:
            if topic == "genetics":
                await genetics.genetics_demo(session, _source(model or genetics.MODEL))
            elif topic == "trace":
                await tracing.tracing_demo(session, _source(model or genetics.MODEL))
            elif topic == "steering":
                await _steer(session, model or steering.MODEL, corpus, saes, theme)
            else:
                await _loop(session, model or MODEL, corpus, saes)

    anyio.run(run)
    console.print(f"\nAll of this is kept in {settings.home}, where an MCP client can carry on from it.")


def readable_folders(sources: Sequence[str]) -> list[Path]:
    """The user named these on the command line, so the server may read them, and what their links lead to."""
    paths = [Path(source) for source in sources if source and Path(source).exists()]
    linked = [entry for path in paths if path.is_dir() for entry in path.iterdir() if entry.is_symlink()]
    return [path.resolve().parent for path in [*paths, *linked]]


def _source(name: str) -> str:
    return os.path.realpath(name) if Path(name).exists() else name


async def register_assets(
    session: Session, model_source: str, corpus: str | None, sae_sources: Sequence[str], for_steering: bool = False
) -> Json:
    """Returns the arguments of a capture."""
    model = await session.job("Load the model", "register_model", source=_source(model_source))
    text: Json = {"source": _source(corpus)} if corpus else {"texts": python_reference()}
    dataset = await session.job("Read the corpus", "register_dataset", **text)
    saes = []
    for number, name in enumerate(sae_sources, start=1):
        source, _, sae_name = (name, "", "") if Path(name).exists() else name.partition(":")
        saes.append(
            await session.job(
                f"Load SAE {number}",
                "register_sae",
                model_id=model["model_id"],
                source=_source(source),
                sae_name=sae_name or None,
            )
        )
    if not saes:
        lower = max(0, model["n_layers"] // 3 - 1)
        trained = await session.job(
            "Train SAEs",
            "train_sae",
            model_id=model["model_id"],
            dataset_id=dataset["dataset_id"],
            layers=[model["n_layers"] // 2] if for_steering else list(range(lower, min(lower + 3, model["n_layers"]))),
            n_features=2 * model["d_model"],
            k=min(16, model["d_model"]),
            max_tokens=TRAINING_TOKENS,
        )
        saes = trained["saes"]
    return {"dataset_id": dataset["dataset_id"], "layers": [{"sae_id": sae["sae_id"]} for sae in saes]}


async def _steer(session: Session, model: str, corpus: str | None, saes: Sequence[str], theme: str) -> None:
    request = await register_assets(session, model, corpus, saes, for_steering=True)
    capture = await session.job(
        "Capture", "start_circuit_capture", **request, sample_cap=steering.DOCUMENTS, confirm=True
    )
    await steering.steering_demo(session, capture, theme)


async def _loop(session: Session, model: str, corpus: str | None, saes: Sequence[str]) -> None:
    request = await register_assets(session, model, corpus, saes)
    estimate = await session.job("Estimate the capture", "start_circuit_capture", **request)
    capture = await session.job("Capture", "start_circuit_capture", **request, confirm=True)
    run = await session.job("Discover", "run_circuit_discovery", capture_run_id=capture["capture_run_id"])
    if not run["candidates"]:
        report.show_capture(session.console, estimate, capture)
        report.show_discovery(session.console, run["report"])
        raise Refusal("No pair survived, so there is no edge to test. Try a larger corpus.")
    run_id = run["run_id"]
    attribution = await session.job("Attribute", "run_attribution_pass", run_id=run_id, k=ATTRIBUTED)
    validation = await session.job(
        "Validate", "validate_circuit_edges", run_id=run_id, ordering="both", k=EDGES_PER_ORDERING
    )
    reproduction = None
    if validation["n_tested"]:
        reproduction = await session.job("Reproduce", "reproduce_validation", manifest_id=validation["manifest_id"])

    circuit = await _test_circuit(session, run_id) if validation["n_passed"] else None

    report.show_capture(session.console, estimate, capture)
    report.show_discovery(session.console, run["report"])
    report.show_edges(session.console, attribution, validation, reproduction)
    if circuit:
        report.show_circuit(session.console, *circuit)


async def _test_circuit(session: Session, run_id: str) -> tuple[Json, Json, list[str]] | None:
    """Traces what feeds one feature, and returns that circuit, its faithfulness and its pictures."""
    keys = await upstream_of_best_target(session, run_id)
    if not keys:
        return None
    circuit = await session.call(
        "build_circuit_from_discovery", run_id=run_id, name="Demo circuit", candidate_keys=keys
    )
    named = {"circuit_id": circuit["id"]}
    target = max(circuit["members"], key=lambda member: member["layer"])["feature"]["meta"]["top_tokens"][0]
    await session.call("update_circuit", **named, name=f"Upstream of the {target.strip() or target!r} feature")
    faithfulness = await session.job("Test faithfulness", "run_circuit_faithfulness", **named)
    paths = [(await session.call("render_circuit", **named, format=kind))["path"] for kind in ("png", "html")]
    return await session.call("get_circuit", **named), faithfulness, paths
