"""Media errors from the drive itself, and a fabric's target that goes away."""

import asyncio

import pytest

from kvtier.io import block
from kvtier.io.drive import Command
from tests.support import guest
from tests.support.blocks import KIB, chain, get, open_cache, put, tier
from tests.support.emulated import DRIVES

pytestmark = pytest.mark.guest

SIZE = 64 * KIB


@pytest.mark.parametrize(
    ("io", "errors"), [("passthru", {"write_fault", "unrecovered_read_error"}), ("uring", {"EIO", "ENODATA"})]
)
async def test_media_errors_are_counted_misses_and_a_failed_write_is_never_a_hit(io, errors):
    settings = {"path": guest.store_on("faulty"), "io": io}
    chains = [chain(number, 4) for number in range(32)]  # past both bad sectors
    async with open_cache(ssd=settings) as cache:
        stored = [await put(cache, keys, SIZE) for keys in chains]
        assert [result.reason for result in stored if result.blocks < 4] == ["io_error"]
        assert [cache.lookup(keys) for keys in chains] == [result.blocks for result in stored]
        assert tier(cache, "ssd")["io_errors"] > 0
        named = set(tier(cache, "ssd")["drive_errors"])
    async with open_cache(ssd=settings) as cache:
        hits = [await get(cache, keys, SIZE) for keys in chains]
        lost = [hit for hit, result in zip(hits, stored, strict=True) if hit.blocks != result.blocks]
        assert [hit.reason for hit in lost] == ["io_error"]
        assert all(hit.blocks <= result.blocks for hit, result in zip(hits, stored, strict=True))
        assert tier(cache, "ssd")["io_errors"] == 1  # its neighbours in the command were read again, and are sound
        named |= set(tier(cache, "ssd")["drive_errors"])
    assert named == errors if io == "passthru" else named and named <= errors


@pytest.mark.parametrize("io", ["auto", "passthru"])
async def test_a_target_that_goes_away_gives_misses_by_the_deadline_and_hits_when_it_returns(io):
    keys, clock = chain("a", 8), asyncio.get_running_loop().time
    async with open_cache(ssd={"path": guest.store_on("fabrics"), "io": io}) as cache:
        await put(cache, keys)
        assert await cache.flush()
        with guest.target_away():
            for _ in range(3):
                began_s = clock()
                hit = await get(cache, keys, timeout=0.5)
                assert (hit.blocks, hit.reason) == (0, "timeout") and clock() - began_s < 5
            assert (await put(cache, chain("b", 2), timeout=0.5)).reason == "timeout"
        assert (await get(cache, keys, timeout=60)).blocks == 8
        assert (await put(cache, chain("c", 2))).blocks == (await get(cache, chain("c", 2))).blocks == 2
        assert tier(cache, "ssd")["io_errors"] == 0


@pytest.mark.parametrize("ana_state", ["inaccessible", "persistent-loss"])
async def test_passthru_waits_out_a_failover_and_loses_nothing(ana_state):
    keys = chain("a", 4)
    async with open_cache(ssd={"path": guest.store_on("fabrics"), "io": "passthru"}) as cache:
        await put(cache, keys)
        assert await cache.flush()
        with guest.path_in_state(ana_state):
            assert (await get(cache, keys, timeout=1.5)).reason == "timeout"
            writing = asyncio.ensure_future(put(cache, chain("b", 2), timeout=60))
            await asyncio.sleep(1)
        assert (await get(cache, keys, timeout=60)).blocks == 4
        assert (await writing).blocks == (await get(cache, chain("b", 2))).blocks == 2
        assert tier(cache, "ssd")["io_errors"] == tier(cache, "ssd")["damaged"] == 0


async def test_a_cache_closes_while_its_target_is_away():
    path = guest.store_on("fabrics")
    await (cache := open_cache(ssd={"path": path}, transfer={"timeout": 1})).open()
    await put(cache, chain("a", 2))
    await cache.flush()
    await put(cache, chain("b", 2))
    with guest.target_away():
        await asyncio.wait_for(cache.close(), 30)
    async with open_cache(ssd={"path": path}) as cache:
        assert (await get(cache, chain("a", 2))).blocks == 2


async def test_a_deallocation_that_hangs_does_not_stop_the_event_loop():
    async with open_cache(ssd={"path": (path := guest.store_on("fabrics"))}) as cache:
        with guest.target_away():
            await get(cache, chain("a", 1))
            discarding = asyncio.ensure_future(asyncio.to_thread(discard_the_last_page, path))
            await asyncio.sleep(1)
            assert (await get(cache, chain("a", 1))).reason == "miss" and not discarding.done()
        await discarding


def discard_the_last_page(path):
    with path.open("r+b") as file:
        block.discard(file.fileno(), [Command(DRIVES["exported"].size_bytes - 4096, [], 4096)])


async def test_a_device_that_is_removed_gives_counted_misses():
    async with open_cache(ssd={"path": guest.store_on("fabrics")}) as cache:
        await put(cache, chain("a", 2))
        await cache.flush()
        guest.disconnect()
        assert (await get(cache, chain("a", 2))).blocks == (await put(cache, chain("b", 2))).blocks == 0
        assert tier(cache, "ssd")["damaged"] + tier(cache, "ssd")["io_errors"] == 2
