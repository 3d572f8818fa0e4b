"""Edges that are measured together, and a validation that goes on where it was stopped."""

import os

import pytest

from mistudio_mcp.engine import runner
from mistudio_mcp.engine.branches import Trunk
from mistudio_mcp.store.journal import KEPT_SECONDS, Journal
from tests.support.agent import in_process
from tests.support.namesakes import home_of_namesakes


@pytest.fixture
def n_branches(monkeypatch):
    """Of each call."""
    counts, branch = [], Trunk.branch

    def counted(trunk, route, stems, *rest):
        counts.append(sum(stem.n_branches for stem in stems))
        return branch(trunk, route, stems, *rest)

    monkeypatch.setattr(Trunk, "branch", counted)
    return counts


def test_edges_of_one_source_share_passes_and_measure_as_they_do_alone(tmp_path, n_branches):
    with in_process(home_of_namesakes(tmp_path), tmp_path) as agent:
        (run,) = agent.call("get_discovery_results")["runs"]
        found = list(agent.candidates(run["run_id"]))
        keys = max(([key for key in found if key[:3] == first[:3]] for first in found), key=len)[:4]
        together = agent.validate(run["run_id"], keys, prompts_per_edge=32, null_samples=200)
        n_together = sum(n_branches)
        n_branches.clear()
        assert len(keys) > 1
        for key in keys:
            alone = agent.validate(run["run_id"], [key], prompts_per_edge=32, null_samples=200)[key]
            for name in ("effect_size", "direct_share", "null_effects"):
                assert together[key][name] == pytest.approx(alone[name], abs=1e-4)
        assert n_together < sum(n_branches)


def test_the_same_call_goes_on_from_what_a_stopped_one_measured(mined, monkeypatch, n_branches):
    monkeypatch.setitem(runner.BATCH_TOKENS, "cpu", 256)
    call, add, journals = {"run_id": mined.run_id, "k": 12}, Journal.add, mined.executor.workspace.journals

    def stopping(journal, parts):
        add(journal, parts)
        if len(list(journals.glob("*/*"))) == 3:
            mined.executor.tasks.cancel(mined.executor.tasks.active()[0].id)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", stopping)
        assert mined.finish(mined.call("validate_circuit_edges", **call))["status"] == "cancelled"
        mined.job("register_dataset", texts=["Once this has run, the worker has put the other job away."])
    next(journals.glob("*/*")).write_bytes(b"damaged")
    n_branches.clear()
    resumed = mined.job("validate_circuit_edges", **call)
    n_resumed = sum(n_branches)
    n_branches.clear()
    assert mined.job("reproduce_validation", manifest_id=resumed["manifest_id"], tolerance=1e-4)["within_tolerance"]
    assert 0 < n_resumed < 0.95 * sum(n_branches)
    assert not list(journals.iterdir())


def test_a_journal_that_nobody_goes_on_with_is_removed(tmp_path):
    for key in ("old", "recent"):
        Journal(tmp_path, key).add({"part": [1.0, 2.0]})
    os.utime(tmp_path / "old", (0, (tmp_path / "old").stat().st_mtime - KEPT_SECONDS - 1))
    assert Journal(tmp_path, "recent").parts["part"].tolist() == [1, 2]
    assert [folder.name for folder in tmp_path.iterdir()] == ["recent"]
