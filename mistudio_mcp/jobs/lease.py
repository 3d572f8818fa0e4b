"""Sharing one device among the servers on a home."""

import re
import threading
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from mistudio_mcp.jobs.tasks import is_held

POLL_SECONDS = 0.2


class DeviceLease:
    """The right to have models on a device.

    A server keeps the lease between jobs, so that its models stay loaded, until another one waits
    for it. A waiting server says so by holding the turnstile, which also gives it the next turn.
    """

    def __init__(self, locks: Path, device: str, unload: Callable[[], None]) -> None:
        name = re.sub(r"\W", "-", device)
        self._device = FileLock(locks / f"device-{name}.lock", thread_local=False)
        self._turnstile = FileLock(locks / f"device-{name}-turnstile.lock", thread_local=False)
        self._unload = unload
        self._in_use = threading.Lock()

    def begin_job(self, while_waiting: Callable[[], None]) -> None:
        self._in_use.acquire()
        try:
            self._give_way()
            if not self._device.is_locked:
                _acquire(self._turnstile, while_waiting)
                try:
                    _acquire(self._device, while_waiting)
                finally:
                    self._turnstile.release()
        except BaseException:
            self._in_use.release()
            raise

    def end_job(self) -> None:
        self._in_use.release()

    def watch(self, stop: threading.Event) -> None:
        """Gives way whenever no job uses the device, and for good once `stop` is set."""
        while not stop.wait(POLL_SECONDS):
            with self._in_use:
                self._give_way()
        with self._in_use:
            self._release()

    def _give_way(self) -> None:
        if self._device.is_locked and is_held(self._turnstile):
            self._release()

    def _release(self) -> None:
        self._unload()
        self._device.release()


def _acquire(lock: FileLock, while_waiting: Callable[[], None]) -> None:
    while True:
        try:
            lock.acquire(timeout=0)
            return
        except Timeout:
            while_waiting()
            time.sleep(POLL_SECONDS)
