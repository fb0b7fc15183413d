"""A block that reclaim has moved lies in two places. Every process must count the same one."""

import asyncio

import pytest

from kvtier.runtime import clock
from kvtier.tiers.ssd.format.records import is_later, next_move
from kvtier.tiers.ssd.index.board_view import BoardView
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.sharing.rule_store import RuleStore
from tests.support.blocks import KIB, MIB, chain, get, on_disk, open_tier, prefilled, put, settled, ssd_cache, until


def home(cache, keys):
    extents = open_tier(cache, "ssd").store.extents
    slot = extents.blocks.table.find(cache._calls.chain(keys, None).keys[0])
    return extents.segment_at(extents.runs_of([slot])[0][0])


async def move(cache, keys):
    """Have reclaim empty the block's segment, whatever that is worth."""
    ssd, number = open_tier(cache, "ssd"), home(cache, keys).number
    await cache.flush()
    ssd.store._log.pause()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvtier.tiers.ssd.log.reclaim.next_to_reclaim", lambda *_: number)
        assert await ssd.store.reclaimer.reclaim()
    assert home(cache, keys).number != number


async def fill_a_segment(cache, name):
    await put(cache, keys := chain(name, 1), cache.stats()["tiers"]["ssd"]["segment_bytes"] - 4 * KIB)
    await cache.flush()
    cache.done(keys)


async def test_a_copy_counts_though_reclaim_put_it_in_an_older_lease(store):
    first, second = chain("first", 1), chain("second", 1)
    async with ssd_cache(store, 8 * MIB) as cache, ssd_cache(store, None) as follower:
        await put(cache, first)
        await move(cache, first)
        await fill_a_segment(cache, "filler")
        await put(cache, second)
        old = home(cache, second)
        await move(cache, second)
        new = home(cache, second)
        assert new.lease < old.lease
        async with ssd_cache(store, None) as newcomer:
            for other in (follower, newcomer):
                assert (await get(other, second)).blocks == 1
                assert home(other, second).number == new.number


async def test_a_move_that_its_killed_writer_did_not_announce_is_passed_on(store, monkeypatch):
    async def killed_first(*_):
        """The records are written, and the board is not."""
        return True

    first, second = chain("first", 1), chain("second", 1)
    async with ssd_cache(store, 8 * MIB) as follower:
        async with ssd_cache(store, None) as cache:
            await put(cache, first)
            await move(cache, first)
            await put(cache, second)
            await cache.flush()
            assert await follower.find(second) == 1
            with monkeypatch.context() as patch:
                patch.setattr(BoardView, "announce", killed_first)
                await move(cache, second)
            new = home(cache, second)
        await follower.find(chain("absent", 1))
        assert home(follower, second).number != new.number
        async with ssd_cache(store, None):
            await follower.find(chain("absent", 1))
        assert home(follower, second).number == new.number


async def test_two_processes_choose_the_same_of_two_copies_whose_times_and_leases_tie(store, monkeypatch):
    keys, now_ns = chain("both", 1), clock.wall_ns()
    monkeypatch.setattr(clock, "wall_ns", lambda: now_ns)
    monkeypatch.setattr(clock.AgeClock, "now_ns", lambda _: now_ns)
    async with ssd_cache(store, 8 * MIB) as one, ssd_cache(store, None) as other:
        with monkeypatch.context() as patch:
            patch.setattr(BoardView, "changes", lambda *_: {})  # both write before either hears of the other
            patch.setattr(BoardView, "is_current", lambda *_: True)
            for cache in (one, other):
                await put(cache, keys)
                await cache.flush()
        own = [home(cache, keys) for cache in (one, other)]
        assert own[0].number != own[1].number and own[0].lease == own[1].lease
        for cache in (one, other):
            await cache.find(chain("absent", 1))
        assert home(one, keys).number == home(other, keys).number


@pytest.mark.parametrize("size_bytes", [16 * KIB, 200 * KIB], ids=["one extent", "several"])
@pytest.mark.parametrize("lands", [True, False], ids=["written", "cancelled"])
async def test_a_copy_that_arrives_while_the_same_block_is_being_put_still_counts(store, lands, size_bytes):
    keys = chain("both", 1)
    async with ssd_cache(store, 8 * MIB) as slow, ssd_cache(store, None) as quick:
        ssd, go_on = open_tier(slow, "ssd"), asyncio.Event()

        async def held_up(*arguments, write=ssd.write):
            await go_on.wait()
            return await write(*arguments)

        ssd.write = held_up
        putting = asyncio.ensure_future(put(slow, keys, size_bytes))
        await until(lambda: ssd.blocks.pending_bytes)
        await put(quick, keys, size_bytes)
        assert await quick.flush() and await ssd.refresh()
        go_on.set() if lands else putting.cancel()
        await asyncio.wait([putting])
        await settled(slow)
        for cache in (slow, quick):  # as before it takes any segment for empty
            await open_tier(cache, "ssd").store.tailer.follow()
        assert (await get(slow, keys, size_bytes)).blocks == 1
        assert home(slow, keys).number == home(quick, keys).number


