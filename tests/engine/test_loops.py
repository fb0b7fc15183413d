"""Event loops that end with a cache open, move to another thread, or start their tasks eagerly."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from kvtier.runtime import shutdown
from tests.support.blocks import KIB, MIB, chain, get, put, settled, ssd_cache, tier
from tests.support.drives import Faults
from tests.trust.audit import is_locked

KEYS, SIZE = chain("a", 24), 256 * KIB
HOST = {"capacity": 16 * MIB}
LOOPS = pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
DRIVES = pytest.mark.parametrize("io", ["auto", "threads"])


def on_flash(store):
    async def count():
        async with ssd_cache(store, None) as cache:
            return (await get(cache, KEYS, SIZE)).blocks

    return asyncio.run(count())


@LOOPS
@DRIVES
def test_a_cache_left_open_when_its_loop_ends_keeps_its_waiting_writes(store, new_loop, io):
    async def forget():
        await (cache := ssd_cache(store, 32 * MIB, io, host=HOST, transfer={"ssd_write_rate": "64MiB"})).open()
        assert (await put(cache, KEYS, SIZE)).blocks == len(KEYS)
        return cache

    with asyncio.Runner(loop_factory=new_loop) as runner:
        cache = runner.run(forget())
    assert (tier(cache, "ssd")["dropped_writes"]["abandoned"], is_locked(store)) == (0, False)
    assert on_flash(store) == len(KEYS)


async def cancel_all_other_tasks():
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


@LOOPS
@DRIVES
@pytest.mark.parametrize("closes", [True, False], ids=["closed", "left_open"])
def test_a_program_that_cancels_all_tasks_loses_no_writes(store, new_loop, io, closes, caplog):
    async def shut_down():
        await (cache := ssd_cache(store, 32 * MIB, io, host=HOST, transfer={"ssd_write_rate": "64MiB"})).open()
        for count in (12, 24):
            assert (await put(cache, KEYS[:count], SIZE)).blocks == count
            for _ in range(10):  # so that cancels come at different points of the write
                await cancel_all_other_tasks()
                await asyncio.sleep(0)
        if closes:
            await cache.close()

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(shut_down())
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]
    assert on_flash(store) == len(KEYS)


@LOOPS
def test_the_end_of_the_loop_does_not_cut_short_a_generator_of_the_cache(new_loop, caplog):
    @shutdown.hidden_generator
    async def numbers():
        for number in range(20):
            yield number
            await asyncio.sleep(0)

    async def collect():
        return [number async for number in numbers()]

    async def forget():
        async def close(_):
            await task
            await hook.remove()

        await (hook := shutdown.ShutdownHook(close)).install()
        task = shutdown.start_task(collect())
        await asyncio.sleep(0)
        return task, hook

    with asyncio.Runner(loop_factory=new_loop) as runner:
        task, _ = runner.run(forget())
    assert (task.result(), caplog.text) == (list(range(20)), "")


@pytest.mark.parametrize("call", ["get", "put", "flush", "purge", "close"])
def test_a_call_that_waits_for_a_hung_drive_does_not_hang_the_end_of_the_loop(fake, store, call, monkeypatch):
    async def forget():
        await (cache := ssd_cache(store, 32 * MIB, transfer={"timeout": 600})).open()
        await put(cache, KEYS[:4], SIZE)
        await cache.flush()
        faults.hung = {"read", "write", "sync"}
        calls = {
            "get": lambda: get(cache, KEYS, SIZE),
            "put": lambda: put(cache, KEYS, SIZE),
            "flush": cache.flush,
            "purge": lambda: cache.purge(everything=True),
            "close": cache.close,
        }
        tasks = [asyncio.create_task(calls[name]()) for name in ("put", call)]
        await asyncio.sleep(0.1)
        return fake.now_s, tasks, shutdown._loops[asyncio.get_running_loop()].hidden_tasks

    faults = Faults(monkeypatch)
    ended_s, _, hidden_tasks = fake.run(forget())
    assert fake.now_s - ended_s < shutdown.EXIT_TIMEOUT_S + 5
    assert all(task.done() for task in hidden_tasks)
    assert not is_locked(store)


def test_a_task_that_is_cancelled_as_the_loop_ends_can_still_put(store):
    async def put_at_the_end(cache):
        try:
            await asyncio.Event().wait()
        finally:
            await put(cache, KEYS, SIZE)

    async def forget():
        await (cache := ssd_cache(store, 32 * MIB, host=HOST)).open()
        await put(cache, KEYS[:12], SIZE)
        task = asyncio.create_task(put_at_the_end(cache))
        await asyncio.sleep(0)
        return task

    assert asyncio.run(forget()).cancelled()
    assert on_flash(store) == len(KEYS)


def test_a_hung_drive_holds_up_the_end_of_the_loop_only_for_a_while(fake, store, monkeypatch, caplog):
    async def forget():
        await (cache := ssd_cache(store, 32 * MIB, host=HOST, transfer={"timeout": 600})).open()
        await put(cache, KEYS[:4], SIZE)
        await cache.flush()
        faults.hung = {"read", "write", "sync"}
        await put(cache, KEYS, SIZE)
        return fake.now_s

    faults = Faults(monkeypatch)
    ended_s = fake.run(forget())
    assert fake.now_s - ended_s < shutdown.EXIT_TIMEOUT_S + 5
    assert "did not reach the store" in caplog.text


@LOOPS
@DRIVES
def test_a_loop_may_move_between_threads_with_writes_in_flight(store, new_loop, io):
    cache, loop = ssd_cache(store, 32 * MIB, io, host=HOST), new_loop()

    def on_a_new_thread(work):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(loop.run_until_complete, work).result()

    async def put_some(count):
        assert (await put(cache, KEYS[:count], SIZE)).blocks == count
        for _ in range(count):  # so that the loop stops at different points of the write
            await asyncio.sleep(0)

    loop.run_until_complete(cache.open())
    for count, run in zip(range(3, 25, 3), itertools.cycle([on_a_new_thread] * 2 + [loop.run_until_complete])):
        run(put_some(count))
    assert on_a_new_thread(cache.flush())
    on_a_new_thread(settled(cache))
    assert (tier(cache, "ssd")["io_errors"], tier(cache, "ssd")["outages"]) == (0, 0)
    on_a_new_thread(cache.close())
    loop.close()
    assert on_flash(store) == len(KEYS)


async def test_the_cache_starts_no_task_through_the_loops_factory(store):
    """An eager factory, which Python 3.11 lacks, would run such a task before the cache had recorded it."""
    asyncio.get_running_loop().set_task_factory(lambda *_, **__: pytest.fail("the factory was used"))
    try:
        async with ssd_cache(store, 32 * MIB, "threads", host=HOST) as cache:
            await put(cache, KEYS, SIZE)
    finally:
        asyncio.get_running_loop().set_task_factory(None)


if hasattr(asyncio, "eager_task_factory"):  # Python 3.12

    @DRIVES
    def test_everything_works_with_eager_tasks(store, io):
        async def use():
            asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
            async with ssd_cache(store, 32 * MIB, io, {"write_budget_per_day": "1TiB"}) as cache:
                await asyncio.gather(put(cache, KEYS, SIZE), put(cache, KEYS, SIZE, tenant="acme"))
                assert await cache.flush()
            async with ssd_cache(store, None, io, host=HOST) as cache, cache.request(KEYS):
                await cache.purge(tenant="acme")
                hits = await asyncio.gather(*(get(cache, KEYS, SIZE, tenant=name) for name in (None, None, "acme")))
                assert [hit.blocks for hit in hits] == [len(KEYS), len(KEYS), 0]

        asyncio.run(use())
