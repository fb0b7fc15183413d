"""A fork after a cache was opened. Each test has a process of its own, whose threads are all the cache's."""

import asyncio
import textwrap

import pytest

from tests.support import processes
from tests.support.blocks import chain, get, ssd_cache
from tests.trust import audit

REFUSAL = "This cache was made before a fork. Open one in each process."

_PRELUDE = """
import gc, multiprocessing, signal, threading
from tests.trust.children import exit_code, fork, refusal

KEYS = chain("a", 4)
ssd = {"path": sys.argv[1], "capacity": 32 * MIB, "io": sys.argv[2]}
settings = kvtier.Settings(host={"capacity": 8 * MIB}, ssd=ssd, long_context={"threshold_tokens": 0, "slots": 1})
"""


def run(code, store, io="auto"):
    done = processes.run(_PRELUDE + textwrap.dedent(code), store, io)
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout.splitlines()


def started(code, store):
    return processes.started(_PRELUDE + textwrap.dedent(code), store, "auto")


async def found(store, chains):
    async with ssd_cache(store, None) as cache:
        return [(await get(cache, keys)).blocks for keys in chains]


def test_every_call_on_an_inherited_cache_is_refused(store):
    code = """
        async def use(cache, request):
            calls = [
                lambda: put(cache, KEYS), lambda: get(cache, KEYS), lambda: cache.find(KEYS), cache.flush,
                lambda: cache.lookup(KEYS), lambda: cache.explain(KEYS), lambda: cache.done(KEYS),
                lambda: cache.request(KEYS), lambda: cache.purge(everything=True), request.preempt,
                lambda: request.get(empties(4)), lambda: request.put(payloads(KEYS)),
            ]
            for call in calls:
                try:
                    await call()
                except kvtier.KVTierError as error:
                    print(error, flush=True)
            request.close()
            await cache.close()

        async def main():
            async with kvtier.BlockCache("test", settings) as cache, cache.request(KEYS) as request:
                await put(cache, KEYS)
                child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(use(cache, request)))
                child.start()
                child.join()
                print(child.exitcode, (await get(cache, KEYS)).blocks, await cache.flush())
        asyncio.run(main())
    """
    assert run(code, store) == [REFUSAL] * 12 + ["0 4 True"]


def test_a_child_never_waits_for_what_its_parent_had_submitted(store):
    code = """
        with kvtier.BlockingBlockCache("test", settings) as cache, cache.request(chain("first", 1)) as first:
            waiting = cache.request(KEYS)
            future = waiting.submit_get(empties(4))
            if not (child := fork()):
                assert future.done()
                for call in (future.result, future.exception, cache.flush, cache.submit_flush, waiting.__enter__):
                    print(refusal(call))
                waiting.close()
                sys.exit()
            code = exit_code(child)
            first.close()
            print(code, future.result().reason)
    """
    assert run(code, store) == [REFUSAL] * 5 + ["0 miss"]


@pytest.mark.slow
async def test_a_child_can_open_a_cache_of_its_own_and_drop_the_inherited_one(store):
    code = """
        inherited = kvtier.BlockCache("test", settings)
        if not (child := fork()):
            with kvtier.BlockingBlockCache("test", settings) as own:
                del inherited
                gc.collect()
                own.put(KEYS, payloads(KEYS))
            sys.exit()
        print(exit_code(child))
    """
    assert run(code, store) == ["0"]
    assert await found(store, [chain("a", 4)]) == [4]


@pytest.mark.slow
def test_a_child_gets_none_of_the_caches_memory_and_no_way_into_its_ring(store, needs_uring):
    code = """
        import ctypes
        from kvtier.memory.arena import Arena

        def look():
            with open("/proc/self/maps") as maps:
                print(ctypes.string_at(arena.address, 1), "io_uring" in maps.read(), flush=True)

        async def main():
            async with kvtier.BlockCache("test", settings):
                if not (child := fork()):
                    look()
                    os._exit(0)
                exit_code(child)
                look()

        arena = Arena(MIB)
        ctypes.memset(arena.address, 7, 1)
        asyncio.run(main())
    """
    assert run(code, store, "uring") == [r"b'\x00' False", r"b'\x07' True"]


