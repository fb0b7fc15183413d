"""With quotas, a tenant or a namespace that writes without end makes room among its own blocks."""

import asyncio
import itertools
import random

import pytest

from kvtier.eviction import POLICIES
from kvtier.index.quotas import Shares
from kvtier.index.tags import BlockTags
from kvtier.keys import NO_KEY, Chain, digest, tenant_digest
from tests.support.blocks import BLOCK, MIB, chain, get, open_cache, put, settled, ssd_cache, tier
from tests.support.index import key, new_index
from tests.support.work import lines_run

HALF = {"tenant": {"tenant_share": 0.5}, "namespace": {"namespace_share": 0.5}}
QUIET = [chain(f"quiet {number}", 4) for number in range(4)]


class Owner:
    """A cache as one tenant sees it, or one namespace."""

    def __init__(self, cache, kind, name):
        self.cache, self.whose = (cache, {"tenant": name}) if kind == "tenant" else (cache.namespace(name), {})

    async def put(self, keys):
        return await put(self.cache, keys, **self.whose)

    async def get(self, keys):
        return await get(self.cache, keys, **self.whose)

    async def served(self, chains):
        return sum([(await self.get(keys)).blocks for keys in chains])

    def held(self, chains):
        return [self.cache.lookup(keys, **self.whose) for keys in chains]

    async def flood(self, numbers):
        """Each chain is used twice, or ARC alone would see it off."""
        for number in numbers:
            assert (await self.put(chain(number, 8))).blocks == (await self.get(chain(number, 8))).blocks == 8


def owners(cache, kind="tenant"):
    return Owner(cache, kind, "quiet"), Owner(cache, kind, "loud")


def in_ram(blocks, **quota):
    return open_cache(host={"capacity": blocks * BLOCK}, quota=quota)


@pytest.mark.parametrize("eviction", POLICIES)
@pytest.mark.parametrize("kind", HALF)
async def test_a_flood_leaves_the_others_blocks_in_ram(kind, eviction):
    async def survivors(quota):
        async with open_cache(host={"capacity": 64 * BLOCK}, eviction=eviction, quota=quota) as cache:
            quiet, loud = owners(cache, kind)
            for keys in QUIET:
                await quiet.put(keys)
            await loud.flood(range(24))
            return await quiet.served(QUIET), tier(cache, "host")

    served, host = await survivors(HALF[kind])
    assert (served, host["used_bytes"]) == (16, (16 + 32) * BLOCK)
    assert (host["evictions"]["quota"], host["evictions"]["capacity"]) == (24 * 8 - 32, 0)
    served, host = await survivors({})
    assert host["evictions"]["capacity"] > 0
    assert served < 16 or eviction == "learned"  # which may favour them by itself


@pytest.mark.parametrize("kind", ["tenant", pytest.param("namespace", marks=pytest.mark.slow)])
async def test_a_flood_leaves_the_others_blocks_on_the_ssd_through_laps_of_the_log_and_reopenings(tmpfs, kind):
    async def survivors(path, quota):
        served = []
        for life in range(3):
            async with ssd_cache(path, 2 * MIB, quota=quota) as cache:
                quiet, loud = owners(cache, kind)
                for number in range(24):
                    if not life and number < len(QUIET):  # among the flood's, so that they share segments
                        await quiet.put(QUIET[number])
                    await loud.flood([(life, number)])
                assert tier(cache, "ssd")["written_bytes"] >= 3 * MIB
                served.append(sum(quiet.held(QUIET)) if life < 2 else await quiet.served(QUIET))
        return served

    assert await survivors(tmpfs / "shared out", HALF[kind]) == [16, 16, 16]
    assert (await survivors(tmpfs / "free for all", {}))[-1] == 0


@pytest.mark.slow
async def test_a_flood_that_makes_reclaim_costly_does_not_age_the_others_out(tmpfs):
    async def survivors(path, quota):
        async with ssd_cache(path, 2 * MIB, quota=quota) as cache:
            (quiet, loud), choose = owners(cache), random.Random(0)
            for keys in QUIET:
                await quiet.put(keys)
            for _ in range(900):  # half of it is reused, so that every segment keeps some wanted block
                if not (await loud.get(keys := chain(choose.randrange(130), 1))).blocks:
                    await loud.put(keys)
            assert tier(cache, "ssd")["rewritten_bytes"] > 0
            return await quiet.served(QUIET)

    assert await survivors(tmpfs / "shared out", {"tenant_share": 0.75}) == 16
    assert await survivors(tmpfs / "free for all", {}) < 16


