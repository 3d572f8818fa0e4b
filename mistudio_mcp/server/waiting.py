"""Jobs as a client sees them: start one, wait a while with progress, and return its state."""

import time
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import anyio
from anyio.to_thread import run_sync
from mcp import types
from pydantic import BaseModel, Field, create_model

from mistudio_mcp import registry
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.tasks import Status, Task
from mistudio_mcp.schema import Arguments, Json, Number, Result, abridged, call
from mistudio_mcp.server.tool import ADDS, Call, Tool
from mistudio_mcp.settings import Category

CALL_SECONDS = 40
POLL_SECONDS = (0.01, 0.25)

R = TypeVar("R")


class Waiting(Arguments):
    wait_seconds: float = Field(default=20, ge=0, le=45)
    """Then call get_task_status."""


class TaskView(Result, Generic[R]):
    task_id: str
    """Pass this to get_task_status or cancel_task."""
    tool: str
    """The tool that started it."""
    arguments: Json
    """Its arguments. A bulky list is shown by its length."""
    status: Status
    """interrupted: its server stopped."""
    progress: Number
    """From 0 to 1."""
    message: str
    """What it is doing."""
    result: R | None
    """Null until completed."""
    error: str | None
    """Why it failed, and what to do."""
    created_at: str
    """UTC."""
    finished_at: str | None
    """UTC."""

    @property
    def images(self) -> list[bytes]:
        """Sent as image content, beside the result."""
        paths = map(Path, self.result.get("pictures", []) if isinstance(self.result, dict) else [])
        return [path.read_bytes() for path in paths if path.is_file()]


def view(task: Task) -> TaskView[Json]:
    task = task.model_copy(update={"arguments": abridged(task.arguments)})
    advice: str | None
    if task.active:
        advice = call("get_task_status", task_id=task.id)
    elif task.status in ("interrupted", "cancelled"):
        advice = f"To go on, repeat {call(task.tool, **task.arguments)}"
    else:
        advice = (task.result or {}).get("next")
    return TaskView[Json](task_id=task.id, next=advice, **task.model_dump())


async def wait_for(context: Call, task: Task, seconds: float) -> Task:
    deadline, pause, reported = time.monotonic() + seconds, POLL_SECONDS[0], -1.0
    while task.active and (left := deadline - time.monotonic()) > 0:
        if task.progress > reported:  # The protocol wants each notification to show an increase.
            await context.report_progress(reported := task.progress, task.message)
        await anyio.sleep(min(pause, left))
        pause = min(1.2 * pause, POLL_SECONDS[1])
        task = await run_sync(context.executor.tasks.get, task.id)
    return task


async def result_within_call(context: Call, tool: str, arguments: BaseModel) -> Task:
    """For a tool that is no job, and for some arguments needs the worker. The task is completed, or still active."""
    task = await wait_for(context, await run_sync(registry.submit, context.executor, tool, arguments), CALL_SECONDS)
    if task.result is None and not task.active:
        raise Refusal(task.error or f"Its task, {task.id}, was {task.status}. Repeat this call.")
    return task


async def finished_within_call(context: Call, tool: str, arguments: BaseModel) -> Json:
    """The same, for a call whose repetition returns the earlier task."""
    if (task := await result_within_call(context, tool, arguments)).result is None:
        raise Refusal(f"The work is {task.status} as {task.id}. {task.message} Repeat this call for its result.")
    return task.result


def without_waiting(given: BaseModel) -> BaseModel:
    """A job tool's parsed arguments, as its stage takes them."""
    own: type[BaseModel] = type(given).__bases__[-1]
    return own.model_construct(**{field: getattr(given, field) for field in own.model_fields})


class JobTool(Tool):
    """Its models are made when they are first needed, since that takes a while."""

    @cached_property
    def arguments(self) -> type[BaseModel]:
        return create_model(self.own_arguments.__name__, __base__=(Waiting, self.own_arguments))

    @cached_property
    def result(self) -> type[BaseModel]:
        generic: Any = TaskView
        return cast(type[BaseModel], generic[self.own_result])


def job_tool(
    name: str,
    title: str,
    description: str,
    arguments: type[Arguments],
    result: type[BaseModel],
    categories: frozenset[Category],
    hints: types.ToolAnnotations = ADDS,
) -> Tool:
    async def handler(context: Call, given: Any) -> BaseModel:
        deadline = time.monotonic() + given.wait_seconds
        task = await run_sync(registry.submit, context.executor, name, without_waiting(given))
        return view(await wait_for(context, task, deadline - time.monotonic()))

    return JobTool(name, title, description, arguments, result, handler, hints, categories)
