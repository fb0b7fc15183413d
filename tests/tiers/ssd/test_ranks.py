"""Processes that share a store: shards stay together, one copy is written once, and a hit counts in all of them."""

import asyncio
import fcntl
import io
import os
import random
import signal
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

import kvtier
from kvtier.policy.uses import BlockUse
from kvtier.tiers.ssd.format.superblock import DEVICE_BOARD_OFFSET, USES_LOCK, Superblock, board_size_bytes
from kvtier.tiers.ssd.sharing.board import ChangeBoard
from kvtier.tiers.ssd.sharing.locks import Locks, set_range
from kvtier.tiers.ssd.sharing.use_ring import UseRing
from kvtier.tiers.ssd.tier import SsdTier
from tests.support import processes
from tests.support.blocks import BLOCK, KIB, MIB, chain, get, open_tier, put, ssd_cache, tier
from tests.support.fake_time import on_fake_time

CHUNKS = kvtier.digest({"pool": "kv"})
RAM = {"capacity": MIB}


@asynccontextmanager
async def opened(path, count, capacity=16 * MIB, **settings):
    async with AsyncExitStack() as stack:
        caches = [ssd_cache(path, capacity, worker={"rank": n, "count": count}, **settings) for n in range(count)]
        for cache in caches:
            await stack.enter_async_context(cache)
        await asyncio.sleep(0.02)  # until the first has noticed the others
        yield caches


def shards(caches, shard_of=CHUNKS):
    return [cache.scoped(kvtier.digest({"rank": n}), shard_of=shard_of) for n, cache in enumerate(caches)]


async def put_all(views, keys, size=BLOCK):
    stored = await asyncio.gather(*(put(view, keys, size) for view in views))
    return [own.blocks for own in stored]


async def hits(views, keys):
    return [hit.blocks for hit in await asyncio.gather(*(get(view, keys) for view in views))]


def written_blocks(caches):
    return sum(tier(cache, "ssd")["written_bytes"] for cache in caches) / BLOCK


async def write_over(cache, view, key):
    """Have a cache lease again the segment in which one of a view's blocks lies."""
    await cache.find([b"absent"])
    ssd = open_tier(cache, "ssd")
    slot = ssd.blocks.table.find(*view._calls.chain([key], None).keys)
    extents = next(store.extents for store in ssd.stores if store.extents.offset_of(slot))
    segment = extents.segment_at(extents.offset_of(slot))
    await asyncio.sleep(1.1)  # until its writer has let go of it
    store = next(own for own in ssd.stores if own.extents is extents)
    async with store.tailer.lock:
        await store.tailer.follow()
        assert store._pool.lock(segment.number)
        renewed = await store.tailer.start_lease(segment, 0, 0)
    done = asyncio.Event()
    store.committer.open(renewed, 0, lambda: store._pool.release(renewed, done.set), [], None, is_blank=False).release()
    await done.wait()


# Shards


@pytest.mark.parametrize("encrypted", [False, True])
@pytest.mark.parametrize(("shard_of", "expected"), [(CHUNKS, [0, 0, 0]), (None, [4, 0, 4])], ids=["shards", "control"])
@on_fake_time
async def test_a_chunk_that_loses_one_shard_is_gone_for_every_rank(fake, tmp_path, shard_of, expected, encrypted):
    (key_file := tmp_path / "key").write_text(os.urandom(32).hex())
    key_file.chmod(0o600)
    ssd, lost, kept = {"key_file": key_file} if encrypted else {}, chain("lost", 4), chain("kept", 4)
    async with opened(tmp_path / "store", 3, ssd=ssd) as caches:
        await put_all(shards(caches, shard_of), lost)
    async with opened(tmp_path / "store", 3, ssd=ssd) as caches:  # the records say which blocks belong together
        await write_over(caches[0], (views := shards(caches, shard_of))[1], lost[0])
        await caches[1].find([b"absent"])
        assert await hits(views, lost) == expected
        await put_all(views, lost)
        await put_all(views[:1], kept)
        assert await hits(views, lost) == [4, 4, 4]
        assert await hits(views, kept) == [4, 0, 0], "a rank may be alone on its store"