@pytest.mark.parametrize("control", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["closed", "control"])
async def test_a_child_that_outlives_its_killed_parent_keeps_no_lock(store, control):
    code = f"""
        from kvtier.runtime.workers import run_on_descriptor

        async def main():
            await (cache := kvtier.BlockCache("test", settings)).open()
            await put(cache, KEYS)
            await cache.flush()
            file = open_tier(cache, "ssd").store._files.store
            run_on_descriptor(lambda fd: time.sleep(60), file)  # as a discard does, on a slow device
            if {control}:
                os.dup(file.fileno())
            if not os.fork():
                print("forked", flush=True)
                sys.stdin.read()
                os._exit(0)
            time.sleep(60)
        asyncio.run(main())
    """
    with started(code, store) as parent:
        assert parent.stdout.readline() == "forked\n"
        assert audit.is_locked(store)
        parent.kill()
        parent.wait()
        assert await asyncio.to_thread(audit.comes_free, store, 0.1 if control else 20) != control
        assert await found(store, [chain("a", 4)]) == [4]


@pytest.mark.slow
@pytest.mark.parametrize("io", ["auto", "threads"])
async def test_forks_beside_a_busy_blocking_cache_lose_nothing_however_they_end(store, io):
    code = """
        def load(name):
            while not done.is_set():
                keys, buffers = chain((name, len(counts[name]) % 3), 128), empties(128)
                stored, hit = cache.put(keys, payloads(keys)), cache.get(keys, buffers)
                check(keys, buffers, hit)
                counts[name].append(stored.blocks == hit.blocks == 128)
                cache.purge(tenant="nobody")

        def in_child(number):
            assert "before a fork" in refusal(cache.flush)
            if number % 2:
                with kvtier.BlockingBlockCache("test", settings) as own:
                    own.put(chain(number, 4), payloads(chain(number, 4)))

        done, counts, codes = threading.Event(), {"x": [], "y": []}, set()
        with kvtier.BlockingBlockCache("test", settings) as cache:
            threads = [threading.Thread(target=load, args=[name]) for name in counts]
            for thread in threads:
                thread.start()
            for number in range(12):
                if number % 3 == 0:
                    child = multiprocessing.get_context("fork").Process(target=in_child, args=[number])
                    child.start()
                    child.join()
                    codes.add(child.exitcode)
                elif child := fork():
                    codes.add(exit_code(child))
                else:
                    in_child(number)
                    (sys.exit if number % 3 == 1 else os._exit)(0)
            done.set()
            for thread in threads:
                thread.join()
            print(codes, {*counts["x"], *counts["y"]}, cache.flush())
    """
    assert run(code, store, io) == ["{0} {True} True"]
    assert await found(store, [chain(number, 4) for number in range(1, 12, 2)]) == [4] * 6
    assert await found(store, [chain((name, 0), 128) for name in "xy"]) == [128] * 2


@pytest.mark.slow
@pytest.mark.parametrize("io", ["auto", "threads"])
async def test_forks_from_the_loop_in_the_middle_of_calls_lose_nothing(store, io):
    code = """
        async def in_child(number):
            async with kvtier.BlockCache("test", settings) as own:
                await put(own, chain(("child", number), 4))

        async def main():
            async with kvtier.BlockCache("test", settings) as cache:
                for number in range(8):
                    putting = asyncio.ensure_future(put(cache, chain(number, 128)))
                    getting = asyncio.ensure_future(get(cache, chain(max(number - 5, 0), 128)))
                    for _ in range(1 << number):
                        await asyncio.sleep(0)
                    if not (child := fork()):
                        asyncio.run(in_child(number))
                        os._exit(0)
                    await getting
                    print((await putting).blocks, await cache.flush(), exit_code(child), flush=True)
        asyncio.run(main())
    """
    assert run(code, store, io) == ["128 True 0"] * 8
    assert await found(store, [chain(number, 128) for number in range(8)]) == [128] * 8
    assert await found(store, [chain(("child", number), 4) for number in range(8)]) == [4] * 8
