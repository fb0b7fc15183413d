"""A read hands its blocks to the caller in the pass that verifies them, unless that would break a promise."""

import asyncio

import pytest

from kvtier.memory.copier import Copier
from tests.support.bfloat16 import kv_like
from tests.support.blocks import KIB, MIB, chain, empties, settled, ssd_cache, tier, until
from tests.support.drives import Faults, is_index

SIZE, KEYS = 512 * KIB, chain("a", 8)  # a store of 64 MiB reads four of these at a time
BLOCKS = [kv_like(key, SIZE) for key in KEYS]


@pytest.fixture(params=["on", "off"])
async def cache(request, tmpfs, faults, no_short_gets):
    async with ssd_cache(tmpfs / "store", 68 * MIB, compression=request.param) as cache:
        await cache.put(KEYS, BLOCKS)
        await cache.flush()
        faults.only = lambda commands: not is_index(commands)
        yield cache
        await settled(cache)


@pytest.fixture
def faults(monkeypatch):
    return Faults(monkeypatch)


@pytest.fixture
def copies(monkeypatch):
    counts, copy = [], Copier.copy
    monkeypatch.setattr(Copier, "copy", lambda *given: counts.append(len(given[1].sizes)) or copy(*given))
    return counts


async def held_get(cache, faults, buffers):
    faults.hung.add("read")
    get = asyncio.ensure_future(cache.get(KEYS, buffers))
    await until(lambda: cache.stats()["tiers"]["ssd"]["pins"] == 16 and len(faults.waiting) >= 2)
    return get


async def test_a_put_and_a_get_make_no_copy_of_their_own_in_whatever_order_the_reads_end(copies, cache, faults):
    get = await held_get(cache, faults, buffers := empties(8, SIZE))
    faults.waiting.pop()()
    await asyncio.sleep(0.01)
    assert not any(map(any, buffers))
    faults.release()
    assert (await get).blocks == 8 and buffers == BLOCKS and not copies


async def test_a_get_that_has_joined_the_read_gets_its_blocks_too_even_if_the_first_leaves(copies, cache, faults):
    for leaves in (False, True):
        joined_before = tier(cache, "ssd")["joined_reads"]
        first = await held_get(cache, faults, own := empties(8, SIZE))
        second = asyncio.ensure_future(cache.get(KEYS, theirs := empties(8, SIZE)))
        await until(lambda count=joined_before + 8: tier(cache, "ssd")["joined_reads"] == count)
        if leaves:
            first.cancel()
            await asyncio.wait([first])
        faults.release()
        assert (await second).blocks == 8 and theirs == BLOCKS
        await asyncio.wait([first])
        assert own == (empties(8, SIZE) if leaves else BLOCKS)
    assert sum(copies) == 16


async def test_nothing_behind_a_damaged_block_is_delivered(cache, tmpfs):
    with (tmpfs / "store" / "kvtier.store").open("r+b") as file:
        extents = cache._engine.tiers.all[0].stores[0].extents
        file.seek(extents.offset_of(extents.blocks.table.find(cache._calls.chain(KEYS, None).keys[2])))
        file.write(b"damage")
    hit = await cache.get(KEYS, buffers := empties(8, SIZE))
    assert (hit.blocks, hit.reason) == (2, "damaged") and buffers == BLOCKS[:2] + empties(6, SIZE)