async def test_another_copy_counts_if_the_record_of_the_later_one_is_refused(store, monkeypatch):
    keys = chain("both", 1)
    async with ssd_cache(store, 8 * MIB) as first, ssd_cache(store, None) as second:
        ssd, refuse = open_tier(second, "ssd"), asyncio.Event()
        extents, write = ssd.store.extents, ssd.store.pages.write

        async def refused_late(number, page, records):
            if not any(extents.unrecorded.values()):  # a lease
                return await write(number, page, records)
            await refuse.wait()
            return False

        await put(first, keys)
        assert await first.flush()
        with monkeypatch.context() as patch:
            patch.setattr(ssd.store.pages, "write", refused_late)
            with monkeypatch.context() as deaf:
                deaf.setattr(BoardView, "changes", lambda *_: {})
                deaf.setattr(BoardView, "is_current", lambda *_: True)
                deaf.setattr(LogTailer, "catch_up", lambda *_: asyncio.sleep(0))
                await put(second, keys)
            open_tier(first, "ssd").store._log.pause()
            assert await ssd.refresh()
            earlier = home(first, keys).number
            assert home(second, keys).number != earlier
            assert earlier not in [facts.number for facts in ssd.store._pool.candidates()]
            refuse.set()
            await until(lambda: not extents.unrecorded)
        await ssd.store.tailer.follow()
        assert (await get(second, keys)).blocks == 1
        assert home(second, keys).number == earlier and not extents.fallback_segments


async def test_a_writer_learns_of_a_record_that_landed_although_it_was_refused(store, monkeypatch):
    """Another process may count on it, so the writer must not take its segment for empty."""
    async with ssd_cache(store, 8 * MIB) as cache:
        ssd = open_tier(cache, "ssd")
        write = ssd.store.pages.write

        async def lands_and_fails(number, page, records):
            return await write(number, page, records) and not any(ssd.store.extents.unrecorded.values())

        monkeypatch.setattr(ssd.store.pages, "write", lands_and_fails)
        await put(cache, keys := chain("landed", 1))
        assert not await cache.flush()
        open_tier(cache, "ssd").store._log.pause()
        assert (await get(cache, keys)).blocks == 1


async def test_a_flushed_copy_is_not_written_over_while_another_process_has_the_block_pending(store, monkeypatch):
    async with ssd_cache(store, 8 * MIB) as first, ssd_cache(store, None) as second:
        ssd, waiting, go_on = open_tier(second, "ssd"), asyncio.Event(), asyncio.Event()
        append = ssd.store._log.append

        async def append_late(*arguments):
            waiting.set()
            await go_on.wait()
            return await append(*arguments)

        monkeypatch.setattr(ssd.store._log, "append", append_late)
        putting = asyncio.ensure_future(put(second, keys := chain("both", 1)))
        await waiting.wait()
        await put(first, keys)
        assert await first.flush()
        open_tier(first, "ssd").store._log.pause()
        await until(lambda: ssd.store._locks.is_free(home(first, keys).number))
        await ssd.refresh()
        reusable = [facts.number for facts in ssd.store._pool.candidates()]
        go_on.set()
        await putting
        assert reusable and home(first, keys).number not in reusable


async def test_a_block_stays_where_it_was_if_the_record_of_its_move_is_refused(store, monkeypatch):
    async with ssd_cache(store, 8 * MIB) as cache:
        await put(cache, keys := chain("moved", 3))
        assert await cache.flush()
        ssd, old = open_tier(cache, "ssd"), home(cache, keys)
        write = ssd.store.pages.write

        async def leases_only(number, page, records):
            return len(records) == 1 and await write(number, page, records)

        monkeypatch.setattr(ssd.store.pages, "write", leases_only)
        monkeypatch.setattr("kvtier.tiers.ssd.log.reclaim.next_to_reclaim", lambda *_: old.number)
        ssd.store._log.pause()
        await ssd.store.reclaimer.reclaim()
        assert cache.stats()["tiers"]["ssd"]["io_errors"] == 1
        assert (await get(cache, keys)).blocks == 3 and home(cache, keys) is old and old.live_bytes


def test_the_count_of_moves_goes_round():
    assert next_move(255) == 0
    assert [is_later(*pair) for pair in ((1, 0), (0, 1), (0, 255), (255, 0), (7, 7))] == [True, False] * 2 + [False]


async def test_an_open_that_reads_both_copies_of_the_rules_as_they_are_written_looks_again(store, monkeypatch):
    read, torn = RuleStore._read, [[None, None]]

    async def torn_at_first(rule_store):
        return torn.pop() if torn else await read(rule_store)

    monkeypatch.setattr(RuleStore, "_read", torn_at_first)
    async with ssd_cache(store, 8 * MIB) as cache:
        assert not torn and (await put(cache, chain("a", 1))).blocks == 1


async def test_an_idle_process_puts_again_what_another_has_written_over(store):
    await prefilled(store, 2 * MIB, [keys := chain("a", 4)])
    async with ssd_cache(store, 2 * MIB) as idle, ssd_cache(store, 2 * MIB) as busy:
        for name in range(40):
            await put(busy, chain(name, 8))
        assert await busy.flush() and not on_disk(store, keys) and idle.lookup(keys) == 4
        assert (await put(idle, keys)).blocks == 4 and await idle.flush()
        assert (await get(busy, keys)).blocks == 4
