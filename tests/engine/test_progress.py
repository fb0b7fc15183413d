"""Deadlines, cancels and a drive that hangs or fails."""

import asyncio
import errno
import threading
import weakref
from contextlib import nullcontext

import numpy as np
import pytest

import kvtier
from kvtier.engine.calls.call import Call
from kvtier.memory import copier, staging
from tests.support.blocks import (
    BLOCK,
    KIB,
    MIB,
    chain,
    check,
    empties,
    get,
    held_resources,
    page_aligned,
    payloads,
    prefilled,
    put,
    settled,
    ssd_cache,
    tier,
    until,
)
from tests.support.drives import Faults, is_index


@pytest.fixture
def drive(monkeypatch):
    return Faults(monkeypatch)


@pytest.fixture
def two_staging_buffers(monkeypatch):
    for use in staging.SHARES:
        monkeypatch.setitem(staging.SHARES, use, 2 * BLOCK)


async def hold_every_staging_buffer(cache, drive):
    for key in (b"a", b"b", b"c"):
        await put(cache, [key])
    await cache.flush()
    drive.hung |= {"read", "write"}
    for count, (call, key) in enumerate([(get, b"a"), (put, b"x"), (get, b"b"), (put, b"y")], 1):
        waiting = asyncio.ensure_future(call(cache, [key]))
        await until(lambda count=count: len(drive.waiting) == count)
        waiting.cancel()
    drive.hung.clear()


async def test_with_every_buffer_held_calls_end_and_releasing_one_restores_progress(store, drive, two_staging_buffers):
    async with ssd_cache(store) as cache:
        await hold_every_staging_buffer(cache, drive)
        assert (await get(cache, [b"c"], timeout=0.05)).reason == "timeout"
        assert (await put(cache, [b"d"], timeout=0.05)).reason == "timeout"
        waiting = asyncio.gather(get(cache, [b"c"]), put(cache, [b"d"]))
        await until(lambda: cache.stats()["staging"]["queued_bytes"] == 2 * BLOCK)
        drive.release(2)
        assert [result.blocks for result in await waiting] == [1, 1]
        drive.release()
        await settled(cache)


async def test_when_busy_drop_gives_up_at_once(store, drive, two_staging_buffers):
    async with ssd_cache(store, transfer={"when_busy": "drop", "timeout": "1h"}) as cache:
        await hold_every_staging_buffer(cache, drive)
        assert (await get(cache, [b"c"])).reason == (await put(cache, [b"d"])).reason == "busy"
        drive.release()
        await settled(cache)
        assert (await put(cache, chain("more than the buffers", 70))).blocks == 70


async def test_a_put_waits_for_host_blocks_that_a_slow_drive_still_needs(store, drive):
    async with ssd_cache(store, host={"capacity": 4 * BLOCK}) as cache:
        drive.hung.add("write")
        assert (await put(cache, chain("a", 4))).blocks == 4
        assert (await put(cache, chain("b", 4), timeout=0.05)).reason == "timeout"
        assert (await get(cache, chain("a", 4))).by_tier == {"host": 4}
        waiting = asyncio.ensure_future(put(cache, chain("b", 4)))
        drive.release()
        assert (await waiting).blocks == 4
        assert await cache.flush()
        assert (await get(cache, chain("a", 4))).by_tier == {"ssd": 4}


async def test_a_late_read_reaches_neither_the_caller_nor_another_block(store, drive):
    keys = chain("a", 4)
    async with ssd_cache(store) as cache:
        await put(cache, keys)
    async with ssd_cache(store, host={"capacity": 8 * BLOCK}) as cache:
        drive.hung.add("read")
        buffers = empties(4)
        assert (await cache.get(keys, buffers, timeout=0.02)).reason == "timeout"
        drive.hung.clear()
        for name in "bcd":
            await put(cache, chain(name, 4))
        drive.release()
        await settled(cache)
        assert buffers == empties(4)
        assert (await get(cache, chain("d", 4))).by_tier == {"host": 4}


