"""Real processes on one store: starting together, following each other, and being killed."""

import asyncio
import random
from contextlib import AsyncExitStack, ExitStack

import pytest

from tests.support import processes
from tests.support.blocks import BLOCK, MIB, chain, get, prefilled, put, ssd_cache, tier

WRITER = """
    async def main(path, capacity, io, name, count):
        print("ready", flush=True)
        input()
        async with ssd_cache(path, int(capacity), io, host={"capacity": MIB}) as cache:
            for number in range(int(count)):
                await put(cache, chain((name, number), 5), BLOCK + 1)
                if number % 3 == 2 and await cache.flush():
                    print(number, flush=True)
    asyncio.run(main(*sys.argv[1:]))
"""


def start_together(stack, store, capacity, io, names, count):
    writers = [stack.enter_context(processes.started(WRITER, store, capacity, io, name, count)) for name in names]
    for writer in writers:
        assert writer.stdout.readline() == "ready\n"
    for writer in writers:
        writer.stdin.write("\n")
    return writers


async def found(cache, name, numbers):
    return [(await get(cache, chain((name, number), 5), BLOCK + 1)).blocks for number in numbers]


async def room(cache, name):
    """Return how many blocks the store holds once it has been filled."""
    for number in range(150):
        await put(cache, chain((name, number), 4))
    return sum(cache.lookup(chain((name, number), 4)) for number in range(150))


async def test_processes_that_create_a_store_together_lose_nothing(store):
    with ExitStack() as stack:
        for writer in start_together(stack, store, 32 * MIB, "auto", "abcd", 30):
            assert writer.wait() == 0
    async with ssd_cache(store, None) as cache:
        for name in "abcd":
            assert await found(cache, name, range(30)) == [5] * 30
    assert len(list(store.iterdir())) == 2


@pytest.mark.parametrize("locks", [True, False], ids=["locked", "control"])
async def test_two_writers_never_share_a_segment(store, monkeypatch, locks):
    if not locks:
        monkeypatch.setattr("kvtier.tiers.ssd.sharing.locks._call", lambda *_: 2)  # always F_UNLCK
    async with ssd_cache(store) as one, ssd_cache(store) as other:
        for number in range(3):
            for name, cache in (("a", one), ("b", other)):
                await put(cache, chain((name, number), 5), BLOCK + 1)
                await cache.flush()
    async with ssd_cache(store) as cache:
        assert (await found(cache, "a", range(3)) + await found(cache, "b", range(3)) == [5] * 6) == locks


async def test_find_and_get_see_what_another_process_flushed(store):
    async with ssd_cache(store) as cache:
        with ExitStack() as stack:
            assert start_together(stack, store, 16 * MIB, "auto", "a", 3)[0].wait() == 0
        keys = chain(("a", 0), 5)
        assert (cache.lookup(keys), await cache.find(keys), cache.lookup(keys)) == (0, 5, 5)
        async with ssd_cache(store) as other:
            await put(other, chain("b", 3))
        assert (await get(cache, chain("b", 3))).blocks == 3
        assert (await put(cache, keys, BLOCK + 1)).blocks == 5
        assert tier(cache, "ssd")["writes"] == 0


async def test_one_writer_can_fill_what_another_wrote_and_a_stale_reader_misses(store):
    async with ssd_cache(store, 4 * MIB) as stale, ssd_cache(store, 4 * MIB) as writer:
        for number in range(20):
            await put(stale, chain(number, 8))
        await stale.flush()
        assert await room(writer, "new") * BLOCK > 2.5 * MIB
        await writer.flush()
        assert stale.lookup(chain(0, 8)) == 8
        assert (await get(stale, chain(0, 8))).blocks == 0
        assert tier(stale, "ssd")["damaged"] == 0


@pytest.mark.slow
async def test_a_reader_beside_writers_that_wrap_the_store_gets_no_wrong_byte(store):
    hits, choose = 0, random.Random(0)
    async with ssd_cache(store, 4 * MIB) as cache:
        with ExitStack() as stack:
            writers = start_together(stack, store, 4 * MIB, "auto", "abc", 150)
            while any(writer.poll() is None for writer in writers):
                hits += sum(await found(cache, choose.choice("abc"), range(0, 150, 3)))
                await asyncio.sleep(0.005)
            assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert hits


@pytest.mark.parametrize("io", ["auto", "threads"])
@pytest.mark.slow
async def test_after_a_kill_flushed_blocks_hit_and_no_space_is_lost(tmp_path, store, io):
    for lives, name in enumerate("abcd", 1):
        with ExitStack() as stack:
            (writer,) = start_together(stack, store, 6 * MIB, io, name, 10**6)
            flushed = [int(writer.stdout.readline()) for _ in range(3 * lives)][-1]
            writer.kill()
            flushed = max([flushed, *map(int, writer.stdout.read().split())])
        async with ssd_cache(store, None, io) as cache:
            assert await found(cache, name, range(flushed - 5, flushed + 1)) == [5] * 6
            await found(cache, name, range(flushed, flushed + 10))
    lru = {"eviction": "lru"}  # ARC would rightly keep room for the blocks that were hit above
    async with ssd_cache(store, None, io, **lru) as cache, ssd_cache(tmp_path / "new", 6 * MIB, io, **lru) as new:
        survivor, fresh = await room(cache, "fill"), await room(new, "fill")
        assert survivor >= 0.9 * fresh


async def test_a_kill_during_creation_blocks_nobody(store):
    code = """
        def stall(*arguments):
            print("creating", flush=True)
            time.sleep(60)
        os.posix_fallocate = stall
        asyncio.run(ssd_cache(sys.argv[1]).open())
    """
    with processes.started(code, store) as creator:
        assert creator.stdout.readline() == "creating\n"
    async with ssd_cache(store) as cache:
        assert (await put(cache, chain("a", 2))).blocks == 2
    assert len(list(store.iterdir())) == 2


async def test_more_writers_than_segments_take_turns_and_evict_nothing(store):
    await prefilled(store, MIB, [chain("old", 1)], 4096)

    async def write(rank, cache):
        for number in range(5):
            assert (await put(cache, chain((rank, number), 1), 4096)).blocks == 1
            await asyncio.sleep(0.15)

    async with AsyncExitStack() as stack:
        caches = [await stack.enter_async_context(ssd_cache(store, None)) for _ in range(16)]
        assert tier(caches[0], "ssd")["segments"] < len(caches)
        await asyncio.gather(*(write(rank, cache) for rank, cache in enumerate(caches)))
        assert [tier(cache, "ssd")["evictions"]["reclaim"] for cache in caches] == [0] * len(caches)
        assert (await get(caches[0], chain("old", 1), 4096)).blocks == 1
