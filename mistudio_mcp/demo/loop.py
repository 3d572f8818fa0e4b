"""The steps of the demo."""

import ast
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

import anyio
from rich.console import Console

from mistudio_mcp.demo import genetics, report, steering, tracing
from mistudio_mcp.demo.client import Session, connect
from mistudio_mcp.demo.corpus import python_reference
from mistudio_mcp.demo.upstream import as_circuit, upstream_of_best_target
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json
from mistudio_mcp.settings import Settings

MODEL = "EleutherAI/pythia-70m-deduped"
TRAINING_TOKENS = 150_000
ATTRIBUTED = 200
EDGES_TESTED = 10
NOTHING_COMPUTED = (
    "No edge that validated is computed or carried by attention: in these SAEs, features are only carried forward. So "
    "there is no circuit to show. Try SAEs that were trained on more text, with --sae."
)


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
    request: Json = await register_assets(session, model, corpus, saes) | {"attention_capture": {}}
    estimate = await session.job("Estimate the capture", "start_circuit_capture", **request)
    capture = await session.job("Capture", "start_circuit_capture", **request, confirm=True)
    mined = {"capture_run_id": capture["capture_run_id"]}
    runs = {
        title: await session.job(f"Mine {title}", "run_circuit_discovery", **mined, positions=positions)
        for title, positions in (("on one token", "same"), ("across tokens", "attention"))
    }
    tests = {title: await _test_run(session, run) for title, run in runs.items() if run["candidates"]}
    tested = [edge for test in tests.values() for edge in test.validation["edges"]]
    edges = await upstream_of_best_target(
        session, {runs[t]["run_id"]: test.limits for t, test in tests.items()}, tested
    )
    circuit = await _test_circuit(session, edges) if edges else None
    report.show_capture(session.console, estimate, capture)
    for title, run in runs.items():
        report.show_discovery(session.console, title, run["report"])
        if test := tests.get(title):
            report.show_edges(session.console, test.attribution, test.validation, test.reproduction)
    if not tests:
        raise Refusal("No pair survived, so there is no edge to test. Try a larger corpus.")
    report.show_key(session.console)
    if circuit:
        report.show_circuit(session.console, *circuit)
    else:
        session.console.print(f"\n{NOTHING_COMPUTED}")


class _Tested(NamedTuple):
    limits: Json
    attribution: Json
    validation: Json
    reproduction: Json | None


def suggested(result: Json) -> Json:
    """The arguments of the call that a result names as its next."""
    (statement,) = ast.parse(result["next"]).body
    return {word.arg: ast.literal_eval(word.value) for word in cast(Any, statement).value.keywords}


async def _test_run(session: Session, run: Json) -> _Tested:
    """It follows `next`, as an agent would."""
    limits = {name: value for name, value in suggested(run).items() if name.startswith("min_")}
    attribution = await session.job("Attribute", "run_attribution_pass", run_id=run["run_id"], k=ATTRIBUTED, **limits)
    arguments = suggested(attribution)
    arguments["k"] = min(EDGES_TESTED, arguments["k"])
    validation, reproduction = await session.job("Validate", "validate_circuit_edges", **arguments), None
    if validation["n_tested"]:
        reproduction = await session.job("Reproduce", "reproduce_validation", manifest_id=validation["manifest_id"])
    return _Tested(limits, attribution, validation, reproduction)


async def _test_circuit(session: Session, edges: list[Json]) -> tuple[Json, Json, list[str]]:
    """Returns the circuit, its faithfulness and its pictures."""
    name = f"Upstream of feature {report.described(edges[0]['down'])}"[:120]
    named = {"circuit_id": (await session.call("create_circuit", name=name, **as_circuit(edges)))["id"]}
    faithfulness = await session.job("Test faithfulness", "run_circuit_faithfulness", **named)
    paths = [(await session.call("render_circuit", **named, format=kind))["path"] for kind in ("png", "html")]
    return await session.call("get_circuit", **named, whole=True), faithfulness, paths
