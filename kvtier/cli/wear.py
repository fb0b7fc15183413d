"""`kvtier wear`: simulates how fast a trace wears a drive, for each placement strategy."""

from dataclasses import asdict
from itertools import groupby
from typing import Any, get_args

import click

from kvtier.cli.common.model import takes_model
from kvtier.cli.common.options import Quantity, echo_result, json_option
from kvtier.cli.common.replay import PACKING, TRACE_HELP, chunk_option, in_cache_chunks, progress, takes_trace
from kvtier.eviction import POLICIES
from kvtier.placement import STRATEGIES
from kvtier.settings.units import MIB, YEAR_S, format_duration, format_size, parse_size
from kvtier.tools.sim.log import DEFAULT_PLACEMENT
from kvtier.tools.sizing.blocks import PACKING_RATIO, ReplicaLayout, describe_packing, packing_json
from kvtier.tools.sizing.model import ModelSize
from kvtier.tools.traces.trace import Trace
from kvtier.tools.wear.drive import SimDrive
from kvtier.tools.wear.study import StoreKind, WearStudy, cases
from kvtier.tools.wear.workload import truncated

_ROW = "{:7} {:9} {:>5} {:>6} {:>5} {:>10} {:>5} {:>11}  {}"
_COLUMNS = "store", "placement", "host", "device", "total", "NAND/token", "hit %", "life", "stalls by worker"
_SIZE = Quantity("size", parse_size, lambda size: size >= MIB, "no less than 1 MiB")


def _percent(minimum: int) -> Quantity:
    """Return the type of an option that is typed as a percentage, and passed on as a share."""
    return Quantity("percent", _parse_percent, lambda share: minimum / 100 <= share <= 1, f"from {minimum} to 100")


def _parse_percent(text: str) -> float:
    return float(str(text).removesuffix("%")) / 100


@click.command(epilog=TRACE_HELP)
@takes_trace
@takes_model
@chunk_option
@click.option(
    "--packing",
    type=PACKING,
    default=PACKING_RATIO,
    show_default=True,
    help="How many times packing shrinks bfloat16 KV. 1 or off for none.",
)
@click.option("--policy", type=click.Choice(list(POLICIES), case_sensitive=False), default="arc", show_default=True)
@click.option(
    "--drive",
    "capacity_bytes",
    type=_SIZE,
    help="Such as 3.84TB.  [default: for a store of a tenth of the trace's distinct blocks]",
)
@click.option(
    "--unit",
    "unit_bytes",
    type=_SIZE,
    help="The drive's reclaim unit.  [default: 6GiB, or 1/128 of a smaller drive]",
)
@click.option("--handles", type=click.IntRange(2, 256), default=8, show_default=True, help="The drive's, for FDP.")
@click.option(
    "--spare", "over_provisioning", type=_percent(1), default=7, show_default=True, help="Over-provisioning, in %."
)
@click.option("--fill", type=_percent(10), default=90, show_default=True, help="The store's % of the drive.")
@click.option(
    "--cycles", type=click.IntRange(1, 10**7), default=3000, show_default=True, help="Erases that flash lasts."
)
@click.option("--store", "stores", type=click.Choice(get_args(StoreKind)), multiple=True, help="Only these rows.")
@click.option("--placement", "placements", type=click.Choice(list(STRATEGIES)), multiple=True, help="Only these rows.")
@click.option("--workers", type=click.IntRange(1, 64), multiple=True, help="Replicas on the store.  [default: 1 and 4]")
@click.option("--decode/--no-decode", default=None, help="Whether decode blocks are put.  [default: each in turn]")
@json_option
def wear(trace: Trace, model: ModelSize, chunk_tokens: int | None, policy: str, as_json: bool, **options: Any) -> None:
    """Simulate how TRACE wears a drive, once it has been written over three times.

    It compares kvtier's log with FDP (fdp) and without (no-fdp), and a store that writes each block over an evicted
    one (slots). --store, --placement and --workers may each be given more than once.
    """
    selected = cases(*(options.pop(name) for name in ("stores", "placements", "workers", "decode")))
    trace = in_cache_chunks(trace, model, chunk_tokens)
    requests, sized_to_trace = len(trace), options["capacity_bytes"] is None
    if sized_to_trace and click.get_current_context().params["requests"] is None:
        trace = truncated(trace)
    layout = ReplicaLayout(model, trace.block_tokens)
    stored = layout.packed(options.pop("packing"))
    drive = SimDrive.sized(trace, stored, **options)
    study = WearStudy(trace, layout, stored, POLICIES[policy], drive, selected)
    with progress(len(study), "Replaying") as advance:
        rows = study.run(advance)
    share = drive.store_bytes / study.distinct_bytes
    notes = [*trace.notes(), *model.notes]
    if sized_to_trace:
        notes.append("This drive is sized to the trace. For the life of yours, give --drive and --unit.")
    if share > 1:
        notes.append("The store holds more than the whole trace, so a longer one may hit more, and write less.")
    report = {
        "simulated": True,
        "trace": trace.name,
        "requests": len(trace),
        "requests_left_out": requests - len(trace),
        "model": model.as_json(),
        "policy": policy,
        "block_bytes": layout.largest_block_bytes,
        "stored_block_bytes": stored.largest_block_bytes,
        "packing": packing_json(layout, stored),
        "drive": asdict(drive),
        "store_share_of_blocks": share,
        "warm_up_requests": study.load.warm_up,
        "measured_requests": len(study.load) - study.load.warm_up,
        "notes": notes,
        "runs": [case._asdict() | asdict(found) for case, found in rows.items()],
    }
    heading = _heading(report, drive, model, describe_packing(layout, stored))
    echo_result(as_json, report, "\n".join(heading + _table(report) + _ending(report)))


