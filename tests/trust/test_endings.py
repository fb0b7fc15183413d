"""A cache that is closed while it opens, or never, takes nothing down with it."""

import asyncio
import ctypes
import itertools

import pytest
import uvloop

from kvtier import KVTierError
from kvtier.engine.purges import Purges
from kvtier.memory.arena import Arena
from kvtier.tiers.ssd.index.board_view import BoardView
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.sharing.rule_store import RuleStore
from tests.support.blocks import MIB, chain, open_cache, put, ssd_cache
from tests.support.fake_time import on_fake_time
from tests.trust.audit import is_locked


@on_fake_time
async def test_a_close_that_gives_up_on_a_hung_open_leaves_the_store_free(fake, store, monkeypatch):
    submit, left = fake.drive.submit, 0

    def hang_in_the_end(*command):
        nonlocal left
        fake.drive.hung, left = left == 0, left - 1
        submit(*command)

    await (cache := ssd_cache(store, MIB)).open()
    await cache.close()
    monkeypatch.setattr(fake.drive, "submit", hang_in_the_end)
    for commands in itertools.count():
        left, cache = commands, open_cache(ssd={"path": store, "write_budget_per_day": "1GiB"})
        opening = asyncio.ensure_future(cache.open())
        await asyncio.sleep(0.1)
        if opening.done():
            break
        await cache.close()
        fake.drive.release()
        with pytest.raises(KVTierError, match="closed while it was opening"):
            await opening
        assert not is_locked(store), commands
    left = -1
    await opening
    await cache.close()
    assert commands > 2


def test_an_arena_that_is_closed_is_not_touched(monkeypatch):
    monkeypatch.setattr(ctypes, "memset", lambda *_: pytest.fail("this memory may be somebody else's by now"))
    (arena := Arena(MIB)).close()
    arena.touch(MIB)
    assert arena.pinning == "none"


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
@pytest.mark.slow
def test_a_cache_whose_loop_ends_in_a_write_holds_up_no_purge(store, monkeypatch, new_loop):
    async def forget():
        await (cache := ssd_cache(store, 8 * MIB)).open()
        await put(cache, chain("first", 1))
        monkeypatch.setattr(BoardView, "announce", lambda *_: asyncio.Event().wait())
        await put(cache, chain("second", 1))
        return cache

    async def purge():
        async with open_cache(ssd={"path": store}, transfer={"timeout": "2s"}) as cache:
            await cache.purge(everything=True)

    with asyncio.Runner(loop_factory=new_loop) as runner:
        forgotten = runner.run(forget())
    monkeypatch.undo()
    asyncio.run(purge())
    assert not is_locked(store)
    with pytest.raises(KVTierError, match="closed"):
        forgotten.lookup(chain("first", 1))


@pytest.mark.parametrize("purge_waits_s", [0.95, 30])
@on_fake_time
async def test_a_close_ends_a_purge_with_an_error_and_does_not_cancel_its_caller(
    fake, store, monkeypatch, purge_waits_s
):
    async def stuck(*_, **__):
        await asyncio.Event().wait()

    await (cache := ssd_cache(store, MIB)).open()
    monkeypatch.setattr(RuleStore, "add", stuck)
    monkeypatch.setattr(RuleStore, "follow", stuck)
    purging = asyncio.ensure_future(cache.purge(tenant="acme", timeout=purge_waits_s))
    await asyncio.sleep(1)
    await cache.close()
    await asyncio.wait([purging])
    assert not purging.cancelled() and "could not be recorded" in str(purging.exception())


async def test_so_does_a_close_without_a_store(monkeypatch):
    await (cache := open_cache()).open()
    monkeypatch.setattr(Purges, "remove", lambda *_: asyncio.Event().wait())
    purging = asyncio.ensure_future(cache.purge(tenant="acme"))
    await asyncio.sleep(0)
    await cache.close()
    await asyncio.wait([purging])
    assert not purging.cancelled() and "closed during the purge" in str(purging.exception())


async def test_a_close_ends_a_find_with_an_error_and_does_not_cancel_its_caller(store, monkeypatch):
    async with ssd_cache(store, MIB) as cache, ssd_cache(store, MIB) as other:
        await put(other, chain("a", 1))
        await other.flush()
        monkeypatch.setattr(LogTailer, "follow", lambda *_: asyncio.Event().wait())
        finding = asyncio.ensure_future(cache.find(chain("a", 1)))
        await asyncio.sleep(0)
    with pytest.raises(KVTierError, match="closed"):
        await finding
