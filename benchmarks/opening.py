"""How long a store of many small blocks takes to open, and the RAM that its index takes."""

import json
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import harness

import kvtier
from kvtier.settings.units import KIB, MIB

CHAIN_BLOCKS = 1000


def resident_bytes():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * KIB


def open_store(settings):
    before, began = resident_bytes(), time.perf_counter()
    with kvtier.BlockingBlockCache("benchmark", settings) as cache:
        open_s, stats = time.perf_counter() - began, cache.stats()
        grown_bytes = resident_bytes() - before
    return {"blocks": stats["tiers"]["ssd"]["blocks"], "open_s": open_s, "resident_bytes": grown_bytes}


@click.command(help=__doc__, context_settings={"show_default": True})
@harness.directory_option
@click.option("--chains", default=1000, type=click.IntRange(1), help="Of 1,000 blocks, and 20 MiB of store, each.")
@harness.json_option
def main(parent, chains, as_json):
    def in_a_new_process():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            return child.submit(open_store, settings).result()

    with harness.scratch(parent) as directory:
        settings = kvtier.Settings(ssd={"path": directory, "capacity": chains * 20 * MIB})
        empty = in_a_new_process()
        with kvtier.BlockingBlockCache("benchmark", settings) as cache:
            for chain in range(chains):
                cache.put([b"%d/%d" % (chain, block) for block in range(CHAIN_BLOCKS)], [bytes(100)] * CHAIN_BLOCKS)
        full = in_a_new_process()
    full["bytes_per_block"] = (full.pop("resident_bytes") - empty["resident_bytes"]) / full["blocks"]
    text = "{blocks} blocks open in {open_s:.1f} s, and take {bytes_per_block:.0f} bytes of RAM each."
    click.echo(json.dumps(full) if as_json else text.format(**full))


if __name__ == "__main__":
    main()
