"""Estimates, the split, the sidecar, staleness and resumption."""

import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mistudio_mcp.capture import plan
from mistudio_mcp.capture.firings import repeated_contexts
from mistudio_mcp.store.events import EventStore
from tests.support import planted
from tests.support.captures import capture_of, tables
from tests.support.obvious import PlainModel


def test_an_unconfirmed_call_estimates_and_stores_nothing(agent, files):
    request = agent.register(files.model, files.saes, planted.corpus(1500))
    unconfirmed = agent.job("start_circuit_capture", **request)
    assert (unconfirmed["capture_run_id"], agent.call("list_circuit_captures")["total"]) == (None, 0)
    capture = capture_of(agent, agent.capture(request))
    assert unconfirmed["estimate"]["events"] == pytest.approx(sum(at["events"] for at in capture["layers"]), rel=0.1)
    assert unconfirmed["estimate"]["bytes"] == pytest.approx(capture["bytes"], rel=0.3)
    assert (capture["split"]["n_discovery"], capture["split"]["n_heldout"]) == (1200, 300)


def test_special_outlier_and_cut_tokens_are_counted(mined, files):
    result = mined.job("start_circuit_capture", **mined.request, max_tokens=11, windows_per_document=2, confirm=True)
    kept = [text.split()[:20] for text in files.texts]
    n_windows = sum(1 + (len(words) > 10) for words in kept)
    assert result["n_tokens"] == sum(map(len, kept))
    assert result["n_tokens_cut"] == sum(len(text.split()) for text in files.texts) - result["n_tokens"]
    assert result["n_special_tokens"] == n_windows + sum(words.count("<sep>") for words in kept)
    assert result["n_outlier_tokens"] == sum(words.count("HUGE") for words in kept) > 0


def test_windows_follow_the_saes_context_and_bos(agent, files, data):
    sae = planted.save_planted_sae(data / "sae", 0, metadata={"context_size": 8, "prepend_bos": False})
    request = agent.register(files.model, [sae], files.texts)
    capture = capture_of(agent, agent.capture(request, sample_cap=50))
    windows = pq.read_table(f"{capture['path']}/windows.parquet").to_pylist()
    assert len(windows) == 50
    for window in windows:
        assert [planted.VOCABULARY[token] for token in window["token_ids"]] == files.texts[window["document"]].split()[
            :8
        ]
    assert "two layers" in agent.refusal("run_circuit_discovery", capture_run_id=capture["id"])
    request["layers"] += agent.register(files.model, files.saes[1:2], files.texts)["layers"]
    assert "BOS" in agent.refusal("start_circuit_capture", **request)


DOCUMENTS = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=9), min_size=1, max_size=40)


@given(DOCUMENTS, st.integers(0, 100))
def test_the_split_keeps_documents_and_their_duplicates_together(documents, seed):
    planned = plan.plan_windows(enumerate(documents), [0], 4, 2, seed)
    windows, sides = planned.windows, {}
    for window, (document, heldout) in enumerate(zip(windows.document, windows.heldout, strict=True)):
        assert sides.setdefault(tuple(documents[document][:3]), heldout) == heldout
        earlier = [windows.tokens(other).tolist() for other in range(window)]
        assert windows.duplicate[window] == (windows.tokens(window).tolist() in earlier)
    assert planned.n_tokens + planned.n_tokens_cut == sum(map(len, documents))
    assert np.array_equal(windows.heldout, plan.plan_windows(enumerate(documents), [0], 4, 2, seed).windows.heldout)


@given(DOCUMENTS)
def test_each_distinct_context_is_left_unmarked_once(documents):
    windows = plan.plan_windows(enumerate(documents), [], 9, 1, 0).windows
    contexts = [tuple(document[: n + 1]) for document in documents for n in range(len(document))]
    repeats = repeated_contexts(windows, np.arange(len(windows)))
    assert sorted(context for context, repeat in zip(contexts, repeats, strict=True) if not repeat) == sorted(
        set(contexts)
    )


