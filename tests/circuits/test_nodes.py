"""Circuits of any nodes, and several SAEs on one layer."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support import planted, wired
from tests.support.agent import unit_ref
from tests.support.edges import WIRED
from tests.support.wired import wire


def members(*names):
    return [{"node": name} for name in names]


def edge(up, down, **rest):
    return {"up": {"node": up}, "down": {"node": down}, **rest}


@pytest.fixture
def study(agent, data):
    """Neuron 0 of each MLP carries the signal."""
    return wired.study(agent, data, [[wire("s", "a"), wire("u", "b")], [wire("a", "out")]], sae_layers=[0])


def test_a_circuit_of_heads_mlps_and_neurons_is_kept_drawn_and_studied(agent, study):
    names = ["embed", "neuron:0.0", "head:1.1", "mlp:1", "output"]
    edges = [edge("embed", "neuron:0.0"), edge("neuron:0.0", "mlp:1"), edge("mlp:1", "output", rung=2)]
    edges += [edge("neuron:0.0", "head:1.1", port=port) for port in "qv"]
    circuit = agent.call("create_circuit", name="Any", members=members(*names), edges=edges, behavior_id=study.id)
    named = {"circuit_id": circuit["id"]}
    assert ([member["node"] for member in circuit["members"]], circuit["model_id"]) == (names, study.model_id)
    assert [(e["port"], e["sign"], e["rung"]) for e in circuit["edges"]] == [
        (p, 1, 0) for p in (None, None, None, "q", "v")
    ]
    verdict = study.measure("run_genetics_protocol", **named)
    assert verdict["criteria"]["confounding_sensitivity"]["status"] == "pass"
    assert verdict["criteria"]["epistasis"]["components"] == names[1:-1]
    assert [row[n] for n, row in enumerate(verdict["criteria"]["epistasis"]["matrix"])] == pytest.approx(
        [1.04, 0, 1.04], abs=0.05
    )
    assert agent.job("reproduce_validation", manifest_id=verdict["manifest_id"])["within_tolerance"]

    echoed = agent.call("update_circuit", **named, **{part: circuit[part] for part in ("members", "edges", "saes")})
    assert (echoed["edges"], echoed["genetics"]["manifest_id"]) == (circuit["edges"], verdict["manifest_id"])
    for kind in ("png", "html", "markdown"):
        path = Path(agent.call("render_circuit", **named, format=kind)["path"])
    assert "neuron:0.0  \u2192 head:1.1" in path.read_text()
    assert agent.call("update_circuit", **named, edges=circuit["edges"][:-1])["genetics"] is None
    assert circuit["id"] in agent.refusal("delete_asset", id=study.id)
    refused = {
        "run_circuit_faithfulness": "run_genetics_protocol",
        "export_circuit_slices": "no features",
        "calibrate_circuit_strength": "has no `strength`",
    }
    for tool, reason in refused.items():
        assert reason in agent.refusal(tool, **named)
    assert "does not fit" in agent.refusal("export_circuit_definition", **named, format="mistudio")
    assert agent.call("export_circuit_definition", **named)["format"] == "bundle"


def test_members_and_edges_that_the_model_cannot_have_are_refused(agent, study):
    cases = [
        (["head:2.0"], [], "layers 0 to 1"),
        (["head:1.2"], [], "heads 0 to 1"),
        (["neuron:1.8"], [], "neurons 0 to 7"),
        (["mlp:1", " mlp:01"], [], "repeats"),
        (["mlp:1", "head:1.0"], [edge("mlp:1", "head:1.0")], "must ascend"),
        (["mlp:0", "mlp:1"], [edge("mlp:0", "mlp:1", port="q")], "only a head"),
        (["mlp:0"], [edge("mlp:0", "output")], "must join members"),
    ]
    for names, edges, reason in cases:
        assert reason in agent.refusal("create_circuit", name="c", members=members(*names), edges=edges)
    mixed = {"node": study.feature(0, "a"), "feature": {"feature_idx": 1, "strength": 1}}
    assert "Leave out `node`" in agent.refusal("create_circuit", name="c", members=[mixed])


def test_an_error_node_holds_what_the_features_lack(mined):
    """A decoy's target comes from a direction that no feature has."""
    words = [f"w{planted.DECOYS[0]}{size}" for size in "abc"]
    examples = [
        {"prompt": f"{a} {words[n % 3]}", "answer": words[2], "distractor": "w1a"}
        for n, a in enumerate(planted.WORDS[20:32])
    ]
    behavior_id = mined.job("define_behavior", model_id=mined.model_id, name="b", examples=examples)["behavior_id"]
    effects = [
        mined.job("measure_confounding_sensitivity", behavior_id=behavior_id, components=[name], ablation="zero")
        for name in (f"error:{mined.sae_ids[0]}", f"feature:{mined.sae_ids[0]}:{planted.DECOYS[0]}")
    ]
    assert [result["necessity"]["difference"] for result in effects] == pytest.approx([3, 3], abs=0.01)


