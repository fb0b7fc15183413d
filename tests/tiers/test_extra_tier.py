"""A tier that only implements the protocol gets all that the engine offers. It is the example of CONTRIBUTING.md."""

import sqlite3

import pytest
from pydantic import ValidationError

import kvtier
from kvtier.integrations.prometheus import Collector
from kvtier.memory.arena import Arena
from kvtier.policy.states import Home
from kvtier.policy.tiering import Traits
from kvtier.runtime import clock
from kvtier.settings import TierSettings
from kvtier.tiers import registry
from kvtier.tiers.memory import MemoryTier
from tests.support.blocks import BLOCK, MIB, chain, get, payload, put, settled, tier, until

A, B = chain("a", 6), chain("b", 6)
HOST = {"capacity": MIB}


@pytest.fixture
def path(tmpfs):
    return tmpfs / "archive.db"


@pytest.fixture
def opened(archive, path):
    def open_cache(own=None, **settings):
        section = {"path": path, "capacity": 8 * MIB, **(own or {})}
        return kvtier.BlockCache("test", archive.Settings(archive=section, **settings))

    return open_cache


async def test_its_blocks_survive_a_restart_and_are_promoted_into_every_faster_tier(opened, store):
    async with opened(host=HOST) as cache:
        await put(cache, A)
        assert await cache.flush()
    async with opened(host=HOST, ssd={"path": store, "capacity": 8 * MIB}) as cache:
        assert (await get(cache, A)).by_tier == {"archive": 6}
        assert (await get(cache, A)).by_tier == {"host": 6}
        assert await cache.flush()
        assert tier(cache, "ssd")["blocks"] == 6
        await settled(cache)


async def test_a_put_copies_down_to_it_what_only_the_ssd_has(opened, store):
    ssd = {"path": store, "capacity": 8 * MIB}
    async with kvtier.BlockCache("test", kvtier.Settings(ssd=ssd)) as cache:
        await put(cache, A[:4])
    async with opened(ssd=ssd) as cache:
        await put(cache, A[4:], prefix=A[:4])
    async with opened() as cache:
        assert (await get(cache, A)).blocks == 6


@pytest.mark.parametrize("with_ssd", [False, True])
async def test_a_purge_reaches_it_and_erases_its_bytes(opened, store, path, with_ssd):
    async with opened(host=HOST, ssd={"path": store, "capacity": 8 * MIB} if with_ssd else None) as cache:
        await put(cache, A, tenant="acme")
        await put(cache, B, tenant="globex")
        await cache.flush()
        await cache.purge(tenant="acme")
        assert [payload(keys[0], 64) in path.read_bytes() for keys in (A, B)] == [False, True]
    async with opened() as cache:
        assert (cache.lookup(A, tenant="acme"), cache.lookup(B, tenant="globex")) == (0, 6)


async def test_its_admission_settings_apply_and_are_explained(opened):
    async with opened({"min_prefix_tokens": 4 * 256}) as cache:
        assert (await put(cache, A[:3])).reason == "not_admitted"
        assert "archive.min_prefix_tokens" in (await cache.explain(A)).detail
        assert (await put(cache, A)).blocks == 6


async def test_its_time_to_live_is_the_life_of_a_block_in_every_tier(opened, monkeypatch):
    async with opened({"ttl": 100}, host=HOST) as cache:
        await put(cache, A)
        assert await cache.flush() and cache.lookup(A) == 6
        wall_ns = clock.wall_ns
        monkeypatch.setattr(clock, "wall_ns", lambda: wall_ns() + 101 * 10**9)
        assert (await get(cache, A)).blocks == 0


async def test_quotas_apply_to_it(opened):
    async with opened({"capacity": 8 * BLOCK}, quota={"tenant_share": 0.5}) as cache:
        assert (await put(cache, A, tenant="acme")).blocks == 4


async def test_a_damaged_block_is_a_miss(opened, path):
    async with opened() as cache:
        await put(cache, A)
    db = sqlite3.connect(path)
    with db:
        db.execute("UPDATE blocks SET data = zeroblob(size) WHERE depth = 2")
    db.close()
    async with opened() as cache:
        hit = await get(cache, A)
        assert (hit.blocks, hit.reason) == (2, "damaged")


