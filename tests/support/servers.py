"""Waiting for other threads and processes, and a real HTTP server."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager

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
