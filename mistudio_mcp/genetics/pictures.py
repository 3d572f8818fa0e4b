"""The screen by role, the epistasis matrix and the two curves as PNGs."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from mistudio_mcp.drawing import BLUE, DRAWING, MUTED, RED
from mistudio_mcp.genetics.results import AllelicSeries, Dip, Epistasis, Finding, Interval, KnockoutOrder, Screened

LABELLED_CELLS = 12
LABEL_CHARACTERS = 30


def draw(finding: Finding, metric: str) -> bytes | None:
    with DRAWING:
        if isinstance(finding, Epistasis) and finding.matrix:
            figure = _heat_map(finding, metric)
        elif isinstance(finding, KnockoutOrder) and finding.curve:
            points = [(step.component, step.degradation, step.interval) for step in finding.curve]
            figure = _curve(points, finding.violations, "Knocked out, cumulatively", metric)
        elif isinstance(finding, AllelicSeries) and finding.series:
            points = [(allele.ablation, allele.degradation, allele.interval) for allele in finding.series]
            figure = _curve(points, finding.violations, "Ablation, by expected severity", metric)
        else:
            return None
        title = {Epistasis: "Epistasis", KnockoutOrder: "Knockout order", AllelicSeries: "Allelic series"}
        figure.suptitle(f"{title[type(finding)]} ({finding.code}): {finding.status.replace('_', ' ')}", weight="bold")
        figure.savefig(encoded := io.BytesIO(), format="png", dpi=100)
        return encoded.getvalue()


def draw_roles(components: Sequence[Screened], metric: str) -> bytes:
    roles, table = list(components[0].by_role or {}), np.array([list((c.by_role or {}).values()) for c in components])
    limit = max(1e-6, np.abs(table).max())
    with DRAWING:
        figure = Figure(figsize=(4 + 0.6 * len(roles), 2 + 0.2 * len(table)), layout="constrained")
        axes = figure.add_subplot()
        image = axes.imshow(table, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto")
        figure.colorbar(image, label=f"Estimated drop of {metric}")
        axes.set_xticks(range(len(roles)), roles, rotation=45, ha="right")
        axes.set_yticks(range(len(table)), _labels([component.component for component in components]), size=8)
        axes.set_title("Where each component acts", weight="bold")
        figure.savefig(encoded := io.BytesIO(), format="png", dpi=100)
    return encoded.getvalue()


def _labels(names: Sequence[str]) -> list[str]:
    plain = (name.replace("feature:sae_", "").replace("$", "") for name in names)
    return [name if len(name) <= LABEL_CHARACTERS else f"{name[: LABEL_CHARACTERS - 1]}\u2026" for name in plain]


def _heat_map(finding: Epistasis, metric: str) -> Figure:
    matrix, labels = np.array(finding.matrix), _labels(finding.components)
    k, limit = len(matrix), max(1e-6, np.abs(matrix).max())
    figure = Figure(figsize=(side := min(13, 6 + k / 6), side - 0.6), layout="constrained")
    axes = figure.add_subplot()
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit)
    figure.colorbar(image, shrink=0.8, label=f"Drop of {metric}: synergy above 0, buffering below")
    axes.set_xticks(range(k), labels, rotation=90, size=8)
    axes.set_yticks(range(k), labels, size=8)
    axes.set_title("Outlined: single effects. Starred: pairs that count.", size=9, color=MUTED)
    counted = {ends for pair in finding.pairs if pair.counts for ends in ((pair.a, pair.b), (pair.b, pair.a))}
    for (i, j), value in np.ndenumerate(matrix):
        text = (f"{value:.2f}" if k <= LABELLED_CELLS else "") + "*" * (
            (finding.components[i], finding.components[j]) in counted
        )
        if text:
            axes.text(
                j, i, text, ha="center", va="center", size=8, color="white" if abs(value) > 0.6 * limit else "black"
            )
    for i in range(k):
        axes.plot(i + np.array([-1, 1, 1, -1, -1]) / 2, i + np.array([-1, -1, 1, 1, -1]) / 2, color="black", lw=1)
    return figure


def _curve(points: Sequence[tuple[str, float, Interval]], dips: Sequence[Dip], label: str, metric: str) -> Figure:
    names, values, intervals = zip(*points, strict=True)
    figure = Figure(figsize=(min(13, 6 + len(points) / 8), 4.5), layout="constrained")
    axes, steps = figure.add_subplot(), range(len(points))
    axes.axhline(0, color=MUTED, lw=0.8)
    axes.errorbar(steps, values, np.abs(np.array(intervals).T - values), color=BLUE, marker="o", capsize=3)
    if fallen := [step for step in steps if any(dip.at == names[step] for dip in dips)]:
        axes.scatter(fallen, [values[step] for step in fallen], 90, RED, zorder=3, label="Falls beyond noise")
        axes.legend(frameon=False)
    axes.set_xticks(steps, _labels(names), rotation=45, ha="right", size=9)
    axes.set(xlabel=label, ylabel=f"Drop of {metric}, with 95% interval")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
