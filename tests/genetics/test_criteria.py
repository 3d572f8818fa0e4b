"""Each criterion on a model wired to meet it, and on one wired not to."""

import numpy as np
import pytest

from tests.support.wired import mlps, study, uniform, wire


def either(a, b):
    """min(a + b, s) goes to `out`, so each backs the other up."""
    return [({a: 1, b: 1}, {"out": 1}), ({a: 1, b: 1, "s": -1}, {"out": -1})]


S = uniform(0).mean()


def test_redundant_components_are_epistatic(agent, data):
    wired = study(agent, data, [[wire("s", "a")], [wire("s", "b")], [wire("s", "out", 0.5)], either("a", "b")])
    result = wired.measure("measure_epistasis", mlps(1, 2, 0))
    assert (result["code"], result["status"]) == ("I6", "pass")
    assert np.allclose(result["matrix"], np.array([[0, 0, 1], [0, 0.5, 0], [1, 0, 0]]) * S, atol=1e-3)
    pair = result["pairs"][0]
    assert (pair["a"], pair["b"], pair["kind"], pair["counts"]) == ("mlp:1", "mlp:0", "synergy", True)
    assert pair["shapley"] == pytest.approx(S, abs=1e-3)
    assert result["epistasis_rate"] == pytest.approx(1 / 3, abs=1e-5)
    assert [module["components"] for module in result["modules"]] == [mlps(1, 0)]


def test_additive_components_and_a_chain_are_not(agent, data):
    wired = study(agent, data, [[wire("s", "a")], [wire("a", "out")], [wire("s", "out")]])
    result = wired.measure("measure_epistasis", mlps(0, 1, 2))
    assert (result["status"], result["epistasis_rate"]) == ("fail", 0)
    assert [(pair["kind"], pair["p_value"] < 0.01) for pair in result["pairs"]] == [
        ("buffering", True),
        *[("small", False)] * 2,
    ]
    assert "tested, not met" in result["language"]


def test_sampled_indices_find_two_modules_among_ten_components(agent, data):
    blocks = (
        [[wire("s", name)] for name in "abcd"] + [[wire("s", "out", 0.1)]] * 6 + [either("a", "b") + either("c", "d")]
    )
    result = study(agent, data, blocks).measure("measure_epistasis", mlps(*range(10)))
    assert (result["status"], result["shapley_method"]) == ("pass", "sampled")
    assert [pair["shapley"] for pair in result["pairs"]] == pytest.approx([S, S, *[0] * 8], abs=1e-3)
    assert [module["components"] for module in result["modules"]] == [mlps(0, 1), mlps(2, 3)]


@pytest.mark.parametrize(("leak", "status"), [(0, "pass"), (1, "fail")])
def test_rescue_needs_a_complete_pathway(agent, data, leak, status):
    wired = study(agent, data, [[wire("s", "a")], [wire("a", "out")], [], [wire("a", "out", leak)]])
    result = wired.measure("measure_rescue", mlps(0, 1))
    rescue = result["rescues"][0]
    assert (result["status"], result["design"], rescue["component"]) == (status, "bypass", "mlp:0")
    assert [rescue[key] for key in ("m_clean", "m_corrupt", "m_rescued")] == pytest.approx(
        [S * (1 + leak), 0, S], abs=1e-3
    )
    assert (rescue["recovery"], rescue["control"]) == pytest.approx((1 / (1 + leak), 0), abs=1e-3)
    assert result["same_site_control"] == pytest.approx(1, abs=1e-3)
    assert ("norms" in rescue) == (status == "fail")


def test_without_members_downstream_the_counterfactual_decides(agent, data):
    wired = study(agent, data, [[wire("s", "out", 9)], [wire("s", "out")], []])
    results = [wired.measure("measure_rescue", mlps(layer)) for layer in (0, 1)]
    assert [(r["design"], r["status"]) for r in results] == [("counterfactual", "pass"), ("counterfactual", "fail")]
    assert [r["rescues"][0]["recovery"] for r in results] == pytest.approx([0.9, 0.1], abs=1e-3)


def test_a_rescue_that_non_members_match_says_so(agent, data):
    wired = study(agent, data, [[wire("s", "a")], [wire("a", "b")], [wire("b", "out")]])
    result = wired.measure("measure_rescue", mlps(0, 1))
    assert result["status"] == "pass"
    assert "non-members recover 1.00 too" in result["language"]


