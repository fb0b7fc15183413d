"""Renders a gate run as text for the terminal, and as one HTML page."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean, median

from kvtier.settings.units import MIB
from kvtier.tools.gate import intervals
from kvtier.tools.gate.config import MIXES, Mix, flag_of
from kvtier.tools.gate.results import DriveSamples, GateCheck, GateRun, Round, SoakState, cached_share, format_value
from kvtier.tools.gate.verdict import METRICS, change
from kvtier.tools.reports import plots
from kvtier.tools.reports.page import Badge, Page, Tone
from kvtier.tools.reports.plots import Panel, Series

_TONES: dict[str, Tone] = {"pass": "good", "fail": "bad", "inconclusive": "doubtful"}
_AXES = {"TTFT": ("median TTFT, ms", 1e3), "throughput": ("output tokens/s", 1.0)}


def describe(run: GateRun) -> str:
    """Return the text that `kvtier gate` prints."""
    lines = []
    for name, gate in run.gates.items():
        lines.append(f"{name}  {gate.status:12}  {gate.title}")
        for check in gate.checks:
            facts = "; ".join(filter(None, (_measured(check), _limit(check), check.detail)))
            lines.append(f"    {check.status:12}    {check.name}: {facts}")
        lines += [f"{'':20}{note}" for note in gate.notes]
    return "\n".join([*lines, *(f"Note: {note}" for note in run.notes), "", f"{run.verdict.upper()}: {run.summary}"])


def render(run: GateRun) -> str:
    """Return the HTML report."""
    page = Page("kvtier gate")
    page.paragraph(_badge(run.verdict), run.summary)
    page.table(["Side", "URL", "Model"], [(name, side.url, side.model) for name, side in run.sides.items()])
    page.paragraph(f"Started {run.started}. Intervals, in brackets, have {run.limits.confidence * 100:g}% confidence.")
    for note in run.notes:
        page.paragraph(note)
    for name, gate in run.gates.items():
        page.heading(f"{name}. {gate.title}", _badge(gate.status))
        rows = [
            (check.name, _badge(check.status), _measured(check), _limit(check), check.detail) for check in gate.checks
        ]
        page.table(["Check", "Status", "Found", "Wanted", ""], rows)
        for note in gate.notes:
            page.paragraph(note)
        if name == "G1" and run.drive:
            _drive(page, run, run.drive)
        elif name == ("G3" if run.candidate else "G2") and any(side.rounds for side in run.sides.values()):
            _load(page, run)
        elif name == "G4" and run.soak and run.soak.windows:
            _soak(page, run.soak)
    page.heading("Workload")
    settings = [*run.workload, ("seed", run.seed)]
    page.table(["Option", "Value"], [(flag_of(name), str(value).strip("(,)")) for name, value in settings])
    return page.html()


def _badge(status: str) -> Badge:
    return Badge(status, _TONES.get(status, "muted"))


def _drive(page: Page, run: GateRun, drive: DriveSamples) -> None:
    panels = []
    for title, name, unit, scale in (
        ("Read bandwidth", "read_bandwidth_bytes_per_s", "MiB/s", 1 / MIB),
        ("Write bandwidth", "write_bandwidth_bytes_per_s", "MiB/s", 1 / MIB),
        ("Read latency", "read_latency_s", "median, us", 1e6),
    ):
        if samples := [sample * scale for sample in getattr(drive, name)]:
            marks = {"stated": stated * scale} if (stated := getattr(run.limits, name)) else {}
            series = Series("measured", range(1, len(samples) + 1), samples)
            panels.append(Panel(title, "sample", unit, [series], marks))
    page.figure(plots.svg(panels), f"{drive.path}, by direct I/O through {drive.io}.")


def _load(page: Page, run: GateRun) -> None:
    for label, metric in METRICS.items():
        panels = [_mix_panel(run, mix, metric, *_AXES[label]) for mix in MIXES]
        caption = f"Each mix's {label}: the geometric mean of its rounds, and its interval up to three times that."
        page.figure(plots.svg(panels), caption)
    columns = ["Mix", "Side", "Prompt tokens", "TTFT p50", "TTFT p95", "Tokens/s", "Cached", "Failed"]
    page.table(columns, _cells(run))
    rows = []
    for clients in run.workload.concurrency:
        changes = [change(run, "long", clients, metric) for metric in METRICS.values()]
        if all(changes):
            rows.append(
                [f"long x{clients}", *(f"{c.value:+.1%} ({c.low:+.1%} to {c.high:+.1%})" for c in changes if c)]
            )
    page.table(["Not judged", *(f"Change in {label}" for label in METRICS)], rows)


def _mix_panel(run: GateRun, mix: Mix, metric: str, y_label: str, scale: float) -> Panel:
    series = []
    for name, side in run.sides.items():
        cells = [[getattr(result, metric) * scale for result in side.cell(mix, n)] for n in run.workload.concurrency]
        means = {at: mean for at, cell in enumerate(cells) if (mean := intervals.mean(cell, run.limits.confidence))}
        # The interval of two or three rounds can be so wide that it would flatten everything else.
        spans = [(mean.low, min(mean.high, 3 * mean.value)) for mean in means.values()]
        series.append(Series(name, list(means), [mean.value for mean in means.values()], spans))
    return Panel(mix, "concurrency", y_label, series, x_names=[str(n) for n in run.workload.concurrency])


def _cells(run: GateRun) -> Iterator[list[str]]:
    for mix in MIXES:
        for clients in run.workload.concurrency:
            for name, side in run.sides.items():
                if rounds := side.cell(mix, clients):
                    yield [f"{mix} x{clients}", name, *_numbers(rounds)]


def _numbers(rounds: list[Round]) -> list[str]:
    requests, failed = sum(result.requests for result in rounds), sum(result.failed for result in rounds)
    tokens = sum(result.prompt_tokens for result in rounds)
    cached = "not reported" if (share := cached_share(rounds)) is None else f"{share:.0%}"
    if tokens and (tiers := sum((Counter(result.cached_by_tier) for result in rounds), Counter[str]())):
        cached += f" ({', '.join(f'{tier} {count / tokens:.0%}' for tier, count in tiers.items())})"
    return [
        f"{tokens / max(requests - failed, 1):.0f}" if tokens else "not reported",
        format_value(median(result.ttft_p50_s for result in rounds), "s"),
        format_value(median(result.ttft_p95_s for result in rounds), "s"),
        f"{fmean(result.output_tokens_per_s for result in rounds):.1f}",
        cached,
        f"{failed} of {requests}",
    ]


def _soak(page: Page, soak: SoakState) -> None:
    unit, unit_s = ("hours", 3600) if soak.elapsed_s > 7200 else ("minutes", 60)
    times = [(number + 0.5) * soak.window_s / unit_s for number in range(len(soak.windows))]
    latencies = []
    for mix in MIXES:
        points = {at: s * 1e3 for at, result in zip(times, soak.windows, strict=True) if (s := result.ttft_s(mix))}
        latencies.append(Series(mix, list(points), list(points.values())))
    requests, *faults = (
        Series(name, times, [getattr(window, name) for window in soak.windows])
        for name in ("requests", "failed", "wrong")
    )
    panels = [
        Panel("Time to first token", unit, "geometric mean, ms", latencies, log_y=True),
        Panel("Load", unit, "in a window", [requests]),
        Panel("Faults", unit, "in a window", faults),
    ]
    page.figure(
        plots.svg(panels), f"At concurrency {soak.concurrency}, in windows of {format_value(soak.window_s, 's')}."
    )
    rows = [
        (
            format_value(result.at_s, "s"),
            result.expected,
            result.got,
            "" if result.logprob_gap is None else f"{result.logprob_gap:.2g}",
        )
        for result in soak.wrong_examples
    ]
    page.table(["Wrong at", "By recompute", "On reuse", "Logprob gap"], rows)


def _measured(check: GateCheck) -> str:
    if check.value is None:
        return ""
    if check.low is None or check.high is None:
        return format_value(check.value, check.unit)
    return "{} ({} to {})".format(*(format_value(value, check.unit) for value in (check.value, check.low, check.high)))


def _limit(check: GateCheck) -> str:
    if check.at_least is not None:
        return f"at least {format_value(check.at_least, check.unit)}"
    return "" if check.at_most is None else f"at most {format_value(check.at_most, check.unit)}"
