"""When a behaviour counts as shown, how counterfactuals line up, and what an ablation can remove."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from mistudio_mcp.behaviors.alignment import align
from mistudio_mcp.store.files import content_hash
from mistudio_mcp.store.records import BehaviorRecord, ManifestRecord
from tests.support import planted, wired
from tests.support.obvious import PlainModel, PlainWrites
from tests.support.wired import mlps, uniform, wire

WORDS = planted.WORDS


@pytest.mark.parametrize(
    ("prompt", "other", "expected"),
    [
        ("^The cat sat", "^The dog sat", list(range(12))),
        ("^abXYZcd", "^abQcd", [0, 1, 2, 3, 3, 3, 4, 5]),
        ("^abQcd", "^abXYZcd", [0, 1, 2, 5, 6, 7]),
        ("^abXcd", "^abcd", [0, 1, 2, 3, 3, 4]),
        ("^ab", "^abs", [0, 1, 3]),
        ("XYcd", "Qcd", [0, 1, 1, 2]),
    ],
)
def test_alignment(prompt, other, expected):
    assert align(prompt.encode(), other.encode(), len(prompt)).tolist() == expected


@given(*[st.lists(st.integers(low, low + 2), min_size=1, max_size=5) for low in (0, 10, 20, 30)])
def test_the_common_start_and_end_pair_with_themselves(start, own, other, end):
    prompt, counterfactual = start + own + end, start + other + end
    taken = [counterfactual[n] for n in align(prompt, counterfactual, len(prompt))]
    assert taken == start + [other[0]] * max(0, len(own) - len(other)) + other[-len(own) :] + end


def ids(words):
    return [0, *map(planted.VOCABULARY.index, words)]


@pytest.mark.parametrize("ragged", [False, True])
def test_uneven_counterfactuals_leave_the_common_start_alone(agent, data, ragged):
    folder = planted.save_random_model(data / "model", "llama")
    plain, rng = PlainWrites(PlainModel(folder)), np.random.default_rng(0)

    def prompt(n):
        return [*WORDS[:2], *rng.choice(WORDS[5:], n), WORDS[3]]

    pairs = [(prompt(2 + ragged * (n % 4)), prompt([1, 3, 4][n % 3])) for n in range(12)]
    gaps = [(plain.logits([ids(p)]) - plain.logits([ids(c)]))[0, 4:] for p, c in pairs]
    scores = [plain.logits([ids(p)])[0, 4:] + gap for (p, _), gap in zip(pairs, gaps, strict=True)]
    examples = [
        {
            "prompt": " ".join(p),
            "counterfactual": " ".join(c),
            "answer": WORDS[s.argmax()],
            "distractor": WORDS[s.argmin()],
        }
        for (p, c), s in zip(pairs, scores, strict=True)
    ]
    model_id = agent.job("register_model", source=str(folder))["model_id"]
    behavior = agent.job("define_behavior", model_id=model_id, name="b", examples=examples)
    assert f"In {sum(len(p) != len(c) for p, c in pairs)} of 12 examples" in behavior["notes"][-1]
    study = {"behavior_id": behavior["behavior_id"]}

    def difference(component, ablation):
        result = agent.job("measure_confounding_sensitivity", **study, components=[component], ablation=ablation)
        return result["necessity"]["difference"]

    for ablation in ("mean", "resample"):
        assert difference("mlp:0@2", ablation) == pytest.approx(0, abs=1e-5)
        assert abs(difference("mlp:0@-2", ablation)) > 0.01
    rescue = agent.job("measure_rescue", **study, components=["mlp:1"])["rescues"][0]
    expected = []
    for (p, c), s in zip(pairs, scores, strict=True):
        source = [0, 1, 2, *(max(3, at + len(p) - len(c)) for at in range(3, len(c) + 1))]
        clean = plain.written([ids(p)], "mlp:1")[:, source]
        logits = plain.logits([ids(c)], "mlp:1", lambda _, clean=clean: clean)[0, 4:]
        expected.append(float(logits[s.argmax()] - logits[s.argmin()]))
    assert rescue["m_rescued"] == pytest.approx(np.mean(expected), abs=1e-4)


@pytest.fixture
def echo(agent, data):
    """A model that repeats a word, or else favours the first nine."""
    planted.save_planted_model(folder := data / "model")
    model = AutoModelForCausalLM.from_pretrained(folder, tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight = torch.nn.Parameter(3 * model.transformer.wte.weight.clone())
        model.transformer.ln_f.bias.copy_(planted.directions()[70])
        for rank, word in enumerate(DISTINCT):
            model.lm_head.weight[planted.VOCABULARY.index(word)] += (5 if rank < 5 else 3) * planted.directions()[70]
        model.lm_head.weight[:4] = 0
    model.save_pretrained(folder)
    model_id = agent.job("register_model", source=str(folder))["model_id"]

    def define(prompts, answers, start=""):
        examples = [{"prompt": p, "answer": start + a} for p, a in zip(prompts, answers, strict=True)]
        return agent.job("define_behavior", model_id=model_id, name="b", examples=examples)

    return define


DISTINCT = [f"w{feature}c" for feature in planted.BACKGROUND[4:34]]


def test_wrong_answers_are_not_shown_however_far_above_a_uniform_guess(agent, echo):
    assert echo(DISTINCT, DISTINCT)["shown"]
    wrong = echo(DISTINCT, np.roll(DISTINCT, 1))
    assert (wrong["shown"], "top 10" in wrong["warning"]) == (False, True)
    favourites = echo(DISTINCT[5:], DISTINCT[:5] * 5)
    assert (favourites["shown"], "after their own prompts" in favourites["warning"]) == (False, True)
    assert echo(DISTINCT[5:], DISTINCT[:1] * 25)["shown"]
    result = agent.job("measure_confounding_sensitivity", behavior_id=wrong["behavior_id"], components=["mlp:1"])
    assert result["status"] == "not_testable"


def test_an_unlikely_word_late_in_the_answer_must_beat_those_of_the_other_answers(echo):
    faint = [word.replace("c", "a") for word in DISTINCT]
    right, wrong = (
        echo(DISTINCT, [" ".join(words) for words in zip(DISTINCT, faint, ends, strict=True)])
        for ends in (faint, np.roll(faint, 1))
    )
    assert (right["shown"], right["accuracy"]) == (True, 0)
    assert (wrong["shown"], "an unlikely word" in wrong["warning"]) == (False, True)


def test_a_behaviour_that_an_earlier_rule_showed_is_checked_again(agent, files, echo):
    catalog = agent.executor.workspace.catalog
    record = catalog.get(BehaviorRecord, echo(DISTINCT, np.roll(DISTINCT, 1))["behavior_id"])
    catalog.put(record.model_copy(update={"shown": True, "methods_revision": 1}))
    saes = [agent.job("register_sae", model_id=record.model_id, source=str(sae))["sae_id"] for sae in files.saes[:2]]
    members = [{"layer": layer, "feature": {"feature_idx": 3 * layer, "strength": 1}} for layer in (0, 1)]
    circuit_id = agent.circuit(saes, [(0, 0, 1, 3)], members=members)["id"]
    assert "top 10" in agent.failure("run_circuit_faithfulness", circuit_id=circuit_id, behavior_id=record.id)


def test_one_example_has_no_interval(agent, echo):
    behavior = echo(DISTINCT[:1], DISTINCT[:1])
    assert (behavior["clean_interval"], behavior["accuracy"], "one example" in behavior["warning"]) == (None, 1, True)
    screen = agent.job("screen_components", behavior_id=behavior["behavior_id"])
    assert {row["interval"] for row in screen["components"]} == {None}


def test_an_ablation_that_can_remove_nothing_tests_nothing(agent, data):
    study = wired.study(agent, data, [[wire("s", "a")], [wire("a", "out")]], donors={"s": uniform(1)})
    bare = [{key: value for key, value in example.items() if key != "counterfactual"} for example in wired.examples()]
    behavior_id = agent.job("define_behavior", model_id=study.model_id, name="b", examples=bare)["behavior_id"]

    def criteria(behavior_id, **options):
        return agent.job("run_genetics_protocol", behavior_id=behavior_id, components=mlps(0, 1), **options)["criteria"]

    for ablation in ("mean", "resample"):
        found = criteria(behavior_id, ablation=ablation)
        assert {finding["status"] for finding in found.values()} == {"not_testable"}
        assert found["rescue"]["reason"].endswith('Give counterfactuals, or use ablation="zero"')
    with_zero = criteria(behavior_id, ablation="zero")
    assert [with_zero[name]["status"] for name in ("rescue", "allelic_series")] == ["pass", "not_testable"]
    assert "the counterfactuals keep" in criteria(study.id)["rescue"]["reason"]
    assert "Give counterfactuals" in agent.job("screen_components", behavior_id=behavior_id)["next"]


@pytest.mark.parametrize(("revision", "n_fixes"), [(1, 1), (2, 0)])
def test_a_reproduction_names_the_fix_that_changed_it(agent, data, revision, n_fixes):
    study = wired.study(agent, data, [[wire("s", "out")]])
    uneven = [example | {"counterfactual": f"c0 {example['counterfactual']}"} for example in wired.examples()]
    behavior_id = agent.job("define_behavior", model_id=study.model_id, name="b", examples=uneven)["behavior_id"]
    manifest_id = agent.job("screen_components", behavior_id=behavior_id)["manifest_id"]
    assert agent.job("reproduce_validation", manifest_id=manifest_id)["explained_by"] == []
    path, catalog = (
        Path(agent.call("get_validation_manifest", manifest_id=manifest_id)["path"]),
        agent.executor.workspace.catalog,
    )
    document = json.loads(path.read_text())
    document["payload"]["provenance"]["methods_revision"] = revision
    document["payload"]["knockouts"][-1]["metric"] = [5]
    path.write_text(json.dumps(document))
    catalog.put(catalog.get(ManifestRecord, manifest_id).model_copy(update={"sha256": content_hash(path)}))
    result = agent.job("reproduce_validation", manifest_id=manifest_id)
    assert not result["within_tolerance"]
    assert ["different lengths" in fix for fix in result["explained_by"]] == [True] * n_fixes
