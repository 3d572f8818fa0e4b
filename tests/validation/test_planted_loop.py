"""The loop on a model whose wiring is known."""

import pytest

from tests.support import planted
from tests.support.agent import RUNG_2, key_of
from tests.support.edges import CARRIED, DECOYS, INHIBITION, WIRED


def test_discovery_finds_just_the_features_that_fire_together(mined):
    groups = [
        *zip(planted.SOURCES, planted.TARGETS, planted.SINKS, strict=True),
        *zip(planted.DECOYS, planted.DECOY_TARGETS, strict=True),
        (planted.INHIBITOR, planted.INHIBITED),
        *((feature,) for feature in planted.BACKGROUND),
    ]
    expected = {
        (up_layer, up, down_layer, down)
        for group in groups
        for up_layer, down_layer in [(0, 1), (0, 2), (1, 2)]
        for up in group[: up_layer + 1]
        for down in group[: down_layer + 1]
    }
    found = mined.candidates(mined.run_id)
    # The corpus is strewn with special and outlier tokens on which two unrelated features fire.
    assert set(found) == expected
    assert all(c["replicated_heldout"] and (c["rung"], c["rung_language"]) == (0, "associated") for c in found.values())
    assert all((c["type_guess"] == "persistence") == (key[1] == key[3]) for key, c in found.items())
    assert all(abs(c["stats"]["token_adjusted_pmi"]) < 1e-6 for c in found.values())
    assert [token.strip() for token in found[WIRED[0]]["up"]["top_tokens"]] == ["w0c", "w0b", "w0a"]


def test_wired_edges_validate_and_decoys_do_not(mined):
    edges = mined.validate(mined.run_id, [*WIRED, *DECOYS, CARRIED, INHIBITION])
    listed = mined.candidates(mined.run_id)
    for key in WIRED:
        assert (edges[key]["passed"], edges[key]["rung"], edges[key]["type"]) == (True, 2, "computed")
        assert edges[key]["relative_drop"] == pytest.approx(1, abs=1e-3)
        assert edges[key]["direct_share"] == pytest.approx(0, abs=1e-3)
        assert edges[key]["heldout_share"] == 1
        assert (listed[key]["rung_language"], listed[key]["tested_and_failed"]) == (RUNG_2, [])
    for key in DECOYS:
        assert (edges[key]["passed"], edges[key]["rung"], edges[key]["cofire_rate"]) == (False, 0, 1)
        assert edges[key]["reason"].startswith("tested, did not validate")
        assert listed[key]["validation"]["verdict"] == "tested, did not validate"
        assert (listed[key]["rung_language"], listed[key]["tested_and_failed"]) == ("associated", [2])
    assert (edges[CARRIED]["type"], edges[CARRIED]["direct_share"]) == ("persistence", pytest.approx(1, abs=1e-3))
    assert (edges[INHIBITION]["reason"], edges[INHIBITION]["rung"]) == ("validated: it inhibits", 2)
    assert edges[INHIBITION]["effect_size"] < -0.5
    assert [(edges[key]["sign"], listed[key]["sign"]) for key in (WIRED[0], INHIBITION)] == [(1, 1), (-1, -1)]


def test_attribution_supports_wired_edges_alone_and_orders_by_score(mined):
    result = mined.job("run_attribution_pass", run_id=mined.run_id)
    found = mined.candidates(mined.run_id, ordering="attr")
    assert result["n_scored"] == len(found)
    assert result["n_supported"] == sum(candidate["rung"] for candidate in found.values())
    assert all(found[key]["rung_language"] == "suggested (attribution-supported)" for key in WIRED)
    assert all((found[key]["rung"], found[key]["tested_and_failed"]) == (0, []) for key in [*DECOYS, INHIBITION])
    assert [(found[key]["type"], found[key]["type_basis"]) for key in (WIRED[0], CARRIED, DECOYS[0])] == [
        ("computed", "gradient"),
        ("persistence", "gradient"),
        (None, "weights"),
    ]
    scores = [candidate["attribution"]["score"] for candidate in found.values()]
    assert scores == sorted(scores, reverse=True)
    pmis = [candidate["stats"]["pmi"] for candidate in mined.candidates(mined.run_id).values()]
    assert pmis == sorted(pmis, reverse=True)