async def test_a_request_prefetches_from_it_and_weighs_it_against_recomputing(opened):
    async with opened() as cache:
        await put(cache, A)
        await put(cache, B)
    async with opened(host=HOST) as cache:
        async with cache.request(A) as request:
            request.report_prefill(256, 60.0)
            assert (await request.get([bytearray(BLOCK) for _ in A])).blocks == 6
        assert (await get(cache, B)).by_tier == {"archive": 6}


async def test_it_has_links_and_metrics_of_its_own(opened):
    async with opened() as cache:
        await put(cache, A)
        await get(cache, A)
        stats = cache.stats()
        assert [stats["links"][f"archive_{way}"]["moved_bytes"] for way in ("read", "write")] == [6 * BLOCK] * 2
        assert sum(stats["latency"]["sources"]["archive"]["counts"]) == 1
        assert any(s.labels.get("tier") == "archive" for family in Collector(cache).collect() for s in family.samples)


def test_its_settings_are_validated_and_read_from_variables(archive, monkeypatch):
    with pytest.raises(ValidationError, match="capacty"):
        archive.Settings(archive={"path": "archive.db", "capacty": "1MiB"})
    monkeypatch.setenv("KVTIER_ARCHIVE_PATH", "archive.db")
    monkeypatch.setenv("KVTIER_ARCHIVE_CAPACITY", "1MiB")
    assert {name: section.capacity for name, section in archive.Settings().tiers.items()} == {"archive": MIB}


async def test_mistakes_in_registering_are_named(archive, opened):
    entry = next(each for each in registry.TIER_TYPES if each.name == "archive")
    with pytest.raises(kvtier.KVTierError, match="registered already"):
        registry.register(entry)
    registry.TIER_TYPES.remove(entry)
    with pytest.raises(kvtier.KVTierError, match="archive, which is not registered"):
        await opened().open()
    with pytest.raises(kvtier.KVTierError, match="must name a registered tier"):
        registry.register(entry, before="flash")
    registry.register(entry, before="host")
    with pytest.raises(kvtier.KVTierError, match="registered in the wrong place"):
        await opened(host=HOST).open()


async def test_its_outage_fails_a_flush_but_costs_the_ssd_no_write(archive, opened, store, monkeypatch):
    ssd, keys = {"path": store, "capacity": 16 * MIB}, chain("many", 100)
    async with opened(host={"capacity": 8 * MIB}, ssd=ssd) as cache:
        monkeypatch.setattr(archive.ArchiveTier, "in_service", False)
        await put(cache, keys)
        assert not await cache.flush()
        assert tier(cache, "ssd")["blocks"] == 100


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"traits": Traits(persistent=True, remote=True)}, "needs a `purge_log`"),
        ({"traits": Traits(addressable=True, home=Home.HOST)}, "same `home`"),
        ({"staging": property(lambda _: None, lambda *_: None)}, "needs `staging`"),
    ],
)
async def test_a_tier_that_lacks_what_its_traits_call_for_is_refused_at_open(
    archive, opened, monkeypatch, change, words
):
    for name, value in change.items():
        monkeypatch.setattr(archive.ArchiveTier, name, value)
    with pytest.raises(kvtier.KVTierError, match=words):
        await opened(host=HOST).open()


async def test_a_request_prefetches_from_a_slower_tier_in_memory_and_its_outage_costs_only_its_own_copies(monkeypatch):
    class FarTier(MemoryTier):
        name, traits = "far", Traits(addressable=True)

    class Settings(kvtier.Settings):
        far: TierSettings | None = None

    async def open_far(context):
        return FarTier(Arena(8 * MIB), None, context)

    monkeypatch.setattr(registry, "TIER_TYPES", [*registry.TIER_TYPES])
    registry.register(registry.TierType("far", open_far), before="ssd")
    async with kvtier.BlockCache("test", Settings(host=HOST, far={})) as cache:
        for name in range(20):
            await put(cache, chain(name, 6))
        await settled(cache)
        request = cache.request(chain(0, 6))
        await until(lambda: cache.stats()["requests"]["prefetch"]["blocks"] == 6)
        request.close()
        monkeypatch.setattr(FarTier, "in_service", False)
        assert (await put(cache, A)).blocks == 6 and await cache.flush()
        assert tier(cache, "far")["writes"] == 120
