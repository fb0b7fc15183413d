"""Short gets from RAM take a path of their own, which must differ from the general one in nothing but speed."""

import asyncio
import random

import pytest

from kvtier.engine.calls import immediate
from kvtier.engine.calls.immediate import ImmediateGets
from kvtier.errors import KVTierError
from tests.support.blocks import BLOCK, MIB, Replica, chain, empties, get, open_cache, put, tier

SETUPS = {
    "host": lambda path: {"host": {"capacity": 12 * BLOCK}},
    "expiring": lambda path: {"host": {"capacity": 12 * BLOCK, "ttl": "20s"}, "eviction": "lru"},
    "with flash": lambda path: {"host": {"capacity": 12 * BLOCK}, "ssd": {"path": path, "capacity": 16 * MIB}},
    "behind hbm": lambda path: {"host": {"capacity": 12 * BLOCK}, "hbm": {"capacity": 3 * BLOCK, "device": "cpu"}},
}


async def history(settings):
    """Return all that a caller can see of some random traffic."""
    rng, seen = random.Random(1), []
    async with open_cache(**settings) as cache:
        cache.subscribe(replica := Replica())
        for _ in range(120):
            keys, tenant = chain(rng.randrange(4), rng.randint(1, 4)), rng.choice([None, "a"])
            match rng.choice(["put", "put", "get", "get", "behind", "loose", "request", "late", "done", "purge"]):
                case "put":
                    seen.append(await put(cache, keys, tenant=tenant))
                    await cache.flush()
                case "get":
                    seen.append(await get(cache, keys, tenant=tenant))
                case "behind":
                    seen.append(await get(cache, keys[1:], prefix=keys[:1], tenant=tenant))
                case "loose":
                    seen.append(await get(cache, keys[:1] * len(keys), chained=False, tenant=tenant))
                case "request":
                    async with cache.request(keys, tenant=tenant, kind="chat") as request:
                        seen += [await request.get(empties(len(keys))) for _ in range(2)]
                case "late":
                    seen.append(await get(cache, keys, tenant=tenant, timeout=0))
                case "done":
                    cache.done(keys, tenant=tenant)
                case "purge":
                    await cache.purge(prefix=keys, prefix_tenant=tenant, start=len(keys) - 1)
            await asyncio.sleep(0.5)
            seen += [set(replica.blocks), tier(cache, "host")["eviction"]]
        stats = cache.stats()
    tiers = {
        name: {key: own[key] for key in ("hits", "read_bytes", "evictions", "eviction")}
        for name, own in stats["tiers"].items()
    }
    latency = {name: own["counts"] for name, own in stats["latency"]["sources"].items()}
    return seen, tiers, latency, stats["get"], stats["links"]["host_copy"]


@pytest.mark.parametrize("setup", SETUPS)
def test_results_events_and_statistics_are_those_of_the_general_path(fake, tmp_path, monkeypatch, setup):
    serve, served = ImmediateGets.serve, []

    def noting(*arguments):
        served.append(outcome := serve(*arguments))
        return outcome

    monkeypatch.setattr(ImmediateGets, "serve", noting)
    quick = fake.run(history(SETUPS[setup](tmp_path / "quick")))
    assert not all(served) and any(served) != (setup == "behind hbm"), "a get that promotes is never immediate"
    monkeypatch.setattr(ImmediateGets, "serve", lambda *_: None)
    assert fake.run(history(SETUPS[setup](tmp_path / "general"))) == quick


def test_control_a_path_that_forgets_the_use_is_told_apart(fake, tmp_path, monkeypatch):
    right = fake.run(history(SETUPS["host"](tmp_path)))
    monkeypatch.setattr(immediate, "count_use", lambda *_: None)
    assert fake.run(history(SETUPS["host"](tmp_path)))[:2] != right[:2]


async def test_a_loop_of_gets_lets_other_tasks_run_and_can_be_cancelled():
    async with open_cache(host={"capacity": MIB}) as cache:
        await put(cache, keys := chain("a", 1))
        hits = []

        async def get_often():
            for _ in range(1000):
                hits.append(await get(cache, keys))

        task = asyncio.create_task(get_often())
        await asyncio.sleep(0)
        assert 1 < len(hits) <= 10
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()


async def test_a_buffer_of_another_size_is_refused_and_left_alone():
    async with open_cache(host={"capacity": MIB}) as cache:
        await put(cache, keys := chain("a", 2))
        with pytest.raises(KVTierError, match=r"keys\[0\] has 16384 bytes"):
            await cache.get(keys, buffers := [bytearray(BLOCK - 1), bytearray(BLOCK + 1)])
        assert not any(map(any, buffers))
