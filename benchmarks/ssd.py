"""The SSD tier beside fio, on one disk, in shuffled rounds. docs/performance.md has the method and the figures."""

import json
import os
import random
import shutil
import statistics
import subprocess
import time
from collections import defaultdict

import click
import harness

import kvtier
from kvtier.settings.units import GIB, format_size, parse_size

CONTENDERS = ("fio", "zero_copy", "default")
TARGET = 0.8


def run_fio(directory, block_bytes, total_bytes):
    """Write a new preallocated file and sync it, then read it back."""
    path, depth = directory / "fio", min(256, total_bytes // block_bytes)
    with path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, total_bytes)
    rates = {}
    for work, direction in (("put", "write"), ("get", "read")):
        options = {
            "name": work,
            "filename": str(path).replace(":", r"\:"),
            "rw": direction,
            "bs": block_bytes,
            "size": total_bytes,
            "ioengine": "io_uring",
            "direct": 1,
            "fixedbufs": int(os.geteuid() == 0),  # registering needs more memlock than users have
            "thread": 1,
            "iodepth": depth,
            "iodepth_batch_submit": 8,
            "iodepth_batch_complete_max": depth,
            "scramble_buffers": 0,
            "invalidate": 0,
            "end_fsync": 1,
            "output-format": "json",
        }
        command = ["fio", *(f"--{name}={value}" for name, value in options.items())]
        environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        output = subprocess.run(command, env=environment, capture_output=True, check=True, text=True).stdout
        rates[work] = json.loads(output[output.index("{") :])["jobs"][0][direction]["bw_bytes"] / GIB
    return rates


async def run_kvtier(directory, block_bytes, source, dest, call_bytes, zero_copy):
    """Put into a new store and flush, then open it again and get."""
    settings = kvtier.Settings(ssd={"path": directory, "capacity": 2 * len(source), "io": "uring"})
    count, per_call = len(source) // block_bytes, max(call_bytes // block_bytes, 1)
    keys = [number.to_bytes(8) for number in range(count)]
    calls = [slice(first, first + per_call) for first in range(0, count, per_call)]
    blocks, outputs = (list(array.reshape(count, -1)) for array in (source, dest))
    dest[:] = 0
    async with kvtier.BlockCache("benchmark", settings) as cache:
        began = time.perf_counter()
        stored = [await cache.put(keys[call], blocks[call], zero_copy=zero_copy) for call in calls]
        durable = await cache.flush()
        put_s = time.perf_counter() - began
    async with kvtier.BlockCache("benchmark", settings) as cache:
        read_before, began = harness.bytes_read_from_disk(), time.perf_counter()
        hits = [await cache.get(keys[call], outputs[call], zero_copy=zero_copy) for call in calls]
        get_s = time.perf_counter() - began
        cold = harness.bytes_read_from_disk() - read_before >= len(source)
    whole = all(result.reason is None for result in stored + hits)
    if not (durable and whole and cold and harness.same_bytes(source, dest)):
        raise click.ClickException(f"The run does not count: {durable=}, {whole=}, {cold=}, or the bytes differ.")
    return {"put": len(source) / put_s / GIB, "get": len(source) / get_s / GIB}


def measure(parent, sizes, total_bytes, call_bytes, rounds):
    source, dest = harness.huge_pages(total_bytes, seed=0), harness.huge_pages(total_bytes)
    rates, order = defaultdict(list), random.Random(0)
    for number in range(rounds):
        click.echo(f"Round {number + 1} of {rounds}", err=True)
        for block_bytes in sizes:
            used_bytes = total_bytes - total_bytes % block_bytes
            for name in order.sample(CONTENDERS, len(CONTENDERS)):
                with harness.scratch(parent) as directory:
                    if name == "fio":
                        found = run_fio(directory, block_bytes, used_bytes)
                    else:
                        buffers = source[:used_bytes], dest[:used_bytes]
                        found = harness.run(
                            run_kvtier(directory, block_bytes, *buffers, call_bytes, name == "zero_copy")
                        )
                for work, rate in found.items():
                    rates[block_bytes, work, name].append(rate)
    return rates


def summarise(rates):
    """A ratio compares two runs of one round, so that slow minutes slow both."""
    rows = []
    for block_bytes, work in sorted({key[:2] for key in rates}, key=lambda key: (key[0], key[1] == "get")):
        row = {"block_bytes": block_bytes, "work": work}
        for name in CONTENDERS:
            own, fio = rates[block_bytes, work, name], rates[block_bytes, work, "fio"]
            ratios = [mine / theirs for mine, theirs in zip(own, fio, strict=True)]
            row[name] = {
                "gib_per_s": statistics.median(own),
                "ratio": statistics.median(ratios),
                "ratio_range": [min(ratios), max(ratios)],
            }
        rows.append(row)
    return rows


def table(rows):
    def cell(found):
        low, high = found["ratio_range"]
        return f"{found['gib_per_s']:.1f} | {found['ratio']:.2f} ({low:.2f} to {high:.2f})"

    lines = [
        "| Block | Work | fio GiB/s | `zero_copy` GiB/s | of fio | default GiB/s | of fio |",
        "|---|---|---|---|---|---|---|",
    ]
    for row in rows:
        start = f"| {format_size(row['block_bytes'])} | {row['work']} | {row['fio']['gib_per_s']:.1f}"
        lines.append(f"{start} | {cell(row['zero_copy'])} | {cell(row['default'])} |")
    missed = sum(row["zero_copy"]["ratio"] < TARGET for row in rows)
    return "\n".join([*lines, "", f"zero_copy is below {TARGET} of fio in {missed} of {len(rows)} rows."])


@click.command(help=__doc__, context_settings={"show_default": True})
@harness.directory_option
@click.option("--block", "sizes", multiple=True, default=["192KiB", "2MiB", "32MiB"], type=parse_size, metavar="SIZE")
@click.option("--total", "total_bytes", default="1GiB", type=parse_size, metavar="SIZE", help="Moved in each run.")
@click.option("--call", "call_bytes", default="256MiB", type=parse_size, metavar="SIZE", help="Moved in each call.")
@click.option("--rounds", default=7, type=click.IntRange(1))
@harness.json_option
def main(parent, sizes, total_bytes, call_bytes, rounds, as_json):
    if shutil.which("fio") is None:
        raise click.ClickException("fio is not installed. On Debian or Ubuntu: apt-get install fio")
    rows = summarise(measure(parent, sizes, total_bytes, call_bytes, rounds))
    click.echo(json.dumps(rows, indent=2) if as_json else table(rows))


if __name__ == "__main__":
    main()