def test_knockout_order(agent, data):
    wired = study(agent, data, [[wire("s", "out", gain)] for gain in (1, 2, 4, 3, -1)])
    result = wired.measure("measure_knockout_order", mlps(0, 1, 2, 3))
    assert (result["status"], result["spearman"], result["violations"]) == ("pass", 1, [])
    assert [step["component"] for step in result["curve"]] == mlps(2, 3, 1, 0)
    degradation = np.array([step["degradation"] for step in result["curve"]])
    assert degradation / degradation[0] == pytest.approx(np.array([4, 7, 9, 10]) / 4, abs=1e-3)
    assert result["curve"][0]["predicted"] != pytest.approx(degradation[0], abs=1e-3)  # Other examples.
    assert "additive" in result["language"]
    by_layer = wired.measure("measure_knockout_order", mlps(3, 2, 1, 0), order_by="layer")
    assert (by_layer["status"], by_layer["spearman"]) == ("fail", -0.8)
    dipping = wired.measure("measure_knockout_order", mlps(2, 3, 1, 4), order_by="given")
    assert (dipping["status"], dipping["spearman"]) == ("fail", 1)
    assert [dip["at"] for dip in dipping["violations"]] == dipping["helps_when_removed"] == ["mlp:4"]


def instrumented(agent, data, relevance=1, direct=0, confounding=0):
    """z -> a -> b and w -> c -> b, and b -> out with a slope of 2. The confounder u feeds b and `out`."""
    blocks = [
        [wire("z", "a")],
        [wire("w", "c")],
        [({"a": relevance, "c": relevance, "u": 1}, {"b": 1})],
        [wire("b", "out", 2), wire("a", "out", direct), wire("u", "out", confounding)],
    ]
    inputs = {"z": uniform(1, 0.2, 3), "w": uniform(2, 0.2, 3), "u": uniform(3, 0.2, 3)}
    wired = study(agent, data, blocks, inputs, sae_layers=[0, 2])
    return wired, lambda **options: wired.measure("measure_instrument_validity", [wired.feature(2, "b")], **options)


def test_a_valid_instrument_passes(agent, data):
    _, measure = instrumented(agent, data)
    result = measure(instruments=mlps(0), justification="It feeds b alone.")
    assert (result["status"], result["estimates_agree"], result["justification"]) == ("pass", True, "It feeds b alone.")
    assert (result["iv_estimate"], result["ols_estimate"], result["bypass_share"]) == pytest.approx((2, 2, 0), abs=1e-3)
    assert result["first_stage_f"] > 10
    assert (result["residual_test"]["passed"], result["overidentification"]) == (True, None)


def test_with_a_confounder_iv_recovers_the_slope_and_ols_does_not(agent, data):
    wired, measure = instrumented(agent, data, confounding=3)
    result = measure(instruments=mlps(0, 1))
    assert result["iv_estimate"] == pytest.approx(2, abs=1e-3)
    assert result["ols_interval"][0] > 2.3
    assert (result["status"], result["estimates_agree"], result["overidentification"]["passed"]) == (
        "pass",
        False,
        True,
    )
    assert "IV estimate is 2" in result["language"]
    observed = measure(instruments=[wired.feature(0, "a")], design="observed")
    assert observed["iv_interval"][0] < 2 < observed["iv_interval"][1]


def test_a_direct_path_fails(agent, data):
    _, measure = instrumented(agent, data, direct=2)
    result = measure(instruments=mlps(0, 1))
    assert [instrument["bypass_share"] for instrument in result["instruments"]] == pytest.approx([0.5, 0], abs=1e-3)
    assert (result["status"], result["overidentification"]["passed"]) == ("fail", False)


def test_a_weak_instrument_gives_no_estimate(agent, data):
    result = instrumented(agent, data, relevance=0, direct=1)[1](instruments=mlps(0))
    assert (result["status"], result["iv_estimate"]) == ("fail", None)
    assert "weak" in result["reason"]


def test_instruments_are_screened_on_other_examples(agent, data):
    wired = study(agent, data, [[], [wire("s", "a")], [wire("a", "out", 3)]])
    result = wired.measure("measure_instrument_validity", mlps(2))
    assert [instrument["component"] for instrument in result["instruments"]] == mlps(1)
    assert (result["status"], result["iv_estimate"]) == ("pass", pytest.approx(1, abs=1e-3))
    assert "20 other examples" in result["justification"]


def test_confounding_sensitivity(agent, data):
    inputs = {"s": uniform(0), "u": uniform(1, 0, 1) ** 4}
    wired = study(agent, data, [[wire("u", "out", 10)], [wire("s", "out", 0.3)], [wire("s", "out", 3)]], inputs)
    strong, faint = (wired.measure("measure_confounding_sensitivity", mlps(layer)) for layer in (2, 1))
    assert (strong["status"], faint["status"]) == ("pass", "fail")
    clean = 10 * inputs["u"] + 3.3 * inputs["s"]
    ablated = clean - 3 * inputs["s"]
    d = (clean - ablated).mean() / np.sqrt((clean.var(ddof=1) + ablated.var(ddof=1)) / 2)
    assert strong["necessity"]["effect"] == pytest.approx(d, abs=1e-3)
    assert faint["necessity"]["e_value_ci"] < 2 < strong["necessity"]["e_value_ci"] < strong["necessity"]["e_value"]
    assert strong["rescue"]["e_value"] > 2


