from anyio.to_thread import run_sync
from pydantic import BaseModel, ConfigDict, RootModel

from mistudio_mcp.jobs.tasks import Tasks
from mistudio_mcp.schema import Arguments, Id, Json, Page, Paging
from mistudio_mcp.server.tool import CORE, READS, Call, Tool, hints, quick_tool
from mistudio_mcp.server.waiting import TaskView, Waiting, view, wait_for
from mistudio_mcp.store.workspace import Workspace


class GetTaskStatus(Paging, Waiting):
    task_id: Id | None = None
    """Without it, the recent tasks are listed."""


class RecentTasks(Page):
    tasks: list[TaskView[Json]]
    """Newest first. A result is cut down to its ids; ask for the task to see all of it."""


class TaskOrTasks(RootModel[TaskView[Json] | RecentTasks]):
    model_config = ConfigDict(json_schema_extra={"type": "object"})


class CancelTask(Arguments):
    task_id: Id
    """A task of any server on this home."""


async def get_task_status(call: Call, arguments: GetTaskStatus) -> BaseModel:
    if arguments.task_id:
        task = await run_sync(call.executor.tasks.get, arguments.task_id)
        return view(await wait_for(call, task, arguments.wait_seconds))
    tasks, total = await run_sync(call.executor.tasks.recent, arguments.limit, arguments.offset)
    for task in tasks:
        task.result = task.result and {key: value for key, value in task.result.items() if key.endswith("_id")}
    shown, page = arguments.fit(map(view, tasks), total)
    return RecentTasks(tasks=shown, **page)


def cancel_task(workspace: Workspace, arguments: CancelTask) -> TaskView[Json]:
    return view(Tasks(workspace).cancel(arguments.task_id))


TOOLS = [
    Tool(
        "get_task_status",
        "Follow a job",
        "Wait for a job and return its state, with its result once it has completed. Without a task_id, "
        "list the recent jobs.",
        GetTaskStatus,
        TaskOrTasks,
        get_task_status,
        READS,
        CORE,
    ),
    quick_tool(
        "cancel_task",
        "Cancel a job",
        "Stop a queued or running job and discard its unfinished work. A cancelled capture or corpus "
        "validation resumes when called again. A job that has ended stays as it is.",
        cancel_task,
        hints(destructive=True),
        CORE,
    ),
]