async def agreement(path, shard_of, **settings):
    """Serve chats on a full store, with a restart. Return the share of the loaded blocks that all ranks have."""
    draw, turns, usable, loaded = random.Random(0), Counter(), 0, 0
    for steps in range(100), range(100, 160):
        async with opened(path, 4, **settings) as caches:
            views = shards(caches, shard_of)
            for step in steps:
                turns[chat := step // 4 + draw.randrange(30)] += 1
                each = await hits(views, keys := chain(chat, 4 + 3 * turns[chat]))
                usable, loaded = usable + min(each), loaded + sum(each) / len(each)
                await put_all(views, keys)
            assert all(tier(cache, "ssd")["evictions"]["capacity"] for cache in caches)
    assert usable > 300
    return usable / loaded


@pytest.mark.slow
@pytest.mark.parametrize("drives", [1, 2])
@on_fake_time
async def test_on_a_full_store_ranks_can_use_what_they_load(fake, tmp_path, drives):
    for name in "shards", "control":
        (tmp_path / name).mkdir()
    together, apart = ([tmp_path / name / str(drive) for drive in range(drives)] for name in ("shards", "control"))
    assert await agreement(together, CHUNKS) >= 0.98
    assert await agreement(apart, None) < 0.97


@pytest.mark.parametrize("in_turn", [False, True], ids=["in step", "one after the other"])
@pytest.mark.parametrize("shard_of", [CHUNKS, None], ids=["shards", "control"])
@on_fake_time
async def test_a_write_budget_admits_all_shards_of_a_chunk_or_none(fake, tmp_path, shard_of, in_turn):
    burst_bytes, rate = 2 * MIB, 64 * KIB
    budget = {"write_budget_per_day": burst_bytes + 86400 * rate, "write_burst": burst_bytes}
    async with opened(tmp_path, 4, ssd=budget) as caches:
        views, admitted, began_s = shards(caches, shard_of), [], fake.now_s
        for keys in (chain(prompt, 12) for prompt in range(6)):
            admitted.append([(await put(v, keys)).blocks for v in views] if in_turn else await put_all(views, keys))
            await asyncio.sleep(2.5)
        allowed_bytes = burst_bytes + rate * (fake.now_s - began_s)
        assert 0.6 * allowed_bytes < sum(tier(cache, "ssd")["flash_bytes"] for cache in caches) <= allowed_bytes
    assert min(admitted[-1]) < 12
    assert all(len(set(each)) == 1 for each in admitted) == bool(shard_of), admitted


@on_fake_time
async def test_a_rank_that_is_too_busy_for_a_chunk_spares_the_others_its_shards(fake, tmp_path):
    async with opened(tmp_path, 2, host=RAM, transfer={"when_busy": "drop"}) as caches:
        views, fake.drive.bytes_per_s = shards(caches), MIB
        await put(caches[0], chain("backlog", 40))
        for view in views:
            await put(view, chain("refused", 2))
        assert [tier(cache, "ssd")["dropped_writes"]["busy"] for cache in caches] == [2, 2]
        await put(views[1], chain("control", 2))
        assert tier(caches[1], "ssd")["dropped_writes"]["busy"] == 2


def test_shard_of_must_be_a_digest(tmp_path):
    with pytest.raises(kvtier.KVTierError, match="shard_of must be 16 bytes"):
        ssd_cache(tmp_path).scoped(CHUNKS, shard_of="kv")


# One copy


@pytest.mark.parametrize(("drives", "size"), [(1, BLOCK), (2, BLOCK), (1, 300 * KIB)], ids=["one", "two", "spanning"])
@on_fake_time
async def test_a_copy_that_all_ranks_put_is_written_once(fake, tmp_path, drives, size):
    paths, keys = [tmp_path / str(drive) for drive in range(drives)], chain("latent", 6)
    async with opened(paths, 4) as caches:
        assert await put_all(caches, keys, size) == [6] * 4
        assert all([await cache.flush() for cache in caches])
        assert written_blocks(caches) == 6 * size / BLOCK
        assert sum(tier(cache, "ssd")["flash_bytes"] for cache in caches) < 2 * 6 * size
        assert [(await get(cache, keys, size)).blocks for cache in caches] == [6] * 4


@on_fake_time
async def test_control_without_claims_each_rank_writes_a_copy(fake, tmp_path, monkeypatch):
    monkeypatch.setattr(Locks, "has_company", False)
    async with opened(tmp_path, 4) as caches:
        await put_all(caches, chain("latent", 6))
        assert written_blocks(caches) == 4 * 6


def stall(cache):
    """Make a cache's writes wait, after they have claimed their blocks, until the event is set."""
    puts, go = open_tier(cache, "ssd").store.puts, asyncio.Event()
    write = puts.write

    async def stalled(*arguments):
        await go.wait()
        return await write(*arguments)

    puts.write = stalled
    return go


@on_fake_time
async def test_a_flush_waits_for_the_copy_that_another_rank_writes_and_syncs_it(fake, tmp_path):
    async with opened(tmp_path, 2, host=RAM) as (writer, other):
        go, keys, drive, synced_s = stall(writer), chain("latent", 4), open_tier(other, "ssd").store.drive, []
        drive.sync = lambda sync=drive.sync: synced_s.append(fake.now_s) or sync()
        await put(writer, keys)
        await put(other, keys)
        flush = asyncio.create_task(other.flush())
        await asyncio.sleep(0.5)
        assert not flush.done()
        go.set()
        assert await flush and written_blocks([other]) == 0
        assert len(synced_s) == 1 and synced_s[0] >= max(at_s for at_s, kind, _ in fake.drive.log if kind == "write")
        async with ssd_cache(tmp_path) as fresh:
            assert (await get(fresh, keys)).blocks == 4


@on_fake_time
async def test_one_rank_takes_over_from_a_writer_that_is_stuck(fake, tmp_path):
    async with opened(tmp_path, 4, host=RAM) as (stuck, *others):
        go, chains = stall(stuck), [chain(prompt, 4) for prompt in range(3)]
        for keys in chains:
            await put(stuck, keys)
            await put_all(others, keys)
        flushed, took_s = await fake.timed(asyncio.gather(*(cache.flush() for cache in others)))
        assert all(flushed) and 0.9 < took_s < 1.2 and written_blocks(others) == 3 * 4
        go.set()


@on_fake_time
async def test_a_rank_takes_no_copy_that_was_purged_or_has_another_size(fake, tmp_path):
    async with opened(tmp_path, 2) as (first, second):
        keys = chain("sizes", 2)
        await asyncio.gather(put(first, keys), put(second, keys, 2 * BLOCK))
        assert written_blocks([second]) == 4
    async with opened(tmp_path, 2, host=RAM) as (first, second):
        go, keys = stall(first), chain("purged", 2)
        await put(first, keys, tenant="acme")
        await put(second, keys, tenant="acme")
        await second.purge(tenant="acme")
        go.set()
        await asyncio.gather(first.flush(), second.flush())
        assert [await cache.find(keys, tenant="acme") for cache in (first, second)] == [0, 0]


_CLAIM_AND_HANG = """
    from kvtier.tiers.ssd.log.puts import PutWriter

    async def hang(*_):
        print(flush=True)
        time.sleep(600)

    async def main():
        PutWriter.write = hang
        async with ssd_cache(sys.argv[1]) as cache:
            await put(cache, chain("latent", 4))

    asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_writer_that_is_killed_or_stopped_costs_the_others_nothing(tmp_path, ending):
    async with ssd_cache(tmp_path, host=RAM) as cache:
        with processes.started(_CLAIM_AND_HANG, tmp_path) as writer:
            writer.stdout.readline()
            await put(cache, keys := chain("latent", 4))
            await asyncio.sleep(0.1)
            assert written_blocks([cache]) == 0
            writer.send_signal(ending)
            assert await cache.flush() and written_blocks([cache]) == 4
    async with ssd_cache(tmp_path) as fresh:
        assert (await get(fresh, keys)).blocks == 4


# Hits


@pytest.mark.parametrize(
    ("drives", "host", "is_shared"),
    [(1, RAM, True), (1, RAM, False), pytest.param(2, None, True, marks=pytest.mark.slow)],
)
@on_fake_time
async def test_a_hit_in_one_process_keeps_a_block_from_the_writes_of_another(
    fake, tmp_path, monkeypatch, drives, host, is_shared
):
    if not is_shared:
        monkeypatch.setattr(SsdTier, "share_use", lambda *_, **__: None)
    paths, hot = [tmp_path / str(drive) for drive in range(drives)], chain("hot", 4)
    async with opened(paths, 1, 4 * MIB * drives, host=host) as (reader,), ssd_cache(paths, 4 * MIB * drives) as writer:
        await put(reader, hot)
        await reader.flush()
        await asyncio.sleep(1.1)  # until the reader has let go of its segment
        assert (await get(reader, hot)).by_tier == {"host" if host else "ssd": 4}
        for turn in range(12 * drives):
            await put(writer, chain(turn, 8), 64 * KIB)
        assert (await get(writer, hot)).blocks == (4 if is_shared else 0)


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "control"])
@on_fake_time
async def test_a_hit_from_a_pool_counts_although_its_process_has_not_read_the_record(
    fake, tmp_path, monkeypatch, is_shared
):
    if not is_shared:
        monkeypatch.setattr(SsdTier, "share_use", lambda *_, **__: None)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        pool, hot = {"path": f"{folder}/pool", "capacity": 4 * MIB}, chain("hot", 4)
        async with opened(tmp_path, 2, 4 * MIB, host=pool) as (first, reader), ssd_cache(tmp_path, 4 * MIB) as writer:
            await put(first, hot)
            await asyncio.sleep(1.1)
            assert (await get(reader, hot)).by_tier == {"host": 4} and not tier(reader, "ssd")["blocks"]
            for turn in range(12):
                await put(writer, chain(turn, 8), 64 * KIB)
            assert (await get(writer, hot)).blocks == (4 if is_shared else 0)


@on_fake_time
async def test_hits_write_nothing_to_the_store_and_a_purge_leaves_no_trace_of_them(fake, tmp_path):
    keys = chain("hot", 2)
    async with ssd_cache(tmp_path) as cache:
        await put(cache, keys)
        await asyncio.sleep(1.1)
        trace, (board,) = cache._calls.chain(keys, None).keys[-1][:8], tmp_path.glob("*.board")
        await get(cache, keys)
        assert trace not in board.read_bytes(), "a process that is alone tells nobody"
        async with opened(tmp_path, 1):
            before_bytes = fake.drive.moved_bytes("write")
            await get(cache, keys)
            assert trace in board.read_bytes() and fake.drive.moved_bytes("write") == before_bytes
            await cache.purge(everything=True)
            assert trace not in board.read_bytes()


def rings_on_a_device(tmp_path):
    """Return two processes' rings in the header of a file that is laid out like a device."""
    layout = Superblock.plan_device(bytes(16), 64 * MIB, 0, 0)
    (node := tmp_path / "device").write_bytes(bytes(layout.header_bytes))
    boards = [ChangeBoard.on_device(node, layout.segments, layout.uses_bytes(on_device=True)) for _ in range(2)]
    return node, boards, [UseRing(board) for board in boards]


@on_fake_time
async def test_the_ring_wraps_and_survives_garbage_and_a_stuck_writer(fake, tmp_path):
    node, boards, (writer, reader) = rings_on_a_device(tmp_path)
    uses, room = [BlockUse(number, 1 + number % 256, bool(number % 2)) for number in range(3000)], 1023
    for start, stop in (0, 700), (700, 1400):
        writer.post(uses[start:stop])
        assert reader.read() == uses[start:stop] and writer.read() == []
    writer.post(uses[1400:2200])
    writer.post(uses[2200:])
    assert reader.read() == uses[-room:]
    with io.FileIO(node, "r+") as stuck:
        assert set_range(stuck, fcntl.F_WRLCK, USES_LOCK, USES_LOCK + 1)
        boards[0].write_uses(0, b"\xff" * boards[0].uses_bytes)
        assert len(reader.read()) <= 1
        writer.post(uses[:1])
        reader.read()
        writer.post(uses[1:3])
        assert reader.read() == uses[1:3]
    assert node.read_bytes()[DEVICE_BOARD_OFFSET:].startswith(bytes(len(boards[0].read())))
    for board in boards:
        board.close(idle=True)


@pytest.mark.parametrize("capacity_bytes", [64 * MIB, 8191 << 30, 8192 << 30, 30 << 40])
def test_a_new_device_has_room_for_the_ring(capacity_bytes):
    layout = Superblock.plan_device(bytes(16), capacity_bytes, 0, 0)
    end = DEVICE_BOARD_OFFSET + board_size_bytes(layout.segments) + layout.uses_bytes(on_device=True)
    assert layout.uses_bytes(on_device=True) == layout.uses_bytes(on_device=False) and end <= layout.header_bytes
