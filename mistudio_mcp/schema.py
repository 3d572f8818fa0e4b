"""What the arguments and results of every stage have in common."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sized
from typing import Annotated, Any, Literal, TypeVar

from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import to_json

# Clients cut long replies, so a page also ends when its items reach this many characters.
DEFAULT_PAGE_CHARACTERS = 13_000
LARGEST_PAGE_CHARACTERS = 45_000

Item = TypeVar("Item")
Json = dict[str, Any]
Array = NDArray[Any]
Progress = Callable[[float], None]
"""Takes the share of some work that is done, and raises if it is no longer wanted."""
Phase = Callable[[float, float, str], Progress]
"""Begins the part of a job between two shares, with a message."""
Metric = Literal["logit_diff", "prob_diff", "log_prob"]
Id = Annotated[str, Field(min_length=1, max_length=100)]
Name = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f]*$")]
Index = Annotated[int, Field(ge=0, lt=2**31)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Unlisted = Annotated[Item | None, Field(json_schema_extra={"unlisted": True})]
"""An argument that is only stored, checked or filled in. It is accepted, and takes no room in the list of tools."""


def rounded(value: float) -> float:
    return float(f"{value:.6g}")


Number = Annotated[float, AfterValidator(rounded)]


class Model(BaseModel):
    """Each field is described by the string below it."""

    model_config = ConfigDict(
        use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )


class Arguments(Model):
    model_config = ConfigDict(extra="forbid")


class Result(Model):
    next: str | None = None
    """The natural next call."""


class Page(Result):
    total: int
    """Items in the whole list."""
    next_offset: int | None = None
    """The `offset` of the next page; null on the last one."""


class Paging(Arguments):
    limit: int = Field(default=20, ge=1, le=500)
    """The most items."""
    offset: Index = 0
    """To skip."""

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.limit)

    def fit(self, items: Iterable[Item], total: int) -> tuple[list[Item], Json]:
        """The leading items of this page that fit a reply, and the fields of its `Page`."""
        asked_for_more = self.limit > type(self).model_fields["limit"].default
        kept = leading(items, LARGEST_PAGE_CHARACTERS if asked_for_more else DEFAULT_PAGE_CHARACTERS)
        end = self.offset + len(kept)
        return kept, {"total": total, "next_offset": end if end < total else None}


def leading(items: Iterable[Item], characters: int) -> list[Item]:
    """As many leading items as fit in `characters` of JSON, and at least one."""
    kept: list[Item] = []
    for item in items:
        characters -= len(to_json(item, ensure_ascii=True))
        if characters < 0 and kept:
            break
        kept.append(item)
    return kept


def is_none(value: object) -> bool:
    return value is None


def recorded(arguments: BaseModel) -> Json:
    """Arguments as a record keeps them. Inline texts and examples are stored apart, so only their length is."""
    fields = arguments.model_dump(mode="json", exclude_none=True)
    return fields | {name: _placeholder(fields[name]) for name in ("texts", "examples") if name in fields}


def abridged(arguments: Json) -> Json:
    """Arguments as a task echoes them."""
    return {name: _placeholder(value) if len(to_json(value)) > 3000 else value for name, value in arguments.items()}


def _placeholder(value: Sized) -> str:
    return f"<as before, of length {len(value)}>"


def call(tool: str, **arguments: object) -> str:
    """A tool call written out for a `next` field or an error."""
    return f"{tool}({', '.join(f'{name}={to_json(value).decode()}' for name, value in arguments.items())})"


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