@pytest.mark.slow
async def test_a_log_whose_shares_do_not_all_fit_still_evicts_idle_blocks_to_spare_reclaim(tmpfs):
    async def aged_out(path, share):
        async with ssd_cache(path, 2 * MIB, quota={"tenant_share": share}) as cache:
            choose = random.Random(0)
            for _ in range(900):
                owner, keys = Owner(cache, "tenant", choose.choice("ab")), chain(choose.randrange(70), 1)
                if not (await owner.get(keys)).blocks:
                    await owner.put(keys)
            return tier(cache, "ssd")["evictions"]["reclaim"]

    assert await aged_out(tmpfs / "crowded", 0.75) > 20 + await aged_out(tmpfs / "fitting", 0.4)


async def test_promotions_from_the_ssd_stay_within_the_share_of_ram(tmpfs):
    async def sources(quota):
        async with ssd_cache(tmpfs, None, host={"capacity": 32 * BLOCK}, quota=quota) as cache:
            quiet, loud = owners(cache)
            await quiet.get(QUIET[0])
            for number in [*range(8), *range(8)]:
                assert await loud.served([chain(number, 8)] * 2) == 16
            return (await quiet.get(QUIET[0])).by_tier

    async with ssd_cache(tmpfs, 8 * MIB) as cache:
        quiet, loud = owners(cache)
        await quiet.put(QUIET[0])
        await loud.flood(range(8))
    assert await sources(HALF["tenant"]) == {"host": 4}
    assert await sources({}) == {"ssd": 4}


async def test_a_store_that_was_filled_without_quotas_comes_under_them_when_it_is_opened(tmpfs):
    async with ssd_cache(tmpfs, 2 * MIB) as cache:
        await owners(cache)[1].flood(range(16))
        assert tier(cache, "ssd")["used_bytes"] > 0.9 * tier(cache, "ssd")["capacity_bytes"]
    async with ssd_cache(tmpfs, None, quota=HALF["tenant"]) as cache:
        assert 0.4 < tier(cache, "ssd")["used_bytes"] / tier(cache, "ssd")["capacity_bytes"] <= 0.5
        assert await owners(cache)[1].served([chain(15, 8)]) == 8


async def test_within_a_share_the_least_recently_used_goes_first_from_its_tip():
    async with in_ram(24, tenant_share=0.5) as cache:
        _, loud = owners(cache)
        for keys in QUIET[:3]:
            await loud.put(keys)
        await loud.get(QUIET[0])
        await loud.put(QUIET[3][:3])
        assert loud.held(QUIET) == [4, 1, 4, 3]
        assert "quota" in str(await cache.explain(QUIET[1], tenant="loud"))


@pytest.mark.parametrize(("is_done", "held"), [(True, [4, 0, 4]), (False, [0, 4, 4])])
async def test_within_a_share_a_finished_conversation_goes_before_an_older_one(is_done, held):
    async with in_ram(16, tenant_share=0.5) as cache:
        for keys in (QUIET[3], *QUIET[:2]):
            await put(cache, keys)
        if is_done:
            cache.done(QUIET[1])
        await put(cache, QUIET[2])
        assert [cache.lookup(keys) for keys in QUIET[:3]] == held


async def test_a_prefix_longer_than_its_share_keeps_its_head_and_stops_with_full():
    async with in_ram(16, tenant_share=0.25, tenant_shares={"quiet": 0.5}) as cache:
        quiet, loud = owners(cache)
        stored = [await owner.put(chain("long", 10)) for owner in (quiet, loud, Owner(cache, "tenant", None))]
        assert [(each.blocks, each.reason) for each in stored] == [(8, "full"), (4, "full"), (4, "full")]
        assert await quiet.served([chain("long", 10)]) == 8


async def test_a_tenants_share_counts_all_its_namespaces():
    async with in_ram(16, tenant_share=0.5) as cache:
        views = [cache.namespace(name) for name in "abc"]
        for view in views:
            await put(view, QUIET[0], tenant="loud")
        assert [view.lookup(QUIET[0], tenant="loud") for view in views] == [0, 4, 4]


async def test_a_tenant_gets_its_whole_share_in_a_namespace_that_is_at_its_own():
    async with in_ram(32, tenant_share=0.25, namespace_share=0.25) as cache:
        quiet, loud = owners(cache)
        await loud.put(chain("long", 2))
        await quiet.put(chain("long", 6))
        stored = await loud.put(chain("long", 12))
        assert (stored.blocks, stored.reason) == (8, "full")