def test_nodes_name_units_in_every_tool_and_a_circuit_may_outgrow_the_export(mined):
    up, down = (f"feature:{mined.sae_ids[layer]}:{index}" for layer, index in (WIRED[0][:2], WIRED[0][2:]))
    assert mined.call("get_feature", capture_run_id=mined.capture_id, node=up)["feature_idx"] == WIRED[0][1]
    candidates = mined.candidates(mined.run_id, involving={"node": down})
    assert candidates[WIRED[0]]["up"]["node"] == up
    (tested,) = mined.job("validate_circuit_edges", run_id=mined.run_id, candidate_keys=[[up, down]])["edges"]
    assert (tested["down"]["node"], tested["rung"]) == (down, 2)
    many = [f"feature:{mined.sae_ids[0]}:{index}" for index in planted.BACKGROUND]
    circuit = mined.call("create_circuit", name="Wide", members=members(up, down, *many), edges=[edge(up, down)])
    assert (circuit["rung"], circuit["n_members"], len(circuit["saes"])) == (2, 42, 2)
    assert mined.job("validate_circuit_edges", circuit_id=circuit["id"], candidate_keys=[[up, down, None]])["n_passed"]
    assert "41 features at layer 0" in mined.call("export_circuit_definition", circuit_id=circuit["id"])["notes"][0]


def test_two_saes_on_one_layer_go_through_the_loop_and_the_layer_is_then_ambiguous(mined, data):
    shifted = planted.save_planted_sae(data / "other", 0, first_feature=10, gain=2)
    other = mined.job("register_sae", model_id=mined.model_id, source=str(shifted))["sae_id"]
    capture_id = mined.capture(mined.request | {"layers": [*mined.request["layers"][:2], {"sae_id": other}]})
    sources = [f"feature:{mined.sae_ids[0]}:0", f"feature:{other}:10"]
    target = f"feature:{mined.sae_ids[1]}:{planted.TARGETS[0]}"
    run_id = mined.discover(capture_id)
    assert {(key[0], key[2]) for key in mined.candidates(run_id)} == {(0, 1)}
    found = mined.candidates(run_id, involving={"node": target})
    assert {candidate["up"]["node"] for candidate in found.values()} == set(sources)
    assert "ambiguous" in mined.refusal("get_feature", capture_run_id=capture_id, layer=0, feature_idx=0)
    assert mined.call("get_feature", capture_run_id=capture_id, node=sources[1])["max_activation"] == pytest.approx(4)
    path = mined.call("list_circuit_captures")["captures"][0]["path"]
    assert set(pq.read_table(f"{path}/events/layer=0")["sae"].to_pylist()) == {mined.sae_ids[0], other}

    mined.job("run_attribution_pass", run_id=run_id, k=20)
    assert (
        mined.job("validate_circuit_edges", run_id=run_id, candidate_keys=[[s, target] for s in sources])["n_passed"]
        == 2
    )
    circuit = mined.call("build_circuit_from_discovery", run_id=run_id, name="Both")
    assert "ambiguous" in mined.refusal("update_circuit", circuit_id=circuit["id"], members=[unit_ref(0, 0)])
    result = mined.job("run_circuit_faithfulness", circuit_id=circuit["id"], n_prompts=6)
    assert (result["necessity"], result["all_ablated_drop"]) == pytest.approx((1, 1), abs=1e-3)
    assert mined.job("reproduce_validation", manifest_id=result["manifest_id"])["within_tolerance"]
    artifact = {"kind": "circuit", "circuit_id": circuit["id"]}
    assert mined.job("record_steering_samples", artifact=artifact, dials=[1], prompts=["w0a"], max_tokens=2)["current"]


