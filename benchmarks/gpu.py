"""KVCache on a GPU beside cudaMemcpyAsync on pinned memory and beside the disk, in shuffled rounds."""

import json
import random
import statistics
from collections import defaultdict
from contextlib import AsyncExitStack

import click
import harness
import torch
from gpu_trials import FORMS, MODELS, PARTS, Trials

from kvtier.settings.units import format_size, parse_size

TARGET = 0.9


async def measure(model, parts, total_bytes, matrix_rows, rounds, directory):
    """Return the rows, and how the host tier is pinned."""
    order, found = random.Random(0), defaultdict(list)
    async with AsyncExitStack() as stack:
        own = Trials(model, total_bytes, matrix_rows, directory, order)
        trials = await own.open(stack, parts)
        facts = own.host_facts() | {"far_node": own.far_node()}
        for number in range(rounds + 1):
            click.echo(f"{model}: " + (f"round {number} of {rounds}" if number else "warming up"), err=True)
            for trial in order.sample(trials, len(trials)):
                for key, figures in (await trial()).items():
                    found[key] += [figures] if number else []
    return [summarise(model, *key, found[key]) for key in sorted(found)], facts


def summarise(model, work, form, pairs):
    """A ratio compares two runs of one trial, so that slow moments slow both."""

    def spread(values):
        return {"median": statistics.median(values), "range": [min(values), max(values)]}

    unit = form if form in ("% slower", "ms") else "GiB/s"
    own, reference = zip(*pairs, strict=True)
    ratio = spread([mine / theirs for mine, theirs in pairs]) if unit == "GiB/s" else None
    names = {"model": model, "work": work, "form": FORMS[2] if form == unit else form, "unit": unit}
    return names | {"kvtier": spread(own), "reference": spread(reference), "ratio": ratio}


def table(report):
    def cell(found, digits):
        return "{1:.{0}f} ({2:.{0}f} to {3:.{0}f})".format(digits, found["median"], *found["range"]) if found else ""

    lines = [f"{report['card']}, torch {report['torch']}, {format_size(report['total_bytes'])} a call."]
    host = report["host"]
    pinned = f"{format_size(host['pinned_bytes'])} of the host tier's {format_size(host['capacity_bytes'])} is pinned."
    lines += [f"{pinned} Its NUMA node is {host['numa_node']}, and the far one is {host['far_node']}.", ""]
    lines += ["| Model | Work | Form | Unit | kvtier | Reference | Ratio |", "|---" * 7 + "|"]
    for row in report["rows"]:
        cells = [row[name] for name in ("model", "work", "form", "unit")]
        cells += [cell(row["kvtier"], 1), cell(row["reference"], 1), cell(row["ratio"], 2)]
        lines.append(f"| {' | '.join(cells)} |")
    ratios = [row["ratio"]["median"] for row in report["rows"] if row["ratio"]]
    return "\n".join([*lines, "", f"{sum(ratio < TARGET for ratio in ratios)} of {len(ratios)} are below {TARGET}."])


@click.command(help=__doc__, context_settings={"show_default": True})
@harness.directory_option
@click.option("--model", "models", multiple=True, default=list(MODELS), type=click.Choice(list(MODELS)))
@click.option("--part", "parts", multiple=True, default=PARTS, type=click.Choice(PARTS))
@click.option("--total", "total_bytes", default="1GiB", type=parse_size, metavar="SIZE", help="Moved in each call.")
@click.option("--matrix", "matrix_rows", default=8192, type=click.IntRange(2), help="The rows of a matmul.")
@click.option("--rounds", default=5, type=click.IntRange(1))
@harness.json_option
def main(parent, models, parts, total_bytes, matrix_rows, rounds, as_json):
    if not torch.cuda.is_available():
        raise click.ClickException(f"torch {torch.__version__} sees no GPU.")
    report = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "total_bytes": total_bytes, "rows": []}
    for model in models:
        with harness.scratch(parent) as directory:
            rows, report["host"] = harness.run(measure(model, parts, total_bytes, matrix_rows, rounds, directory))
        report["rows"] += rows
        if model != models[-1]:
            click.echo(table(report), err=True)  # in case a later model fails
    click.echo(json.dumps(report, indent=2) if as_json else table(report))


if __name__ == "__main__":
    main()