def _heading(report: dict[str, Any], drive: SimDrive, model: ModelSize, packing: str) -> list[str]:
    at_most = "up to " * bool(model.window_bytes or model.state_bytes)
    cut = f"Only its first {report['requests']:,} requests are used, to be quick. --requests or --drive takes more."
    return [
        f"Simulated wear of {report['trace']}, under {report['policy']}.",
        *[cut] * bool(report["requests_left_out"]),
        f"Model: {model}, so {at_most}{format_size(report['block_bytes'])} a block.",
        f"Packing: {packing}",
        f"Drive: {format_size(drive.capacity_bytes)}, in reclaim units of {format_size(drive.unit_bytes)} "
        f"({drive.unit_bytes / report['stored_block_bytes']:,.0f} blocks), with {drive.handles} handles, "
        f"{100 * drive.over_provisioning:g}% spare flash and {drive.cycles:,} erase cycles.",
        f"Store: {100 * drive.fill:g}% of it, or {report['store_share_of_blocks']:.0%} of the trace's distinct blocks.",
        f"Measured over {report['measured_requests']:,} requests, after {report['warm_up_requests']:,} to warm up.",
        "Host, device and total are write amplification. Life is the drive's, at the trace's pace.",
    ]


def _table(report: dict[str, Any]) -> list[str]:
    lines = []
    for (workers, decode), group in groupby(report["runs"], lambda row: (row["workers"], row["decode"])):
        rows = list(group)
        title = f"{workers} worker{'s' * (workers > 1)}, {'with' if decode else 'no'} decode blocks."
        lines += ["", f"{title} With unlimited rewriting, the hit rate is {rows[0]['reference_hit_rate']:.1%}."]
        lines.append(_ROW.format(*_COLUMNS))
        for row in rows:
            factors = (f"{row[f'{level}_amplification']:.2f}" for level in ("host", "device", "total"))
            nand, hits = format_size(round(row["nand_bytes_per_token"])), f"{100 * row['token_hit_rate']:.1f}"
            stalls = " ".join(map(str, row["stalls_by_worker"]))
            lines.append(_ROW.format(row["store"], row["placement"], *factors, nand, hits, _life(row), stalls))
    return lines


def _ending(report: dict[str, Any]) -> list[str]:
    usual = [row for row in report["runs"] if (row["store"], row["placement"]) == ("fdp", DEFAULT_PLACEMENT)]
    lines = list(report["notes"])
    worst = max(usual, key=lambda row: row["nand_bytes_per_token"], default=None)
    if worst and worst["life_years"]:
        lines.append(
            f"With FDP and the default placement, {DEFAULT_PLACEMENT}, total amplification is up to "
            f"{max(row['total_amplification'] for row in usual):.2f}, and the drive's life {_life(worst)}."
        )
    return ["", *lines] if lines else []


def _life(row: dict[str, Any]) -> str:
    return "-" if row["life_years"] is None else format_duration(row["life_years"] * YEAR_S)
