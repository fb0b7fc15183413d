"""One long get from a store on several drives, against the same get from one drive."""

import random
import statistics
import time
from contextlib import AsyncExitStack

import click
import numpy as np

import kvtier
from benchmarks.harness import bytes_read_from_disk, directory_option, huge_pages, row, run, same_bytes, scratch
from kvtier.settings.units import format_size, parse_rate, parse_size

_TIMEOUT_S = 600


async def measure(directory, counts, block_bytes, get_bytes, rate, rounds):
    """Return each round's bytes a second, by the number of drives."""
    source, out = huge_pages(get_bytes, seed=0), huge_pages(get_bytes)
    keys = [number.to_bytes(4) for number in range(get_bytes // block_bytes)]
    caches, rates = {}, {count: [] for count in counts}
    async with AsyncExitStack() as stack:
        for count in counts:
            ssd = {"path": [directory / f"{count}-{number}" for number in range(count)], "capacity": 4 * get_bytes}
            settings = kvtier.Settings(ssd=ssd, transfer={"ssd_read_rate": rate, "timeout": _TIMEOUT_S})
            caches[count] = cache = await stack.enter_async_context(kvtier.BlockCache("drives", settings))
            assert (await cache.put(keys, np.split(source, len(keys)))).blocks == len(keys) and await cache.flush()
        for count in [count for _ in range(rounds) for count in random.sample(counts, len(counts))]:
            out[:], blocks = 0, np.split(out, len(keys))
            read_bytes, began_s = bytes_read_from_disk(), time.perf_counter()
            hit = await caches[count].get(keys, blocks)
            rates[count].append(get_bytes / (time.perf_counter() - began_s))
            assert hit.blocks == len(keys) and same_bytes(out, source)
            assert bytes_read_from_disk() - read_bytes >= get_bytes, "the read came from the page cache"
    return rates


@click.command(context_settings={"show_default": True})
@directory_option
@click.option("--drives", "counts", multiple=True, default=[2, 4], help="How many to compare with one.")
@click.option("--block", "blocks", multiple=True, default=["192KiB", "2MiB", "32MiB"])
@click.option("--get", "get_size", default="768MiB", help="The size of the get.")
@click.option("--rate", default="200MiB/s", help="Each drive's cap. The disk must be faster than all caps together.")
@click.option("--rounds", default=5)
def main(parent, counts, blocks, get_size, rate, rounds):
    """The drives are directories on one disk, each capped by transfer.ssd_read_rate."""
    row("Block", "One drive", *(f"{count} drives ÷ one" for count in counts))
    for block_bytes in map(parse_size, blocks):
        get_bytes = parse_size(get_size) // block_bytes * block_bytes
        with scratch(parent) as directory:
            rates = run(measure(directory, [1, *counts], block_bytes, get_bytes, parse_rate(rate), rounds))
        ratios = [np.divide(rates[count], rates[1]) for count in counts]
        cells = [f"{statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f})" for own in ratios]
        row(format_size(block_bytes), f"{format_size(round(statistics.median(rates[1])))}/s", *cells)


if __name__ == "__main__":
    main()
