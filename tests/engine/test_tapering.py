"""No I/O overlaps a put's first copy or a get's last check, so little is left for those."""

import asyncio
import time

import pytest

from kvtier.engine.calls.call import Call
from kvtier.runtime import turns
from tests.support.blocks import MIB, chain, empties, get, payloads, put, ssd_cache, until
from tests.support.drives import Faults, is_index

KEYS = chain("a", 60)


@pytest.fixture
def batches_mib(monkeypatch):
    sizes, launch = [], Call.launch
    monkeypatch.setattr(Call, "launch", lambda *given: sizes.append(given[2] // MIB) or launch(*given))
    return sizes


@pytest.fixture
def faults(monkeypatch):
    return Faults(monkeypatch)


@pytest.fixture
async def cache(store, faults, monkeypatch):
    monkeypatch.setattr(turns, "_SLOW_TURN_S", 60)  # a busy machine's turns are slow too
    async with ssd_cache(store, 1024 * MIB) as cache:
        faults.only = lambda commands: not is_index(commands)
        yield cache


async def test_a_puts_batches_grow_and_a_gets_shrink(cache, batches_mib):
    assert (await put(cache, KEYS, MIB)).blocks == 60 and batches_mib == [4, 8, 16, 16, 16]
    batches_mib.clear()
    assert (await get(cache, KEYS, MIB)).blocks == 60 and batches_mib == [16, 16, 16, 8, 4]


@pytest.mark.parametrize("loop_is_slow", [False, True])
async def test_a_gets_last_reads_are_held_back_unless_the_loop_is_slow(cache, faults, monkeypatch, loop_is_slow):
    await put(cache, KEYS, MIB)
    if loop_is_slow:
        monkeypatch.setattr(turns, "_SLOW_TURN_S", 0.003)
        monkeypatch.setattr(turns, "_SLOW_FOR_S", 60)
        asyncio.get_running_loop().call_soon(time.sleep, 0.005)
        await get(cache, KEYS, MIB)
    faults.hung.add("read")
    getting = asyncio.create_task(cache.get(KEYS, buffers := empties(60, MIB)))

    def link():
        return cache.stats()["links"]["ssd_read"]

    await until(lambda: link()["in_flight_bytes"] + link()["queued_bytes"] == 60 * MIB)
    assert link()["queued_bytes"] == 0 if loop_is_slow else 12 * MIB <= link()["queued_bytes"] <= 28 * MIB
    faults.release()
    assert (await getting).blocks == 60 and buffers == payloads(KEYS, MIB)


async def test_a_get_that_tapers_holds_up_no_other(cache, faults):
    await put(cache, first := chain("b", 24), MIB)
    await put(cache, KEYS, MIB)
    faults.hung.add("read")

    def link():
        return cache.stats()["links"]["ssd_read"]

    gets = [asyncio.create_task(get(cache, first, MIB))]
    await until(lambda: link()["in_flight_bytes"] + link()["queued_bytes"] == 24 * MIB)
    assert link()["queued_bytes"]
    gets.append(asyncio.create_task(get(cache, KEYS, MIB)))
    await until(lambda: link()["in_flight_bytes"] > 48 * MIB)
    faults.release()
    assert [(await task).blocks for task in gets] == [24, 60]
