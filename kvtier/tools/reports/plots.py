"""Draws line plots as SVG from plain data. No display is needed, and matplotlib's global state is left alone."""

import importlib.util
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvtier.errors import KVTierError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# The colours stay distinct under common colour blindness, and the markers do in greyscale.
_STYLES = (("#0072b2", "o"), ("#d55e00", "s"), ("#009e73", "^"), ("#cc79a7", "D"), ("#e69f00", "v"))
_MAX_LARGE_MARKERS = 24


@dataclass(frozen=True, slots=True)
class Series:
    """One labelled line of a plot."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    spans: Sequence[tuple[float, float]] = ()
    """The low and the high end of each point's interval."""


@dataclass(frozen=True, slots=True)
class Panel:
    """One plot: its axes and its lines."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    marks: dict[str, float] = field(default_factory=dict)
    """Horizontal reference lines, such as a limit, by their labels."""
    x_names: Sequence[str] = ()
    """Names for x = 0, 1, ..., in place of numbers."""
    log_y: bool = False
    log_x: bool = False


def svg(panels: Sequence[Panel]) -> bytes:
    """Draw the panels side by side. matplotlib is imported only here, since it is optional."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"font.size": 9, "text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": ""}):
        figure = Figure(figsize=(10, 3.1))
        figure.subplots_adjust(left=0.075, right=0.98, bottom=0.15, top=0.84, wspace=0.3)
        for number, panel in enumerate(panels, 1):
            _draw(figure.add_subplot(1, len(panels), number), panel)
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()


def _draw(axes: "Axes", panel: Panel) -> None:
    for number, series in enumerate(panel.series):
        colour, marker = _STYLES[number % len(_STYLES)]
        size = 5 if len(series.x) <= _MAX_LARGE_MARKERS else 2
        axes.plot(series.x, series.y, color=colour, marker=marker, markersize=size, linewidth=1.2, label=series.label)
        if series.spans:
            axes.vlines(series.x, *zip(*series.spans, strict=True), color=colour, linewidth=4, alpha=0.35)
    for label, level in panel.marks.items():
        axes.axhline(level, color="#57606a", linestyle="--", linewidth=1, label=label)
    if panel.x_names:
        axes.set_xticks(range(len(panel.x_names)), panel.x_names)
        axes.set_xlim(-0.4, len(panel.x_names) - 0.6)
    if panel.log_x and any(x > 0 for series in panel.series for x in series.x):
        axes.set_xscale("log", nonpositive="mask")
        _label_log(axes.xaxis, 100)
    if panel.log_y and any(series.y for series in panel.series):
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.set_ylim(low / 2, high * 2)
        _label_log(axes.yaxis, 1200)
    else:
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, 0), max(high, 0) + (max(high, 0) - min(low, 0)) * 0.08)
    axes.set_title(panel.title, loc="left", pad=20)
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    axes.grid(axis="y", color="#e8eaed")
    axes.spines[["top", "right"]].set_visible(False)
    if entries := len(panel.series) + len(panel.marks):
        spacing = {"borderaxespad": 0, "columnspacing": 1, "handlelength": 1.4, "handletextpad": 0.4}
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=entries, frameon=False, **spacing)


def _label_log(axis: "Axis", max_ratio: float) -> None:
    """Label a log axis in plain text.

    matplotlib's own labels use math text, which `svg` turns off so that a `$` in a label is shown as it is.
    """
    from matplotlib.ticker import LogLocator, NullLocator

    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < max_ratio else (1,)))
    axis.set_major_formatter(_short)
    axis.set_minor_locator(NullLocator())


def _short(value: float, _position: float) -> str:
    scale, suffix = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e3 else (1, "")
    return f"{value / scale:g}{suffix}"


def require_plots() -> None:
    """Raise if matplotlib is missing. Call this before the long work whose result is to be drawn."""
    if importlib.util.find_spec("matplotlib") is None:
        raise KVTierError("Plots need matplotlib. Install kvtier with its extra: kvtier[plots].")
