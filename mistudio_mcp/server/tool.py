"""What a tool is: its schema, its hints and its handler, together."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_type_hints

import anyio.to_thread
from mcp import types
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, to_json

from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.executor import Executor
from mistudio_mcp.schema import Json
from mistudio_mcp.server import wire
from mistudio_mcp.settings import Category
from mistudio_mcp.store.workspace import Workspace

CORE: frozenset[Category] = frozenset({"core"})
CIRCUITS: frozenset[Category] = frozenset({"circuits"})
GENETICS: frozenset[Category] = frozenset({"genetics"})
EITHER: frozenset[Category] = frozenset({"circuits", "genetics"})


def hints(
    read_only: bool = False, destructive: bool = False, idempotent: bool = True, network: bool = False
) -> types.ToolAnnotations:
    return types.ToolAnnotations(
        read_only_hint=read_only, destructive_hint=destructive, idempotent_hint=idempotent, open_world_hint=network
    )


READS = hints(read_only=True)
ADDS = hints()


@dataclass(frozen=True)
class Call:
    executor: Executor
    report_progress: Callable[[float, str], Awaitable[None]]


Handler = Callable[[Call, Any], Awaitable[BaseModel]]


@dataclass(frozen=True)
class Tool:
    name: str
    title: str
    description: str
    own_arguments: type[BaseModel]
    own_result: type[BaseModel]
    handler: Handler
    hints: types.ToolAnnotations
    categories: frozenset[Category]

    @cached_property
    def arguments(self) -> type[BaseModel]:
        return self.own_arguments

    @cached_property
    def result(self) -> type[BaseModel]:
        return self.own_result

    def listing(self) -> types.Tool:
        return types.Tool(
            name=self.name,
            title=self.title,
            description=self.description,
            input_schema=self.input_schema(),
            output_schema=self.result.model_json_schema(mode="serialization"),
            annotations=self.hints.model_copy(update={"title": self.title}),
        )

    @cached_property
    def _schema(self) -> Json:
        return self.arguments.model_json_schema()

    def input_schema(self) -> Json:
        return wire.listed(self._schema)

    def parse(self, arguments: Json) -> BaseModel:
        """Strictly, so that `true` and `"NaN"` are no numbers. A null stands for the default."""
        fields = self.arguments.model_fields
        given = {name: value for name, value in arguments.items() if value is not None or name not in fields}
        given = wire.as_meant(given, self._schema, self._schema.get("$defs", {}))
        try:
            return self.arguments.model_validate_json(to_json(given), strict=True)
        except ValidationError as error:
            problems = " ".join(map(self._explain, error.errors()[:8]))
            raise Refusal(f"Invalid call of {self.name}. {problems}") from error

    def _explain(self, problem: ErrorDetails) -> str:
        fields, location = self.arguments.model_fields, problem["loc"]
        place = ".".join(map(str, location))[:100]
        if problem["type"] == "extra_forbidden" and len(location) == 1:
            return f"Unknown argument `{place}`; the arguments are {', '.join(fields)}."
        message = problem["msg"].removeprefix("Value error, ")
        if not location:
            return f"Please {message}."
        return f"`{place}`: {message}. ({fields[str(location[0])].description})"


def quick_tool(
    name: str,
    title: str,
    description: str,
    function: Callable[[Workspace, Any], BaseModel],
    hints: types.ToolAnnotations,
    categories: frozenset[Category],
) -> Tool:
    """For a stage function that answers at once. Its annotations give the schemas."""

    async def handler(call: Call, arguments: BaseModel) -> BaseModel:
        return await anyio.to_thread.run_sync(function, call.executor.workspace, arguments)

    annotations = get_type_hints(function)
    return Tool(name, title, description, annotations["arguments"], annotations["return"], handler, hints, categories)
