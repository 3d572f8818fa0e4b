"""The genetics tools as a client meets them, and their shortcuts against plain hooks."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from mistudio_mcp.engine import runner
from mistudio_mcp.genetics.schemas import CODES
from tests.support import planted
from tests.support.obvious import PlainKnockouts, PlainModel, PlainSae
from tests.support.wired import NAMES, mlps, study, uniform, wire


def random_study(agent, data, family):
    """Each answer is the word that the model likes best, so that it shows the behaviour."""
    folder, rng = planted.save_random_model(data / "model", family), np.random.default_rng(0)
    prompts, donors = ([[0, *rng.integers(4, 100, 5).tolist()] for _ in range(16)] for _ in range(2))
    plain = PlainModel(folder)
    logits = plain.model(torch.tensor(prompts)).logits[:, -1, 4:]
    answers, distractors = (logits.argmax(-1) + 4).tolist(), (logits.argmin(-1) + 4).tolist()
    residuals = torch.cat([plain.residuals(prompt)[1] for prompt in prompts])
    sae = planted.save_random_sae(data / "sae", 1, "standard", residuals, normalize_activations="layer_norm")
    model_id = agent.job("register_model", source=str(folder))["model_id"]
    sae_id = agent.job("register_sae", model_id=model_id, source=str(data / "sae"))["sae_id"]
    text = AutoTokenizer.from_pretrained(folder).decode
    examples = [
        {"prompt": text(p[1:]), "counterfactual": text(c[1:]), "answer": text(a), "distractor": text(d)}
        for p, c, a, d in zip(prompts, donors, answers, distractors, strict=True)
    ]
    behavior = agent.job("define_behavior", model_id=model_id, name="Random", examples=examples)
    obvious = PlainKnockouts(folder, prompts, donors, answers, distractors, {sae_id: (1, PlainSae(sae))})
    return behavior, obvious, sae_id, int(sae.encode(residuals[5::6]).sum(0).argmax())


@pytest.mark.parametrize("family", planted.FAMILIES)
def test_every_knockout_of_the_protocol_equals_plain_hooks(agent, data, family, monkeypatch):
    monkeypatch.setitem(runner.BATCH_TOKENS, "cpu", 40)
    behavior, obvious, sae_id, feature = random_study(agent, data, family)
    components = ["head:1.0", ["mlp:1", "head:3.1@-1"], f"feature:{sae_id}:{feature}", "mlp:3@2", "head:2.1"]
    result = agent.job("run_genetics_protocol", behavior_id=behavior["behavior_id"], components=components)
    assert behavior["clean"] == pytest.approx(obvious.metric().mean(), abs=1e-3)
    compared = 0
    for row in agent.section(result["manifest_id"], "knockouts"):
        treatment, _, restored = row["name"].partition(", restoring ")
        kind, *removed = treatment.split()
        if kind in ("mean", "zero", "counterfactual"):
            restored = restored.removesuffix("nothing").split()
            assert row["metric"] == pytest.approx(
                obvious.metric(removed, restored, kind, kind == "counterfactual"), abs=1e-3
            ), row["name"]
            compared += 1
    assert compared > 40
    assert agent.job("reproduce_validation", manifest_id=result["manifest_id"], tolerance=1e-4)["within_tolerance"]


def test_the_screen_sees_what_a_single_gradient_misses_and_ignores_a_decoy(agent, data):
    saturated = [wire("a", "out"), ({"a": 1, "one": -0.4}, {"out": -1})]
    wired = study(agent, data, [[wire("s", "b", 5)], [wire("s", "a")], saturated], sae_layers=[1])
    result = agent.job("screen_components", behavior_id=wired.id, top=3)
    found = {candidate["component"]: candidate for candidate in result["components"]}
    assert set(list(found)[:2]) == {"mlp:1", "mlp:2"}
    assert (found["mlp:1"]["estimate"], found["mlp:1"]["effect"]) == pytest.approx((0.4, 0.4), abs=0.04)
    assert "mlp:0" not in result["next"]
    features = agent.job("screen_components", behavior_id=wired.id, sae_ids=[wired.saes[1]])
    assert features["components"][0]["component"] == wired.feature(1, "a")
    assert agent.job("reproduce_validation", manifest_id=features["manifest_id"])["within_tolerance"]


def test_prompts_of_different_lengths_without_counterfactuals_are_really_ablated(agent, data):
    """Alone in its shape, a prompt would be its own mean."""
    wired = study(agent, data, [[wire("s", "out")]])
    examples = [{"prompt": "c0 " * (n % 6) + f"x{n}", "answer": "yes", "distractor": "no"} for n in range(12)]
    behavior_id = agent.job("define_behavior", model_id=wired.model_id, name="Ragged", examples=examples)["behavior_id"]
    results = (agent.job("screen_components", behavior_id=behavior_id, ablation=a) for a in ("mean", "resample"))
    knockouts = (row for result in results for row in agent.section(result["manifest_id"], "knockouts"))
    rows = {row["name"].split()[0]: row["metric"] for row in knockouts if row["name"].endswith(" mlp:0")}
    own = uniform(0)[:12]
    assert rows["mean"] == pytest.approx([own.mean()] * 12, abs=1e-3)
    drawn = np.abs(np.subtract.outer(rows["resample"], own)) < 1e-4
    assert drawn.any(1).all()
    assert not drawn.diagonal().any()


@pytest.fixture
def pathway(agent, data):
    """a and b back each other up and feed c, which feeds the output."""
    blocks = [
        [wire("s", "a"), wire("s", "b")],
        [({"a": 1, "b": 1}, {"c": 1}), ({"a": 1, "b": 1, "s": -1}, {"c": -1})],
        [wire("c", "d")],
        [wire("d", "out")],
    ]
    wired = study(agent, data, blocks, sae_layers=[0, 1, 2])
    members = [
        {"layer": layer, "feature": {"feature_idx": NAMES.index(name), "strength": 1}}
        for layer, name in zip((0, 0, 1, 2), "abcd", strict=True)
    ]
    wired.members = members
    saes = [{"sae_id": sae_id} for sae_id in wired.saes.values()]
    wired.circuit = {"circuit_id": agent.call("create_circuit", name="Pathway", saes=saes, members=members)["id"]}
    return wired


def test_a_circuit_shows_its_latest_verdict_until_it_is_edited_and_no_rung_moves(agent, pathway):
    result = pathway.measure("run_genetics_protocol", **pathway.circuit, skip=["I9", "allelic_series"])
    statuses = {name: finding["status"] for name, finding in result["criteria"].items()}
    assert [statuses[name] for name in ("epistasis", "rescue", "confounding_sensitivity")] == ["pass"] * 3
    assert result["skipped"] == ["instrument_validity", "allelic_series"]
    assert "(I9) not tested: it was skipped" in result["language"]
    assert result["strengthens"][0] == {"transition": "suggestive -> mechanistically supported", "criteria": ["I7"]}
    circuit = agent.call("get_circuit", **pathway.circuit)
    assert (circuit["genetics"]["manifest_id"], circuit["genetics"]["criteria"], circuit["rung"]) == (
        result["manifest_id"],
        statuses,
        0,
    )
    assert agent.executor.workspace.catalog.db.table("attempts").count == 0
    assert "Genetics" in Path(agent.call("render_circuit", **pathway.circuit, format="markdown")["path"]).read_text()
    assert agent.call("update_circuit", **pathway.circuit, name="Renamed")["genetics"]
    edited = agent.call("update_circuit", **pathway.circuit, members=pathway.members[1:])
    assert (edited["genetics"], edited["notes"]) == (None, ["This edit retired the genetics result."])


def test_pictures_come_as_images_and_manifests_outlive_the_behaviour(agent, pathway):
    arguments = {"behavior_id": pathway.id, **pathway.circuit}
    result = agent.job("run_genetics_protocol", **arguments)
    reply = agent.portal.call(agent.client.call_tool, "run_genetics_protocol", arguments)
    assert [part.type for part in reply.content] == ["image"] * 3 + ["text"]
    assert all(Path(path).read_bytes().startswith(b"\x89PNG") for path in result["pictures"])
    manifests = [result["manifest_id"], *(agent.job(f"measure_{name}", **arguments)["manifest_id"] for name in CODES)]
    assert pathway.id in agent.refusal("delete_asset", id=pathway.model_id)
    agent.call("delete_asset", id=pathway.id)
    for manifest_id in manifests:
        agent.call("get_validation_manifest", manifest_id=manifest_id)
        assert agent.job("reproduce_validation", manifest_id=manifest_id, tolerance=1e-4)["within_tolerance"]
    assert agent.call("list_validation_manifests", **pathway.circuit, kind="rescue")["total"] == 1


def test_a_reproduction_notices_a_changed_result(agent, pathway, monkeypatch):
    manifest_id = pathway.measure("measure_epistasis", **pathway.circuit)["manifest_id"]
    monkeypatch.setattr("mistudio_mcp.experiments.donors.Donors.mean", lambda _, values, _from_start: values + 0.2)
    assert not agent.job("reproduce_validation", manifest_id=manifest_id)["within_tolerance"]


def test_faithfulness_to_a_behaviour(agent, pathway):
    source = {"layer": 0, "feature": {"feature_idx": NAMES.index("s"), "strength": 1}}
    assert agent.job("run_circuit_faithfulness", **pathway.circuit, behavior_id=pathway.id)["sufficiency"] < 0.01
    agent.call("update_circuit", **pathway.circuit, members=[source, *pathway.members])  # Block 1 reads it too.
    result = agent.job("run_circuit_faithfulness", **pathway.circuit, behavior_id=pathway.id)
    assert (result["necessity"], result["sufficiency"]) == pytest.approx((1, 1), abs=0.02)
    assert result["metric_id"] == f"logit_diff:{pathway.id}"
    assert agent.job("reproduce_validation", manifest_id=result["manifest_id"])["within_tolerance"]
    idle = [{"layer": 2, "feature": {"feature_idx": NAMES.index("s"), "strength": 1}}]
    decoy = agent.call("create_circuit", name="Decoy", saes=[{"sae_id": pathway.saes[2]}], members=idle)["id"]
    result = agent.job("run_circuit_faithfulness", circuit_id=decoy, behavior_id=pathway.id)
    assert (result["passed"], result["necessity"]) == (False, pytest.approx(0, abs=1e-3))


def test_too_little_to_test_is_said_and_is_no_failure(agent, data):
    blocks = [[wire("s", "out")], [wire("s", "out")]]
    few = study(agent, data / "few", blocks, n=5).measure("run_genetics_protocol", mlps(0, 1))
    assert few["not_testable"] == list(CODES)
    assert "there are 5" in few["criteria"]["rescue"]["reason"]
    one = study(agent, data / "one", blocks).measure("run_genetics_protocol", ["head:0.0"])["criteria"]
    assert "2 components" in one["epistasis"]["reason"]
    assert "4 components" in one["knockout_order"]["reason"]
    assert "upstream" in one["instrument_validity"]["reason"]
    wrong = study(agent, data / "wrong", [[wire("s", "out", -1)], []])
    assert (wrong.behavior["shown"], wrong.behavior["accuracy"]) == (False, 0)
    assert "does not show" in wrong.measure("measure_epistasis", mlps(0, 1))["reason"]


def test_what_cannot_be_run_is_refused_before_queueing(agent, pathway):
    features = [f"feature:{pathway.saes[0]}:{n % 50}" for n in range(300)]
    for arguments, message in [
        ({"components": ["head:1.2"]}, "heads 0 to 1"),
        ({"components": ["mlp:4"]}, "layers 0 to 3"),
        ({"components": ["9.6"]}, "not a component"),
        ({"components": [f"feature:{pathway.saes[0]}:999"]}, "features 0 to 55"),
        ({"components": ["mlp:1@5"]}, "shortest prompt"),
        ({"components": ["mlp:1", ["mlp:1@-1"]]}, "repeats"),
        ({"components": [[]]}, "at least one"),
        ({"components": ["mlp:1"], "instruments": ["mlp:2"]}, "not upstream"),
        ({"components": ["mlp:1"], "instruments": ["mlp:1"]}, "not upstream"),
        ({"components": ["mlp:1"], "skip": ["I11"]}, "The criteria are"),
        ({"components": features}, "46,520 knockouts"),
        ({}, "either"),
    ]:
        assert message in agent.refusal("run_genetics_protocol", behavior_id=pathway.id, **arguments)


def test_a_large_result_fits_a_reply_and_the_manifest_has_the_rest(agent, pathway):
    features = [f"feature:{pathway.saes[2]}:{n}" for n in range(40)]
    result = pathway.measure("run_genetics_protocol", features)
    assert len(json.dumps(result, separators=(",", ":"))) < 17_000
    assert result["shortened"]
    assert np.shape(agent.section(result["manifest_id"], "matrix")) == (40, 40)
    agent.call("get_validation_manifest", manifest_id=result["manifest_id"])
