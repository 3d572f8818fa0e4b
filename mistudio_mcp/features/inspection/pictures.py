"""The lens and the attention as PNGs: one grid, with a column for each token."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from mistudio_mcp.drawing import INK, drawing_any_text, visible
from mistudio_mcp.schema import Array

CELL_CHARACTERS = 9


def _short(token: str) -> str:
    text = visible(token)
    return text if len(text) <= CELL_CHARACTERS else f"{text[: CELL_CHARACTERS - 1]}\u2026"


def draw_grid(
    title: str, shares: Array, rows: Sequence[str], columns: dict[int, str], words: Sequence[Sequence[str]] = ()
) -> bytes:
    """`shares` is [rows, columns], from 0 to 1. `columns` has the tokens by position, and `words` one for each cell."""
    width = 0.72 if words else 0.24
    with drawing_any_text():
        figure = Figure(figsize=(max(6, 2.2 + width * len(columns)), 1.8 + 0.25 * len(rows)), layout="constrained")
        axes = figure.add_subplot()
        figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto"), pad=0.01, fraction=0.03)
        labels = [f"{position} {_short(token)}" for position, token in columns.items()]
        axes.set_xticks(range(len(columns)), labels, size=8, rotation=50, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(rows)), rows, size=8)
        figure.suptitle(title, size=10)
        for row, column in np.ndindex(shares.shape) if words else ():
            colour, text = "white" if shares[row, column] > 0.55 else INK, _short(words[row][column])
            axes.text(column, row, text, size=8, ha="center", va="center", color=colour, in_layout=False)
        figure.savefig(encoded := io.BytesIO(), format="png", dpi=100)
    return encoded.getvalue()
