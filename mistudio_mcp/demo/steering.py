"""The steering demo: find a theme's features in a chat model, steer with them, and calibrate the dial."""

import textwrap

from mistudio_mcp.demo.client import Session
from mistudio_mcp.demo.report import show_facts
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTS = 300
FEATURES = 3
SHARE_OF_MAXIMUM = 0.5
"""Above the default, since so few features must carry the theme."""
DIALS = [0.5, 1.0, 1.5, 2.0]
PROMPTS = ["Tell me about your morning.", "Give me one tip for a long walk."]
SHOWN_CHARACTERS = 220


async def steering_demo(session: Session, capture: Json, theme: str) -> None:
    where = {"capture_run_id": capture["capture_run_id"]}
    if not (
        found := (await session.call("search_features", **where, layer=capture["layers"][0]["layer"], query=theme))[
            "features"
        ][:FEATURES]
    ):
        raise Refusal(f"No feature responds to {theme!r}. Give --theme a word that is common in the corpus.")
    found = [await session.call("get_feature", **where, node=feature["node"]) for feature in found]
    strengths = [{"feature_idx": f["feature_idx"], "strength": SHARE_OF_MAXIMUM * f["max_activation"]} for f in found]
    members = [{"node": feature["node"], "feature": own} for feature, own in zip(found, strengths, strict=True)]
    circuit = await session.call("create_circuit", name=f"Theme: {theme}", members=members)
    named = {"circuit_id": circuit["id"]}
    calibration = await session.job("Calibrate", "calibrate_circuit_strength", **named)
    again = await session.job("Reproduce", "reproduce_calibration", manifest_id=calibration["manifest_id"])
    arguments = {"artifact": {"kind": "circuit", **named}, "dials": DIALS, "prompts": PROMPTS, "max_tokens": 50}
    recorded = await session.job("Record transcripts", "record_steering_samples", **arguments)

    tokens = {f"{f['layer']}:{f['feature_idx']}": " ".join(map(repr, f["top_tokens"][:4])) for f in found}
    show_facts(session.console, f"Features for {theme!r}", tokens)
    for transcript in recorded["transcripts"]:
        texts = {"unsteered": transcript["unsteered_output"]}
        texts |= {
            f"dial {s['dial']:g}{' (outside the band)' * bool(s['outside_band'])}": s["steered_output"]
            for s in transcript["samples"]
        }
        show_facts(
            session.console, transcript["prompt"], {k: textwrap.shorten(v, SHOWN_CHARACTERS) for k, v in texts.items()}
        )
    facts = {
        "Status": f"{calibration['calibration_status']}: {calibration['reason']}",
        "Judge": calibration["judge"]["model"],
    }
    if band := calibration["calibration"]:
        facts["Band"] = f"onset {band['onset']:.2f}, default {band['sweet_spot']:.2f}, cliff {band['cliff']:.2f}"
    facts["Manifest"] = (
        f"{calibration['manifest_id']} {'reproduces' if again['within_tolerance'] else 'DOES NOT reproduce'}"
    )
    show_facts(session.console, "Calibration", facts)
