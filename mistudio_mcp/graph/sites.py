"""Places in a forward pass."""

from dataclasses import dataclass
from typing import Literal, get_args

Point = Literal[
    "resid_pre", "attn_in", "q_input", "k_input", "v_input", "pattern", "z", "mlp_in", "post", "mlp_out", "resid_post"
]
"""As transformer-lens names them, in the order of a block. `z` is the heads' values side by side, and `post` the MLP's
neurons. These and `mlp_out` are taken as they reach the stream, so after any norm that follows them. `attn_in` is all
inputs of a head at once."""


@dataclass(frozen=True)
class Site:
    layer: int
    point: Point = "resid_post"

    @property
    def order(self) -> tuple[int, int]:
        return self.layer, get_args(Point).index(self.point)

    def feeds(self, other: "Site", parallel_blocks: bool = False) -> bool:
        """In a parallel block the MLP reads the block's input, and so does not see its heads."""
        is_beside = parallel_blocks and (self, other) == (Site(other.layer, "z"), Site(self.layer, "mlp_in"))
        return self.order < other.order and not is_beside


EMBEDDINGS = Site(0, "resid_pre")
