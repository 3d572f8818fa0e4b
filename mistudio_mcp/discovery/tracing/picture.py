"""The faithfulness curve as a PNG."""

import io

import numpy as np
from matplotlib.figure import Figure

from mistudio_mcp.discovery.tracing.schemas import TraceReport
from mistudio_mcp.drawing import BLUE, DRAWING, INK, MUTED, RED


def draw_curve(report: TraceReport, tolerance: float) -> bytes:
    sizes, values, errors = np.array([(point.size, point.faithfulness, point.error) for point in report.curve]).T
    lows, highs = np.array([point.interval or (point.faithfulness,) * 2 for point in report.curve]).T
    counted = "edges" if report.basis == "components" else report.basis
    with DRAWING:
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.add_subplot()
        axes.axhspan(1 - tolerance, 1 + tolerance, color=MUTED, alpha=0.12, lw=0, label="Tolerance")
        axes.fill_between(sizes, lows, highs, color=BLUE, alpha=0.2, lw=0)
        axes.plot(sizes, values, color=BLUE, marker="o", ms=4, label="Faithfulness, with 95% interval")
        axes.plot(sizes, errors, color=RED, ls="--", label="Error (root mean square)")
        chosen = f"Chosen: {report.size} {counted}, {report.faithfulness:.2f}"
        axes.plot(report.size, report.faithfulness, "o", ms=10, mfc="none", color=INK, label=chosen)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        sample = "fitting examples (in-sample)" if report.in_sample else "held-out examples"
        axes.set(xlabel=counted.capitalize(), ylabel="Share of the behaviour", title=f"On {report.n_scored} {sample}")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(frameon=False, fontsize=9, loc="outside lower center", ncols=2)
        figure.savefig(encoded := io.BytesIO(), format="png", dpi=110)
    return encoded.getvalue()
