import asyncio
import os
import threading

import numpy as np
import pytest

import kvtier
from kvtier import KVTierError
from tests.support import processes
from tests.support.blocks import BLOCK, MIB, chain, empties, get, open_cache, payloads, put, settled, ssd_cache, until

KEYS = chain("a", 2)


async def test_a_cache_must_be_open(store):
    cache = ssd_cache(store)
    with pytest.raises(KVTierError, match="not open"):
        await put(cache, KEYS)
    await cache.open()
    await asyncio.gather(cache.close(), cache.close())
    await cache.close()
    for call in (lambda: put(cache, KEYS), lambda: get(cache, KEYS), lambda: cache.find(KEYS), cache.flush, cache.open):
        with pytest.raises(KVTierError, match="closed"):
            await call()


async def test_close_lets_running_calls_finish_and_flushes(store):
    async with ssd_cache(store, host={"capacity": 8 * MIB}) as cache:
        running = asyncio.ensure_future(put(cache, chain("a", 300)))
        await asyncio.sleep(0)
    assert running.result().blocks == 300
    async with ssd_cache(store) as cache:
        assert (await get(cache, chain("a", 300))).blocks == 300


def descriptors_and_threads():
    return set(os.listdir("/proc/self/fd")), {t for t in threading.enumerate() if t.name.startswith("kvtier")}


def nothing_more_than(before):
    return all(now <= then for now, then in zip(descriptors_and_threads(), before, strict=True))


@pytest.mark.parametrize("io", ["auto", "threads"])
async def test_close_gives_back_every_descriptor_and_thread(store, io):
    before = descriptors_and_threads()
    async with ssd_cache(store, io=io, host={"capacity": MIB}) as cache:
        await put(cache, chain("a", 100))
        assert not nothing_more_than(before)
    await until(lambda: nothing_more_than(before))


async def test_a_cancelled_open_or_close_leaves_nothing(store):
    before = descriptors_and_threads()
    for turns in (1, 2, 3, 10, 100, 300, 1000, 3000):
        cache = ssd_cache(store, host={"capacity": MIB})
        for call in (cache.open, cache.close):
            task = asyncio.ensure_future(call())
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        await cache.close()
    await until(lambda: nothing_more_than(before))


async def test_another_loop_is_refused_and_another_thread_may_look_up():
    async with open_cache(host={"capacity": MIB}) as cache:
        await put(cache, KEYS)
        assert await asyncio.to_thread(cache.lookup, KEYS) == 2
        with pytest.raises(KVTierError, match="event loop that opened it"):
            await asyncio.to_thread(asyncio.run, get(cache, KEYS))


async def test_more_ram_than_there_is_is_refused():
    with pytest.raises(KVTierError, match=r"host\.capacity is 200 TiB, but only"):
        await open_cache(host={"capacity": "200TiB"}).open()


async def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(KVTierError, match=r"hbm\.device is 'cuda:99'"):
        await open_cache(hbm={"capacity": MIB, "device": "cuda:99"}).open()


@pytest.mark.parametrize("io", ["auto", "threads"])
@pytest.mark.parametrize(
    "code",
    [
        """
        async def main():
            cache = ssd_cache(sys.argv[1], 64 * MIB, sys.argv[2], host={"capacity": 32 * MIB})
            await cache.open()
            await put(cache, chain("a", 1000))
        asyncio.run(main())
        """,
        """
        ssd = {"path": sys.argv[1], "capacity": 64 * MIB, "io": sys.argv[2]}
        cache = kvtier.BlockingBlockCache("test", kvtier.Settings(ssd=ssd))
        cache.submit_put(chain("a", 1000), payloads(chain("a", 1000)))
        """,
    ],
    ids=["async", "blocking"],
)
async def test_forgetting_to_close_does_not_hang_the_exit(store, code, io):
    assert "Traceback" not in processes.run(code, store, io).stderr
    async with ssd_cache(store, None) as cache:
        assert (await get(cache, chain("a", 1000))).blocks == 1000


