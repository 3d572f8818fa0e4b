"""An intervention: a site, some positions and an edit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Edit = Literal["subtract", "add", "replace"]


@dataclass(frozen=True)
class Intervention:
    layer: int
    """The edit is made to this block's output."""
    positions: Sequence[int]
    edit: Edit
    vectors: Tensor | Callable[[Tensor], Tensor]
    """In model units: one row a position, or one for all. A function gets the residuals at those positions
    as the earlier interventions have left them."""

    def edited(self, values: Tensor) -> Tensor:
        """What becomes of `values`, the residuals at this intervention's positions."""
        vectors = self.vectors if isinstance(self.vectors, Tensor) else self.vectors(values)
        if self.edit == "replace":
            return vectors.expand_as(values).to(values.dtype)
        return (values + vectors if self.edit == "add" else values - vectors).to(values.dtype)


def apply_interventions(
    residual: Tensor, layer: int, rows: Sequence[Sequence[Intervention]], first_position: int = 0
) -> Tensor:
    """A copy of a batch of residuals, each row with its own interventions at `layer`."""
    residual = residual.clone()
    for row, interventions in enumerate(rows):
        for intervention in interventions:
            if intervention.layer == layer:
                positions = [position - first_position for position in intervention.positions]
                residual[row, positions] = intervention.edited(residual[row, positions])
    return residual
