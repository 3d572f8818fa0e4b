"""The tools and the executor. Loading them takes twice as long as the SDK does, so a client gets its list first."""

import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from anyio.to_thread import run_sync
from pydantic import BaseModel

from mistudio_mcp.errors import Refusal

if TYPE_CHECKING:
    from mistudio_mcp.jobs.executor import Executor

HEAD_START_SECONDS = 0.3


class Backend:
    def __init__(self, open_executor: Callable[[], "Executor"]) -> None:
        self._open_executor, self._lock = open_executor, threading.Lock()
        self._executor: Executor | None = None
        self._timer: threading.Timer | None = None

    def load(self) -> "Executor":
        """After a failure the next call tries again."""
        with self._lock:
            if self._executor is None:
                import mistudio_mcp.server.tools  # noqa: F401

                try:
                    self._executor = self._open_executor()
                except OSError as error:
                    raise Refusal(f"The home cannot be opened: {error}. Mend that, or set MISTUDIO_HOME.") from error
            return self._executor

    def load_soon(self) -> None:
        def load_quietly() -> None:
            with suppress(Refusal):  # The first call reports it.
                self.load()

        if self._timer is None:
            self._timer = threading.Timer(HEAD_START_SECONDS, load_quietly)
            self._timer.start()

    async def call(
        self, name: str, arguments: dict[str, Any], report_progress: Callable[[float, str], Awaitable[None]]
    ) -> BaseModel:
        executor = self._executor or await run_sync(self.load)
        from mistudio_mcp.server.tool import Call
        from mistudio_mcp.server.tools import BY_NAME

        return await BY_NAME[name].handler(Call(executor, report_progress), BY_NAME[name].parse(arguments))

    def close(self, timeout: float) -> bool:
        """Returns whether the executor's threads stopped in time."""
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        return self._executor is None or self._executor.close(timeout)
