"""A node at one position of a prompt, written with `@`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from mistudio_mcp.graph.nodes import Node


@dataclass(frozen=True)
class PlacedNode:
    node: Node
    position: int | None = None
    """From the prompt's start, BOS included, or from its end if negative. None for all."""

    @classmethod
    def parse(cls, name: str, resolve: Callable[[str], Node]) -> "PlacedNode":
        match = re.fullmatch(r"(.*)@(-?[0-9]{1,9})", name.strip())
        return cls(resolve(match[1]), int(match[2])) if match else cls(resolve(name))

    @property
    def name(self) -> str:
        return self.node.name if self.position is None else f"{self.node.name}@{self.position}"

    @property
    def from_start(self) -> bool:
        return self.position is not None and self.position >= 0

    def precedes(self, other: "PlacedNode", parallel_blocks: bool = False) -> bool:
        if (
            self.position is not None
            and other.position is not None
            and ((not self.from_start, self.position) > (not other.from_start, other.position))
        ):
            return False
        return self.node.precedes(other.node, parallel_blocks)

    def overlaps(self, other: "PlacedNode", shortest_prompt: int) -> bool:
        if self.node != other.node or self.position is None or other.position is None:
            return self.node == other.node
        gap = abs(self.position - other.position)
        return gap == 0 if self.from_start == other.from_start else gap >= shortest_prompt
