"""`kvtier gate`: the acceptance test of a deployment.

The modules that need the `gate` extra are imported only when the command runs.
"""

import asyncio
import importlib.util
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from kvtier.cli.common.options import PathOption, Quantity, json_option
from kvtier.errors import KVTierError
from kvtier.settings.units import MIB, exact_size, parse_rate, parse_seconds, parse_size
from kvtier.tools.gate.config import GateConfig, Limits, Workload, flag_of

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3, "incomplete": 4}
INTERRUPTED = 130


class _BadInput(click.ClickException):
    """An error in the command's input, as opposed to a deployment that fails a gate."""

    exit_code = 2  # as for a bad option, since 1 means that the deployment failed


def _share(text: str) -> float:
    """Parse a percentage. The % is required, since a bare 0.25 could mean a quarter or a quarter of a percent."""
    if not re.fullmatch(r"0|(\d{1,6}(\.\d+)?|\.\d+) ?%", text):
        raise ValueError(f"{text!r} is not a percentage, such as '25%'")
    return float(text.removesuffix("%")) / 100


def _seconds(text: str) -> float:
    """Parse a time. The unit is required, since a bare 80 from a data sheet, or 72 for a soak, is not in seconds."""
    if re.fullmatch(r"[\d._ ]+", text) and parse_seconds(text):
        raise ValueError(f"{text!r} has no unit. Use us, ms, s, m, h or d")
    number = re.fullmatch(r"([\d.]+) ?[u\u00b5\u03bc]s", text)
    return parse_seconds(number[1]) / 1e6 if number else parse_seconds(text)


