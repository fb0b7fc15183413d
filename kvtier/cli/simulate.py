"""`kvtier simulate`: compares eviction policies by replaying a trace on one tier."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from kvtier.cli.common.options import PathOption, echo_result, json_option
from kvtier.cli.common.replay import TRACE_HELP, progress, takes_trace
from kvtier.tools.reports.page import Page
from kvtier.tools.reports.plots import Panel, Series, require_plots, svg
from kvtier.tools.sim import compare
from kvtier.tools.sim.compare import DEFAULT_SHARES, POLICIES, PolicyRun
from kvtier.tools.traces.trace import Trace

_MAX_BLOCKS = 1 << 40


@click.command(epilog=TRACE_HELP)
@takes_trace
@click.option(
    "--policy",
    "policies",
    multiple=True,
    type=click.Choice(POLICIES, case_sensitive=False),
    help="Repeat it to compare some.  [default: all]",
)
@click.option(
    "--capacity-blocks",
    "capacities",
    multiple=True,
    type=click.IntRange(1, _MAX_BLOCKS),
    help="Likewise.  [default: 1, 2, 5, 10 and 25% of the trace's unique blocks]",
)
@click.option("--batch", default=1, type=click.IntRange(1), help="So many requests run together.  [default: 1]")
@click.option("--report", type=PathOption(dir_okay=False, writable=True), help="Write plots as HTML.")
@json_option
def simulate(
    trace: Trace, policies: tuple[str, ...], capacities: tuple[int, ...], batch: int, report: Path | None, as_json: bool
) -> None:
    """Replay a trace on one tier, with the cache's own eviction code, and give the hit rates."""
    if report is not None:
        require_plots()
        if not report.parent.is_dir():
            raise click.BadParameter(f"There is no directory {report.parent}.", param_hint="--report")
    sizes = sorted(set(capacities) or {max(int(share * trace.unique_blocks), 1) for share in DEFAULT_SHARES})
    names = [name for name in POLICIES if name in policies or not policies]
    with progress(len(trace) * len(sizes) * len(names), "Simulating") as advance:
        runs = [compare.simulate(trace, name, size, advance, batch) for name in names for size in sizes]
    echo_result(as_json, _result(trace, runs, batch), _describe(trace, runs))
    if report is not None:
        try:
            report.write_text(_page(trace, runs), encoding="utf-8", errors="replace")
        except OSError as error:
            raise click.FileError(str(report), error.strerror) from None


def _result(trace: Trace, runs: list[PolicyRun], batch: int) -> dict[str, Any]:
    """Return the JSON result. If there is only one run, its figures are repeated at the top level."""
    alone = {name: value for name, value in asdict(runs[0]).items() if name != "arc_split"}
    return {
        "simulated": True,
        "trace": trace.name,
        "requests": len(trace),
        "block_tokens": trace.block_tokens,
        "input_tokens": int(trace.input_tokens.sum()),
        "unique_blocks": trace.unique_blocks,
        "batch": batch,
        "unlimited_token_hit_rate": trace.token_share(trace.reusable()),
        **(alone if len(runs) == 1 else {}),
        "gap_closed": compare.gaps_closed(runs),
        "runs": list(map(asdict, runs)),
    }


def _summary(trace: Trace) -> str:
    return (
        f"{trace.name}: {len(trace):,} requests, {trace.unique_blocks:,} unique blocks of {trace.block_tokens} tokens. "
        f"With no limit, {trace.token_share(trace.reusable()):.1%} of input tokens would hit."
    )


def _table(runs: list[PolicyRun]) -> list[list[str]]:
    closed = compare.gaps_closed(runs)
    sizes = dict.fromkeys(run.capacity_blocks for run in runs)
    rows = [["Blocks", *(f"{size:,}" for size in sizes), *(["Gap closed"] if closed else [])]]
    for name in dict.fromkeys(run.policy for run in runs):
        rows.append([name, *(f"{run.token_hit_rate:.1%}" for run in runs if run.policy == name)])
        if closed:
            rows[-1].append(f"{closed[name]:.0%}" if name in closed else "")
    return rows


def _describe(trace: Trace, runs: list[PolicyRun]) -> str:
    rows = _table(runs)
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
    return "\n".join([_summary(trace), "", "Simulated token hit rate:", *lines])


def _page(trace: Trace, runs: list[PolicyRun]) -> str:
    page = Page("Eviction policies, simulated")
    page.paragraph(_summary(trace))
    columns, *rows = _table(runs)
    page.table(columns, rows)
    curves = []
    for name in dict.fromkeys(run.policy for run in runs):
        own = [run for run in runs if run.policy == name]
        curves.append(Series(name, [run.capacity_blocks for run in own], [100 * run.token_hit_rate for run in own]))
    rates = Panel("Token hit rate", "Capacity in blocks", "%", curves, log_x=True)
    page.figure(svg([rates]), "The gap is that between LRU and the optimum, which knows the future.")
    for run in (run for run in runs if run.arc_split):
        minutes = [split.at_s / 60 for split in run.arc_split]
        parts = {"Used once (T1)": "t1", "Used again (T2)": "t2", "T1's target": "t1_target"}
        series = [Series(label, minutes, [getattr(s, name) for s in run.arc_split]) for label, name in parts.items()]
        title = f"ARC's split of {run.capacity_blocks:,} blocks"
        caption = f"{title}. Evicted keys that come back move the target."
        page.figure(svg([Panel(title, "Minutes", "Blocks", series)]), caption)
    return page.html()
