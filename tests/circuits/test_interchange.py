"""Import and export."""

import copy
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.agent import in_process, unit_ref
from tests.support.edges import DECOYS, WIRED
from tests.support.schemas import conforms

TEXT = st.text('ab é世<"\\\n$', min_size=1, max_size=12)
NUMBER, SHARE = st.floats(-50, 50), st.floats(0, 1)
MOMENT = st.sampled_from(["2026-03-01T10:00:00Z", "2026-03-01T10:00:00.250000+02:00"])


def part(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional={name: st.none() | value for name, value in optional.items()})


def feature(index):
    meta = part(
        description=TEXT, top_tokens=st.lists(TEXT, max_size=10), example=part(text=TEXT, span=TEXT), theirs=NUMBER
    )
    required = {"feature_idx": st.just(index), "strength": NUMBER}
    return part(
        required,
        sign=st.sampled_from([1, -1]),
        label=TEXT,
        similarity=SHARE,
        pinned=st.booleans(),
        max_activation=NUMBER,
        meta=meta,
    )


def edge(up, down):
    return part(
        {"up": st.just(up), "down": st.just(down)},
        type=st.sampled_from(["computed", "persistence", "attention_mediated"]),
        type_signals=st.dictionaries(TEXT, NUMBER, max_size=2),
        rung=st.integers(0, 3),
        tested_and_failed=st.lists(st.integers(0, 3), max_size=2),
        coactivation=part(pmi=NUMBER, spearman=NUMBER, support=st.integers(0, 99), corpus_ref=TEXT),
        attribution=part(score=NUMBER, sign_consistency=SHARE, method=st.just("ig_lite")),
        position=part(source_role=TEXT, mediating_heads=st.lists(st.integers(0, 9), max_size=2)),
        weight_prior=NUMBER,
        effect_size=NUMBER,
        validation_manifest_ref=TEXT,
    )


CLUSTER = {"layer": 5, "kind": "cluster", "cluster_profile_id": "clp_1"}
DIAL = {"intensity": SHARE, "intensity_range": st.just([0.2, 0.8])}
CIRCUITS = part(
    {
        "name": TEXT,
        "saes": st.tuples(
            *(
                part(
                    {"layer": st.just(layer)},
                    mistudio_sae_id=TEXT,
                    hook_type=TEXT,
                    source_hint=st.just("hf:a/b"),
                    d_model=st.just(8),
                )
                for layer in (2, 5)
            )
        ).map(list),
        "members": st.tuples(
            part({"layer": st.just(2), "feature": feature(0)}, member_kind=st.just("feature_ref")),
            part({"layer": st.just(5), "feature": feature(70_000)}),
            part(
                {
                    "layer": st.just(5),
                    "member_kind": st.just("cluster_ref"),
                    "cluster_profile_id": st.just("clp_1"),
                    "expanded_members": st.tuples(feature(4), feature(3)).map(list),
                },
                cluster_name=TEXT,
            ),
        ).map(list),
    },
    edges=st.tuples(edge(unit_ref(2, 0), unit_ref(5, 70_000)), edge(unit_ref(2, 0), CLUSTER)).map(list),
    narrative=TEXT,
    model=part(hf_id=TEXT, mistudio_model_id=TEXT),
    budget=part(
        formula_id=TEXT,
        layers=st.fixed_dictionaries({"2": part(B=NUMBER, constants=st.just({"a": 1.5}), **DIAL)}),
        **DIAL,
    ),
    faithfulness=part(necessity=NUMBER, sufficiency=NUMBER, sufficiency_k=st.integers(1, 9), manifest_ref=TEXT),
    calibration=part(
        {"onset": st.just(0.2), "sweet_spot": st.just(0.6), "cliff": st.just(0.8)},
        probe_set=st.lists(part({"prompt": TEXT, "expected": TEXT}), max_size=2),
        provisional=st.booleans(),
        non_monotone=st.booleans(),
        step_budget=st.integers(1, 9),
    ),
    discovery=part(
        mode=st.just("seeded"), granularity=st.just("cluster"), thresholds=st.just({"q": 0.05}), discovered_at=TEXT
    ),
    provenance=part(created_at=MOMENT, mistudio_version=TEXT, source_note=TEXT),
    added_later=TEXT,
)