def _counts(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(, ?\d+)*", text):
        raise ValueError(f"{text!r} is not a list, such as '1,4,16'")
    return tuple(sorted({int(part) for part in text.split(",")}))


def _format_time(seconds: float) -> str:
    return f"{seconds / 3600:g}h" if seconds >= 3600 else f"{seconds:g}s"


_percent, _commas = "{:.0%}".format, lambda counts: ",".join(map(str, counts))
_SHARE = Quantity("percent", _share, lambda share: share < 1, "under 100%", _percent)
_GROWTH = Quantity("percent", _share, math.isfinite, "finite", _percent)
_CONFIDENCE = Quantity("percent", _share, lambda share: 0.5 <= share < 1, "50% or more, and under 100%", _percent)
_TIME = Quantity("time", _seconds, lambda seconds: seconds > 0, "above 0", _format_time)
_SOAK = Quantity("time", _seconds, lambda seconds: not 0 < seconds < 0.1, "0, or 100ms or more", _format_time)
_RATE = Quantity("rate", parse_rate, lambda rate: rate > 0, "above 0")
_SAMPLE = Quantity("size", parse_size, lambda size: size >= 8 * MIB, "8MiB or more", exact_size)
_NATS = Quantity("nats", float, lambda nats: 0 <= nats < math.inf, "0 or more")
_CLIENTS = Quantity("n,n,...", _counts, lambda counts: counts[0] >= 1 and counts[-1] <= 4096, "1 to 4096", _commas)
_COUNT, _TOKENS, _PATH = click.IntRange(1, 1 << 16), click.IntRange(32, 1 << 24), PathOption()

_OPTIONS: dict[str, tuple[Any, str]] = {  # type and help, by the field of GateConfig, Workload or Limits
    "baseline": (str, "The URL of the same model served without kvtier, or a saved run."),
    "save_baseline": (_PATH, "Measure URL as the baseline, and save it here for a later --baseline."),
    "model": (str, "The model's name.  [default: the one that /v1/models lists]"),
    "out": (_PATH, "The directory for result.json and report.html.  [default: gate-DATE-TIME]"),
    "store": (_PATH, "G1: the store's directory or device, or a settings file."),
    "read_bandwidth_bytes_per_s": (_RATE, "G1: as stated, such as 6GB/s."),
    "write_bandwidth_bytes_per_s": (_RATE, "G1: as stated. Optional, and only for a directory."),
    "read_latency_s": (_TIME, "G1: as stated for one 4 KiB read, such as 80us."),
    "drive_tolerance": (_SHARE, "G1: how far the drive may fall short."),
    "drive_sample_bytes": (_SAMPLE, "G1: how much is read, and in a directory written."),
    "concurrency": (_CLIENTS, "Each mix runs with each of these numbers of clients."),
    "rounds": (click.IntRange(2, 1000), "Per mix, concurrency and side. More narrow the intervals."),
    "short_tokens": (_TOKENS, "The length of a short prompt."),
    "short_requests": (_COUNT, "Per client and round."),
    "long_tokens": (_TOKENS, "The length of a long prompt."),
    "long_requests": (_COUNT, "Per client and round."),
    "documents": (_COUNT, "The reuse mix's working set. Make it outgrow the GPU's cache."),
    "document_tokens": (_TOKENS, "The length of a document with its question."),
    "reuse_requests": (_COUNT, "Per client and round."),
    "output_tokens": (_COUNT, "The length of every answer."),
    "timeout_s": (_TIME, "A request that takes longer has failed."),
    "seed": (click.IntRange(0, 1 << 53), "For the prompts' words.  [default: new, or the saved run's]"),
    "min_ttft_drop": (_SHARE, "G3: on the reuse mix."),
    "min_throughput_gain": (_GROWTH, "G3: on the reuse mix."),
    "max_harm": (_GROWTH, "G3: to the short mix's TTFT and throughput."),
    "max_errors": (_SHARE, "G2 to G4: the requests that may fail."),
    "confidence": (_CONFIDENCE, "Of every interval."),
    "soak_s": (_SOAK, "G4: how long. 0 skips it."),
    "soak_concurrency": (click.IntRange(1, 4096), "G4: its clients."),
    "max_drift": (_GROWTH, "G4: the rise in TTFT from the first third to the last."),
    "logprob_tolerance": (_NATS, "G4: an answer further than this from its recompute is wrong."),
    "max_wrong": (_SHARE, "G4: the checked answers that may be wrong."),
}


def _options(command: Callable[..., None]) -> Callable[..., None]:
    """Add every option in `_OPTIONS` to the command, with the default of the field that it sets."""
    defaults = asdict(GateConfig(out=Path())) | dict(Workload()) | dict(Limits()) | {"out": None}
    for name, (kind, text) in reversed(_OPTIONS.items()):
        default = defaults.get(name)
        if default is not None and isinstance(kind, Quantity):
            default = kind.format(default)
        command = click.option(flag_of(name), name, type=kind, default=default, show_default=True, help=text)(command)
    return command


@click.command()
@click.argument("url", required=False)
@_options
@click.option("--api-key-env", metavar="NAME", help="The environment variable that holds the servers' API key.")
@click.option("--resume", is_flag=True, help="Carry on with the run in --out, if there is one.")
@json_option
def gate(as_json: bool, **values: Any) -> None:
    """Decide whether the deployment at URL, an OpenAI-compatible server, is worth it.

    \b
    G1  The drive meets its stated bandwidth and latency.
    G2  The baseline is measured, by recompute.
    G3  Reuse is faster than on the baseline, and short requests are no slower.
    G4  A soak shows no errors, drift or wrong answers.

    Exits with 0 if all four pass, 1 if one fails, 2 on bad input, 3 if one is inconclusive, 4 if one was skipped and
    the others pass, and 130 if interrupted.
    """
    config = _config(values)
    if missing := [name for name in ("aiohttp", "matplotlib") if importlib.util.find_spec(name) is None]:
        raise _BadInput(f"The gate needs {' and '.join(missing)}. Install kvtier with its extra: kvtier[gate].")
    from kvtier.tools.gate import report, state
    from kvtier.tools.gate.run import run_gates

    try:
        run = asyncio.run(run_gates(config, _log))
    except KVTierError as error:
        raise _BadInput(str(error)) from None
    except (asyncio.CancelledError, KeyboardInterrupt):
        raise SystemExit(INTERRUPTED) from None
    _log(f"Wrote {config.out / state.RESULT} and {config.out / state.REPORT}")
    click.echo(state.result_text(run) if as_json else report.describe(run))
    if run.interrupted:
        _log(f"To carry on, run the same command with --resume --out {config.out}")
        raise SystemExit(INTERRUPTED)
    if config.save_baseline:
        saved = run.gates["G2"].status == "pass"
        _log(f"Saved the baseline as {config.save_baseline}" if saved else "No baseline was saved, as G2 did not pass.")
        if run.verdict == "incomplete":  # the skipped gates were not asked for, so this is a success
            return
    raise SystemExit(EXIT_STATUS[run.verdict])


def _log(line: str) -> None:
    with suppress(OSError):  # a soak outlives the terminal or the pipe that it was started from
        click.echo(line, err=True)


def _config(values: dict[str, Any]) -> GateConfig:
    """Build the run's configuration from the options, and refuse combinations that make no sense."""
    workload = Workload(**{name: values.pop(name) for name in Workload.model_fields})
    limits = Limits(**{name: values.pop(name) for name in Limits.model_fields})
    if values["resume"] and values["out"] is None:
        raise click.UsageError("--resume needs --out, the directory of the run.")
    values["out"] = values["out"] or Path(time.strftime("gate-%Y%m%d-%H%M%S"))
    config = GateConfig(api_key=_api_key(values.pop("api_key_env")), workload=workload, limits=limits, **values)
    if config.save_baseline and (config.baseline or not config.url):
        raise click.UsageError("--save-baseline measures URL as the baseline, so it needs URL and no --baseline.")
    if not config.url and (config.baseline or not config.measures_drive):
        raise click.UsageError("Give the server's URL. G1 alone needs --store, --read-bandwidth and --read-latency.")
    if config.url and not (config.baseline or config.save_baseline or config.soak_s or config.measures_drive):
        raise click.UsageError("With --soak 0 and no --baseline, every gate would be skipped.")
    if (config.baseline or config.save_baseline) and workload.documents < max(workload.concurrency):
        raise click.UsageError("--documents must be at least the highest --concurrency, or clients would share one.")
    return config


def _api_key(variable: str | None) -> str | None:
    """Read the API key from a variable. Errors do not show its name, since users may pass the key itself by mistake."""
    if variable is None:
        return None
    if not (key := os.environ.get(variable, "").strip()):
        raise click.UsageError("--api-key-env takes the name of an environment variable, and that one is not set.")
    if not (key.isascii() and key.isprintable()):
        raise click.UsageError("The key in the variable of --api-key-env has characters that no header can carry.")
    return key