def test_uplift_compares_the_orderings_at_equal_k(mined):
    mined.job("run_attribution_pass", run_id=mined.run_id)
    options = {"run_id": mined.run_id, "edge_type": "computed", "k": 10}
    tops = {o: list(mined.candidates(mined.run_id, ordering=o, edge_type="computed"))[:10] for o in ("coact", "attr")}
    both = mined.job("validate_circuit_edges", ordering="both", **options)
    passed = {key_of(edge) for edge in both["edges"] if edge["passed"]}
    assert {key_of(edge) for edge in both["edges"]} == {*tops["coact"], *tops["attr"]}
    assert both["survival"] == {name: len(passed & set(top)) / 10 for name, top in tops.items()}
    assert both["uplift"] == pytest.approx(both["survival"]["attr"] - both["survival"]["coact"])
    assert both["uplift_interval"][0] < both["uplift"] < both["uplift_interval"][1]
    assert both["uplift"] > 0
    assert both["expected_by_chance"] == pytest.approx(0.05 * both["n_tested"])

    mined.validate(mined.run_id, [CARRIED])
    report = mined.call("get_discovery_results", run_id=mined.run_id, include_candidates=False)["report"]
    assert report["validation"]["uplift"] == both["uplift"]
    assert mined.job("validate_circuit_edges", **options | {"k": 5})["uplift"] is None
    assert mined.job("validate_circuit_edges", ordering="attr", **options | {"k": 5})["uplift"] is not None


def test_seeded_mode_finds_partners_on_both_sides_and_names_uncovered_seeds(mined):
    target = planted.TARGETS[0]
    seeds = [{"layer": 1, "feature_idx": target}, {"layer": 1, "feature_idx": planted.SILENT}]
    result = mined.job("run_circuit_discovery", capture_run_id=mined.capture_id, mode="seeded", seed_refs=seeds)
    in_open_run = mined.candidates(mined.run_id, involving=seeds[0])
    assert set(mined.candidates(result["run_id"])) == set(in_open_run) >= {WIRED[0], WIRED[3]}
    report = result["report"]
    eligible = [layer["eligible"] for layer in report["caps"]["units"]]
    assert report["counts_by_stage"]["pairs_considered"] == eligible[0] + eligible[2]
    assert [(seed["feature_idx"], seed["reason"]) for seed in report["uncovered_seeds"]] == [
        (planted.SILENT, "fires 0 times, under s_min")
    ]


def test_the_cap_is_disclosed_and_pairs_beyond_it_stay_in_reach(mined):
    everything = mined.candidates(mined.run_id)
    result = mined.job("run_circuit_discovery", capture_run_id=mined.capture_id, max_candidates=3)
    caps = result["report"]["caps"]
    assert (caps["candidates_truncated"], caps["beyond_shortlist"]) == (True, len(everything) - 3)
    assert list(mined.candidates(result["run_id"])) == list(everything)[:3]
    last = list(everything)[-1]
    assert last in mined.candidates(result["run_id"], involving={"layer": last[0], "feature_idx": last[1]})
    assert mined.validate(result["run_id"], [last])[last]["n_prompts"] == 8


def test_evidence_belongs_to_the_edge_and_outlives_its_run_and_capture(mined):
    mined.validate(mined.run_id, WIRED[:1])
    mined.call("delete_asset", id=mined.run_id)
    mined.call("delete_asset", id=mined.capture_id)
    found = mined.candidates(mined.discover(mined.capture(mined.request, seed=5)))
    assert [key for key, candidate in found.items() if candidate["rung"] == 2] == WIRED[:1]


