"""The shared tier beside the bare client and LMCache's connectors, on one Valkey server over loopback."""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from functools import partial

import click
import numpy as np

from benchmarks import checks, environment, harness
from benchmarks.contenders import fleet
from kvtier.settings.units import GIB, KIB, MIB, format_size, parse_size
from tests.support.valkey import Valkey

_BLOCK_SIZES = (16 * KIB, 192 * KIB, 2 * MIB, 32 * MIB)
_PREFIX_BYTES, _MAX_BLOCKS = 64 * MIB, 2048
_OWN = "kvtier"


async def _turn(contender, server, source, dest, prefixes):
    """Return GiB/s of puts and of gets. Every key is new, so nothing is known of it beforehand."""
    seconds = {"put": 0.0, "get": 0.0}
    chains = [[os.urandom(16) for _ in source] for _ in range(prefixes)]
    for keys in chains:
        put = contender.putter(keys, source)
        began_s = time.perf_counter()
        await put()
        seconds["put"] += time.perf_counter() - began_s
    for keys in chains:
        dest[:] = 0
        get = contender.getter(keys, dest)
        began_s = time.perf_counter()
        got = await get()
        seconds["get"] += time.perf_counter() - began_s
        contender.deliver(got, dest)
        checks.require(harness.same_bytes(source, dest), "a get gave wrong bytes")
    server("DEL", *(name for name in server("KEYS", "*") if not name.endswith(b":purges")))
    return {call: prefixes * source.nbytes / GIB / taken_s for call, taken_s in seconds.items()}


async def _measure(server, block_bytes, rounds, prefixes, peers):
    count = min(max(_PREFIX_BYTES // block_bytes, 1), _MAX_BLOCKS)
    source, dest = (harness.huge_pages(count * block_bytes, seed=seed).reshape(count, -1) for seed in (1, None))
    async with AsyncExitStack() as stack:
        contenders = {
            name: await stack.enter_async_context(kind(server.port, source))
            for name, kind in (fleet.OWN | fleet.BARE | (fleet.lmcache() if peers else {})).items()
        }
        rates = {name: [] for name in contenders}
        for number in range(rounds + 1):  # the first only warms up
            for name in random.Random(number).sample(list(contenders), len(contenders)):
                found = await _turn(contenders[name], server, source, dest, prefixes)
                rates[name] += [found] * (number > 0)
    return rates


def _report(results):
    def ratio(rates, name, call):
        ratios = [own[call] / other[call] for own, other in zip(rates[_OWN], rates[name], strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    harness.row("Block", "Contender", "Get, GiB/s", "kvtier over it", "Put, GiB/s", "kvtier over it")
    harness.row(*["---"] * 6)
    for block_bytes, rates in results.items():
        for name, each in rates.items():
            cells = []
            for call in "get", "put":
                cells += f"{np.median([found[call] for found in each]):.2f}", ratio(rates, name, call) * (name != _OWN)
            harness.row(format_size(block_bytes), name, *cells)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--block", "block_sizes", multiple=True, type=parse_size, metavar="SIZE", help="Repeat it.")
@click.option("--rounds", default=7, type=click.IntRange(1))
@click.option("--prefixes", default=4, type=click.IntRange(1), help="In each turn. Each has up to 64 MiB.")
@click.option("--peers/--no-peers", default=True, help="Without them, nothing is installed.")
@harness.json_option
def main(block_sizes, rounds, prefixes, peers, as_json):
    if any(not 0 < size <= 256 * MIB or size % (4 * KIB) for size in block_sizes):
        raise click.UsageError("--block takes multiples of 4 KiB, up to 256 MiB.")
    if peers and sys.executable != str(python := environment.python_with_peers()):
        command = [python, "-m", __spec__.name, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=environment.variables(), check=False).returncode)
    with harness.scratch(".") as directory, Valkey(directory.absolute()) as server:
        measure = partial(_measure, server, rounds=rounds, prefixes=prefixes, peers=peers)
        results = {size: harness.run(measure(size)) for size in block_sizes or _BLOCK_SIZES}
    click.echo(json.dumps(results)) if as_json else _report(results)


if __name__ == "__main__":
    main()