def other_sae(mined, data, layer):
    folder = planted.save_planted_sae(data / f"other{layer}", layer, gain=2)
    return mined.job("register_sae", model_id=mined.model_id, source=str(folder))["sae_id"]


def test_dropping_one_of_two_saes_on_a_layer_leaves_the_other_alone(mined, data):
    up, down = f"feature:{mined.sae_ids[0]}:0", f"feature:{mined.sae_ids[1]}:3"
    spare = {"node": f"feature:{other_sae(mined, data, 0)}:1", "feature": {"feature_idx": 1, "strength": 1}}
    circuit = mined.call(
        "create_circuit", name="c", members=[*members(up, down), spare], edges=[edge(up, down, sign=-1, rung=2)]
    )
    named, kept = {"circuit_id": circuit["id"]}, {"saes": circuit["saes"][:2]}
    assert "no entry" in mined.refusal("update_circuit", **named, **kept)
    mined.call("update_circuit", **named, members=circuit["members"][:2])
    document = mined.call("export_circuit_definition", **named)["definition"]
    assert mined.call("import_circuit_definition", definition=document)["circuit"]["edges"][0]["sign"] == -1
    after = mined.call("update_circuit", **named, **kept)
    assert (after["members"], after["edges"], after["notes"]) == (circuit["members"][:2], circuit["edges"], [])
    document["edges"][0]["sign"] = "theirs"
    theirs = mined.call("import_circuit_definition", definition=document)["circuit"]
    assert (
        mined.call("export_circuit_definition", circuit_id=theirs["id"])["definition"]["edges"][0]["sign"] == "theirs"
    )


def test_what_was_shown_can_be_edited_or_copied_by_layer_and_feature(mined, data):
    shown = mined.circuit(mined.sae_ids, WIRED[:1])
    parts = {part: shown[part] for part in ("members", "edges")}
    others = [other_sae(mined, data, layer) for layer in (0, 1)]
    copy = mined.call("create_circuit", name="Copy", saes=[{"sae_id": sae} for sae in others], **parts)
    assert [copy["edges"][0][end]["node"] for end in ("up", "down")] == [
        f"feature:{others[0]}:0",
        f"feature:{others[1]}:3",
    ]
    shown["members"][0]["feature"]["feature_idx"] = shown["edges"][0]["up"]["feature_idx"] = 1
    (moved,) = mined.call("update_circuit", circuit_id=shown["id"], **parts)["edges"]
    assert moved["up"]["node"] == f"feature:{mined.sae_ids[0]}:1"


def test_a_cluster_survives_an_export_however_it_was_named(mined):
    saved = mined.call("save_cluster_profile", name="c", sae_id=mined.sae_ids[0], members=[{"feature_idx": 0}])["node"]
    features, down = {"expanded_members": [{"feature_idx": 0}]}, f"feature:{mined.sae_ids[1]}:3"
    for name, member in [
        (saved, {"node": saved, "cluster_name": "Nice"}),
        (saved, {"node": saved, **features}),
        ("cluster:Spaced ", {"layer": 0, "cluster_name": "Spaced ", **features}),
        ("cluster:0", {"layer": 0, **features}),
    ]:
        parts = {"members": [member, {"node": down}], "edges": [edge(name, down)], "saes": mined.request["layers"]}
        shown = mined.call("create_circuit", name="c", **parts)
        shown["members"][0]["expanded_members"].append({"feature_idx": 1})
        mined.call("update_circuit", circuit_id=shown["id"], members=shown["members"], edges=shown["edges"])
        document = mined.call("export_circuit_definition", circuit_id=shown["id"])["definition"]
        again = mined.call("import_circuit_definition", definition=document)["circuit"]
        assert (again["edges"][0]["up"]["node"], len(again["members"][0]["expanded_members"])) == (name, 2)


def test_a_behaviour_of_another_model_retires_the_verdict(agent, study, data):
    named = {"circuit_id": agent.call("create_circuit", name="c", members=members("mlp:0", "mlp:1"))["id"]}
    study.measure("run_genetics_protocol", **named)
    other = wired.study(agent, data / "other", [[], [wire("s", "out")]])
    moved = agent.call("update_circuit", **named, behavior_id=other.id)
    assert (moved["model_id"], moved["genetics"]) == (other.model_id, None)