def holds(whole, given):
    """Whether everything that is given, nulls aside, is in the whole."""
    if isinstance(given, dict):
        return all(value is None or holds(whole[key], value) for key, value in given.items())
    if isinstance(given, list):
        return len(whole) == len(given) and all(map(holds, whole, given))
    return whole == given


def exported(agent, circuit_id):
    document = json.loads(Path(agent.call("export_circuit_definition", circuit_id=circuit_id)["path"]).read_text())
    assert document["provenance"].pop("exported_at")
    return document


def imported(agent, document):
    return agent.call("import_circuit_definition", definition=document)["circuit"]


@pytest.mark.parametrize("against_schema", [False, True])
def test_a_round_trip_through_two_homes_loses_no_field(tmp_path, against_schema):
    with in_process(tmp_path / "first") as first, in_process(tmp_path / "second") as second:

        @settings(max_examples=40, suppress_health_check=list(HealthCheck))
        @given(CIRCUITS)
        def check(document):
            circuit = imported(first, document)
            once = exported(first, circuit["id"])
            if against_schema:
                return conforms(once, "circuit-definition-v1")
            assert (circuit["rung"], circuit["model_id"]) == (0, None)
            assert "update_circuit" in circuit["rung_next_step"]
            assert holds(once, document)
            assert exported(second, imported(second, once)["id"]) == once
            first.call(
                "update_circuit",
                circuit_id=circuit["id"],
                **{key: circuit[key] for key in ("saes", "members", "edges")},
            )
            assert holds(exported(first, circuit["id"]), document)
            return None

        check()


@pytest.fixture
def measured(mined):
    """A circuit with every kind of evidence, failures included."""
    mined.job("run_attribution_pass", run_id=mined.run_id)
    keys = [WIRED[0], WIRED[3], DECOYS[0]]
    mined.validate(mined.run_id, keys)
    mined.call("update_feature_label", sae_id=mined.sae_ids[0], feature_idx=0, label="First")
    circuit = mined.call(
        "build_circuit_from_discovery", run_id=mined.run_id, name="N" * 120, candidate_keys=[list(k) for k in keys]
    )
    mined.call("update_circuit", circuit_id=circuit["id"], budget={"intensity": 0.6, "intensity_range": [0.2, 0.8]})
    mined.job("run_circuit_faithfulness", circuit_id=circuit["id"], n_prompts=5)
    return circuit["id"]


def test_exports_conform_to_the_published_schemas(mined, measured):
    conforms(mined.call("export_circuit_definition", circuit_id=measured)["definition"], "circuit-definition-v1")
    slices = mined.call("export_circuit_slices", circuit_id=measured)
    for document in [*slices["slices"], json.loads(Path(slices["path"]).read_text())]:
        conforms(document, "cluster-definition-v1")
    graph = mined.call("render_circuit", circuit_id=measured, format="neuronpedia")
    conforms(json.loads(Path(graph["path"]).read_text()), "neuronpedia-graph-schema")


