"""Seeded mixes of tiers, settings, requests, cancels and a drive that hangs. A failure replays from its seed."""

import asyncio
import random
from contextlib import suppress

import pytest

from kvtier import Overloaded
from kvtier.runtime.workers import Workers
from tests.support.blocks import BLOCK, MIB, chain, check, empties, page_aligned, payloads, settled, ssd_cache
from tests.support.fake_time import on_fake_time


def random_settings(choose):
    optional = {
        "hbm": {"capacity": choose.choice([6, 20]) * BLOCK, "device": "cpu"},
        "host": {"capacity": choose.choice([8, 40]) * BLOCK},
        "ssd": {"write_budget_per_day": choose.choice([20, 400]) * MIB},
    }
    rates = {f"{link}_rate": 4 * MIB for link in ("ssd_read", "ssd_write", "hbm_write") if choose.random() < 0.3}
    return {name: value for name, value in optional.items() if choose.random() < 0.65} | {
        "transfer": rates | {"when_busy": choose.choice(["wait", "wait", "drop"])},
        "long_context": {"threshold_tokens": 2000, "timeout": 0.3},
    }


async def maybe_cancelled(choose, work):
    task = asyncio.ensure_future(work)
    if choose.random() < 0.25:
        asyncio.get_running_loop().call_later(choose.random() / 50, task.cancel)
    await asyncio.wait([task])
    with suppress(asyncio.CancelledError, Overloaded):
        return task.result()


async def one_call(choose, cache, request, keys):
    """Return how many blocks were loaded and checked."""
    options = {"timeout": choose.choice([0, 0.005, 1, 1]), "zero_copy": choose.random() < 0.3}
    target, named = (request, ()) if request else (cache, (keys,))
    kind = choose.choice(["put", "get", "pages" if request and cache.settings.hbm else "get"])
    if kind == "pages":
        pages = await maybe_cancelled(choose, request.pages()) or []
        await asyncio.sleep(0.02)
        assert [b"".join(piece.numpy().tobytes() for piece in block) for block in pages] == payloads(keys[: len(pages)])
        return len(pages)
    buffers = page_aligned(payloads(keys) if kind == "put" else empties(len(keys)))
    result = await maybe_cancelled(choose, getattr(target, kind)(*named, buffers, **options))
    if hit := kind == "get" and result:
        check(keys, buffers, hit)
    for buffer in buffers:
        buffer[:] = bytes(BLOCK)
    await asyncio.sleep(0.02)
    assert all(buffer[:] == bytes(BLOCK) for buffer in buffers), "written after the call had ended"
    return hit.blocks if hit else 0


@pytest.mark.parametrize("seed", range(16))
@on_fake_time
async def test_no_wrong_byte_and_nothing_left_held(fake, store, monkeypatch, seed):
    choose, loop = random.Random(seed), asyncio.get_running_loop()
    chains = [chain(number % 4, 3) + chain(("own", number), choose.randint(1, 10)) for number in range(16)]

    async def client(cache):
        loaded = 0
        for _ in range(8):
            keys = choose.choice(chains)[: choose.randint(1, 13)]
            request = cache.request(keys) if choose.random() < 0.5 else None
            await asyncio.sleep(choose.random() / 50)
            for _ in range(choose.randint(1, 3)):
                loaded += await one_call(choose, cache, request, keys)
                if request and choose.random() < 0.2:
                    request.preempt()
            if request:
                request.close(done=choose.random() < 0.2)
        return loaded

    async with ssd_cache(store, 2 * MIB, **random_settings(choose)) as cache:
        monkeypatch.setattr(Workers, "_enqueue", lambda _, job: loop.call_later(choose.random() / 250, job))
        fake.drive.bytes_per_s = choose.choice([10, 500]) * MIB
        loop.call_later(0.3, setattr, fake.drive, "hung", True)
        loop.call_later(0.3 + choose.random(), fake.drive.release)
        assert sum(await asyncio.gather(*(client(cache) for _ in range(8)))) > 20
        await asyncio.sleep(2)
        await settled(cache)
        assert all(tier.blocks.hard_pinned_bytes == 0 for tier in cache._engine.tiers.all)
