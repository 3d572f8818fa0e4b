"""Places in a forward pass."""

from dataclasses import dataclass
from typing import Literal, get_args

Point = Literal[
    "resid_pre",
    "embed",
    "attn_in",
    "q_input",
    "k_input",
    "v_input",
    "pattern",
    "raw_z",
    "z",
    "attn_out",
    "resid_mid",
    "mlp_in",
    "raw_mlp_out",
    "post",
    "mlp_out",
    "resid_post",
]
"""As transformer-lens names them, in the order of a block. `z` is the heads' values side by side, and `post` the MLP's
neurons. These, `attn_out` and `mlp_out` are taken as they reach the stream, so after any norm that follows them. Only a
block with such a norm has the raw points, which lie before it. `attn_in` is all inputs of a head at once, and `embed`
the first block's input without the embeddings of the positions."""

MlpInput = Literal["stream", "normalized", "gained"]
"""Before the MLP's norm, after that but before its gain, or as the MLP gets it."""

_STREAM = ("resid_pre", "embed", "resid_mid", "resid_post")
_ATTENTION = ("raw_z", "z", "attn_out")
_MLP = ("mlp_in", "raw_mlp_out", "post", "mlp_out")
_RANKS = {point: rank for rank, point in enumerate(get_args(Point))}


@dataclass(frozen=True)
class Site:
    layer: int
    point: Point = "resid_post"
    mlp_input: MlpInput | None = None
    """For a transcoder. The activation is then that input and the MLP's output side by side, and only the output can be
    changed. So a transcoder is read and edited at one site, as an SAE is."""

    @property
    def order(self) -> tuple[int, int]:
        return self.layer, _RANKS[self.point]

    @property
    def turn(self) -> tuple[int, int, bool]:
        """The order of edits. A transcoder cannot see those of its MLP's output, so its own come first."""
        return *self.order, not self.mlp_input

    @property
    def read_at(self) -> "Site":
        """What a dictionary here is encoded from."""
        return Site(self.layer, "mlp_in") if self.mlp_input else self

    @property
    def is_stream(self) -> bool:
        return self.point in _STREAM

    @property
    def kind(self) -> str:
        """What a dictionary here is called."""
        names = {"resid_post": "residual", "resid_mid": "resid_mid", "attn_out": "attention", "z": "hook_z"}
        default = "embeddings" if self.is_stream else "mlp"
        return "transcoder" if self.mlp_input else names.get(self.point.removeprefix("raw_"), default)

    @property
    def last_whole_block(self) -> int:
        """From whose output a pass that edits this site can start. It is -1 inside the first block."""
        return self.layer - (self.point != "resid_post")

    @property
    def gauges(self) -> list["Site"]:
        """Where the stream's norm says whether a token is an outlier here. A block can make one, or unmake it."""
        if self.point in ("resid_post", "resid_pre", "embed"):
            return [self]
        return [Site(self.layer, "resid_pre"), Site(self.layer)]

    def feeds(self, other: "Site", parallel_blocks: bool = False) -> bool:
        """In a parallel block the MLP reads the block's input, and so does not see its heads."""
        is_beside = parallel_blocks and self.layer == other.layer and self.point in _ATTENTION and other.point in _MLP
        return self.order < other.read_at.order and not is_beside

    def carries_into(self, other: "Site") -> bool:
        """Whether what is written here is a term of a later site's activation, with nothing computed between."""
        points = _ATTENTION if other.point == "attn_out" else _MLP[1:] if other.point == "mlp_out" else ()
        return other.is_stream or (self.layer == other.layer and self.point in points and not other.mlp_input)

    def attention_until(self, other: "Site", parallel_blocks: bool = False) -> range:
        """The blocks whose heads can carry what is written here to another token of that site."""
        first = self.layer + (not self.feeds(Site(self.layer, "attn_in")))
        is_reached = other.point in _ATTENTION or Site(other.layer, "z").feeds(other, parallel_blocks)
        return range(first, other.layer + is_reached)


EMBEDDINGS = Site(0, "resid_pre")
