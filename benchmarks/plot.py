"""The throughput suite as one picture: a panel for each block size and kind of work, with a bar for each family."""

import io

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import DEFAULT, ENCRYPTED, FIO, LIBRARIES, RELEASE, ZERO_COPY
from benchmarks.plan import family
from benchmarks.targets import Runs, Spread, best, series

_WORKS = {"get GiB/s": "Cold get", "put GiB/s": "Durable put", "full put GiB/s": "Durable put, full store"}
_COLOURS = {DEFAULT: "#0072b2", ZERO_COPY: "#56b4e9", ENCRYPTED: "#56b4e9", RELEASE: "#009e73"}
_COLOURS |= dict.fromkeys(LIBRARIES, "#e69f00")
_REFERENCE_COLOUR, _INK = "#b8bec6", "#24292f"
_STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
_CAPTION = (
    "GiB/s: medians and ranges, with each peer's best settings. Only kvtier checksums payloads. Grey: no index, "
    "transfers only."
)


def draw(cases: dict[str, Runs], image_format: str = "svg") -> bytes:
    names = list(dict.fromkeys(family(name) for runs in cases.values() for name in runs))
    works = {
        metric: title
        for metric, title in _WORKS.items()
        if any(any(series(runs, name, metric)) for runs in cases.values() for name in runs if name != FIO)
    } or _WORKS
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 0.4 + len(cases) * (0.4 + 0.17 * len(names))), layout="constrained")
        grid = figure.subplots(len(cases), len(works), sharex=True, sharey=True, squeeze=False)
        longest = 0.0
        for row, (case, runs) in zip(grid, cases.items(), strict=True):
            for axes, (metric, title) in zip(row, works.items(), strict=True):
                axes.set_title(f"{title}, {case}", loc="left", fontsize=9, fontweight="bold")
                longest = max(longest, _bars(axes, runs, names, metric))
        grid[0][0].set(xlim=(0, 1.17 * longest or 1), ylim=(len(names) - 0.4, -0.6), xticks=[])
        grid[0][0].set_yticks(range(len(names)), names)
        figure.supxlabel(_CAPTION, fontsize=8.5)
        image = io.BytesIO()
        figure.savefig(image, format=image_format, metadata={"Date": None} if image_format == "svg" else None)
    return image.getvalue()


def _bars(axes: Axes, runs: Runs, names: list[str], metric: str) -> float:
    """Return how far the longest reaches."""
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(length=0)
    longest = 0.0
    for place, name in enumerate(names):
        variant = best(runs, [contender for contender in runs if family(contender) == name], metric)
        if (spread := Spread.of(series(runs, variant, metric))) is None:
            axes.text(0, place, " FAILED", va="center", color="#cf222e")
            continue
        axes.barh(place, spread.median, height=0.76, color=_COLOURS.get(name, _REFERENCE_COLOUR))
        axes.hlines(place, spread.low, spread.high, color=_INK, linewidth=0.8)
        label = f"{spread.median:.{1 if spread.median >= 1 else 2}f}"
        axes.annotate(label, (spread.high, place), (3, 0), textcoords="offset points", va="center", color=_INK)
        longest = max(longest, spread.high)
    return longest