def test_an_export_carries_evidence_and_no_local_path_and_is_only_a_claim_elsewhere(mined, measured, files, tmp_path):
    document = exported(mined, measured)
    assert [(edge["rung"], edge["tested_and_failed"]) for edge in document["edges"]] == [(2, []), (2, []), (0, [2])]
    assert all(
        edge["validation_manifest_ref"] and edge["coactivation"] and edge["attribution"] for edge in document["edges"]
    )
    assert (document["faithfulness"]["necessity"], document["members"][0]["feature"]["label"]) == (
        pytest.approx(1, abs=1e-3),
        "First",
    )
    slices = mined.call("export_circuit_slices", circuit_id=measured)
    assert all("partial" in s["name"] and "Partial" in s["provenance"]["source_note"] for s in slices["slices"])
    assert [s["budget"]["intensity_range"] for s in slices["slices"]] == [[0.2, 0.8]] * 3
    for kind in ("html", "markdown", "neuronpedia"):
        mined.call("render_circuit", circuit_id=measured, format=kind)
    for path in mined.executor.workspace.exports.rglob("*.*"):
        assert str(tmp_path.parent) not in path.read_text()

    with in_process(tmp_path / "elsewhere", files.root) as other:
        unbound = imported(other, document)
        assert [(e["rung"], e.get("claimed_rung")) for e in unbound["edges"]] == [(0, 2), (0, 2), (0, None)]
        assert (unbound["faithfulness"], unbound["claimed_faithfulness"]["passed"]) == (None, True)
        assert "update_circuit" in other.refusal("validate_circuit_edges", circuit_id=unbound["id"])
        assert Path(other.call("render_circuit", circuit_id=unbound["id"], format="html")["path"]).exists()
        assert exported(other, unbound["id"]) == document

        request = other.register(files.model, files.saes, files.texts)
        automatic = imported(other, document)
        assert [sae["sae_id"] for sae in automatic["saes"]] == [layer["sae_id"] for layer in request["layers"]]
        assert exported(other, automatic["id"]) == document
        bound = other.call("update_circuit", circuit_id=unbound["id"], saes=request["layers"])
        for circuit in (bound, unbound):
            names = [edge[end].pop("node") for edge in circuit["edges"] for end in ("up", "down")]
            assert {"unbound" in name for name in names} == {circuit is unbound}
        assert (bound["notes"], bound["edges"], bound["claimed_faithfulness"]) == (
            [],
            unbound["edges"],
            unbound["claimed_faithfulness"],
        )
        assert "start_circuit_capture" in other.refusal("run_circuit_faithfulness", circuit_id=bound["id"])
        other.capture(request)
        other.job("validate_circuit_edges", circuit_id=bound["id"])
        assert [edge["rung"] for edge in other.call("get_circuit", circuit_id=bound["id"])["edges"]] == [2, 2, 0]


def nulls(*names):
    return dict.fromkeys(names)


FEATURE = {
    "feature_idx": 3,
    "strength": 1.5,
    **nulls("label", "similarity", "activation_frequency", "max_activation", "meta"),
}
SAE = nulls("mistudio_sae_id", "layer", "hook_type", "n_features", "d_model", "source_hint")
SHARED = {
    "schema_version": "1",
    "name": "Theirs",
    "model": nulls("hf_id", "mistudio_model_id"),
    "provenance": {
        "created_at": "2026-07-17T09:30:00.123456",
        **nulls("exported_at", "mistudio_version", "source_note"),
    },
    **nulls("narrative", "budget"),
}
THEIR_CLUSTER = {
    "kind": "mistudio.cluster-definition",
    **SHARED,
    "display_token": None,
    "sae": SAE,
    "members": [FEATURE],
}
THEIR_CIRCUIT = {
    "kind": "mistudio.circuit-definition",
    **SHARED,
    "saes": [SAE, SAE],
    "members": [
        {
            "layer": layer,
            "member_kind": "feature_ref",
            "feature": FEATURE,
            **nulls("cluster_profile_id", "cluster_name", "expanded_members"),
        }
        for layer in (1, 2)
    ],
    "edges": [
        {
            **{
                end: {"layer": n, "kind": "feature", "feature_idx": 3, "cluster_profile_id": None}
                for end, n in (("up", 1), ("down", 2))
            },
            "rung": 2,
            **nulls(
                "type_signals",
                "coactivation",
                "weight_prior",
                "attribution",
                "validation_manifest_ref",
                "effect_size",
                "position",
            ),
        }
    ],
    "calibration": {
        "onset": 0.1,
        "sweet_spot": 0.4,
        "cliff": 0.5,
        **nulls("judge_metric_id", "step_budget", "manifest_ref"),
    },
    **nulls("faithfulness", "discovery"),
}


def test_the_foreign_samples_are_valid_documents():
    with_zone = {"provenance": {}}
    conforms(THEIR_CIRCUIT | with_zone, "circuit-definition-v1")
    conforms(THEIR_CLUSTER | with_zone, "cluster-definition-v1")