@pytest.mark.parametrize("end", ["timeout", "cancel"])
async def test_a_zero_copy_get_waits_for_the_drive_even_so(store, drive, end):
    keys, buffers = chain("a", 4), page_aligned(empties(4))
    async with ssd_cache(store) as cache:
        await put(cache, keys)
        drive.hung.add("read")
        call = asyncio.create_task(cache.get(keys, buffers, zero_copy=True, timeout=0.02 if end == "timeout" else None))
        await until(lambda: drive.waiting)
        for _ in range(3):
            if end == "cancel":
                call.cancel()
            assert not (await asyncio.wait([call], timeout=0.03))[0]
        drive.release()
        await asyncio.wait([call])
        assert call.cancelled() if end == "cancel" else call.result().reason == "timeout"
        assert not held_resources(cache)


async def cancel_during_a_copy(monkeypatch, store):
    """Return the caller's buffer as it was when the cancelled get ended, and after all has settled."""
    begun, go_on, copy = threading.Event(), threading.Event(), copier.copy_runs

    def slow_copy(source, dest):
        begun.set()
        go_on.wait()
        copy(source, dest)

    async with ssd_cache(store, host={"capacity": 4 * MIB}) as cache:
        await put(cache, [b"k"], 2 * MIB)
        monkeypatch.setattr(copier, "copy_runs", slow_copy)
        buffer = bytearray(2 * MIB)
        call = asyncio.create_task(cache.get([b"k"], [buffer]))
        await until(begun.is_set)
        call.cancel()
        if not (await asyncio.wait([call], timeout=0.1))[0]:
            go_on.set()
            await asyncio.wait([call])
        at_the_end = bytes(buffer)
        go_on.set()
        await settled(cache)
        return at_the_end, bytes(buffer)


async def test_cancelled_get_never_writes_to_the_callers_buffer_afterwards(monkeypatch, store):
    at_the_end, later = await cancel_during_a_copy(monkeypatch, store)
    assert at_the_end == later


async def test_control_without_the_loan_a_late_write_lands(monkeypatch, store):
    monkeypatch.setattr(Call, "loan", lambda self: nullcontext())
    at_the_end, later = await cancel_during_a_copy(monkeypatch, store)
    assert at_the_end != later


async def cancelled_after(work, turns):
    """Cancel after so many turns of the loop. Return whether that was before the end."""
    call = asyncio.create_task(work)
    for _ in range(turns):
        await asyncio.sleep(0)
    call.cancel()
    await asyncio.wait([call])
    return call.cancelled() or call.result() is None


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("zero_copy", [False, True])
@pytest.mark.parametrize("upper", [(), ("host",), ("hbm",), ("hbm", "host")], ids=lambda names: "+".join(names))
async def test_a_cancel_at_any_await_gives_everything_back(store, upper, zero_copy):
    tiers = {"hbm": {"capacity": MIB, "device": "cpu"}, "host": {"capacity": MIB}}
    size, moments, outcomes = 160 * KIB, [*range(14), 20, 30, 50, 100, 300, 1000, 30_000], set()
    async with ssd_cache(store, 64 * MIB) as cache:
        for turns in moments:
            await put(cache, chain(("old", turns), 4), size)
    async with ssd_cache(store, 64 * MIB, **{name: tiers[name] for name in upper}) as cache:
        for turns in moments:
            keys = chain(("new", turns), 4)
            buffers = page_aligned(payloads(keys, size))
            outcomes.add(await cancelled_after(cache.put(keys, buffers, zero_copy=zero_copy), turns))
            for buffer in buffers:
                buffer[:] = bytes(size)
            outcomes.add(
                await cancelled_after(cache.get(chain(("old", turns), 4), buffers, zero_copy=zero_copy), turns)
            )
            at_the_end = [buffer[:] for buffer in buffers]
            await settled(cache)
            assert [buffer[:] for buffer in buffers] == at_the_end
            await get(cache, keys, size)
            assert (await put(cache, keys, size)).blocks == (await get(cache, keys, size)).blocks == 4
    assert outcomes == {True, False}


