"""An unexpected exception ends its call at once, reaches the caller or the next flush, and leaks nothing.

Each case raises at the first call of one method, then at the second, and so on until the operation makes no more.
"""

import asyncio
import itertools
import logging
import os

import pytest

from kvtier.engine.calls.short import ShortGets
from kvtier.engine.stats import Statistics
from kvtier.eviction.arc import Arc
from kvtier.index.block_index import BlockIndex
from kvtier.index.history import MissCause
from kvtier.index.reservations import Reservations
from kvtier.index.table import KeyTable
from kvtier.io import uring
from kvtier.io.ring import Ring
from kvtier.memory import copier
from kvtier.memory.arena import Arena
from kvtier.memory.copier import Copier
from kvtier.memory.pages import Pages
from kvtier.memory.staging import Staging
from kvtier.runtime import workers
from kvtier.runtime.link_queue import LinkQueue
from kvtier.tiers.codec.batches import Codec
from kvtier.tiers.memory import MemoryTier
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.tiers.ssd.tier import SsdTier
from kvtier.tiers.stack import TierStack
from tests.support import fake_time
from tests.support.blocks import (
    BLOCK,
    MIB,
    chain,
    check,
    empties,
    get,
    held_resources,
    open_cache,
    page_aligned,
    payloads,
    prefilled,
    put,
    settled,
    ssd_cache,
    tier,
)
from tests.support.errors import Injected, Injector
from tests.support.fake_time import on_fake_time

POINTS = [
    (Copier, "copy"),
    (copier, "copy"),
    (Staging, "take"),
    (Arena, "take"),
    (LinkQueue, "enter"),
    (BlockIndex, "allocate"),
    (BlockIndex, "touch"),
    (BlockIndex, "commit"),
    (Arc, "expect"),
    (Arc, "insert"),
    (Arc, "renew"),
    (Pages, "take_all"),
    (Reservations, "take"),
    (MemoryTier, "memory"),
    (MemoryTier, "write"),
    (SsdTier, "read"),
    (SsdTier, "issue_read"),
    (KeyTable, "folded"),
    (SsdTier, "write"),
    (SsdTier, "refresh"),
    (SsdTier, "flush"),
    (Codec, "_version"),
    (fake_time._Open, "read"),
    (fake_time._Open, "write"),
    (fake_time._Open, "sync"),
    (BudgetLedger, "set_aside"),
    (TierStack, "survey"),
    (Statistics, "count_hits"),
]
TIERS = {
    "flash": {},
    "host": {"host": {"capacity": MIB}},
    "hbm": {"hbm": {"capacity": MIB, "device": "cpu"}, "host": {"capacity": MIB}},
}
COUNT = 10  # three steps


async def on_flash_only(cache, keys):
    await put(cache, keys)
    assert await cache.flush()
    for ram in cache._engine.tiers.all[:-1]:
        ram.remove(ram.blocks.stored(cache._calls.chain(keys, None).keys), MissCause.EVICTED)


# An operation calls `arm` when it is ready. It returns True if its blocks must then reach flash, or a flush fail.


async def do_put(cache, keys, arm):
    arm()
    return (await put(cache, keys)).reason is None


async def do_put_and_flush(cache, keys, arm):
    await put(cache, keys)
    arm()
    return await cache.flush()


