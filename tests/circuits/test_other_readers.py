"""What miStudio's validators, miLLM and Neuronpedia ask beyond their JSON Schemas."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mistudio_mcp.circuits.formats.neuronpedia.placing import Passage, place
from mistudio_mcp.graph.claims import Edge
from mistudio_mcp.graph.nodes import Node
from tests.support import planted, wired
from tests.support.agent import unit_ref
from tests.support.schemas import conforms


def feature(index, strength=1.0, **keys):
    return {"feature_idx": index, "strength": strength, **keys}


def cluster(layer, *indices, **keys):
    return {"layer": layer, "member_kind": "cluster_ref", "expanded_members": list(map(feature, indices)), **keys}


def through(agent, members, edges=(), **keys):
    document = {"name": "c", "saes": [{"layer": 1}, {"layer": 2}], "members": members, "edges": list(edges), **keys}
    circuit = agent.call("import_circuit_definition", definition=document)["circuit"]
    return circuit, {"circuit_id": circuit["id"], "format": "mistudio"}


def test_an_edge_to_a_feature_inside_a_cluster_comes_in_and_goes_out_as_it_was(agent):
    edge = {"up": unit_ref(1, 4), "down": unit_ref(2, 7)}
    members = [cluster(1, 3, 4, cluster_profile_id="a"), {"layer": 2, "feature": feature(7)}]
    circuit, named = through(agent, members, [edge, edge | {"type": "persistence"}])
    assert [own["up"]["feature_idx"] for own in circuit["edges"]] == [4]
    assert "1 edges repeat" in circuit["notes"][0]
    document = agent.call("export_circuit_definition", **named)["definition"]
    assert [member["member_kind"] for member in document["members"]] == ["cluster_ref", "feature_ref"]
    assert document["edges"][0]["up"]["feature_idx"] == 4


def test_an_export_mends_what_mistudio_would_refuse_or_says_what_does_not_fit(agent):
    meta = {"neuronpedia": "gpt2/1/3", "description": "kept", "theirs": "x" * 9000}
    members = [
        {"layer": 1, "feature": feature(3, 5.0, meta=meta)},
        cluster(1, 3, 4),
        {"layer": 2, "feature": feature(7)},
    ]
    band = {"onset": 0.5, "sweet_spot": 0.2, "cliff": 1.0}
    named = through(agent, members, saes=[{"layer": 1}, {"source_hint": "../saes/two"}], calibration=band)[1]
    document = agent.call("export_circuit_definition", **named)["definition"]
    first = document["members"][0]
    assert (len(document["members"]), first["cluster_profile_id"]) == (2, "3+4")
    assert [own["strength"] for own in first["expanded_members"]] == [5, 1]
    assert {key: own for key, own in first["expanded_members"][0]["meta"].items() if own} == {"description": "kept"}
    assert [(sae["layer"], sae["source_hint"]) for sae in document["saes"]] == [(1, None), (2, "folder:two")]
    assert document["calibration"]["sweet_spot"] == 0.5
    for members, cause in [
        ([cluster(1, 3, 4), cluster(1, 4, 5)], "overlap"),
        ([cluster(1, cluster_profile_id="a")], "came without"),
    ]:
        assert cause in agent.refusal("export_circuit_definition", **through(agent, members)[1])


def test_a_cluster_may_list_a_feature_twice_and_any_range(mined):
    members = [feature(3, 2.0), feature(4), feature(3, 0.5, sign=-1)]
    document = {"name": "c", "members": members, "budget": {"intensity_range": [1.5, 0.5, 1.0]}}
    mined.call("import_circuit_definition", definition=document, sae_id=mined.sae_ids[0])
    (stored,) = mined.call("list_assets", kind="cluster")["assets"]
    assert [(own["feature_idx"], own["strength"]) for own in stored["members"]] == [(3, 1.5), (4, 1)]


def test_an_export_says_where_millm_would_steer_otherwise(mined, data):
    source = planted.save_planted_sae(data / "normed", 1, normalize_activations="layer_norm")
    normed = mined.job("register_sae", model_id=mined.model_id, source=str(source))["sae_id"]

    def exported(sae_id, strength, tool="export_circuit_definition"):
        members = [{"layer": 1, "feature": feature(3, strength)}]
        circuit = mined.call("create_circuit", name="c", saes=[{"sae_id": sae_id}], members=members)
        return mined.call(tool, circuit_id=circuit["id"])

    assert exported(mined.sae_ids[1], 100)["notes"] == []
    assert "Above a dial of 1.6" in exported(mined.sae_ids[1], 125, "export_circuit_slices")["notes"][0]
    assert "without the scale" in exported(normed, 1)["notes"][0]
    assert exported(mined.sae_ids[1], 5000)["format"] == "bundle"
    named = through(
        mined, [{"layer": 1, "feature": feature(3)}], calibration={"onset": 0, "sweet_spot": 1, "cliff": 1}
    )[1]
    assert "BOS" in mined.call("export_circuit_definition", **named)["notes"][0]


@pytest.mark.parametrize("basis", ["components", "neurons", "features"])
def test_a_traced_circuits_nodes_fire_where_they_stand_and_no_edge_goes_back(agent, data, basis):
    relay = wired.relay(agent, data, sae_layers=(0, 1, 2))
    run_id = agent.job("trace_behavior", behavior_id=relay.id, basis=basis)["run_id"]
    circuit = agent.call("build_circuit_from_discovery", run_id=run_id, name="Relay")
    graph = json.loads(
        Path(agent.call("render_circuit", circuit_id=circuit["id"], format="neuronpedia")["path"]).read_text()
    )
    nodes = {node["node_id"]: node for node in graph["nodes"]}
    steps = [nodes[link["target"]]["ctx_idx"] - nodes[link["source"]]["ctx_idx"] for link in graph["links"]]
    assert (len(steps), min(steps), max(steps) > 0) == (circuit["n_edges"], 0, True)
    (output,) = (node for node in nodes.values() if node["feature_type"] == "logit")
    assert output["ctx_idx"] == len(graph["metadata"]["prompt_tokens"]) - 1
    assert float(output["clerp"].split("(p=")[1].rstrip(")")) == pytest.approx(output["token_prob"], abs=1e-3)

    others = [node for node in nodes.values() if node is not output]
    prompt = "".join(graph["metadata"]["prompt_tokens"][1:]).strip()
    seen = agent.job(
        "inspect_prompt", model_id=circuit["model_id"], prompt=prompt, nodes=[own["node"] for own in others]
    )
    values = {own["node"]: own["values"] for own in seen["nodes"]}
    assert all(values[node["node"]][node["ctx_idx"]] > 0 for node in others)
    if basis != "components":
        assert [values[n["node"]][n["ctx_idx"]] for n in others] == pytest.approx(
            [n["activation"] for n in others], rel=1e-3
        )
    conforms(graph, "neuronpedia-graph-schema")


@given(st.integers(0, 10_000))
def test_an_edge_is_placed_wherever_it_can_be_and_only_there(seed):
    rng, nodes = np.random.default_rng(seed), [Node("mlp", layer) for layer in range(6)]
    merits = {node: rng.random(9) * (rng.random(9) < 0.3) for node in nodes}
    pairs = [(up, down) for up in nodes for down in nodes if up.layer < down.layer]
    edges = [Edge(*pair, None, rng.choice(["same", "attention"])) for pair in pairs if rng.random() < 0.6]

    def joins(edge, ups, downs):
        return ups == downs if edge.positions == "same" else ups < downs

    placed = place(Passage(np.arange(9), merits, merits, joins), edges)
    assert all(merits[node][positions].all() for node, positions in placed.nodes.items())
    for edge in edges:
        possible = [
            (s, t)
            for s in range(9)
            for t in range(9)
            if merits[edge.up][s] * merits[edge.down][t] and joins(edge, s, t)
        ]
        assert placed.edges[edge] in possible if possible else edge not in placed.edges
    assert all(s in placed.nodes[edge.up] and t in placed.nodes[edge.down] for edge, (s, t) in placed.edges.items())
