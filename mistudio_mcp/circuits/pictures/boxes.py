"""What is said of a member."""

from dataclasses import dataclass, field

from rich.cells import chop_cells

from mistudio_mcp.circuits.pictures.text import quoted
from mistudio_mcp.circuits.structure import Member
from mistudio_mcp.drawing import visible
from mistudio_mcp.schema import Json

LINE_CELLS = 27


@dataclass(frozen=True)
class Box:
    member: Member
    tokens: list[str]
    reading: Json = field(default_factory=dict)
    """A feature's `label_test`, `follows` and `preceded_by`."""

    @property
    def promotes(self) -> str:
        return quoted(self.member.promotes or [])

    @property
    def title(self) -> str:
        node = self.member.node
        return f"{node.layer}: cluster of {len(node.indices)}" if node.cluster_id else self.member.title

    @property
    def name(self) -> str:
        if label := visible(self.member.label or ""):
            auc, test = self.reading.get("label_auc"), self.reading.get("label_test")
            return label + (f" (AUC {auc:.2f})" if auc is not None else f" ({test})" if test else "")
        if "follows" in self.reading:
            before = quoted(self.reading["preceded_by"])
            return f"context, after {before}" if before else "context, and no token"
        return quoted(self.tokens)

    @property
    def lines(self) -> list[str]:
        """The name as it fits in a box."""
        lines = chop_cells(self.name, LINE_CELLS)
        if len(lines) > 1 and (cut := lines[0].rfind(" \u201c" if not self.member.label else " ")) > 0:
            lines = [self.name[:cut], *chop_cells(self.name[cut + 1 :], LINE_CELLS)]
        return lines if len(lines) <= 2 else [lines[0], f"{lines[1][:-1]}\u2026"]