def test_a_block_cache_never_imports_torch_and_a_forked_child_is_refused(store):
    code = """
        settings = kvtier.Settings(host={"capacity": MIB}, ssd={"path": sys.argv[1], "capacity": 4 * MIB})
        with kvtier.BlockingBlockCache("test", settings) as cache:
            cache.put([b"k"], [b"v"])
            if not os.fork():
                try:
                    cache.get([b"k"], [bytearray(1)])
                except kvtier.KVTierError as error:
                    print(error, flush=True)
                sys.exit()
            os.wait()
            cache.put([b"l"], [b"v"])
            print(cache.flush(), "torch" in sys.modules)
    """
    assert processes.run(code, store).stdout.splitlines() == [
        "This cache was made before a fork. Open one in each process.",
        "True False",
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.get(KEYS, payloads(KEYS)), r"buffers\[0\] is a read-only bytes"),
        (lambda c: c.get(KEYS[:1], [np.broadcast_to(np.uint8(0), 1)]), "read-only"),
        (lambda c: c.get(KEYS, [bytearray(BLOCK), bytearray(5)]), r"keys\[1\] has 16384 bytes, but its buffer has 5"),
        (lambda c: c.get(KEYS, empties(3)), "2 keys but 3 buffers"),
        (lambda c: c.get(KEYS, bytearray(2)), "must be a list"),
        (lambda c: c.put(["text"], [b"x"]), "bytes objects"),
        (lambda c: c.put(b"key", [b"x"]), "bytes objects"),
        (lambda c: c.put([b"k"], ["text"]), "is a str"),
        (lambda c: c.put([b"k"], [b""]), "has 0 bytes"),
        (lambda c: c.put([b"k"], [[bytes(MIB)] * 1025]), "to 1 GiB"),
        (lambda c: c.put([b"k"], [np.zeros((4, 4))[:, 0]]), "not contiguous"),
        (lambda c: c.put([b"k"], [np.array([None])]), "Python objects"),
        (lambda c: c.get([b"k"], [np.zeros(8, [("n", "i8"), ("a", "O")])]), "Python objects"),
        (lambda c: c.put([np.array([None])], [b"x"]), "bytes objects"),
        (lambda c: c.put([b"k", b"k"], [b"x", b"y"]), "twice"),
        (lambda c: c.put([b"k"], [b"x"], prefix=KEYS, chained=False), "chained=False"),
        (lambda c: c.put([b"k"], [b"x"], tenant=7), "tenant must be"),
        (lambda c: c.put([b"k"], [b"x"], timeout=-1), "timeout must be"),
        (lambda c: c.put([b"k"], [b"x"], timeout=float("nan")), "timeout must be"),
        (lambda c: c.put([b"k"], [b"x"], phase="idle"), "phase must be"),
        (lambda c: c.put([b"k"], [b"x"], prompt_id="x"), "prompt_id must be"),
        (lambda c: c.namespace(""), "namespace must be"),
        (lambda c: kvtier.BlockCache("x", {"host": {}}), "settings must be"),
    ],
)
async def test_bad_input_names_its_cause_and_loses_nothing(call, cause):
    async with open_cache(host={"capacity": 2 * BLOCK}) as cache:
        await put(cache, KEYS)
        with pytest.raises(KVTierError, match=cause):
            await call(cache)
        await settled(cache)
        assert (await get(cache, KEYS)).blocks == 2


async def test_cpu_tensors_serve_as_buffers_if_they_are_contiguous():
    import torch

    source, out = torch.randn(4, 100).bfloat16(), torch.zeros(4, 100, dtype=torch.bfloat16)
    async with open_cache(host={"capacity": MIB}) as cache:
        await cache.put(chain("a", 4), source)
        await cache.get(chain("a", 4), list(out))
        for tensor, cause in (torch.zeros(4, 4).T, "not contiguous"), (torch.zeros(4, device="meta"), "device meta"):
            with pytest.raises(KVTierError, match=cause):
                await cache.put([b"k"], [tensor])
    assert torch.equal(source, out)
