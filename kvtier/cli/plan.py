"""`kvtier plan`: whether tiering pays for a trace, and how large each tier should be."""

import json
import os
import time
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import click

from kvtier.cli.common.model import takes_model
from kvtier.cli.common.options import PathOption, Quantity, json_option
from kvtier.cli.common.replay import PACKING, TRACE_HELP, chunk_option, in_cache_chunks, progress, takes_trace
from kvtier.errors import KVTierError, explained
from kvtier.eviction import POLICIES
from kvtier.settings.kinds import MAX_CAPACITY_BYTES, MAX_DRIVES
from kvtier.settings.units import MIB, parse_rate, parse_seconds, parse_size
from kvtier.tools.plan.assumptions import OPTIONS, Assumptions
from kvtier.tools.plan.output import export, report, summary
from kvtier.tools.plan.planner import make_plan
from kvtier.tools.plan.search import MAX_REPLAYS, MAX_SHARED_REPLAYS
from kvtier.tools.reports.directory import output_directory
from kvtier.tools.reports.plots import require_plots
from kvtier.tools.sizing.model import ModelSize
from kvtier.tools.traces.trace import Trace

_NAMES = {"settings": "kvtier.toml", "result": "result.json", "report": "report.html"}
_ONE_DRIVE, _EACH_DRIVE = "/mnt/nvme/kv", "/mnt/nvme{}/kvtier/store"


def _share(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(
            f"{text!r} is not a number from 0 to 1. Sticky routing is 1, and an even spread is 0"
        ) from None


_TYPES: dict[str, Any] = {
    "count": Quantity("n", int, lambda number: 1 <= number <= 1 << 30, "from 1 to about a billion"),
    "drives": Quantity("n", int, lambda number: 1 <= number <= MAX_DRIVES, f"from 1 to {MAX_DRIVES}"),
    "spares": Quantity("n", int, lambda number: 0 <= number <= 16, "from 0 to 16"),
    "share": Quantity("share", _share, lambda share: 0 <= share <= 1, "from 0 to 1"),
    "number": Quantity("number", float, lambda number: 1e-9 <= number <= 1e12, "above 0, and at most 1e12"),
    "price": Quantity("number", float, lambda price: 0 <= price <= 1e12, "from 0 to 1e12"),
    "size": Quantity(
        "size",
        lambda text: 0 if text == "0" else parse_size(text),
        lambda size: size == 0 or MIB <= size <= MAX_CAPACITY_BYTES,
        "0, or from 1MiB to 256TiB",
    ),
    "rate": Quantity("rate", parse_rate, lambda rate: 0 < rate <= 1 << 60, "above 0, and at most 1024PiB/s"),
    "time": Quantity("time", parse_seconds, lambda seconds: seconds < 1, "under 1s. Write it like '2ms'"),
    "packing": PACKING,
    "host": click.Choice(["private", "pool"], case_sensitive=False),
    "policy": click.Choice(list(POLICIES), case_sensitive=False),
}


def _assumption_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add an option to the command for each field of `Assumptions`."""
    defaults = Assumptions()
    for name, option in reversed(OPTIONS.items()):
        default, kind = option.format(getattr(defaults, name)), _TYPES[option.kind]
        add = click.option(option.flag, name, type=kind, default=default, show_default=True, help=option.meaning)
        command = add(command)
    return command


@click.command(epilog=TRACE_HELP)
@takes_trace
@takes_model
@_assumption_options
@chunk_option
@click.option(
    "--ssd-path",
    "ssd_paths",
    type=PathOption(readable=False),
    multiple=True,
    help=f"For the settings, once for each drive. It is not touched.  [default: {_ONE_DRIVE}]",
)
@click.option(
    "--out",
    type=PathOption(file_okay=False),
    help=f"The directory for {', '.join(_NAMES.values())}.  [default: plan-DATE-TIME]",
)
@json_option
def plan(
    trace: Trace,
    model: ModelSize,
    chunk_tokens: int | None,
    ssd_paths: Sequence[Path],
    out: Path | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Say whether tiering pays for this traffic, and write the settings if it does.

    It replays the trace with the cache's own policies. The default speeds and prices are round figures for Llama-3-8B
    on H100s, so give your own. With --nodes, it also sizes a shared tier on Valkey for a fleet of such nodes.
    """
    assumed, out = Assumptions(**values), out or _new_name()
    ssd_paths = _one_for_each(ssd_paths, assumed.drives)
    trace = in_cache_chunks(trace, model, chunk_tokens)
    if taken := [name for name in _NAMES.values() if os.path.lexists(out / name)]:
        raise KVTierError(f"{out / taken[0]} exists, and a plan replaces nothing. Remove it, or choose another --out.")
    with output_directory(out):
        max_replays = MAX_REPLAYS + MAX_SHARED_REPLAYS * (assumed.nodes > 1)
        with progress(max_replays * len(trace), "Replaying") as advance:
            capacity_plan = make_plan(trace, model, assumed, advance)
            advance((max_replays - len(capacity_plan.trials)) * len(trace))
        result, texts = export.result(capacity_plan, ssd_paths), {}
        if result["settings"]:
            texts["settings"] = export.toml(result["settings"])
        try:
            require_plots()
            texts["report"] = report.render(capacity_plan)
        except KVTierError as error:
            click.echo(f"No report is written. {error}", err=True)
        result["files"] = {kind: str(out / _NAMES[kind]) for kind in (*texts, "result")}
        texts["result"] = json.dumps(result, indent=2, allow_nan=False) + "\n"
        click.echo(texts["result"] if as_json else _printable(summary.render(capacity_plan)) + "\n", nl=False)
        with explained(f"Cannot write to --out {out}"):
            for kind, text in texts.items():
                with (out / _NAMES[kind]).open("x", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(text)
    click.echo(_printable(f"Wrote {', '.join(result['files'].values())}"), err=True)


def _one_for_each(paths: Sequence[Path], drives: int) -> Sequence[Path]:
    """Return the paths for the settings: those that were given, or else examples."""
    if not paths:
        return [Path(_EACH_DRIVE.format(number) if drives > 1 else _ONE_DRIVE) for number in range(drives)]
    if not all(str(path).isprintable() for path in paths):
        raise click.BadParameter("must name a directory or a device.", param_hint="--ssd-path")
    if not len(set(paths)) == len(paths) == drives:
        raise click.BadParameter(f"must name another place for each of --drives ({drives}).", param_hint="--ssd-path")
    return paths


def _new_name() -> Path:
    """Return a name for the output directory that is not taken yet."""
    stem = time.strftime("plan-%Y%m%d-%H%M%S")
    return next(path for n in count(1) if not os.path.lexists(path := Path(stem if n == 1 else f"{stem}-{n}")))


def _printable(text: str) -> str:
    """Escape the bytes of a file name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
