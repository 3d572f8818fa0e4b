"""What the criteria are about: nodes, alone or in groups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mistudio_mcp.graph.placed import PlacedNode

LONGEST_NAME = 100


@dataclass(frozen=True)
class Component:
    """One part, or a group that acts as one."""

    name: str
    parts: tuple[PlacedNode, ...]

    @classmethod
    def of(cls, named: Sequence[PlacedNode]) -> "Component":
        """A cluster's parts are its features."""
        parts = [
            PlacedNode(node, own.position)
            for own in named
            for node in (map(own.node.sae.feature, own.node.indices) if own.node.cluster_id else [own.node])
        ]
        name = "+".join(own.name for own in named)
        return cls(name if len(name) <= LONGEST_NAME else f"{named[0].name} and {len(named) - 1} more", tuple(parts))

    @property
    def start(self) -> tuple[int, int]:
        return min(part.node.site.order for part in self.parts)


def parts_of(components: Iterable[Component]) -> list[PlacedNode]:
    return list(dict.fromkeys(part for component in components for part in component.parts))
