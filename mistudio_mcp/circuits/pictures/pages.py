"""A circuit as an offline HTML page, and as a Markdown write-up."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mistudio_mcp.circuits.pictures import layout
from mistudio_mcp.circuits.pictures.scene import Scene
from mistudio_mcp.circuits.pictures.text import figure, quoted
from mistudio_mcp.drawing import visible

PLOT_MARGIN, PLOT_WIDTH = 20, 320

# What could start markup, mathematics or a link. An underscore inside a word cannot.
_MARKDOWN = re.compile(r"[\\`*\[\]<>&$|#~]|(?<![^\W_])_|_(?![^\W_])|^[-+=:]|(?<=\d)[.)](?= |$)|:(?=//)", re.MULTILINE)


def as_markdown_text(value: object) -> str:
    return _MARKDOWN.sub(lambda match: f"\\{match[0]}", visible(str(value)))


def _path(points: Sequence[layout.Point]) -> str:
    start, *rest = (f"{x:.1f},{y:.1f}" for x, y in points)
    return f"M{start} C{' '.join(rest)}"


def _null_plot(test: dict[str, Any]) -> dict[str, Any]:
    """Horizontal positions for an effect among its null effects."""
    effect, threshold = test.get("gated_effect") or test["effect_size"], test["null_threshold"]
    low, high = min(effect, -threshold, *test["null_effects"]), max(effect, threshold, *test["null_effects"])

    def x(value: float) -> float:
        return round(PLOT_MARGIN + PLOT_WIDTH * float((value - low) / max(high - low, 1e-9)), 1)

    return {
        "size": effect,
        "effect": x(effect),
        "zero": x(0),
        "band": (x(-threshold), x(threshold)),
        "nulls": list(map(x, test["null_effects"])),
    }


def _render(template: str, scene: Scene, **options: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, **options
    )
    environment.filters.update(figure=figure, quoted=quoted, visible=visible, path=_path, null_plot=_null_plot)
    return environment.get_template(template).render(scene=scene).encode()


def write_html(scene: Scene) -> bytes:
    return _render("circuit.html", scene, autoescape=True)


def write_markdown(scene: Scene) -> bytes:
    return _render("circuit.md", scene, finalize=as_markdown_text)
