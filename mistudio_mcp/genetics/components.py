"""Naming heads, MLPs and SAE features."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from mistudio_mcp.errors import Refusal

Kind = Literal["head", "mlp", "feature"]
KINDS: tuple[Kind, ...] = ("head", "mlp", "feature")
"""In the order in which a block computes them. Features are read from its output."""

LONGEST_NAME = 100

_NAME = re.compile(
    r"(?:head:(?P<layer>\d{1,9})\.(?P<head>\d{1,9})|mlp:(?P<mlp>\d{1,9})|feature:(?P<sae>[\w-]+):(?P<feature>\d{1,9}))"
    r"(?:@(?P<position>-?\d{1,9}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Part:
    kind: Kind
    layer: int
    index: int = 0
    sae_id: str = ""
    position: int | None = None
    """From the prompt's start, BOS included, or from its end if negative. None for all."""

    @property
    def name(self) -> str:
        place = {"head": f"{self.layer}.{self.index}", "mlp": self.layer, "feature": f"{self.sae_id}:{self.index}"}
        return f"{self.kind}:{place[self.kind]}{'' if self.position is None else f'@{self.position}'}"

    @property
    def unit(self) -> tuple[Kind, int, int, str]:
        """Whatever its position."""
        return self.kind, self.layer, self.index, self.sae_id

    @property
    def from_start(self) -> bool:
        return self.position is not None and self.position >= 0

    def precedes(self, other: "Part", parallel_blocks: bool = False) -> bool:
        if (
            self.position is not None
            and other.position is not None
            and (not self.from_start, self.position) > (not other.from_start, other.position)
        ):
            return False
        if parallel_blocks and self.layer == other.layer and other.kind == "mlp":
            return False
        return (self.layer, KINDS.index(self.kind)) < (other.layer, KINDS.index(other.kind))

    def overlaps(self, other: "Part", shortest_prompt: int) -> bool:
        if self.unit != other.unit or self.position is None or other.position is None:
            return self.unit == other.unit
        gap = abs(self.position - other.position)
        return gap == 0 if self.from_start == other.from_start else gap >= shortest_prompt


@dataclass(frozen=True)
class Component:
    """One part, or a group that acts as one."""

    name: str
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, parts: Sequence[Part]) -> "Component":
        names = [part.name for part in parts]
        name = "+".join(names)
        return cls(name if len(name) <= LONGEST_NAME else f"{names[0]} and {len(names) - 1} more", tuple(parts))

    @property
    def start(self) -> tuple[int, int]:
        return min((part.layer, KINDS.index(part.kind)) for part in self.parts)


def parts_of(components: Iterable[Component]) -> list[Part]:
    return list(dict.fromkeys(part for component in components for part in component.parts))


def parse_part(name: str) -> Part:
    """A feature comes back with layer -1, as only the catalog knows its SAE's."""
    if not (match := _NAME.fullmatch(name.strip())):
        raise Refusal(
            f'{name[:100]!r} is not a component. Write "head:9.6", "mlp:3" or "feature:<sae_id>:1234", with '
            '"@-1" after it for the last token alone.'
        )
    position = None if match["position"] is None else int(match["position"])
    if match["head"]:
        return Part("head", int(match["layer"]), int(match["head"]), position=position)
    if match["mlp"]:
        return Part("mlp", int(match["mlp"]), position=position)
    return Part("feature", -1, int(match["feature"]), match["sae"], position)
