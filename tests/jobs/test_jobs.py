"""The queue, cancellation, and several servers on one home."""

import threading

import pytest
import torch

from mistudio_mcp.engine import devices
from mistudio_mcp.engine.residents import Residents
from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.sites import EMBEDDINGS, Site
from mistudio_mcp.jobs import job as jobs
from mistudio_mcp.jobs.executor import Executor
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.jobs.lease import DeviceLease
from mistudio_mcp.schema import Result
from mistudio_mcp.store.migrations import migrations
from mistudio_mcp.store.records import DatasetRecord
from mistudio_mcp.store.workspace import Workspace
from tests.support.servers import eventually


class Gate:
    """Work that waits until it is let through, then stores a record."""

    def __init__(self, use_device=False):
        self.entered, self.opened, self.use_device = threading.Event(), threading.Event(), use_device

    def __call__(self, job):
        assert not self.use_device or job.device
        self.entered.set()
        assert self.opened.wait(120)
        fields = {"source": None, "fingerprint": "", "n_documents": 0, "n_skipped": 0, "preview": [], "notes": []}
        (job.staging("dataset_1") / "file").touch()
        job.keep(DatasetRecord(id="dataset_1", arguments={}, **fields))
        return Result()


def submit(executor, work, name="call", needs=()):
    return executor.submit("tool", Result(next=name), Admission(list(needs)), work).id


def ending(executor, task_id):
    eventually(lambda: not executor.tasks.get(task_id).active)
    return executor.tasks.get(task_id)


@pytest.fixture
def servers(tmp_path):
    executors = [Executor(Workspace(tmp_path), "cpu") for _ in range(2)]
    yield executors
    assert all(executor.close() for executor in executors)


def test_a_cancel_from_another_server_is_not_overwritten_and_stores_nothing(servers):
    first, second = servers
    gate, never = Gate(), Gate()
    running, queued = submit(first, gate, "a"), submit(first, never, "b")
    last = submit(first, lambda job: Result(), "c")
    assert gate.entered.wait(60)
    assert [second.tasks.get(task).status for task in (running, queued)] == ["running", "queued"]
    assert [second.tasks.cancel(task).status for task in (queued, running)] == ["cancelled"] * 2
    gate.opened.set()
    assert ending(second, last).status == second.tasks.cancel(last).status == "completed"
    assert (first.tasks.get(running).status, never.entered.is_set()) == ("cancelled", False)
    assert not first.workspace.catalog.find(DatasetRecord)
    assert not list(first.workspace.home.rglob("file"))


def test_a_repeated_call_gets_the_same_task_while_its_result_is_in_place(servers):
    first, second = servers
    gate = Gate()
    task = submit(first, gate)
    assert submit(second, gate) == task
    gate.opened.set()
    assert ending(first, task).status == "completed"
    assert submit(second, gate) == task
    first.workspace.catalog.remove("dataset_1")
    assert submit(second, gate) != task


def test_a_failure_rolls_back_and_the_next_job_runs(servers):
    def fail_late(job):
        gate(job)
        raise KeyError("late")

    gate = Gate()
    gate.opened.set()
    failed = ending(servers[0], submit(servers[0], fail_late))
    assert (failed.status, "KeyError" in failed.error) == ("failed", True)
    assert not servers[0].workspace.catalog.find(DatasetRecord)
    assert ending(servers[0], submit(servers[0], gate)).status == "completed"


def test_servers_take_turns_on_a_device(servers):
    first, second = servers
    holding, waiting = Gate(use_device=True), Gate(use_device=True)
    submit(first, holding, "a")
    assert holding.entered.wait(60)
    task = submit(second, waiting, "b")
    eventually(lambda: "Waiting" in second.tasks.get(task).message)
    assert not waiting.entered.is_set()
    holding.opened.set()
    waiting.opened.set()
    assert ending(second, task).status == "completed"


def test_an_idle_server_unloads_only_when_another_is_waiting(tmp_path):
    events, stop = [], threading.Event()
    idle, other = (DeviceLease(tmp_path, "cuda:0", lambda name=name: events.append(name)) for name in ("idle", "other"))
    watcher = threading.Thread(target=idle.watch, args=[stop])
    watcher.start()
    for _ in range(2):
        idle.begin_job(lambda: None)
        idle.end_job()
    assert events == []
    other.begin_job(lambda: None)
    assert events == ["idle"]
    stop.set()
    watcher.join()


