"""The real program, over stdio and HTTP."""

import json
import stat
import subprocess
import sys

import httpx2
import psutil
import pytest
from mcp import MCPError
from mcp.client.streamable_http import streamable_http_client
from typer.testing import CliRunner

from mistudio_mcp.cli import app
from tests.support import planted
from tests.support.agent import connected, in_process, over_stdio, server_environment
from tests.support.captures import capture_of, tables
from tests.support.servers import eventually, http_server, serve_commands_in_process

INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "0"}},
}


def program(preamble):
    """The server, after some code of the test's."""
    return "-c", f"{preamble}\nfrom mistudio_mcp.cli import app\napp([])"


NO_TORCH_OR_NETWORK = """
import socket, sys
sys.modules.update(torch=None, transformers=None, sae_lens=None, numba=None)
socket.getaddrinfo = socket.create_connection = None
"""


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_listing_checks_and_reads_need_neither_torch_nor_the_network(mined, files, mode):
    manifest_id = mined.job("validate_circuit_edges", run_id=mined.run_id, k=2)["manifest_id"]
    with over_stdio(
        mined.executor.workspace.home, files.root, program=program(NO_TORCH_OR_NETWORK), mode=mode
    ) as agent:
        assert agent.tools() == mined.tools()
        assert agent.candidates(mined.run_id) == mined.candidates(mined.run_id)
        assert agent.call("get_validation_manifest", manifest_id=manifest_id)["total"] == 2
        assert agent.call("list_assets")["total"] == 5
        assert agent.call("list_circuit_captures")["total"] == 1
        assert agent.call("get_feature", capture_run_id=mined.capture_id, layer=0, feature_idx=0)["promoted_tokens"]
        assert agent.call("search_features", capture_run_id=mined.capture_id, query="w0a")["total"] == 1 + 2 + 3
        circuit = agent.call("build_circuit_from_discovery", run_id=mined.run_id, name="Built")
        assert agent.call("render_circuit", circuit_id=circuit["id"])["path"].endswith(".png")
        assert agent.register(files.model, files.saes, files.texts) == mined.request
        assert agent.discover(agent.capture(mined.request)) == mined.run_id
        assert "run_attribution_pass" in agent.refusal("validate_circuit_edges", run_id=mined.run_id, ordering="attr")
        assert "no layer" in agent.refusal(
            "train_sae", model_id=mined.model_id, dataset_id=mined.request["dataset_id"], layers=[9]
        )


def test_tools_are_listed_before_any_stage_is_loaded(tmp_path):
    with over_stdio(
        tmp_path, program=program("import sys; sys.modules.update(numpy=None, sqlite_utils=None)")
    ) as agent:
        assert len(agent.tools()) > 40


def test_a_home_that_cannot_be_opened_is_named_by_each_call_until_it_is_mended(tmp_path):
    (tmp_path / "home").write_text("A file.")
    with over_stdio(tmp_path / "home") as agent:
        assert str(tmp_path / "home") in agent.refusal("list_assets")
        (tmp_path / "home").unlink()
        assert agent.call("list_assets")["total"] == 0


NOISY = """
import atexit, os
from mistudio_mcp.assets.corpora import datasets
register = datasets.register
def noisy(job, arguments):
    print("stray print")
    os.write(1, b"stray bytes")
    atexit.register(print, "stray at exit")
    return register(job, arguments)
datasets.register = noisy
"""


def test_stray_output_never_reaches_the_wire(tmp_path):
    call = {
        "jsonrpc": "2.0",
        "id": 2,
        "method": "tools/call",
        "params": {"name": "register_dataset", "arguments": {"texts": ["é"]}},
    }
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, *program(NOISY)], env=server_environment(tmp_path), **pipes) as server:
        for message in (INITIALIZE, {"jsonrpc": "2.0", "method": "notifications/initialized"}, call):
            server.stdin.write(json.dumps(message).encode() + b"\n")
            server.stdin.flush()
            reply = json.loads(server.stdout.readline()) if "id" in message else None
        rest, log = server.communicate(timeout=60)
    assert reply["result"]["structuredContent"]["result"]["preview"] == ["é"]
    assert (rest, log.count(b"stray"), server.returncode) == (b"", 3, 0)


HANGS_IN_SECOND_SHARD = """
import time
from mistudio_mcp.store.events import EventStore
write = EventStore._write
def hanging(store, path, *rest):
    if path.match("tokens/part-00001.parquet"):
        time.sleep(600)
    write(store, path, *rest)
EventStore._write = hanging
"""