def test_a_circuit_with_null_for_every_optional_field_imports_and_binds(mined, data):
    (data / "theirs.json").write_bytes(
        b"\xef\xbb\xbf" + json.dumps(THEIR_CIRCUIT, indent=2).replace("\n", "\r\n").encode()
    )
    circuit = mined.call("import_circuit_definition", source="theirs.json")["circuit"]
    assert (circuit["rung"], circuit["claimed_rung"], circuit["rung_language"]) == (0, 2, "claimed, not verified here")
    bound = mined.call("update_circuit", circuit_id=circuit["id"], saes=mined.request["layers"][1:])
    assert (bound["model_id"], bound["claimed_rung"], bound["calibration"]["cliff"]) == (mined.model_id, 2, 0.5)
    assert bound["members"][0]["feature"]["meta"]["top_tokens"]
    assert exported(mined, circuit["id"])["provenance"]["created_at"] == "2026-07-17T09:30:00.123456Z"


def test_clusters_that_name_no_model_are_kept_and_can_be_bound(mined):
    bundle = {"kind": "mistudio.cluster-bundle", "definitions": [THEIR_CLUSTER, THEIR_CLUSTER | {"name": "Second"}]}
    unbound = mined.call("import_circuit_definition", definition=bundle)
    assert (len(unbound["cluster_profile_ids"]), "`sae_id`" in unbound["next"]) == (2, True)
    bare = {"name": "Bare", "members": [FEATURE]}
    (cluster,) = mined.call("import_circuit_definition", definition=bare, sae_id=mined.sae_ids[1])[
        "cluster_profile_ids"
    ]
    assert (0, 0, 1, cluster) in mined.candidates(mined.discover(mined.capture_id, granularity="cluster"))

    slices = mined.call("export_circuit_slices", circuit_id=mined.circuit(mined.sae_ids, WIRED[:1])["id"])
    assert "mines them" in mined.call("import_circuit_definition", source=slices["path"])["next"]


def broken(path, value):
    document = json.loads(json.dumps(THEIR_CIRCUIT))
    *parents, last = [int(step) if step.isdigit() else step for step in path.split(".")]
    target = document
    for step in parents:
        target = target[step]
    target[last] = value
    return document


def test_a_broken_document_gets_the_field_and_the_rule_and_changes_nothing(mined, data):
    crowded = [{"layer": 1, "feature": FEATURE | {"feature_idx": index}} for index in range(21)]
    ours = {"mistudio_sae_id": mined.sae_ids[1]}
    second_is_bad = {"definitions": [THEIR_CLUSTER, THEIR_CLUSTER | {"sae": ours | {"n_features": 7}}]}
    cases = [
        (broken("name", None), "`name`: Field required"),
        (broken("schema_version", "2"), "`schema_version`"),
        (broken("kind", "other"), "`kind`"),
        (broken("members.0.feature.strength", 301), "feature 3 has the `strength` 301, and the most is 300"),
        (broken("members.1.feature", None), "`members.1`: a feature_ref needs `feature`"),
        (broken("members.1.layer", 1), "`members.1` repeats 1:3"),
        (broken("members", crowded), "21 features at layer 1, and the most is 20"),
        (broken("edges.0.down.layer", 1), "`edges.0` must ascend"),
        (broken("edges.0.up.feature_idx", 4), "`edges.0.up` is 1:4, and edges must join members"),
        (broken("edges.0.rung", 4), "`edges.0.rung`"),
        (broken("edges", THEIR_CIRCUIT["edges"] * 201), "at most 200"),
        (broken("saes", [{"layer": 1}]), "`members.1.layer` is 2"),
        (broken("saes.0", ours | {"layer": 0}), "`saes.0.layer` is 0"),
        (broken("calibration.onset", 0.9), "`onset` must not be above `cliff`"),
        (broken("provenance.created_at", "yesterday"), "`provenance.created_at`"),
        (second_is_bad, "`definitions.1.sae.n_features` is 7"),
    ]
    circuit = mined.circuit(mined.sae_ids, WIRED[:1])
    (data / "cut.json").write_text(json.dumps(THEIR_CIRCUIT)[:-9])
    connection = mined.executor.workspace.catalog.db.conn
    before = list(connection.iterdump())
    for document, expected in cases:
        assert expected in mined.refusal("import_circuit_definition", definition=document)
    assert "line 1" in mined.refusal("import_circuit_definition", source="cut.json")
    edit = {"circuit_id": circuit["id"], "name": "Changed"}
    assert "must join members" in mined.refusal("update_circuit", **edit, members=circuit["members"][:1])
    assert "no feature 99" in mined.refusal("update_circuit", **edit, members=[*circuit["members"], unit_ref(0, 99)])
    assert "`strength`" in mined.refusal("update_circuit", **edit, members=[*circuit["members"], unit_ref(0, 55)])
    assert "no sae" in mined.refusal("update_circuit", **edit, saes=[{"sae_id": "x"}])
    typo = copy.deepcopy(circuit["members"])
    typo[0]["feature"]["strenght"] = 1
    assert "strenght" in mined.refusal("update_circuit", **edit, members=typo)
    assert list(connection.iterdump()) == before


