"""The shared tier beside the bare client and LMCache's connectors, on one Valkey server over loopback.

Four prefixes of 64 MiB or 2,048 blocks, whichever is less, are put and then got. Every key is new, so nothing is known
of it beforehand. All of that is done once before the clock starts. The server shares the machine's cores.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import checks
from benchmarks.contenders import fleet
from benchmarks.memory import Arena, arena_for
from benchmarks.plan import Case, Cases, Figures, Plan
from benchmarks.work import rates
from kvtier.settings.units import MIB, format_size
from tests.support.valkey import Valkey

PREFIXES, PREFIX_MIB, MAX_BLOCKS = 4, 64, 2048


def cases(plan: Plan) -> Cases:
    if fleet.server_version() is None:
        return
    arena, kinds = arena_for(plan), fleet.OWN | fleet.BARE | (fleet.lmcache() if plan.peers else {})
    for block_bytes in plan.block_sizes:
        blocks = min(max(plan.scaled(PREFIX_MIB) * MIB // block_bytes, 1), MAX_BLOCKS)
        work = partial(measure, arena, block_bytes, blocks, plan.scaled(PREFIXES))
        yield Case(format_size(block_bytes), {name: partial(work, kind) for name, kind in kinds.items()})


async def measure(
    arena: Arena, block_bytes: int, blocks: int, prefixes: int, kind: Callable, directory: Path
) -> Figures:
    source, dest = (half[: blocks * block_bytes].reshape(blocks, -1) for half in (arena.source, arena.dest))
    with Valkey(directory.absolute()) as server:
        async with kind(server.port, source) as contender:
            await _turn(contender, source, dest, prefixes)
            server("DEL", *(name for name in server("KEYS", "*") if not name.endswith(b":purges")))
            return await _turn(contender, source, dest, prefixes)


async def _turn(contender, source: np.ndarray, dest: np.ndarray, prefixes: int) -> Figures:
    watches = {"put": checks.Stopwatch(), "get": checks.Stopwatch()}
    chains = [[os.urandom(16) for _ in source] for _ in range(prefixes)]
    for keys in chains:
        put = contender.putter(keys, source)
        with watches["put"]:
            await put()
    for keys in chains:
        dest[:] = 0
        get = contender.getter(keys, dest)
        with watches["get"]:
            got = await get()
        contender.deliver(got, dest)
        checks.same(source, dest)
    return rates(watches, prefixes * source.nbytes)