@pytest.mark.parametrize("family", planted.FAMILIES)
def test_the_attention_sidecar_holds_each_heads_strongest_earlier_keys(agent, data, family):
    model, texts = PlainModel(planted.save_random_model(data / "model", family)), planted.corpus(6)
    planted.save_random_sae(data / "sae", 1, "standard", torch.randn(200, planted.RANDOM_WIDTH))
    request = agent.register(data / "model", [data / "sae"], texts)
    choice = {"layers": [1, 3], "heads": [1], "top_k": 2, "min_weight": 0.06}
    capture = capture_of(agent, agent.capture(request, min_variance_explained=0, attention_capture=choice))
    stored = pq.read_table(f"{capture['path']}/attention").to_pylist()
    expected = {}
    for document, text in enumerate(texts):
        tokens = torch.tensor([[0, *map(planted.VOCABULARY.index, text.split())]])
        patterns = model.model(tokens, output_attentions=True).attentions
        for layer in choice["layers"]:
            for query in range(2, tokens.shape[1]):
                weights, keys = patterns[layer][0, 1, query, 1:query].topk(min(2, query - 1))
                expected |= {
                    (document, query, layer, 1, k + 1): w
                    for k, w in zip(keys.tolist(), weights.tolist(), strict=True)
                    if w > 0.06
                }
    names = ("document", "position", "layer", "head", "key_position")
    assert {tuple(row[name] for name in names): row["weight"] for row in stored} == pytest.approx(expected, abs=1e-4)


def test_an_sae_for_another_model_is_refused_unless_overridden(mined, data):
    sae = planted.make_sae(
        "standard", planted.D_MODEL, 64, "blocks.0.hook_resid_post", metadata={"model_name": "other-7b"}
    )
    sae.save_model(data / "sae")
    sae_id = mined.job("register_sae", model_id=mined.model_id, source=str(data / "sae"))["sae_id"]
    request = mined.request | {"layers": [{"sae_id": sae_id}]}
    assert "other-7b" in mined.failure("start_circuit_capture", **request, confirm=True)
    assert mined.call("list_circuit_captures")["total"] == 1
    assert mined.capture(request, min_variance_explained=0)


@pytest.mark.parametrize("registered_again", [False, True])
def test_a_changed_sae_makes_the_store_stale(agent, files, data, registered_again):
    saes = [files.saes[0], shutil.copytree(files.saes[1], data / "sae")]
    request = agent.register(files.model, saes, files.texts)
    capture_id = agent.capture(request)
    run_id = agent.discover(capture_id)
    planted.save_planted_sae(data / "sae", 1)
    assert agent.register(files.model, saes, files.texts) == request
    assert not capture_of(agent, capture_id)["stale"]

    planted.save_planted_sae(data / "sae", 1, gain=2)
    if registered_again:
        assert agent.register(files.model, saes, files.texts) != request
        shutil.rmtree(data / "sae")
    capture = capture_of(agent, capture_id)
    assert (capture["stale"], capture["status"]) == (True, "completed")
    assert "force=true" in agent.refusal("run_circuit_discovery", capture_run_id=capture_id)
    assert "stale" in agent.refusal("validate_circuit_edges", run_id=run_id)
    assert "register_sae" in agent.refusal("start_circuit_capture", **request)
    forced = agent.job("run_circuit_discovery", capture_run_id=capture_id, force=True)
    assert forced["report"]["stale_override"] == capture["stale_reason"]
    assert agent.job("validate_circuit_edges", run_id=forced["run_id"], k=2)["n_tested"] == 2


def test_the_disk_guard_stops_a_capture_before_it_starts(mined, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert "sample_cap" in mined.failure("start_circuit_capture", **mined.request, seed=1, confirm=True)
    assert mined.call("list_circuit_captures")["total"] == 1


def test_a_cancelled_capture_resumes_and_equals_an_uninterrupted_one(mined, monkeypatch):
    monkeypatch.setattr(plan, "SHARD_TOKENS", 2000)
    whole = capture_of(mined, mined.capture(mined.request, seed=1))
    expected = tables(whole)
    mined.call("delete_asset", id=whole["id"])
    written, write_shard = [], EventStore.write_shard

    def cancel_after_two(store, index, shard):
        write_shard(store, index, shard)
        written.append(index)
        if len(written) == 2:
            mined.executor.tasks.cancel(mined.executor.tasks.active()[0].id)

    monkeypatch.setattr(EventStore, "write_shard", cancel_after_two)
    task = mined.finish(mined.call("start_circuit_capture", **mined.request, seed=1, confirm=True))
    partial = mined.call("list_circuit_captures")["captures"][0]
    assert task["status"] == partial["status"] == "cancelled"
    assert "unfinished" in mined.refusal("run_circuit_discovery", capture_run_id=partial["id"])
    assert mined.job("start_circuit_capture", **partial["arguments"])["capture_run_id"] == partial["id"]
    resumed = capture_of(mined, partial["id"])
    assert written == list(range(6))
    assert (tables(resumed), resumed["layers"]) == (expected, whole["layers"])