def test_binding_keeps_provenance_and_results_and_local_paths_are_cut(mined):
    hollow = {"layer": 2, "member_kind": "cluster_ref", "cluster_name": "Hollow"}
    document = THEIR_CIRCUIT | {
        "model": {"hf_id": "/models/small"},
        "saes": [
            {"layer": 1, "source_hint": "hf:lab/saes/one", "theirs": 1},
            {"source_hint": "C:\\saes\\two"},
            {"layer": 7},
        ],
        "members": [*THEIR_CIRCUIT["members"], hollow],
        "faithfulness": {"necessity": 0.5},
        "budget": {"intensity_range": []},
    }
    circuit = imported(mined, document)
    assert circuit["saes"][1]["source_hint"] == "folder:two"
    members = [*circuit["members"][:2], hollow | {"expanded_members": [{"feature_idx": 4, "strength": 1}]}]
    bound = mined.call("update_circuit", circuit_id=circuit["id"], saes=mined.request["layers"][1:], members=members)
    assert (bound["notes"], bound["calibration"]["cliff"], bound["claimed_faithfulness"]["necessity"]) == ([], 0.5, 0.5)
    result = exported(mined, circuit["id"])
    assert (result["saes"][0]["source_hint"], result["saes"][0]["theirs"]) == ("hf:lab/saes/one", 1)
    assert result["model"]["hf_id"] == "folder:small"


def test_a_claim_gives_way_to_a_measurement_and_stays_on_record(mined):
    ends = {"up": unit_ref(*DECOYS[0][:2]), "down": unit_ref(*DECOYS[0][2:])}
    edges = [ends | {"rung": 2, "effect_size": 5.0}]
    circuit = mined.call(
        "create_circuit", name="C", saes=mined.request["layers"], members=[*ends.values()], edges=edges
    )
    (edge,) = exported(mined, circuit["id"])["edges"]
    assert (edge["rung"], edge["claimed_rung"]) == (2, 2)
    mined.job("validate_circuit_edges", circuit_id=circuit["id"])
    shown = mined.call("get_circuit", circuit_id=circuit["id"])
    assert (shown["rung_language"], shown["edges"][0]["rung_language"]) == ("associated", "associated")
    (edge,) = exported(mined, circuit["id"])["edges"]
    assert (edge["rung"], edge["tested_and_failed"], edge["claimed_rung"], edge["claimed_effect_size"]) == (
        0,
        [2],
        2,
        5,
    )


def test_a_cluster_is_not_bound_to_other_weights(mined):
    slices = mined.call("export_circuit_slices", circuit_id=mined.circuit(mined.sae_ids, WIRED[:1])["id"])["slices"]
    slices[0]["sae"]["fingerprint"] = "other"
    assert "other weights" in mined.refusal("import_circuit_definition", definition=slices[0], sae_id=mined.sae_ids[0])
    bundle = mined.call("import_circuit_definition", definition={"definitions": slices}, sae_id=mined.sae_ids[1])
    assert [cluster in bundle["next"] for cluster in bundle["cluster_profile_ids"]] == [True, False]