async def do_joined_gets(cache, keys, arm):
    await on_flash_only(cache, keys)
    arm()
    outcomes = await asyncio.gather(get(cache, keys), get(cache, keys), return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
        assert outcome.blocks == len(keys)


async def do_zero_copy_get(cache, keys, arm):
    await on_flash_only(cache, keys)
    arm()
    buffers = page_aligned(empties(len(keys)))
    check(keys, buffers, await cache.get(keys, buffers, zero_copy=True))


async def do_find(cache, keys, arm):
    arm()
    await cache.find(keys)


async def do_request(cache, keys, arm):
    await on_flash_only(cache, keys[:-2])
    arm()
    request = cache.request(keys)
    await asyncio.sleep(0.0001)  # for its prefetch to begin
    async with request:
        if cache.settings.hbm is not None:
            await request.pages()
        await request.get(empties(len(keys)))
        await request.put(payloads(keys[-2:]), start=len(keys) - 2)


def watch_budget(monkeypatch):
    """Return a set with an entry for each part of the write budget that is set aside."""
    outstanding, set_aside = set(), BudgetLedger.set_aside

    def watched(ledger, size_bytes):
        outstanding.add(give_back := set_aside(ledger, size_bytes))
        return lambda: (outstanding.remove(give_back), give_back())

    monkeypatch.setattr(BudgetLedger, "set_aside", watched)
    return outstanding


async def try_everywhere(fake, cache, operation, injector, caplog):
    """Return how many exceptions were raised."""
    numbers, raised = itertools.count(), 0
    for point in POINTS:
        for calls in itertools.count():
            keys, where, began_s = chain(next(numbers), COUNT), (point, calls), fake.now_s
            caplog.clear()
            try:
                is_promised, reached = await operation(cache, keys, lambda: injector.arm(point, calls)), False  # noqa: B023
            except Injected:
                is_promised, reached = None, True
            assert fake.now_s - began_s < 0.5, where
            await asyncio.sleep(0.2)  # for what goes on in the background
            has_fired = injector.disarm()
            logged = [record for record in caplog.records if record.levelno >= logging.ERROR]
            assert all(record.exc_info[0] is Injected for record in logged), where
            assert (reached or bool(logged)) == has_fired, where
            assert not held_resources(cache), where

            if await cache.flush() and is_promised:
                assert len(cache._engine.tiers.all[-1].blocks.stored(cache._calls.chain(keys, None).keys)) == COUNT, (
                    where
                )
            assert (await put(cache, keys)).blocks == (await get(cache, keys)).blocks == COUNT, where
            assert await cache.flush(), where
            if not has_fired:
                break
            raised += 1
    caplog.clear()
    return raised


@pytest.mark.parametrize("operation", [do_put, do_put_and_flush, do_joined_gets, do_zero_copy_get, do_find, do_request])
@pytest.mark.parametrize("tiers", ["flash", "host", pytest.param("hbm", marks=pytest.mark.slow)])
@on_fake_time
async def test_an_exception_at_any_step_ends_the_call_reaches_the_caller_and_leaks_nothing(
    fake, tmpfs, monkeypatch, caplog, tiers, operation
):
    set_aside = watch_budget(monkeypatch)
    injector = Injector(monkeypatch, POINTS)
    async with ssd_cache(
        tmpfs, 2 * MIB, ssd={"write_budget_per_day": "1TiB"}, long_context={"threshold_tokens": 0}, **TIERS[tiers]
    ) as cache:
        assert await try_everywhere(fake, cache, operation, injector, caplog) > 0
        assert not set_aside


@pytest.mark.parametrize(
    ("io", "point"),
    [
        ("auto", (uring.UringDrive, "_push")),
        ("auto", (uring.UringDrive, "_take")),
        ("auto", (Ring, "submit")),
        ("threads", (os, "preadv")),
        ("threads", (workers.Workers, "_enqueue")),
    ],
)
async def test_an_exception_in_a_completion_or_on_a_thread_reaches_the_get(store, monkeypatch, request, io, point):
    if io == "auto":
        request.getfixturevalue("needs_uring")
    await prefilled(store, 4 * MIB, [keys := chain("a", 20)])
    injector = Injector(monkeypatch, [point])
    async with ssd_cache(store, None, io) as cache:
        for calls, is_short in (0, True), (0, False), (1, False), (2, False):
            injector.arm(point, calls)
            with monkeypatch.context() as patch, pytest.raises(Injected):
                if not is_short:
                    patch.setattr(ShortGets, "plan", lambda *_: None)
                await get(cache, keys)
            await settled(cache)
            assert (await get(cache, keys)).blocks == 20


@pytest.mark.parametrize("error", [Injected, TimeoutError, StopIteration])
async def test_an_exception_on_a_copy_thread_reaches_the_put(monkeypatch, error):
    def copy(*_):
        raise error

    async with open_cache(host={"capacity": 8 * MIB}) as cache:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError if error is StopIteration else error):
            patch.setattr(copier, "_plainest", lambda *_: (copy,))
            await put(cache, chain("a", 2), 2 * MIB)
        await settled(cache)
        assert (await put(cache, chain("a", 2), 2 * MIB)).blocks == 2


async def test_an_exception_in_a_copy_from_hbm_to_host_fails_the_next_flush(monkeypatch, caplog):
    injector = Injector(monkeypatch, [point := (MemoryTier, "write")])
    async with open_cache(**TIERS["hbm"]) as cache:
        injector.arm(point, 1)
        assert (await put(cache, chain("a", 2))).blocks == 2
        assert [await cache.flush(), await cache.flush()] == [False, True]
    assert "Injected" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("tiers", TIERS)
@pytest.mark.parametrize("eviction", ["arc", "learned", "auto"])
async def test_one_key_twice_in_a_batch_is_stored_once_and_fills_each_buffer(store, tiers, eviction, chained):
    a, b, c = chain("a", 3)
    async with ssd_cache(store, eviction=eviction, **TIERS[tiers]) as cache:
        assert (await put(cache, [a, a, b, a, c, b], chained=False)).each == [True] * 6
        assert await cache.flush()
        assert tier(cache, "ssd")["written_bytes"] == 3 * BLOCK
    async with ssd_cache(store, eviction=eviction, **TIERS[tiers]) as cache:
        for _ in range(2):  # from flash, and then from RAM
            assert (await get(cache, [a, a, b, a, c, b], chained=chained)).blocks == 6
        await settled(cache)
        assert {found["blocks"] for found in cache.stats()["tiers"].values()} == {3}
