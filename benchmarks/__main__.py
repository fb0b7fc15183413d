"""Measures kvtier, its last release, its peers and fio in shuffled rounds, and writes the results to --out.

The exit status is 1 if a contender failed or a check refused a run. A missed target does not change it.
"""

import json
import math
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import click

from benchmarks import PURE_VARIABLE, environment, harness, plot, release, report, traces
from benchmarks.memory import half_bytes
from benchmarks.plan import BLOCK_SIZES, ROUNDS, Plan
from benchmarks.real_kv import real_kv
from kvtier.errors import KVTierError
from kvtier.settings.units import KIB, format_size, parse_size

_FILE = click.Path(exists=True, dir_okay=False)


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None


@click.command(help=__doc__, context_settings={"show_default": True})
@harness.directory_option
@click.option("--suite", "suites", multiple=True, type=click.Choice(list(ROUNDS)), help="Repeat it. All by default.")
@click.option(
    "--block", "block_sizes", multiple=True, type=parse_size, metavar="SIZE", help="Of throughput, first, shared."
)
@click.option("--contender", "contenders", default="", type=_pattern, metavar="REGEX", help="Such as 'zero_copy|raw'.")
@click.option("--case", "cases", default="", type=_pattern, metavar="REGEX", help="Such as 'flood' or 'lookup'.")
@click.option("--rounds", type=click.IntRange(1), help="By default each suite has its own number.")
@click.option("--scale", default=1.0, type=click.FloatRange(0, 1, min_open=True), help="Shrinks sizes and durations.")
@click.option("--peers/--no-peers", default=True, help="Without them, nothing is installed.")
@click.option("--brief", is_flag=True, help="Leave the full store and the busy thread out of the throughput suite.")
@click.option("--pure", is_flag=True, help="Keep kvtier from importing its C module.")
@click.option("--trace", type=_FILE, help="A trace for the steady suite, in place of generated chat.")
@click.option("--out", default="bench-results", type=click.Path(file_okay=False, path_type=Path))
@click.option("--report", "earlier", type=_FILE, help="Measure nothing: write the report and plot of this JSON file.")
def main(suites, block_sizes, pure, out, earlier, **options) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.UsageError(f"Cannot make --out {out}: {error.strerror}.") from None
    if earlier is None:
        plan = Plan(suites=list(suites or ROUNDS), block_sizes=list(block_sizes or BLOCK_SIZES), **options)
        _check(plan)
        earlier = _measure(plan, out, pure)
    try:
        results = json.loads(Path(earlier).read_text())
        text = report.markdown(results)
    except (ValueError, KeyError, TypeError):
        raise click.UsageError(f"{earlier} is not a benchmark's results.json.") from None
    (out / "report.md").write_text(text)
    throughput = results["suites"].get("throughput", {}).get("cases", {})
    if any(throughput.values()):
        (out / "throughput.svg").write_bytes(plot.draw(throughput))
    click.echo(text)
    if results["failures"] or not results["complete"]:
        raise click.ClickException("\n".join(["The run is not whole.", *results["failures"]]))


def _check(plan: Plan) -> None:
    if math.isnan(plan.scale):
        raise click.UsageError("--scale must be a number.")
    if plan.trace:
        try:
            traces.prompts(plan.trace)
        except KVTierError as error:
            raise click.UsageError(str(error)) from None
    for size in plan.block_sizes:
        if size % (4 * KIB) or not 0 < size <= half_bytes(plan):
            raise click.UsageError(f"--block takes multiples of 4 KiB, up to {format_size(half_bytes(plan))}.")


def _measure(plan: Plan, out: Path, pure: bool) -> Path:
    python = environment.python_with_peers() if plan.peers else sys.executable
    release.build()
    if "real" in plan.suites:
        real_kv(0)  # now, since the measuring process may not download the model
    variables = environment.variables() | {PURE_VARIABLE: "1" if pure else ""}
    # The last results stay until there are new ones.
    (path := out / "results.partial.json").unlink(missing_ok=True)
    command = [python, "-m", "benchmarks.measure", json.dumps(asdict(plan)), path]
    status = subprocess.run(command, env=variables, stdout=sys.stderr).returncode
    if not path.exists():
        raise click.ClickException(f"The benchmark ended with status {status} before it had any results.")
    if not any(any(suite["cases"].values()) for suite in json.loads(path.read_text())["suites"].values()):
        path.unlink()
        raise click.UsageError("Nothing was measured: --case and --contender match nothing in these suites.")
    (out / "throughput.svg").unlink(missing_ok=True)
    return path.replace(out / "results.json")


if __name__ == "__main__":
    main()
