"""Short gets take a path of their own, which must differ from the general one in nothing but speed."""

import asyncio
import errno
import random

import pytest

from kvtier import native
from kvtier.engine.calls import short
from kvtier.errors import KVTierError
from kvtier.io import health
from kvtier.memory.relay import StagingBuffers
from kvtier.policy.purge.rules import EVERYTHING, Kind, Target
from tests.support.blocks import (
    BLOCK,
    MIB,
    Replica,
    chain,
    empties,
    get,
    held_resources,
    open_cache,
    open_tier,
    payloads,
    prefilled,
    put,
    settled,
    ssd_cache,
    tier,
    until,
)
from tests.support.drives import Faults

pytestmark = pytest.mark.short_gets

SETUPS = {
    "host": lambda path: {"host": {"capacity": 12 * BLOCK}},
    "expiring": lambda path: {"host": {"capacity": 12 * BLOCK, "ttl": "20s"}, "eviction": "lru"},
    "with flash": lambda path: {"host": {"capacity": 12 * BLOCK}, "ssd": {"path": path, "capacity": 16 * MIB}},
    "flash": lambda path: {"ssd": {"path": path, "capacity": 16 * MIB}},
    "two drives": lambda path: {"ssd": {"path": [path / "a", path / "b"], "capacity": 16 * MIB}},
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
            seen += [set(replica.blocks), [own["eviction"] for own in cache.stats()["tiers"].values()]]
        stats = cache.stats()
    tiers = {
        name: {key: own[key] for key in ("hits", "read_bytes", "evictions", "eviction")}
        for name, own in stats["tiers"].items()
    }
    latency = {name: own["counts"] for name, own in stats["latency"]["sources"].items()}
    return seen, tiers, latency, stats["get"], {name: link["moved_bytes"] for name, link in stats["links"].items()}


@pytest.mark.parametrize("setup", SETUPS)
def test_results_events_and_statistics_are_those_of_the_general_path(fake, tmp_path, monkeypatch, setup):
    served, report = [], short._served
    monkeypatch.setattr(short, "_served", lambda *given: served.append(1) or report(*given))
    quick = fake.run(history(SETUPS[setup](tmp_path / "quick")))
    assert any(served) != (setup == "behind hbm"), "a get that promotes is never short"
    monkeypatch.setattr(short.ShortGets, "plan", lambda *_: None)
    assert fake.run(history(SETUPS[setup](tmp_path / "general"))) == quick


def test_control_a_path_that_forgets_the_use_is_told_apart(fake, tmp_path, monkeypatch):
    right = fake.run(history(SETUPS["host"](tmp_path)))
    monkeypatch.setattr(short, "count_use", lambda *_: None)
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


KEYS = chain("a", 3)


@pytest.fixture
def faults(monkeypatch):
    return Faults(monkeypatch)


@pytest.fixture
async def cache(store, faults):
    await prefilled(store, 16 * MIB, [KEYS])
    async with ssd_cache(store, transfer={"timeout": "0.3s"}) as cache:
        faults.only = lambda commands: isinstance(commands.keep, StagingBuffers) and commands.keep.sizes == [BLOCK] * 3
        yield cache
        faults.release()


async def hung_get(cache, faults, buffers, timeout=60):
    faults.hung.add("read")
    task = asyncio.create_task(cache.get(KEYS, buffers, timeout=timeout))
    await until(lambda: faults.waiting)
    assert cache._engine._tasks.awaited, "the read is a short one"
    return task


@pytest.mark.parametrize(("reason", "timeout"), [(None, 60), ("timeout", 0.05), ("timeout", 0.25), ("purged", 60)])
async def test_a_get_that_leaves_a_hung_read_keeps_its_staging_and_is_never_written_to(cache, faults, reason, timeout):
    task = await hung_get(cache, faults, buffers := empties(3), timeout)
    if reason is None:
        task.cancel()
    elif reason == "purged":
        await cache.purge(everything=True)
    await asyncio.wait([task])
    assert task.result().reason == reason if reason else task.cancelled()
    assert held_resources(cache)["staging used_bytes"] == 3 * BLOCK
    faults.release()
    await settled(cache)
    assert buffers == empties(3)


async def test_news_of_a_purge_that_comes_with_the_read_lets_nothing_be_delivered(cache, faults):
    task = await hung_get(cache, faults, buffers := empties(3))
    cache._engine.purges.queue([EVERYTHING])
    faults.release()
    assert (await task).reason == "purged" and buffers == empties(3)


async def test_a_purge_of_other_blocks_that_comes_with_the_read_costs_no_second_read(cache, faults):
    task = await hung_get(cache, faults, buffers := empties(3))
    cache._engine.purges.queue([Target(Kind.TENANT, b"x" * 16)])
    faults.issued.clear()
    faults.release()
    assert (await task).blocks == 3 and buffers == payloads(KEYS) and not faults.issued


async def test_short_reads_that_are_stuck_on_one_drive_leave_staging_for_the_other(tmp_path, faults, monkeypatch):
    monkeypatch.setattr(health, "MIN_TIMEOUT_S", 0.2)
    async with ssd_cache([tmp_path / "a", tmp_path / "b"], 128 * MIB, transfer={"timeout": "0.2s"}) as cache:
        on_drive, ssd = ([], []), open_tier(cache, "ssd")
        for keys in (chain(name, 1) for name in range(40)):
            await put(cache, keys, MIB, timeout=20)
            (slot,) = ssd.blocks.stored(cache._calls.chain(keys, None).keys)
            on_drive[bool(ssd.members[1].store.extents.offset_of(slot))].append(keys)
        await cache.flush()
        staging, faults.at = ssd.staging, tmp_path / "a"
        faults.hung |= {"read", "write", "sync"}
        await asyncio.gather(*(get(cache, keys, MIB) for keys in on_drive[0][:16]))
        assert len(cache._engine._tasks.awaited) == 16
        await until(lambda: not ssd.members[0].is_in_step)
        assert (await get(cache, on_drive[1][0], MIB, timeout=5)).blocks == 1
        faults.release()
        await until(lambda: not cache._engine._tasks.awaited)
        assert staging.arena.pages._freed_bytes >= 16 * MIB


async def test_a_close_never_frees_the_buffers_of_a_hung_read(cache, faults, monkeypatch):
    monkeypatch.setattr("kvtier.engine.core.STOP_TIMEOUT_S", 0.05)
    arena = open_tier(cache, "ssd").staging.arena
    task = await hung_get(cache, faults, buffers := empties(3))
    await cache.close()
    assert (await task).reason == "closed" and buffers == empties(3)
    assert not arena._map.closed


async def test_a_read_that_fails_is_counted_and_made_again(cache, faults):
    faults.errno["read"] = errno.EIO
    task = asyncio.create_task(get(cache, KEYS))
    await asyncio.sleep(0)
    faults.errno.clear()
    assert (await task).blocks == 3 and tier(cache, "ssd")["drive_errors"] == {"EIO": 1}


async def test_a_crowd_that_wants_the_same_blocks_makes_two_reads(cache, faults):
    faults.issued.clear()
    hits = await asyncio.gather(*(get(cache, KEYS) for _ in range(20)))
    assert all(hit.blocks == 3 for hit in hits) and [kind for kind, _ in faults.issued] == ["read"] * 2


async def test_only_a_lone_read_of_several_mib_is_checked_on_the_loop(store, faults):
    await prefilled(store, 64 * MIB, chains := [chain(name, 1) for name in "ab"], 2 * MIB)
    async with ssd_cache(store, None) as cache:
        faults.hung.add("read")
        gets = asyncio.gather(*(get(cache, keys, 2 * MIB) for keys in chains))
        await until(lambda: len(faults.waiting) == 2)
        assert len(cache._engine._tasks.awaited) == (native.MODULE is not None)
        faults.release()
        assert [hit.blocks for hit in await gets] == [1, 1]