def test_what_a_queued_job_needs_cannot_be_deleted(mined):
    gate = Gate()
    submit(mined.executor, gate)
    task = mined.call("run_attribution_pass", run_id=mined.run_id, k=3, wait_seconds=0)
    assert (task["status"], task["result"]) == ("queued", None)
    assert task["task_id"] in task["next"]
    assert task["task_id"] in mined.refusal("delete_asset", id=mined.run_id)
    assert mined.call("run_attribution_pass", run_id=mined.run_id, k=3, wait_seconds=0.1)["task_id"] == task["task_id"]
    cancelled = mined.call("cancel_task", task_id=task["task_id"])
    gate.opened.set()
    assert f'run_attribution_pass(run_id="{mined.run_id}", k=3' in cancelled["next"]
    assert mined.call("delete_asset", id=mined.run_id)["deleted"] == mined.run_id


def test_a_catalog_from_a_newer_release_is_refused(tmp_path):
    db = Workspace(tmp_path).catalog.db
    assert db.journal_mode == "wal"
    db[migrations.migrations_table].insert({"migration_set": "catalog", "name": "later", "applied_at": "2030"})
    with pytest.raises(Refusal, match="newer"):
        Workspace(tmp_path)


def test_a_queued_job_says_what_it_waits_for(servers):
    gate = Gate()
    first, second, third = (submit(servers[0], gate, name) for name in "abc")
    assert gate.entered.wait(60)
    messages = [servers[1].tasks.get(task).message for task in (second, third)]
    assert messages == [f"Waiting for {first} (tool, 0% done){more}." for more in ("", " and 1 more")]
    servers[1].tasks.cancel(first)
    assert servers[1].tasks.get(second).message.startswith("Next in line")
    gate.opened.set()


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_cancel_stops_a_pass_at_the_next_block(servers, files, monkeypatch, direction):
    monkeypatch.setattr(jobs, "REPORT_SECONDS", -1)
    computed, done = [], threading.Event()

    def work(job):
        def note(_):
            computed.append(servers[1].tasks.cancel(job.task_id).status)

        job.cleanup.callback(done.set)
        model, hooks = job.device.model("planted", files.model, "float32"), {}
        for layer in range(3):
            hooks[Site(layer, "mlp_out")] = (
                note if direction == "forward" else lambda value: value.register_hook(note) and value
            )
        hooks[EMBEDDINGS] = lambda value: value.clone().requires_grad_()
        model.run(torch.tensor([[0, 5, 6]]), 2, hooks).sum().backward()

    submit(servers[0], work)
    assert done.wait(120)
    assert computed == ["cancelled"]


def test_a_model_that_spreads_takes_the_other_cards_from_idle_servers(tmp_path, monkeypatch):
    unloaded, stop = [], threading.Event()
    wide, narrow = (
        DeviceLease(tmp_path, card, lambda card=card: unloaded.append(card)) for card in ("cuda:0", "cuda:1")
    )
    watchers = [threading.Thread(target=lease.watch, args=[stop]) for lease in (wide, narrow)]
    for watcher in watchers:
        watcher.start()
    narrow.begin_job(lambda: None)
    narrow.end_job()
    loaded = Residents("cpu")
    loaded.device, loaded._cards = torch.device("cuda:0"), [torch.device("cuda", index) for index in range(2)]
    monkeypatch.setattr(devices, "free_memory", lambda card: 10 if card.index == 0 or unloaded else 0)
    wide.begin_job(lambda: None)
    loaded.begin_job(lambda card: wide.claim(card, lambda: None))
    try:
        assert (loaded._spreads(8), list(unloaded)) == (False, [])
        assert (loaded._spreads(15), list(unloaded)) == (True, ["cuda:1"])
        wide.end_job()
        narrow.begin_job(lambda: None)
        narrow.end_job()
        assert unloaded == ["cuda:1", "cuda:0"]
    finally:
        stop.set()