def test_validation_avoids_the_prompts_that_attribution_used(mined):
    mined.job("run_attribution_pass", run_id=mined.run_id, prompt_limit=64)
    result = mined.job("validate_circuit_edges", run_id=mined.run_id, k=1, prompts_per_edge=64)
    prompts = mined.section(result["manifest_id"], "prompts")
    assert 0 < result["edges"][0]["heldout_share"] < 1
    assert [prompt["heldout"] for prompt in prompts] == sorted((prompt["heldout"] for prompt in prompts), reverse=True)
    assert len({prompt["document"] for prompt in prompts}) == 64
    assert not any(prompt["used_by_attribution"] for prompt in prompts)


def test_an_edge_without_unrelated_features_meets_random_directions(agent, files):
    few_words = [
        " ".join(word for word in text.split() if word[:-1] in ("w0", "w20", "w21", "w22")) for text in files.texts
    ]
    request = agent.register(files.model, files.saes[:2], few_words)
    run_id = agent.discover(agent.capture(request))
    result = agent.job("validate_circuit_edges", run_id=run_id, candidate_keys=[list(WIRED[0])])
    (edge,) = result["edges"]
    assert (edge["passed"], edge["nulls"]) == (True, {"features": 3, "random_directions": 17})
    assert 0.05 < edge["null_threshold"] < 0.5
    assert agent.job("reproduce_validation", manifest_id=result["manifest_id"])["deltas"][0]["delta"] < 1e-4


def test_an_edge_whose_ends_never_meet_is_not_testable_and_that_is_no_failure(mined):
    agent, named = mined, {"circuit_id": mined.circuit(mined.sae_ids, [(0, 20, 1, 21)])["id"]}
    result = agent.job("validate_circuit_edges", **named)
    (edge,) = result["edges"]
    assert (edge["passed"], edge["effect_size"], edge["q_value"], edge["rung"]) == (False, None, None, 0)
    assert edge["reason"].startswith("not testable")
    assert (result["n_tested"], result["survival"]) == (0, {"selected": None})
    assert agent.call("get_circuit", **named)["edges"][0]["tested_and_failed"] == []
    assert "no measurement" in agent.refusal("reproduce_validation", manifest_id=result["manifest_id"])


def test_feature_indices_above_65535(agent, files, data):
    wide = [planted.save_planted_sae(data / f"wide{layer}", layer, first_feature=70_000) for layer in (0, 1)]
    texts = [f"{word} w0{'abc'[n % 3]} w2a" for n, word in enumerate(planted.WORDS[20:60])]
    run_id = agent.discover(agent.capture(agent.register(files.model, wide, texts)), s_min=8)
    key = (0, 70_000 + planted.SOURCES[0], 1, 70_000 + planted.TARGETS[0])
    assert agent.validate(run_id, [key])[key]["rung"] == 2


def test_a_shared_opening_is_one_piece_of_evidence(agent, files):
    """Two features occur only in a header. Its hundreds of copies give the same activations."""
    body = [" ".join(word for word in text.split() if word[:-1] not in ("w0", "w1")) for text in files.texts]
    texts = [f"w0a w1a {text}{' w1b' * (n < 12)}" for n, text in enumerate(body)]
    run_id = agent.discover(agent.capture(agent.register(files.model, files.saes[:2], texts + texts[:50])))
    found = agent.candidates(run_id)
    assert WIRED[0] not in found
    assert 300 < found[WIRED[1]]["stats"]["support"] <= 320 + 12
    result = agent.job("validate_circuit_edges", run_id=run_id, candidate_keys=[list(WIRED[1])], prompts_per_edge=64)
    assert result["edges"][0]["n_prompts"] == 12 + 1


def test_a_thin_attribution_pass_neither_blocks_rung_1_nor_passes_for_an_ordering(mined):
    thin = mined.job("run_attribution_pass", run_id=mined.run_id, k=2, prompt_limit=2)
    assert thin["n_supported"] == 0
    assert "Only 2" in mined.refusal("validate_circuit_edges", run_id=mined.run_id, ordering="both", k=10)
    mined.job("run_attribution_pass", run_id=mined.run_id, k=2)
    assert [candidate["rung"] for candidate in list(mined.candidates(mined.run_id).values())[:2]] == [1, 1]