def test_a_graded_series_passes(agent, data):
    """The output saturates, so a noisy donor is worse than the donors' mean."""
    saturating = [wire("a", "out"), ({"a": 1, "one": -1}, {"out": -1})]
    wired = study(
        agent, data, [[wire("s", "a")], saturating], {"s": uniform(0, 1, 2)}, {"s": np.tile([0, 1.5], 20)}, [0]
    )
    result = wired.measure("measure_allelic_series", mlps(0))
    assert [allele["ablation"] for allele in result["series"]] == ["rank", "mean", "resample", "zero"]
    assert [allele["degradation"] for allele in result["series"]] == pytest.approx([0, 0.25, 0.5, 1], abs=0.16)
    assert (result["status"], result["rank_correlation"]) == ("pass", 1)
    single = wired.measure("measure_allelic_series", [wired.feature(0, "a")])
    assert (single["status"], len(single["series"]), single["ranks"]) == ("pass", 3, [])
    group = wired.measure("measure_allelic_series", [[wired.feature(0, "a"), wired.feature(0, "s")]])
    assert (len(group["series"]), group["ranks"]) == (4, [1])


def test_a_series_in_which_the_mean_is_worse_than_zero_fails(agent, data):
    wired = study(agent, data, [[wire("s", "out"), wire("u", "out", -1)]], donors={"u": uniform(1)})
    result = wired.measure("measure_allelic_series", mlps(0))
    assert (result["status"], [dip["at"] for dip in result["violations"]]) == ("fail", ["zero"])
    assert result["violations"][0]["explanation"]


@pytest.mark.parametrize("coupling", [0, 0.002])
def test_irrelevant_components_pass_nothing(agent, data, coupling):
    """They are active and feed each other, and have no or next to no path to the output."""
    chain = [[wire(a, b), wire(a, "out", coupling * n)] for n, (a, b) in enumerate(zip("abcd", "bcde", strict=True))]
    wired = study(agent, data, [[wire("s", "a")], *chain, [wire("s", "out")]], {"s": uniform(0, 0.999, 1.001)})
    result = wired.measure("run_genetics_protocol", mlps(1, 2, 3, 4), instruments=mlps(0))
    assert "pass" not in [finding["status"] for finding in result["criteria"].values()]
    assert result["strengthens"] == []


def test_padding_a_bias_and_an_inhibitor_earn_nothing(agent, data):
    blocks = [[wire("s", "out", 3)], [], [], [], [wire("one", "out")], [wire("s", "out", -1)]]
    wired = study(agent, data, blocks, sae_layers=[0])
    assert wired.measure("measure_knockout_order", mlps(0, 1, 2, 3))["status"] == "not_testable"
    assert wired.measure("measure_allelic_series", [wired.feature(0, "one")])["status"] == "fail"
    result = wired.measure("run_genetics_protocol", mlps(5))
    assert (result["strengthens"], "3 sets of components have been tested" in result["language"]) == ([], True)


def test_a_position_from_the_start_is_restored_there_in_a_shorter_counterfactual(agent, data):
    wired = study(agent, data, [[wire("s", "out")]])
    examples = [
        {"prompt": f"c0 x{n}", "counterfactual": f"c{n}", "answer": "yes", "distractor": "no"} for n in range(12)
    ]
    behavior_id = agent.job("define_behavior", model_id=wired.model_id, name="b", examples=examples)["behavior_id"]
    results = [
        agent.job("measure_rescue", behavior_id=behavior_id, components=[name]) for name in ("mlp:0@1", "mlp:0@-1")
    ]
    assert [result["rescues"][0]["recovery"] for result in results] == pytest.approx([0, 1], abs=1e-3)
    assert "repeats" in agent.refusal("measure_rescue", behavior_id=behavior_id, components=["mlp:0@2", "mlp:0@-1"])


def test_a_huge_e_value_is_spoken_as_over_100_and_counterfactual_ablation_takes_the_prompts_own(agent, data):
    wired = study(agent, data, [[wire("s", "out")]], {"s": uniform(0, 0.99, 1.01)}, {"s": uniform(1, 0.2, 0.3)})
    result = wired.measure("measure_confounding_sensitivity", mlps(0), ablation="counterfactual")
    assert result["necessity"]["e_value"] > 1e5
    assert "E-value is over 100 (over 100 at the confidence limit)" in result["language"]
    assert "is over 100 at" in result["reason"]
    (ablated,) = (
        row for row in agent.section(result["manifest_id"], "knockouts") if row["name"] == "counterfactual mlp:0"
    )
    assert ablated["metric"] == pytest.approx(uniform(1, 0.2, 0.3), abs=1e-3)
