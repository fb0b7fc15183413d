"""Short gets from the SSD beside bulk traffic, with the scheduler on and off. docs/performance.md has the method."""

import asyncio
import json
import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from itertools import count, product
from unittest.mock import patch

import click
import harness
import numpy as np

import kvtier
from kvtier.devices import staging
from kvtier.engine import call
from kvtier.settings.units import GIB, KIB, parse_size
from kvtier.tiers.ssd import payloads

SHORT_BLOCKS, SHORT_BLOCK_BYTES, SHORT_PREFIXES, SHORTS_PER_S = 4, 192 * KIB, 32, 200
WRITERS = 4
SETTLE_S = 0.5
TARGET_GAIN, TARGET_KEPT = 10, 0.8


def scheduler_off(call_bytes):
    """Lift every bound, so that each transfer goes to the drive whole, in order of arrival."""
    stack = ExitStack()
    for module, name in ((payloads, "WIDEST_BYTES"), (payloads, "NARROWEST_BYTES"), (call, "_MOST_STEPS")):
        stack.enter_context(patch.object(module, name, 1 << 50))
    stack.enter_context(patch.dict(staging.SHARES, read=call_bytes, write=call_bytes, short_read=call_bytes // 4))
    return stack


def keys_of(name, number):
    return [f"{name}/{position}".encode() for position in range(number)]


def whole(result):
    if result.reason is not None:
        raise click.ClickException(f"The run does not count: a call stopped short ({result.reason}).")


async def short_gets(cache, contents, seconds, zero_copy):
    """Open loop: each is timed from when it was due, so a stalled event loop counts against it."""
    spare, latencies_s, choose = (
        list(harness.huge_pages(contents[0].nbytes * 256).reshape(256, -1)),
        [],
        random.Random(0),
    )

    async def one(number, due_s):
        out = spare.pop() if spare else harness.huge_pages(contents[0].nbytes)
        blocks = list(out.reshape(SHORT_BLOCKS, -1))
        whole(await cache.get(keys_of(number, SHORT_BLOCKS), blocks, zero_copy=zero_copy))
        if due_s >= began_s + SETTLE_S:
            latencies_s.append(time.perf_counter() - due_s)
        if not harness.same_bytes(out, contents[number]):
            raise click.ClickException("A short get returned wrong bytes.")
        spare.append(out)

    began_s = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for turn in range(int((SETTLE_S + seconds) * SHORTS_PER_S)):
            due_s = began_s + turn / SHORTS_PER_S
            await asyncio.sleep(due_s - time.perf_counter())
            tasks.create_task(one(choose.randrange(SHORT_PREFIXES), min(due_s, time.perf_counter())))
    return latencies_s


async def one_run(directory, bulk, zero_copy, source, dest, block_bytes, seconds):
    settings = kvtier.Settings(ssd={"path": directory, "capacity": 8 * len(source)}, transfer={"timeout": "60s"})
    blocks, outputs = (list(array.reshape(-1, block_bytes)) for array in (source, dest))
    contents = source[: SHORT_PREFIXES * SHORT_BLOCKS * SHORT_BLOCK_BYTES].reshape(SHORT_PREFIXES, -1)
    async with kvtier.BlockCache("benchmark", settings) as cache:
        for number, content in enumerate(contents):
            keys, short = keys_of(number, SHORT_BLOCKS), list(content.reshape(SHORT_BLOCKS, -1))
            whole(await cache.put(keys, short))
        whole(await cache.put(keys_of("long", len(blocks)), blocks, zero_copy=True))
        await cache.flush()
        # Once through first, so that neither side is timed on memory that it has never touched.
        whole(await cache.get(keys_of("long", len(blocks)), outputs, zero_copy=zero_copy))
        dest[:] = 0
        share = -(-len(blocks) // WRITERS)

        async def write(name, part):
            whole(await cache.put(keys_of(name, len(part)), part, zero_copy=zero_copy))

        shorts, began_s = asyncio.create_task(short_gets(cache, contents, seconds, zero_copy)), time.perf_counter()
        for calls in count(1):
            if bulk == "loads":
                whole(await cache.get(keys_of("long", len(blocks)), outputs, zero_copy=zero_copy))
            else:
                parts = [blocks[at : at + share] for at in range(0, len(blocks), share)]
                await asyncio.gather(*(write(f"flood {calls} {n}", part) for n, part in enumerate(parts)))
            if shorts.done():
                break
        rate = calls * len(source) / (time.perf_counter() - began_s) / GIB
    if bulk == "loads" and not harness.same_bytes(source, dest):
        raise click.ClickException("A long get returned wrong bytes.")
    p50_ms, p99_ms = np.percentile(shorts.result(), [50, 99]) * 1000
    return {"p50_ms": p50_ms, "p99_ms": p99_ms, "gib_per_s": rate}


def measure(parent, total_bytes, block_bytes, seconds, rounds):
    total_bytes -= total_bytes % block_bytes
    source, dest = harness.huge_pages(total_bytes, seed=0), harness.huge_pages(total_bytes)
    runs, order = defaultdict(list), random.Random(0)
    for number in range(rounds):
        click.echo(f"Round {number + 1} of {rounds}", err=True)
        for bulk, zero_copy in product(("loads", "writes"), (True, False)):
            for state in order.sample(("on", "off"), 2):
                with (
                    harness.scratch(parent) as directory,
                    scheduler_off(total_bytes) if state == "off" else nullcontext(),
                ):
                    found = harness.run(one_run(directory, bulk, zero_copy, source, dest, block_bytes, seconds))
                runs[bulk, zero_copy, state].append(found)
    return runs


def summarise(runs):
    rows = []
    for bulk, zero_copy in dict.fromkeys(key[:2] for key in runs):
        on, off = runs[bulk, zero_copy, "on"], runs[bulk, zero_copy, "off"]
        row = {"bulk": bulk, "mode": "zero_copy" if zero_copy else "default"}
        for state, found in (("on", on), ("off", off)):
            row[state] = {name: statistics.median(run[name] for run in found) for name in found[0]}
        row["gain"] = statistics.median(b["p99_ms"] / a["p99_ms"] for a, b in zip(on, off, strict=True))
        row["kept"] = statistics.median(a["gib_per_s"] / b["gib_per_s"] for a, b in zip(on, off, strict=True))
        rows.append(row)
    return rows


def table(rows):
    lines = [
        "| Beside | Mode | p50 ms, on | p99 ms, on | p99 ms, off | Times lower | Bulk GiB/s, on | Bulk kept |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for row in rows:
        on = row["on"]
        cells = on["p50_ms"], on["p99_ms"], row["off"]["p99_ms"], row["gain"], on["gib_per_s"]
        lines.append(f"| {row['bulk']} | {row['mode']} | {' | '.join(f'{c:.1f}' for c in cells)} | {row['kept']:.2f} |")
    missed = sum(row["gain"] < TARGET_GAIN or row["kept"] < TARGET_KEPT for row in rows)
    return "\n".join([*lines, "", f"{missed} of {len(rows)} rows miss {TARGET_GAIN} times, or {TARGET_KEPT} kept."])


@click.command(help=__doc__, context_settings={"show_default": True})
@harness.directory_option
@click.option("--total", "total_bytes", default="1GiB", type=parse_size, metavar="SIZE", help="Of each bulk call.")
@click.option("--block", "block_bytes", default="2MiB", type=parse_size, metavar="SIZE", help="Of the bulk traffic.")
@click.option("--seconds", default=4.0, type=click.FloatRange(0.1), help="Of each run.")
@click.option("--rounds", default=5, type=click.IntRange(1))
@harness.json_option
def main(parent, total_bytes, block_bytes, seconds, rounds, as_json):
    rows = summarise(measure(parent, total_bytes, block_bytes, seconds, rounds))
    click.echo(json.dumps(rows, indent=2) if as_json else table(rows))


if __name__ == "__main__":
    main()
