"""Rungs follow from evidence, and cannot be fished for."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mistudio_mcp.graph.evidence import Attempt, Rung, Standing, describe_failure
from mistudio_mcp.validation.verdict import uplift_interval
from tests.support import planted
from tests.support.agent import in_process, overclaims
from tests.support.edges import WIRED
from tests.support.obvious import PlainModel

OUTCOMES = {
    "pass": (True, True, True),
    "fail": (False, False, True),
    "loose": (True, False, False),
    "loose-but-strong": (True, True, False),
    "too-strict": (False, True, True),
}


def rung_after(history):
    """Each step is an outcome, with `@name` to repeat a draw."""
    steps = [(step.partition("@")[0], step.partition("@")[2] or str(n)) for n, step in enumerate(history.split())]
    return Standing([Attempt(Rung.VALIDATED, "manifest", draw, *OUTCOMES[kind], {}) for kind, draw in steps]).rung


@pytest.mark.parametrize(
    ("history", "rung"),
    [
        ("", 0),
        ("pass", 2),
        ("pass fail fail fail", 2),
        ("fail pass", 0),
        ("fail pass pass", 2),
        ("fail fail pass pass", 0),
        ("too-strict pass", 0),
        ("loose loose loose", 0),
        ("loose-but-strong loose-but-strong", 0),
        ("loose-but-strong pass", 2),
        ("fail loose loose loose pass", 0),
        ("fail pass@lucky pass@lucky pass@lucky", 0),
    ],
)
def test_rung_from_history(history, rung):
    assert rung_after(history) == rung


@given(st.lists(st.sampled_from(list(OUTCOMES)), max_size=12))
def test_a_rung_is_never_lost_and_needs_a_majority_when_earned(history):
    rungs = [rung_after(" ".join(history[:n])) for n in range(len(history) + 1)]
    assert rungs == sorted(rungs)
    if 2 in rungs:
        so_far = history[: rungs.index(2)]
        assert so_far[-1] == "pass"
        assert 2 * sum(OUTCOMES[kind][0] for kind in so_far) > len(so_far)


def test_loose_thresholds_earn_nothing_even_on_a_real_edge(mined):
    edge = mined.validate(mined.run_id, WIRED[:1], sign_frac=0.5)[WIRED[0]]
    assert (edge["passed"], edge["rung"], edge["rung_language"]) == (True, 0, "associated")
    assert edge["reason"] == "passed, but earns no rung: the thresholds are looser than the defaults"
    edge = mined.validate(mined.run_id, WIRED[:1])[WIRED[0]]
    assert (edge["rung"], [attempt["passed"] for attempt in edge["history"]]) == (2, [True, True])


@pytest.mark.parametrize("tied", [False, True])
def test_sham_edges_rarely_pass_and_a_lucky_retry_buys_no_rung(tmp_path, tied):
    """Both layers detect the same features. Untied, an upstream feature's direction is unrelated to what it
    detects, so every edge is a sham, though any direction moves its target. Tied, the same pairs are real edges."""
    model, texts = PlainModel(planted.save_random_model(tmp_path / "model", "neox")), planted.corpus(200)
    clean = [model.residuals([0, *map(planted.VOCABULARY.index, text.split())]) for text in texts[:60]]
    for layer in (1, 2):
        rows = torch.cat([layers[layer][1:] for layers in clean])
        planted.save_random_sae(tmp_path / f"sae{layer}", layer, "standard", rows, tied=tied, seed=0)
    with in_process(tmp_path / "home", tmp_path) as agent:
        request = agent.register(tmp_path / "model", [tmp_path / "sae1", tmp_path / "sae2"], texts)
        run_id = agent.discover(agent.capture(request, min_variance_explained=0))
        keys = list(agent.candidates(run_id))[:100]
        assert sum(up == down for _, up, _, down in keys) > 80
        supported = agent.job("run_attribution_pass", run_id=run_id, k=100)["n_supported"]
        edges = agent.validate(run_id, keys)
        passed = {key for key, edge in edges.items() if edge["passed"]}
        print(f"tied={tied}: {len(passed)} of 100 edges passed, {supported} were supported by attribution")
        assert sum(edge["null_threshold"] > 0.01 for edge in edges.values()) == 100
        if tied:
            assert min(len(passed), supported) >= 80
            return
        assert max(len(passed), supported) <= 10

        failed = sorted(set(keys) - passed, key=lambda key: -edges[key]["effect_size"] / edges[key]["null_threshold"])
        outcomes = {key: [False] for key in failed[:20]}
        loose = [{"seed": seed, "sign_frac": 0, "min_effect": 0} for seed in (2, 3, 4)]
        earned = set()
        for options in [{"seed": 1}, *loose, *({"seed": seed} for seed in range(5, 11))]:
            for key, edge in agent.validate(run_id, list(outcomes), **options).items():
                outcomes[key].append(edge["passed"])
                if edge["rung"] == 2 and key not in earned:
                    assert options not in loose
                    assert 2 * sum(outcomes[key]) > len(outcomes[key])
                    earned.add(key)
        lucky = {key for key, passes in outcomes.items() if any(passes)} - earned
        print(f"ten retries of the 20 nearest misses: {len(lucky)} passed with no rung, {len(earned)} earned one")
        assert lucky
        # One sham's direction happens to move its target and passes most draws. The draws are seeded by the SAEs'
        # bytes, which differ between CPUs, so on some it fails at first, is retried here and wins a true majority.
        assert len(earned) <= 1


def test_uplift_interval_matches_newcombes_published_example():
    assert uplift_interval(56, 70, 48, 80) == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_the_language_check_catches_overclaims_and_library_errors_are_neutral():
    cited = {"rung": 2, "rung_language": "causally validated (edge)", "rung_manifest_id": "manifest_1"}
    assert not overclaims([cited, "because"])
    assert overclaims({**cited, "rung_manifest_id": None})
    assert overclaims({"causal_effect": 1, "next": ["It drives B"]}) == ["causal", "drives"]
    assert not overclaims(describe_failure(OSError("Retries exceeded (Caused by a causal mask)")))
