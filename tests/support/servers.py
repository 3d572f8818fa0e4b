"""Other threads and processes: starting them, and waiting for them."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from multiprocessing import forkserver
from pathlib import Path

from mcp import Client

from mistudio_mcp.demo import client
from mistudio_mcp.jobs.executor import Executor
from mistudio_mcp.server.app import create_server
from mistudio_mcp.server.backend import Backend
from mistudio_mcp.store.workspace import Workspace
from tests.support.agent import server_environment


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


@contextmanager
def http_server(home, *flags, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, "-m", "mistudio_mcp", "serve", "--transport", "http", "--port", str(port), *flags]
    with subprocess.Popen(command, env=server_environment(home, **variables), cwd=home) as server:
        try:
            eventually(listening)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            server.terminate()


def fork_server():
    """Its children have imported all that a job needs, which would take each of them several seconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded"])
    forkserver.ensure_running()
    return context


def serve_commands_in_process(monkeypatch):
    """From now on, a command that launches a server gets one in this process, which has imported torch already."""

    @asynccontextmanager
    async def client_of(environment):
        readable = [Path(folder) for folder in environment["MISTUDIO_ALLOW_DIRS"].split(os.pathsep)]
        executor = Executor(Workspace(Path(environment["MISTUDIO_HOME"]), readable), "cpu")
        async with Client(create_server(Backend(lambda: executor), {"circuits", "genetics"})) as connection:
            yield connection
        assert executor.close(60)

    monkeypatch.setattr(client, "stdio_client", lambda launch, errlog: launch.env)
    monkeypatch.setattr(client, "Client", client_of)