@pytest.mark.parametrize(("code", "reason"), [(errno.EIO, "io_error"), (errno.ENOSPC, "full")])
async def test_a_failed_write_never_becomes_a_hit(store, drive, code, reason):
    async with ssd_cache(store) as cache:
        drive.only, drive.errno["write"] = lambda commands: not is_index(commands), code
        stored = await put(cache, chain("a", 4))
        assert (stored.blocks, stored.reason, cache.lookup(chain("a", 4))) == (0, reason, 0)
        drive.errno.clear()
        assert (await put(cache, chain("a", 4))).blocks == (await get(cache, chain("a", 4))).blocks == 4


@pytest.mark.parametrize("failing", ["payload", "index", "sync"])
async def test_a_flush_says_when_something_did_not_reach_the_store(store, drive, failing):
    async with ssd_cache(store, host={"capacity": MIB}) as cache:
        drive.only = lambda commands: is_index(commands) == (failing == "index")
        drive.errno["sync" if failing == "sync" else "write"] = errno.EIO
        assert (await put(cache, chain("a", 4))).blocks == 4
        assert not await cache.flush()
        assert (await get(cache, chain("a", 4))).by_tier == {"host": 4}
        drive.errno.clear()
        await put(cache, chain("a", 4))
        assert await cache.flush()
    async with ssd_cache(store) as cache:
        assert (await get(cache, chain("a", 4))).blocks == 4


async def test_a_flush_syncs_after_the_last_write(store, drive):
    async with ssd_cache(store, host={"capacity": MIB}) as cache:
        await put(cache, chain("a", 40))
        assert await cache.flush()
        kinds = [kind for kind, _ in drive.issued]
        await settled(cache)
        assert kinds[-2:] == ["write", "sync"]
        assert len(drive.issued) == len(kinds)


@pytest.mark.parametrize("zero_copy", [False, True])
async def test_a_failed_read_is_a_counted_miss(store, drive, zero_copy):
    keys, buffers = chain("a", 4), page_aligned(empties(4))
    async with ssd_cache(store) as cache:
        await put(cache, keys)
        drive.errno["read"] = errno.EIO
        hit = await cache.get(keys, buffers, zero_copy=zero_copy)
        check(keys, buffers, hit)
        assert (hit.blocks, hit.reason, tier(cache, "ssd")["io_errors"]) == (0, "io_error", 4)


async def test_close_is_bounded_with_a_hung_drive(store, drive):
    cache = ssd_cache(store, transfer={"timeout": "50ms"})
    await cache.open()
    await put(cache, chain("a", 2))
    await cache.flush()
    drive.hung |= {"read", "write", "sync"}
    calls = asyncio.gather(put(cache, chain("b", 2), timeout=3600), get(cache, chain("a", 2), timeout=3600))
    await until(lambda: len(drive.waiting) == 2)
    assert not await cache.flush()
    await cache.close()
    assert [result.reason for result in await calls] == ["closed", "closed"]
    async with ssd_cache(store) as cache:
        assert (await get(cache, chain("a", 2))).blocks == 2


async def test_a_call_says_so_if_a_close_leaves_its_buffers_with_a_hung_drive(store, drive):
    await prefilled(store, 16 * MIB, [keys := chain("a", 2)])
    await (cache := ssd_cache(store, transfer={"timeout": "50ms"})).open()
    drive.hung.add("read")
    call = asyncio.ensure_future(cache.get(keys, page_aligned(empties(2)), timeout=3600, zero_copy=True))
    await until(lambda: drive.waiting)
    await cache.close()
    with pytest.raises(kvtier.KVTierError, match="do not reuse"):
        await call


@pytest.mark.parametrize("size", [BLOCK, MIB])
async def test_blocks_that_wait_for_the_drive_do_not_keep_the_callers_buffers(store, drive, size):
    async with ssd_cache(store, 64 * MIB, host={"capacity": 8 * MIB}) as cache:
        drive.hung.add("write")
        buffers = [np.ones(size, np.uint8) for _ in range(4)]
        alive = list(map(weakref.ref, buffers))
        assert (await cache.put(chain("a", 4), buffers)).blocks == 4
        del buffers
        await until(lambda: drive.waiting)
        kept = sum(buffer() is not None for buffer in alive)
        drive.release()
    assert kept == 0
