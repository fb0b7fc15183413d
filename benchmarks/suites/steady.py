"""A trace, as fast as it will go, on an SSD store of 2 GiB with a block of 192 KiB for each of its ids.

One request at a time gets the prefix that is held and puts the rest. A lap puts three quarters of the store's size, and
ends with a flush. *Fresh* is the first lap and *wrapped* the sixth, so they are different stretches of the trace, and
the first begins with nothing to hit. A trace that runs out starts again under new keys. Every get is compared.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

import kvtier
from benchmarks import checks, harness, traces
from benchmarks.contenders import DEFAULT, ZERO_COPY, own
from benchmarks.memory import Arena, Chain, arena_for
from benchmarks.plan import Case, Cases, Figures, Plan
from kvtier.settings.units import KIB

BLOCK_BYTES = 192 * KIB
LAP_SHARE, LAPS = 0.75, {"fresh": 1, "wrapped": 6}

Request = tuple[list[bytes], list[int]]
"""Its keys, and where each block's bytes lie in the arena."""


@dataclass
class Lap:
    get: checks.Stopwatch = field(default_factory=checks.Stopwatch)
    put: checks.Stopwatch = field(default_factory=checks.Stopwatch)
    got_bytes: int = 0
    put_bytes: int = 0
    requests: int = 0


def cases(plan: Plan) -> Cases:
    arena = arena_for(plan)
    trace = traces.prompts(plan.trace or "generated:chat")
    runs = {
        f"{mode}: {age}": partial(measure, arena, trace, laps, mode == ZERO_COPY)
        for mode in (ZERO_COPY, DEFAULT)
        for age, laps in LAPS.items()
    }
    yield Case(Path(plan.trace).name if plan.trace else "generated chat", runs)


async def measure(arena: Arena, trace: traces.Trace, laps: int, zero_copy: bool, directory: Path) -> Figures:
    store_bytes, requests = 4 * arena.half_bytes, _requests(arena, trace)
    async with kvtier.BlockCache("benchmark", own.settings(ssd=own.ssd(directory, store_bytes))) as cache:
        for _ in range(laps):
            lap, read_before = Lap(), harness.bytes_read_from_disk()
            flash_before = cache.stats()["tiers"]["ssd"]["flash_bytes"]
            while lap.put_bytes < LAP_SHARE * store_bytes:
                await _serve(cache, arena, next(requests), lap, zero_copy)
            with lap.put:
                checks.require(await cache.flush(), "a flush failed")
            checks.cold_since(read_before, lap.got_bytes)
        flash_bytes = cache.stats()["tiers"]["ssd"]["flash_bytes"]
    return {
        "get GiB/s": lap.get.gib_per_s(lap.got_bytes),
        "put GiB/s": lap.put.gib_per_s(lap.put_bytes),
        "hit rate": lap.got_bytes / (lap.got_bytes + lap.put_bytes),
        "blocks a get": lap.got_bytes / BLOCK_BYTES / lap.requests,
        "blocks a put": lap.put_bytes / BLOCK_BYTES / lap.requests,
        "written over put": (flash_bytes - flash_before) / lap.put_bytes,
        "stores written": flash_bytes / store_bytes,
    }


def _requests(arena: Arena, trace: traces.Trace) -> Iterator[Request]:
    """A prompt that is longer than half of the arena is cut."""
    slots = arena.slots(BLOCK_BYTES)
    for turn in count():
        for ids in (ids[: len(slots)] for ids in trace):
            yield [b"%d/%d" % (turn, block) for block in ids], [slots[(turn + block) % len(slots)] for block in ids]


async def _serve(cache: kvtier.BlockCache, arena: Arena, request: Request, lap: Lap, zero_copy: bool) -> None:
    keys, offsets = request
    held = cache.lookup(keys)
    arena.wipe(landing := Chain("", BLOCK_BYTES, [arena.half_bytes + at * BLOCK_BYTES for at in range(held)]))
    source, dest = arena.blocks(Chain("", BLOCK_BYTES, offsets)), arena.blocks(landing)
    if held:
        with lap.get:
            hit = await cache.get(keys[:held], dest, zero_copy=zero_copy)
        checks.require(hit.reason in (None, "miss"), f"a get stopped short ({hit.reason})")
        held = hit.blocks
    for expected, found in zip(source[:held], dest, strict=False):
        checks.same(expected, found)
    if held < len(keys):
        with lap.put:
            checks.whole(await cache.put(keys[held:], source[held:], prefix=keys[:held], zero_copy=zero_copy))
    lap.got_bytes += held * BLOCK_BYTES
    lap.put_bytes += (len(keys) - held) * BLOCK_BYTES
    lap.requests += 1
