"""Letting long computations stop, or pause for brief work, without their knowing of jobs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)
_may_pause = ContextVar("may_pause", default=False)


def checkpoint() -> None:
    """Raises Cancelled if this thread's job is no longer wanted. It is cheap, and does nothing outside a job."""
    _check.get()()


def checking(items: Iterable[T]) -> Iterator[T]:
    """With a checkpoint before each item."""
    for item in items:
        checkpoint()
        yield item


def cancellable(check: Callable[[], None]) -> AbstractContextManager[None]:
    return _holding(_check, check)


def may_pause() -> bool:
    return _may_pause.get()


def pauses(are_allowed: bool) -> AbstractContextManager[None]:
    """None is within a pass: its hooks are on the model, and other work would run through them."""
    return _holding(_may_pause, are_allowed)


@contextmanager
def _holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
