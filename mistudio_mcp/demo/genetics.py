"""The genetics demo: from the built-in IOI behaviour, through the screen, to a verdict."""

from rich import box
from rich.table import Table
from rich.text import Text

from mistudio_mcp.demo.client import Session
from mistudio_mcp.demo.report import show_facts
from mistudio_mcp.errors import Refusal

MODEL = "openai-community/gpt2"
SCREENED = 15
TESTED = 8

_COLOURS = {"pass": "green", "fail": "yellow", "not_testable": "dim"}


async def genetics_demo(session: Session, model_source: str) -> None:
    model = await session.job("Load the model", "register_model", source=model_source)
    behavior = await session.job("Define IOI", "define_behavior", model_id=model["model_id"], name="IOI", builtin="ioi")
    if not behavior["shown"]:
        raise Refusal(behavior["warning"])
    named = {"behavior_id": behavior["behavior_id"]}
    found = (await session.job("Screen the heads", "screen_components", **named, kinds=["head"], top=SCREENED))[
        "components"
    ]
    heads = [candidate["component"] for candidate in found[:TESTED]]
    verdict = await session.job("Run the protocol", "run_genetics_protocol", **named, components=heads)

    console, example = session.console, behavior["preview"][0]
    facts = {
        "Example": f"{example['prompt']} -> {example['answer'][0]!r}, not {example['distractor'][0]!r}",
        "Logit difference": f"{behavior['clean']:.2f} on {behavior['n_examples']} prompts, and "
        f"{behavior['counterfactual']:.2f} with three new names; right in {behavior['accuracy']:.0%}",
    }
    show_facts(console, "Behaviour", facts)
    table = Table("Head", "Estimate", "Effect", "95% interval", "", box=box.SIMPLE_HEAD)
    for candidate in found:
        figures = (f"{candidate[name]:+.2f}" for name in ("estimate", "effect"))
        interval = "{:+.2f} to {:+.2f}".format(*candidate["interval"])
        table.add_row(candidate["component"], *figures, interval, "tested" * (candidate["component"] in heads))
    console.print(table)
    table = Table("Criterion", "Status", "Reason", box=box.SIMPLE_HEAD)
    for name, finding in verdict["criteria"].items():
        status = Text(finding["status"], _COLOURS[finding["status"]])
        table.add_row(f"{finding['code']} {name.replace('_', ' ')}", status, Text(finding["reason"]))
    console.print(table)
    show_facts(console, "Verdict", {"Wording": verdict["language"], "Manifest": verdict["manifest_id"]})
    for path in verdict["pictures"]:
        console.print(f"  Picture: {path}", soft_wrap=True)
