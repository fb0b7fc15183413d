"""Durable put and cold get of 512 MiB of a real model's bfloat16 KV, in the default mode with each `compression`.

A cap is `transfer.ssd_read_rate` and `ssd_write_rate`, which count stored bytes. It stands for a slower drive, whose
rate no peer could pass, so the peers run only uncapped. A cap lets a burst through after a pause, so each timed pass
follows one that is not timed. With `compression` off, the rate should then be the cap's. A capped put's flush
covers both passes, at the drive's own pace, so the rate up to the flush is given too.
"""

from functools import cache, partial
from pathlib import Path

from benchmarks.contenders import Variant, variants
from benchmarks.contenders.base import Room
from benchmarks.contenders.own import KVTier
from benchmarks.memory import Arena, half_bytes
from benchmarks.plan import Case, Cases, Figures, Plan
from benchmarks.real_kv import real_kv
from benchmarks.work import Work, cold_get, durable_put, prepared, rates
from kvtier.settings.units import GIB, KIB, MIB, format_size

BLOCK_SIZES, CAPS = (192 * KIB, 2 * MIB, 32 * MIB), (GIB, 2 * GIB)


def cases(plan: Plan) -> Cases:
    arena, chosen = _arena(half_bytes(plan)), variants(plan, "real")
    for block_bytes in BLOCK_SIZES:
        size, work = format_size(block_bytes), Work(arena, block_bytes, arena.half_bytes // block_bytes)
        yield Case(f"{size}, uncapped", {name: partial(measure, each, work, None) for name, each in chosen.items()})
        for cap in CAPS:
            transfer = {"transfer": {"ssd_read_rate": cap, "ssd_write_rate": cap}}
            runs = {
                name: partial(measure, each._replace(options=each.options | transfer), work, cap)
                for name, each in chosen.items()
                if "compression" in each.options
            }
            yield Case(f"{size}, capped at {format_size(cap)}/s", runs)


async def measure(variant: Variant, work: Work, cap: int | None, directory: Path) -> Figures:
    room, watches = Room(2 * work.blocks, work.block_bytes, turns_over=False), {}
    before, timed = work.chains(0, work.blocks), work.chains(1, work.blocks)
    async with variant.open(directory, work.arena, room) as store:
        lead_in = prepared(store, before)
        if not cap:
            await durable_put(store, lead_in)
        watches["put"] = await durable_put(store, prepared(store, timed), lead_in=lead_in if cap else ())
        # What the lead-in leaves lies a block away from where it should, and so cannot pass for the timed get's.
        lead_in = prepared(store, work.chains(0, work.blocks, dest=True)) * 2 if cap else ()
        stored_share = store.flash_bytes() / (2 * work.size_bytes) if isinstance(store, KVTier) else 1
        landing = work.chains(1, work.blocks, dest=True)
        watches["get"] = await cold_get(store, timed, landing, lead_in=lead_in, stored_share=min(stored_share, 1))
    figures = rates(watches, work.size_bytes) | {"put over written": 1 / stored_share}
    capped = ("get", "put", "unflushed put") if cap else ()
    return figures | {f"{name} over the cap": figures[f"{name} GiB/s"] * GIB / cap for name in capped}


@cache
def _arena(size_bytes: int) -> Arena:
    arena = Arena(size_bytes)
    arena.source[:] = real_kv(size_bytes)
    return arena
