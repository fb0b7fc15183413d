"""Long-context slots, and giving everything back, on a fake clock."""

import asyncio
import gc

import pytest

from kvtier import KVTierError, Overloaded
from tests.engine.test_requests import A, flood, hbm, host
from tests.support.blocks import (
    MIB,
    chain,
    empties,
    held_resources,
    open_cache,
    payloads,
    prefilled,
    put,
    settled,
    ssd_cache,
)
from tests.support.fake_time import on_fake_time

LONG_ONES = {"chunk_tokens": 1, "long_context": {"threshold_tokens": 4, "slots": 1, "timeout": "30s"}}


@on_fake_time
async def test_long_requests_take_turns_and_short_ones_never_wait_behind_them(fake):
    async with open_cache(**LONG_ONES) as cache:
        first, second, third = (cache.request(chain(name, 5)) for name in "xyz")
        short = [cache.request(A) for _ in range(100)]
        assert all(request.ready for request in short)
        assert [bool(request.ready) for request in (first, second, third)] == [True, False, False]
        getting = asyncio.ensure_future(second.get(empties(5)))
        await asyncio.sleep(5)
        assert not getting.done()
        first.preempt()
        assert (await getting).reason == "miss"
        second.close()
        assert [bool(request.ready) for request in (first, third)] == [False, True]


@on_fake_time
async def test_a_slot_that_does_not_come_in_time_raises_overloaded(fake):
    async with open_cache(**LONG_ONES) as cache:
        async with cache.request(chain("x", 5)):
            began_s, polled = fake.now_s, cache.request(chain("y", 5), timeout=1)
            with pytest.raises(Overloaded, match=r"No slot for a long request came within 30 s.*long_context\.slots"):
                async with cache.request(chain("z", 5)):
                    pass
            assert fake.now_s - began_s == pytest.approx(30)
            with pytest.raises(Overloaded):
                bool(polled.ready)
        await polled.preempt()
        polled.close()
        assert cache.stats()["requests"]["slots"]["long"]["timeouts"] == 2
        assert not held_resources(cache)


@on_fake_time
async def test_a_request_that_grows_past_the_threshold_waits_and_keeps_its_pins(fake):
    async with open_cache(hbm=hbm(8), **LONG_ONES) as cache, cache.request(A) as growing:
        await growing.put(payloads(A))
        async with cache.request(chain("x", 5)):
            ready = growing.extend([b"fifth"])
            await flood(cache)
            assert not ready and cache.lookup(A) == 4
            assert (await growing.put(payloads([b"fifth"]), start=4)).blocks == 1
        assert ready


@pytest.mark.parametrize("how", ["exception", "cancel", "dropped"])
@on_fake_time
async def test_leaving_at_any_moment_releases_everything(fake, store, how):
    chains = [chain(turns, 8) for turns in range(40)]
    await prefilled(store, 16 * MIB, chains)

    async def serve(keys):
        async with cache.request(keys) as request:
            await request.pages()
            await request.extend(chain(keys, 2))
            await request.put(payloads(keys + chain(keys, 2)))
            raise LookupError

    async with ssd_cache(store, hbm=hbm(16), host=host(64), **LONG_ONES) as cache:
        for turns, keys in enumerate(chains if how != "exception" else chains[:1]):
            if how == "dropped":
                requests = [cache.request(keys), cache.request(keys)]
            else:
                requests = [asyncio.ensure_future(serve(keys)) for _ in range(2)]
            for _ in range(turns):
                await asyncio.sleep(0.00001 * (turns % 2))
            if how == "dropped":
                del requests
                gc.collect(0)
            else:
                for task in requests if how == "cancel" else ():
                    task.cancel()
                ends = await asyncio.gather(*requests, return_exceptions=True)
                assert all(isinstance(end, LookupError | asyncio.CancelledError) for end in ends)
            await settled(cache)


@on_fake_time
async def test_closing_the_cache_ends_its_requests(fake):
    async with open_cache(**LONG_ONES) as cache:
        running, queued = (cache.request(chain(name, 5)) for name in "xy")
        await running.get(empties(5))
    with pytest.raises(KVTierError, match="cache is closed"):
        await queued.ready
    assert running.close() and not held_resources(cache)


@on_fake_time
async def test_pages_stay_pinned_when_their_request_is_dropped(fake, caplog):
    async with open_cache(hbm=hbm(8), **LONG_ONES) as cache:
        await put(cache, keys := chain("x", 5))
        pages = await cache.request(keys).pages()
        await flood(cache)
        assert [block[0].numpy().tobytes() for block in pages] == payloads(keys)
        assert cache.request(chain("y", 5)).ready and "dropped without close" in caplog.text


@on_fake_time
async def test_a_preempt_right_after_a_grant_keeps_the_request_from_running(fake):
    async with open_cache(**LONG_ONES) as cache:
        first, second, third = (cache.request(chain(name, 5)) for name in "xyz")
        getting = asyncio.ensure_future(second.get(empties(5)))
        await asyncio.sleep(1)
        with pytest.raises(KVTierError, match="would stop the cache's own event loop"):
            second.ready.result()
        third.ready.add_done_callback(lambda _: third.close())
        first.close()
        second.preempt()
        assert (second.state, bool(third.ready)) == ("waiting", True)
        await getting
        second.close()
        assert not held_resources(cache)
