"""A circuit as a PNG."""

import io
import textwrap
import threading
import warnings
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path
from PIL import Image
from rich.cells import chop_cells

from mistudio_mcp.circuits.pictures.arrows import Style
from mistudio_mcp.circuits.pictures.layout import NODE_HEIGHT, NODE_WIDTH, Point
from mistudio_mcp.circuits.pictures.scene import Scene

MARGIN, LEAST_WIDTH, LINE, CLAIM_LINE = 24, 600, 19, 15
MOST_PIXELS = 4_500_000
MOST_BYTES = 700_000  # In base64 this stays under the 1 MiB that clients accept.
INK, MUTED = "#1c2430", "#5d6773"
OTHER_SCRIPTS = (
    "DejaVu Sans",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Hiragino Sans",
    "Microsoft YaHei",
    "Arial Unicode MS",
)

DRAWING = threading.Lock()  # matplotlib shares its font objects between threads.


def draw_png(scene: Scene) -> bytes:
    with DRAWING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        image = _Drawing(scene).image()
    while True:
        encoded = io.BytesIO()
        image.quantize(256, Image.Quantize.MAXCOVERAGE).save(encoded, "png")
        if encoded.tell() <= MOST_BYTES:
            return encoded.getvalue()
        image = image.resize((image.width * 4 // 5, image.height * 4 // 5), Image.Resampling.LANCZOS)


class _Drawing:
    """At 72 dpi a point is a unit of the layout, so sizes and coordinates agree."""

    def __init__(self, scene: Scene) -> None:
        self._scene, layout = scene, scene.layout
        width = max(LEAST_WIDTH, layout.width)
        self._title = chop_cells(scene.name, int(width / 10.5))
        self._footer = chop_cells(self._citations(), int(width / 6.2))
        self._claim = textwrap.wrap(scene.claim, int(width / 6.7))
        if any(arrow.crosses for arrow in scene.arrows):
            self._footer.insert(0, "Between tokens: the leading head and its measured share; ? if only seen to look.")
        if any(arrow.link.validation for arrow in scene.arrows):
            self._footer.insert(0, "An edge tested more than once shows passes/tests.")
        top = 24 * len(self._title) + 66 + CLAIM_LINE * len(self._claim)
        bottom = layout.height + 16 + LINE * (len(scene.styles) + 1 + len(self._footer))
        self._size = width + 2 * MARGIN, top + bottom + 2 * MARGIN
        self._figure = Figure(figsize=(self._size[0] / 72, self._size[1] / 72))
        self._axes: Axes = self._figure.add_axes((0, 0, 1, 1))
        self._axes.set(xlim=(-MARGIN, width + MARGIN), ylim=(bottom + MARGIN, -top - MARGIN))
        self._axes.set_axis_off()
        self._fonts = ["DejaVu Sans Mono", *(name for name in OTHER_SCRIPTS if name in get_font_names())]
        self._draw_heading(-top)
        self._draw_graph()
        self._draw_legend(layout.height + 24)

    def image(self) -> Image.Image:
        self._figure.set_dpi(72 * min(2, (MOST_PIXELS / (self._size[0] * self._size[1])) ** 0.5))
        canvas: Any = FigureCanvasAgg(self._figure)
        pixels, size = canvas.print_to_buffer()
        return Image.frombytes("RGBA", size, pixels).convert("RGB")

    def _citations(self) -> str:
        ids = self._scene.manifest_ids
        return f"Manifests: {', '.join(ids[:6])}{f' and {len(ids) - 6} more' if len(ids) > 6 else ''}" if ids else ""

    def _text(self, x: float, y: float, text: str, size: float, colour: str = INK, **options: Any) -> None:
        self._axes.text(
            x, y, text, size=size, color=colour, family=self._fonts, va="center", parse_math=False, **options
        )

    def _line(self, path: Path, style: Style, width: float) -> None:
        dashes: Any = (0, [length / width for length in style.dashes]) if style.dashes else "solid"
        self._axes.add_patch(PathPatch(path, fill=False, color=style.colour, lw=width, ls=dashes, alpha=0.9))

    def _draw_heading(self, y: float) -> None:
        for number, line in enumerate(self._title):
            self._text(0, y + 10 + 24 * number, line, 17, weight="bold")
        y += 24 * len(self._title) + 12
        self._text(0, y, self._scene.verdict, 12)
        for number, line in enumerate(self._claim):
            self._text(0, y + 19 + CLAIM_LINE * number, line, 11, MUTED)

    def _draw_graph(self) -> None:
        scene, layout = self._scene, self._scene.layout
        for column, x in layout.columns.items():
            self._text(x + NODE_WIDTH / 2, -12, scene.headings[column], 12, ha="center", weight="bold")
        for arrow, points in zip(scene.arrows, layout.curves, strict=True):
            x, y = points[-1]
            shortened: list[Point] = [*points[:-1], (x - 8, y)]
            self._line(Path(shortened, [Path.MOVETO, *[Path.CURVE4] * (len(points) - 1)]), arrow.style, arrow.width)
            head = [(x + right, y + down) for right, down in arrow.tip]
            self._axes.add_patch(Polygon(head, color=arrow.style.colour, lw=0))
            if arrow.tag:
                start = points[0]
                box = {"boxstyle": "round,pad=0.2", "fc": "white", "ec": arrow.style.colour, "lw": 0.8}
                x, y = (start[0] + points[3][0]) / 2, (start[1] + points[3][1]) / 2
                self._text(x, y, arrow.tag, 9, ha="center", bbox=box)
        for node, (x, y) in zip(scene.nodes, layout.corners, strict=True):
            fill = "#fdf3df" if node.member.node.cluster_id else "#f2f5f9"
            frame = FancyBboxPatch(
                (x, y), NODE_WIDTH, NODE_HEIGHT, "round,pad=0,rounding_size=6", fc=fill, ec="#9aa5b1"
            )
            self._axes.add_patch(frame)
            self._text(x + 8, y + 11, node.title, 9.5, MUTED)
            for number, line in enumerate(node.lines):
                self._text(x + 8, y + 26 + 14 * number, line, 11)

    def _draw_legend(self, y: float) -> None:
        for style in self._scene.styles:
            self._line(Path([(0, y), (44, y)]), style, 2.5)
            self._text(54, y, style.legend, 11)
            y += LINE
        for number, line in enumerate([self._scene.width_legend, *self._footer]):
            self._text(0, y + LINE * number, line, 10, MUTED)
