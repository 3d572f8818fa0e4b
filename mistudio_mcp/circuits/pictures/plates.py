"""A circuit's graph as shapes and text, which the PNG and the page both draw. And the plate of a mined circuit."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mistudio_mcp.circuits.pictures.arrows import Arrow
from mistudio_mcp.circuits.pictures.boxes import Box
from mistudio_mcp.circuits.pictures.layout import Point, Spot, arrange, through
from mistudio_mcp.drawing import INK, MUTED
from mistudio_mcp.graph.nodes import Node

NODE_WIDTH, NODE_HEIGHT, LANE_HEIGHT = 200, 52, 2
ROW_GAP, COLUMN_GAP, HEADING = 10, 170, 24
TIP = 8
FILLS = {
    "cluster": "#fdf3df",
    "mlp": "#eaf4e4",
    "neuron": "#eaf4e4",
    "error": "#eeeeee",
    "embed": "#fff",
    "output": "#fff",
}


@dataclass(frozen=True)
class Caption:
    x: float
    y: float
    text: str
    size: float
    colour: str = INK
    is_centred: bool = False
    is_bold: bool = False


@dataclass(frozen=True)
class Frame:
    box: int
    x: float
    y: float
    width: float
    height: float
    fill: str
    captions: list[Caption]


@dataclass(frozen=True)
class Stroke:
    arrow: int
    points: list[Point]
    """Cubic Bezier segments, up to the tip."""
    tip: list[Point]
    tag: Caption | None
    opacity: float = 0.9


@dataclass(frozen=True)
class Plate:
    width: float
    height: float
    frames: list[Frame]
    strokes: list[Stroke]
    captions: list[Caption]
    bands: list[tuple[float, float]] = field(default_factory=list)
    """Shaded from top to bottom: the left side and the width."""
    remarks: list[str] = field(default_factory=list)


def fill_of(node: Node) -> str:
    return FILLS.get(node.kind, "#e9eff7")


def _heading(node: Node) -> str:
    kind = node.site.kind.replace("residual", "layer") if node.dictionary else node.kind
    return kind if kind in ("embed", "embeddings", "output") else f"{kind} {node.layer}"


def by_layer(boxes: Sequence[Box], arrows: Sequence[Arrow]) -> Plate:
    """One column a site."""
    nodes = [box.member.node for box in boxes]
    sites = sorted({node.site for node in nodes}, key=lambda site: site.turn)
    spots = [Spot(sites.index(node.site), NODE_HEIGHT + ROW_GAP) for node in nodes]
    layout = arrange(spots, [(arrow.up, arrow.down) for arrow in arrows], LANE_HEIGHT + ROW_GAP, [0])
    left = [column * (NODE_WIDTH + COLUMN_GAP) for column in range(len(sites))]

    def frame(number: int) -> Frame:
        column, box = spots[number].layer, boxes[number]
        x, y = left[column], HEADING + layout.centres[number, column] - NODE_HEIGHT / 2
        lines = (Caption(x + 8, y + 26 + 14 * n, line, 11) for n, line in enumerate(box.lines))
        captions = [Caption(x + 8, y + 11, box.title, 9.5, MUTED), *lines]
        return Frame(number, x, y, NODE_WIDTH, NODE_HEIGHT, fill_of(nodes[number]), captions)

    def stroke(number: int) -> Stroke:
        route, arrow = layout.routes[number], arrows[number]
        stops = [(left[slot[1]] + x, HEADING + layout.centres[slot]) for slot in route for x in (0, NODE_WIDTH)][1:-1]
        (x, y), ((x0, y0), (x1, y1)) = stops[-1], stops[:2]
        tag = Caption((x0 + x1) / 2, (y0 + y1) / 2, arrow.tag, 9, is_centred=True) if arrow.tag else None
        return Stroke(number, [*through(stops)[:-1], (x - TIP, y)], [(x + a, y + b) for a, b in arrow.tip], tag)

    headings = {spot.layer: _heading(node) for spot, node in zip(spots, nodes, strict=True)}
    captions = [Caption(left[at] + NODE_WIDTH / 2, 12, text, 12, INK, True, True) for at, text in headings.items()]
    remarks = ["Between tokens: via L3H2 names the leading head, 2 of layer 3; ? if it was only seen to look."]
    frames, strokes = list(map(frame, range(len(boxes)))), list(map(stroke, range(len(arrows))))
    size = left[-1] + NODE_WIDTH, HEADING + layout.bounds[-1]
    return Plate(*size, frames, strokes, captions, remarks=remarks * any(arrow.crosses for arrow in arrows))
