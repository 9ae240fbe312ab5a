"""A comparison's pictures, as PNG. Scores are in per cent."""

import io
import textwrap
import warnings
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from nlnet.studies import spread
from nlnet.studies.groups import Comparison, Group

# Okabe and Ito's colours, which colour-blind readers tell apart, after a grey for the baseline.
_COLOURS = ("#566171", "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9")
_MARKERS = "osD^v"
_WIDTH, _HEIGHT, _DPI = 9, 4.2, 120


def candlesticks(comparison: Comparison, score_title: str) -> bytes:
    """Draws each config's range of scores, horizontally, so that long names fit."""
    groups = comparison.scored
    labels = [_label(group) for group in groups]
    row_height = 0.25 + 0.17 * max(label.count("\n") + 1 for label in labels)
    axes = _axes(0.9 + row_height * len(groups), xlabel=score_title)
    for row, group in enumerate(groups):
        scores, colour = 100 * np.array(group.scores), _style(comparison, group)["color"]
        worst, bottom, top, best = spread.candle(list(scores))
        axes.plot([worst, best], [row, row], color=colour)
        if len(scores) > 1:
            axes.barh(row, top - bottom, 0.5, bottom, color=colour, edgecolor=colour)
        axes.plot(scores, [row] * len(scores), "o", color="white", mec=colour, markersize=5)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(groups)), labels, parse_math=False)
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.grid(False, axis="y")
    return _png(axes)


def score_against_macs(comparison: Comparison, score_title: str) -> bytes:
    axes = _axes(_HEIGHT, xlabel="MACs for one image", ylabel=score_title)
    entries = {}
    for group in comparison.scored:
        scores = 100 * np.array(group.scores)
        mean = np.clip(scores.mean(), scores[0], scores[-1])  # Rounding may leave the range.
        reach = [[mean - scores[0]], [scores[-1] - mean]]
        style = _style(comparison, group, markersize=8, capsize=4, linestyle="")
        bar = axes.errorbar(group.run.metadata.macs, mean, reach, **style)
        entries[bar.lines[0]] = _label(group)
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.margins(0.1)
    return _png(axes, entries)


def curves(comparison: Comparison, score_title: str) -> bytes:
    """Draws the mean of the finished runs, or dashed of the others if none has finished."""
    axes = _axes(_HEIGHT, xlabel="Epoch", ylabel=score_title)
    entries = {}
    for group in comparison.groups:
        if shown := [result.curve for result in group.finished or group.results if result.curve]:
            epochs, mean, error = spread.band(shown)
            style = _style(comparison, group, markersize=4, markevery=len(epochs) // 25 + 1)
            (line,) = axes.plot(epochs, 100 * mean, "-" if group.finished else "--", **style)
            low, high = 100 * (mean - error), 100 * (mean + error)
            axes.fill_between(epochs, low, high, color=style["color"], alpha=0.18, linewidth=0)
            entries[line] = _label(group) + ("" if group.finished else " (unfinished)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _png(axes, entries)


def _label(group: Group) -> str:
    return textwrap.fill(group.name.encode(errors="replace").decode(), 32, max_lines=6)


def _style(comparison: Comparison, group: Group, **more: Any) -> dict[str, Any]:
    """Returns the group's colour and marker, which are the same in every picture."""
    index = comparison.groups.index(group)
    colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
    return {"color": colour, "marker": marker, **more}


def _axes(height: float, **titles: str) -> Axes:
    axes = Figure((_WIDTH, height), layout="constrained").subplots()
    axes.set(axisbelow=True, **titles)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e4e8ee")
    return axes


def _png(axes: Axes, legend: dict[Any, str] | None = None) -> bytes:
    figure: Any = axes.figure
    if legend:
        lines = sum(label.count("\n") + 1.5 for label in legend.values())
        figure.set_figheight(max(_HEIGHT, 0.16 * lines + 0.3))
        box = figure.legend(legend, legend.values(), loc="outside right upper", frameon=False)
        for text in box.get_texts():
            text.set_parse_math(False)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png", dpi=_DPI)
    return file.getvalue()
