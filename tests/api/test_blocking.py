import asyncio
import gc
import inspect
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtier
from kvtier import KVTierError
from tests.support.blocks import MIB, chain, check, empties, held_resources, payloads
from tests.support.drives import Faults
from tests.support.tensors import CHUNK, random_kv, same, spec

KEYS = chain("a", 8)


def blocks(**settings):
    return kvtier.BlockingBlockCache("test", kvtier.Settings(**settings or {"host": {"capacity": 8 * MIB}}))


@pytest.mark.parametrize(
    ("blocking", "original"), [(kvtier.BlockingKVCache, kvtier.KVCache), (kvtier.BlockingBlockCache, kvtier.BlockCache)]
)
def test_a_blocking_cache_has_every_call_with_the_same_parameters(blocking, original):
    for name, method in inspect.getmembers(original, inspect.isfunction):
        if not name.startswith("_") and name != "open":
            assert list(inspect.signature(getattr(blocking, name)).parameters) == list(
                inspect.signature(method).parameters
            )


def test_kv_round_trips_by_waiting_and_by_polling(store):
    tokens, kv = list(range(2 * CHUNK)), random_kv(spec(), 2 * CHUNK)
    settings = kvtier.Settings(chunk_tokens=CHUNK, ssd={"path": store, "capacity": 4 * MIB})
    with kvtier.BlockingKVCache(spec(), settings) as cache:
        assert cache.submit_put(tokens, kv).result().tokens == cache.lookup(tokens) == cache.find(tokens) == 2 * CHUNK
        assert cache.submit_flush().result() and cache.flush()
        assert same(cache.get(tokens).kv, kv) and same(cache.submit_get(tokens).result().kv, kv)


def test_many_threads_share_one_cache(store):
    def client(number):
        for turn in range(20):
            keys, buffers = chain((number % 3, turn), 8), empties(8)
            cache.put(keys, payloads(keys))
            cache.lookup(keys)
            hit = cache.get(keys, buffers)
            check(keys, buffers, hit)
            assert hit.blocks == 8

    with blocks(host={"capacity": MIB}, ssd={"path": store, "capacity": 32 * MIB}) as cache:
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(client, range(6)))
        assert cache.stats()["get"]["blocks"] == 6 * 20 * 8


async def test_it_works_inside_another_loop_and_leaves_the_loop_policy_alone():
    policy = asyncio.get_event_loop_policy()
    with blocks() as cache:
        assert cache.put(KEYS, payloads(KEYS)).blocks == 8
        assert (await asyncio.wrap_future(cache.submit_get(KEYS, empties(8)))).blocks == 8
    assert asyncio.get_event_loop_policy() is policy


def test_misuse_raises_at_the_call_and_a_failed_open_in_the_constructor(tmp_path):
    with blocks() as cache, pytest.raises(KVTierError, match="read-only"):
        cache.submit_get(KEYS, payloads(KEYS))
    cache.close()
    for call in (lambda: cache.put(KEYS, payloads(KEYS)), cache.flush, lambda: cache.find(KEYS)):
        with pytest.raises(KVTierError, match="closed"):
            call()
    with pytest.raises(KVTierError, match="no store"):
        blocks(ssd={"path": tmp_path / "none"})


def test_close_finishes_what_was_submitted():
    with blocks() as cache:
        futures = [cache.submit_put(chain(number, 8), payloads(chain(number, 8))) for number in range(20)]
        assert not any(future.cancel() for future in futures)
    assert [future.result(0).blocks for future in futures] == [8] * 20


def test_a_view_keeps_its_cache_open_and_a_dropped_cache_closes():
    before = set(threading.enumerate())
    view = blocks().namespace("other")
    gc.collect()
    view.close()
    assert view.put(KEYS, payloads(KEYS)).blocks == 8
    (thread,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "kvtier-loop")
    del view
    gc.collect()
    thread.join(20)
    assert not thread.is_alive()


def test_an_interrupt_ends_the_call_before_it_reaches_the_caller(store, monkeypatch):
    drive, buffers, main = Faults(monkeypatch), empties(8), threading.get_ident()

    def interrupt(commands):
        # Not at once: Python sleeps through a signal that comes just as it begins to wait for a lock.
        threading.Timer(0.5, signal.pthread_kill, (main, signal.SIGINT)).start()
        return True

    with blocks(ssd={"path": store, "capacity": 8 * MIB}) as cache:
        cache.put(KEYS, payloads(KEYS))
        cache.flush()
        drive.hung, drive.only = {"read"}, interrupt
        with pytest.raises(KeyboardInterrupt):
            cache.get(KEYS, buffers, timeout=3600)
        drive.only = lambda commands: True
        cache._runner._loop.call_soon_threadsafe(drive.release)
        assert cache.get(KEYS, empties(8)).blocks == 8
    assert buffers == empties(8)
    assert not held_resources(cache)