async def test_a_purge_gives_the_share_back():
    async with in_ram(16, tenant_share=0.5) as cache:
        _, loud = owners(cache)
        await loud.flood([0])
        await cache.purge(tenant="loud")
        await loud.flood([1])
        assert tier(cache, "host")["evictions"]["quota"] == 0
        await loud.flood([2])
        assert tier(cache, "host")["evictions"]["quota"] == 8


async def test_puts_that_run_at_once_wait_for_room_in_their_share(tmpfs):
    async with ssd_cache(tmpfs, 4 * MIB, host={"capacity": 48 * BLOCK}, quota=HALF["tenant"]) as cache:
        quiet, loud = owners(cache)
        for keys in QUIET:
            await quiet.put(keys)
        await asyncio.gather(*(loud.put(chain(number, 8)) for number in range(40)))
        await settled(cache)
        assert tier(cache, "ssd")["writes"] == 16 + 40 * 8
        assert [(await quiet.get(keys)).by_tier for keys in QUIET] == [{"host": 4}] * 4


@pytest.mark.parametrize("eviction", POLICIES)
def test_under_any_calls_no_share_is_exceeded_and_no_bystander_loses_a_block(eviction):
    choose = random.Random(eviction)
    blocks, pinned, known = new_index(32, eviction), [], {}
    blocks.set_quotas(Shares(0.25, {"z": 0.5}, 0.5))

    def held(matches):
        return blocks.stored([name for name, owner in known.items() if matches(*owner)])

    for _ in range(300):
        call = choose.choice(["put", "put", "put", "get", "done", "pin", "unpin", "unpin"])
        namespace, tenant = choose.choice("ab"), choose.choice("xyz")
        path = choose.choices([0, 0, 1], k=choose.randint(1, 9))
        keys = [key((namespace, tenant, path[: depth + 1])) for depth in range(len(path))]
        known |= dict.fromkeys(keys, (namespace, tenant))
        stored, sizes = blocks.stored(keys), [1 + branch for branch in path]
        bystanders = [name for name, owner in known.items() if owner[0] != namespace and owner[1] != tenant]
        before = blocks.stored(bystanders)
        if call == "put" and (at := len(stored)) < len(keys):
            whose = Chain(keys, digest({"namespace": namespace}), tenant_digest(tenant))
            stamps = BlockTags.new(whose, at, len(keys) - at, 0, 0)
            slots = blocks.allocate(keys[at:], sizes[at:], keys[at - 1] if at else NO_KEY, True, block_tags=stamps)
            blocks.commit(slots)
            blocks.unpin(slots)
            if not any(pinned) and (at := at + len(slots)) < len(keys):
                assert sum(sizes[: at + 1]) > (16 if tenant == "z" else 8)
        elif call in ("get", "done"):
            (blocks.touch if call == "get" else blocks.finish)(stored)
        elif call == "pin":
            pinned.append(stored[-1:])
            blocks.pin(pinned[-1])
        elif call == "unpin" and pinned:
            blocks.unpin(pinned.pop(0))
        assert blocks.stored(bystanders) == before
        assert sum(blocks.costs(held(lambda _, own, tenant=tenant: own == tenant))) <= (16 if tenant == "z" else 8)
        assert sum(blocks.costs(held(lambda own, _, namespace=namespace: own == namespace))) <= 16
        everything = held(lambda *_: True)
        assert {*itertools.chain(*pinned), *map(blocks.tree.parent.__getitem__, everything)} <= {0, *everything}


async def test_a_put_that_its_share_refuses_does_no_work_for_other_tenants_requests():
    async def work(others):
        async with open_cache(host={"capacity": 8 * MIB}, quota={"tenant_shares": {"small": 0.002}}) as cache:
            requests = [cache.request(chain(number, 10), tenant="other") for number in range(others)]
            for request in requests:
                await request.put([b"x"] * 10)
            with lines_run() as lines:
                assert (await put(cache, chain("long", 8), 64, tenant="small")).reason == "full"
            return lines.count

    assert await work(100) < 1.2 * await work(1)


async def test_a_share_that_requests_have_reserved_refuses_at_once_and_is_free_when_they_close():
    async with in_ram(16, tenant_share=0.25) as cache:
        requests = [cache.request(QUIET[0]) for _ in range(2)]
        await put(cache, QUIET[0])
        for request in requests:
            assert (await put(cache, QUIET[1])).reason == "full"
            request.close()
        assert (await put(cache, QUIET[1])).blocks == 4
