"""A purge costs what it removes. It still finds every payload that it covers, with a record or without."""

import asyncio
import errno

import pytest

from kvtier.runtime import clock
from tests.support import processes
from tests.support.blocks import KIB, MIB, chain, get, on_disk, open_tier, put, ssd_cache, tier
from tests.support.drives import Faults
from tests.support.work import lines_run
from tests.tiers.ssd.test_copies import move

A, SYSTEM = chain("a", 4), chain("system", 1)
OVERWRITE = {"erase": "overwrite"}


async def erased_by(cache, **purge):
    before = tier(cache, "ssd")["erased_bytes"]
    await cache.purge(**purge)
    return tier(cache, "ssd")["erased_bytes"] - before


@pytest.mark.parametrize("what", ["tenant", "prefix", "branch"])
async def test_a_small_purge_does_as_much_in_a_full_store_as_in_an_empty_one(tmp_path, what):
    async def work(chains):
        async with ssd_cache(tmp_path / str(chains), 32 * MIB) as cache:
            for number in range(chains):
                await put(cache, SYSTEM + chain(number, 49), 4 * KIB)
            keys = SYSTEM * (what == "branch") + A
            await put(cache, keys, 4 * KIB, tenant="acme" if what == "tenant" else None)
            await cache.flush()
            options = {"tenant": "acme"} if what == "tenant" else {"prefix": keys, "start": len(keys) - len(A)}
            with lines_run() as lines:
                assert await erased_by(cache, **options) == 16 * KIB
            return lines.count

    assert await work(100) < 1.5 * await work(3)


async def test_free_room_is_gone_over_once_whoever_purges_or_writes(store):
    async with ssd_cache(store, 2 * MIB, ssd=OVERWRITE) as writer:
        for number in range(150):  # the log wraps, so free room has old payloads
            await put(writer, chain(number, 1), 20 * KIB)
        await put(writer, chain("decoded", 1), 100, phase="decode")  # another stream, so a segment of its own
        await writer.flush()
        erased = []
        for number in range(3):
            async with ssd_cache(store, None, ssd=OVERWRITE) as purger:
                erased.append(await erased_by(purger, tenant="nobody"))
            await put(writer, chain(("later", number), 1), 100, phase="decode")
            await writer.flush()
    async with ssd_cache(store, None, ssd=OVERWRITE) as purger:
        erased.append(await erased_by(purger, tenant="nobody"))
    assert erased[0] > 0 and erased[1:] == [0, 0, 0]


@pytest.mark.parametrize("then", ["nothing", "another writer", "a reboot"])
async def test_the_payload_of_a_writer_that_was_killed_before_its_record_is_erased(store, monkeypatch, then):
    async with ssd_cache(store) as cache:
        await put(cache, chain("first", 1))
        await cache.purge(tenant="nobody")
    clean = (board := next(store.glob("*.board"))).read_bytes()
    killed = f"""
        from kvtier.tiers.ssd.log.writer import LogWriter
        LogWriter._record = lambda *_: os._exit(0)
        with kvtier.BlockingBlockCache('test', kvtier.Settings(ssd={{'path': sys.argv[1]}})) as cache:
            cache.put({A}, payloads({A}), tenant='acme')
    """
    await asyncio.to_thread(processes.run, killed, store)
    if then == "a reboot":  # after which the board may be as old as it likes
        board.write_bytes(clean)
        monkeypatch.setattr(clock, "boot_id", lambda: b"another boot id.")
    async with ssd_cache(store) as writer, ssd_cache(store) as purger:
        if then == "another writer":
            await put(writer, chain("small", 1), 100)
            await writer.flush()
        assert on_disk(store, A[1:]) == 3
        await purger.purge(tenant="acme")
    assert on_disk(store, A) == 0


async def test_so_is_that_of_a_running_writer_whose_write_failed_half_way(store, monkeypatch):
    async with ssd_cache(store) as writer, ssd_cache(store) as purger:
        await put(writer, chain("first", 1))
        await writer.flush()
        with monkeypatch.context() as patch:
            patch.setattr(
                "kvtier.tiers.ssd.log.payloads.PayloadWrite.faults", lambda _: dict.fromkeys(range(4), "io_error")
            )
            await put(writer, A, tenant="acme")
        assert on_disk(store, A) == 4
        await purger.purge(tenant="acme")
        assert on_disk(store, A) == 0


@pytest.mark.parametrize("purger", ["the mover", "a follower", "a newcomer"])
async def test_the_old_copy_of_a_moved_block_is_erased_too(store, purger):
    async with ssd_cache(store, 8 * MIB) as mover, ssd_cache(store, None) as tailer:
        await put(mover, A[:1])
        await mover.flush()
        assert (await get(tailer, A[:1])).blocks == 1
        await move(mover, A[:1])
        async with ssd_cache(store, None) as newcomer:
            await {"the mover": mover, "a follower": tailer, "a newcomer": newcomer}[purger].purge(prefix=A)
    assert on_disk(store, A) == 0


async def test_a_segment_whose_records_could_not_be_read_at_open_is_not_passed_over(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store) as cache:
        await put(cache, A)
        first = open_tier(cache, "ssd").store.layout.index_offset(0)
    faults.errno, faults.only = {"read": errno.EIO}, lambda commands: any(c.offset == first for c in commands)
    async with ssd_cache(store) as cache:
        faults.errno = {}
        assert cache.lookup(A) == 0
        await cache.purge(everything=True)
    assert on_disk(store, A) == 0


async def test_purges_that_come_together_share_their_work(store, monkeypatch):
    faults = Faults(monkeypatch)

    async def commands_for(count):
        before = len(faults.issued)
        await asyncio.gather(*(cache.purge(tenant=f"{count}/{number}") for number in range(count)))
        return len(faults.issued) - before

    async with ssd_cache(store) as cache:
        await put(cache, A, tenant="200/199")
        await cache.flush()
        assert await commands_for(200) < 3 * await commands_for(1)
        assert on_disk(store, A) == 0
