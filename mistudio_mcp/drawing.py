"""What all pictures share."""

import threading
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

INK, MUTED, BLUE, RED = "#1c2430", "#5d6773", "#0b4f8a", "#cc3d2e"
OTHER_SCRIPTS = (
    "DejaVu Sans",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Hiragino Sans",
    "Microsoft YaHei",
    "Arial Unicode MS",
)
DRAWING = threading.Lock()
"""matplotlib shares its font objects between threads."""


def visible(text: str) -> str:
    """On one line, with control characters spelled out."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Zl", "Zp") else c for c in text)


@contextmanager
def drawing_any_text() -> Iterator[None]:
    """For pictures of users' text, which is in any script and holds no formula."""
    from matplotlib import font_manager, rc_context

    with DRAWING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        fonts = ["DejaVu Sans Mono", *(name for name in OTHER_SCRIPTS if name in font_manager.get_font_names())]
        with rc_context({"font.family": fonts, "text.parse_math": False}):
            yield