@pytest.mark.parametrize("ending", ["killed", "client quits"])
def test_jobs_of_a_server_that_is_gone_are_interrupted_and_a_capture_resumes(tmp_path, files, ending):
    home = tmp_path / "home"
    with in_process(home, files.root) as agent:
        request = agent.register(files.model, files.saes, planted.corpus(1500))
        whole = capture_of(agent, agent.capture(request))
        expected = tables(whole)
        agent.call("delete_asset", id=whole["id"])

    with over_stdio(home, program=program(HANGS_IN_SECOND_SHARD)) as doomed:
        tasks = [
            doomed.call("start_circuit_capture", **request, confirm=flag, wait_seconds=0) for flag in (True, False)
        ]
        eventually(lambda: list(home.glob("captures/*/events/layer=2/part-00001.parquet")))
        assert doomed.call("list_circuit_captures")["captures"][0]["status"] == "running"
        (server,) = (child for child in psutil.Process().children() if "hanging" in " ".join(child.cmdline()))
        if ending == "killed":
            server.kill()
    eventually(lambda: not server.is_running())

    with in_process(home, files.root) as agent:
        for task in tasks:
            status = agent.call("get_task_status", task_id=task["task_id"])
            assert status["status"] == "interrupted"
            assert "start_circuit_capture(" in status["next"]
        (partial,) = agent.call("list_circuit_captures")["captures"]
        assert partial["status"] == "interrupted"
        assert agent.capture(request) == partial["id"]
        assert tables(partial) == expected


def status_of(url, **headers):
    headers = {"Accept": "application/json, text/event-stream", **headers}
    return httpx2.post(url, json=INITIALIZE, headers=headers, trust_env=False).status_code


def test_http_needs_its_token_and_checks_host_and_origin(tmp_path):
    (tmp_path / "nearby.txt").write_text("text")
    with http_server(tmp_path) as url:
        assert stat.S_IMODE((tmp_path / ".token").stat().st_mode) == 0o600
        bearer = {"Authorization": f"Bearer {(tmp_path / '.token').read_text()}"}
        assert (
            status_of(url)
            == status_of(url, Authorization="Bearer wrong")
            == status_of(url, Authorization="Bearer")
            == 401
        )
        assert status_of(url, **bearer, Host="foreign.invalid") == 421
        assert status_of(url, **bearer, Origin="http://foreign.invalid") == 403
        assert status_of(url, **bearer) == status_of(url, **bearer, Origin="http://localhost:3000") == 200
        for mode in ("auto", "legacy"):
            transport = streamable_http_client(url, http_client=httpx2.AsyncClient(headers=bearer, trust_env=False))
            with connected(transport, mode=mode) as agent:
                assert agent.job("register_dataset", texts=[mode])["preview"] == [mode]
                assert "outside" in agent.refusal("register_dataset", source="nearby.txt")


def test_http_takes_the_operators_token_and_host_names(tmp_path):
    with http_server(tmp_path, "--allow-hosts", "lab.invalid", MISTUDIO_TOKEN="chosen") as url:
        assert status_of(url, Authorization="Bearer chosen", Host="lab.invalid:8765") == 200
        assert status_of(url, Authorization="Bearer chosen", Host="lab.invalid.foreign.invalid") == 421
        assert not (tmp_path / ".token").exists()


def test_the_demo_runs_on_the_users_own_model_corpus_and_saes(tmp_path, files):
    corpus = planted.save_corpus(tmp_path / "corpus.jsonl", files.texts)
    saes = [part for sae in files.saes[:2] for part in ("--sae", sae)]
    command = [sys.executable, "-m", "mistudio_mcp", "demo", "--model", files.model, "--corpus", corpus.name, *saes]
    demo = subprocess.run(
        command, env=server_environment(tmp_path / "home"), cwd=tmp_path, capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stderr
    for expected in (
        "Discovery on one token",
        "edges: 1 computed",
        "after FDR",
        "causally validated (edge)",
        "reproduces",
        "c' ' w",
        "Necessity",
        ".png",
    ):
        assert expected in demo.stdout


def test_the_demo_says_so_when_its_saes_only_carry_features_forward(tmp_path, files, monkeypatch):
    corpus = planted.save_corpus(tmp_path / "corpus.jsonl", files.texts)
    before = planted.save_planted_sae(tmp_path / "sae", 0, hook_name="blocks.0.hook_resid_pre")
    options = ["--model", files.model, "--corpus", corpus, "--sae", before, "--sae", files.saes[0]]
    serve_commands_in_process(monkeypatch)
    demo = CliRunner().invoke(app, ["demo", "--home", str(tmp_path / "home"), *map(str, options)])
    assert demo.exit_code == 0, demo.output
    assert "there is no circuit to show" in " ".join(demo.stdout.split())
    assert "Necessity" not in demo.stdout


def test_a_job_outlives_an_http_client_that_hangs_up(tmp_path, files):
    with http_server(tmp_path, "--allow-dirs", str(files.root), MISTUDIO_TOKEN="token") as url:

        def client():
            http = httpx2.AsyncClient(headers={"Authorization": "Bearer token"}, trust_env=False, timeout=60)
            return connected(streamable_http_client(url, http_client=http))

        with client() as impatient, pytest.raises(MCPError):
            impatient.portal.call(
                lambda: impatient.client.call_tool(
                    "register_model", {"source": str(files.model)}, read_timeout_seconds=1
                )
            )
        with client() as agent:
            (task,) = agent.call("get_task_status")["tasks"]
            assert agent.finish(task)["status"] == "completed"
