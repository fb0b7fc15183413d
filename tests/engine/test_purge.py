import asyncio
import errno
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier import BlockingBlockCache, KVTierError, Settings
from kvtier.index.digests import as_digests
from kvtier.keys import tenant_digest
from kvtier.policy.purge.rules import Kind, Rules, Target
from kvtier.tiers.ssd.format.superblock import RULES_OFFSETS
from kvtier.tiers.ssd.index.tailer import LogTailer
from kvtier.tiers.ssd.sharing.rule_store import RuleStore
from kvtier.tiers.ssd.store.header import FIXED_BYTES
from tests.support import processes
from tests.support.blocks import MIB, chain, empties, get, on_disk, open_cache, put, settled, ssd_cache, tier, until
from tests.support.drives import Faults, is_index

A = chain("a", 4)
HOST = {"capacity": MIB}


async def held(cache, **options):
    return (await get(cache, A, **options)).blocks


@pytest.mark.parametrize("tiers", ["host", "ssd", "host ssd"])
async def test_a_purge_takes_one_namespace_or_one_tenant_and_the_keys_can_be_used_again(store, tiers):
    settings = {"host": HOST, "ssd": {"path": store, "capacity": 4 * MIB}}
    async with open_cache(**{name: settings[name] for name in tiers.split()}) as cache:
        owners = [(view, tenant) for view in (cache, cache.namespace("other")) for tenant in (None, "acme")]
        for view, tenant in owners:
            await put(view, A, tenant=tenant)
        await cache.flush()
        await cache.purge(tenant="acme")
        assert [await held(view, tenant=tenant) for view, tenant in owners] == [4, 0, 4, 0]
        await cache.purge(everything=True)
        assert [await held(view, tenant=tenant) for view, tenant in owners] == [0, 0, 4, 0]
        assert (await cache.explain(A)).cause == "purged"
        assert {found["blocks"] for found in cache.stats()["tiers"].values()} == {4}
        await put(cache, A[:3])
        assert await held(cache) == 3
    if "ssd" in tiers:
        async with ssd_cache(store, None) as cache:
            assert [await held(cache), await held(cache, tenant="acme"), await held(cache.namespace("other"))] == [
                3,
                0,
                4,
            ]


@pytest.mark.parametrize("control", [False, True], ids=["told", "control"])
async def test_another_process_drops_its_ram_too(store, monkeypatch, control):
    async with ssd_cache(store, host=HOST) as cache:
        await put(cache, A)
        if control:
            monkeypatch.setattr(RuleStore, "has_changed", False)
        purge = "with kvtier.BlockingBlockCache('test', kvtier.Settings(ssd={'path': sys.argv[1]})) as cache:\n"
        await asyncio.to_thread(processes.run, purge + "    cache.purge(everything=True); os._exit(0)", store)
        assert await cache.find(A) == await held(cache) == (4 if control else 0)


async def test_blocks_on_their_way_to_flash_do_not_come_back(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store, host=HOST) as cache:
        faults.hung, faults.only = {"write"}, lambda commands: not is_index(commands)
        await put(cache, A)
        await until(lambda: faults.waiting)
        purging = asyncio.create_task(cache.purge(everything=True))
        await until(lambda: not cache.lookup(A))
        assert await held(cache) == 0
        assert not purging.done()  # the bytes may yet land
        faults.release()
        await purging
        await settled(cache)
        assert await held(cache) == on_disk(store, A) == 0
    async with ssd_cache(store, None) as cache:
        assert await held(cache) == 0


async def test_a_running_call_is_stopped_and_an_open_request_misses(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store) as cache, cache.request(A) as request:
        await put(cache, A)
        faults.hung, faults.only = {"read"}, lambda commands: not isinstance(commands.keep, memoryview | list)
        reading = asyncio.create_task(get(cache, A))
        await until(lambda: faults.waiting)
        faults.hung = set()
        await cache.purge(everything=True)
        faults.release()
        assert ((await reading).blocks, (await reading).reason) == (0, "purged")
        assert (await request.get(empties(4))).blocks == 0


async def test_pinned_blocks_keep_their_room_until_they_are_let_go():
    async with open_cache(hbm={"capacity": "64KiB", "device": "cpu"}) as cache:
        await put(cache, A)
        async with cache.request(A) as request:
            pages = await request.pages()
            before = [piece.clone() for (piece,) in pages]
            await cache.purge(everything=True)
            assert await held(cache) == (await put(cache, chain("b", 4), timeout=0.05)).blocks == 0
            assert all(piece.equal(old) for (piece,), old in zip(pages, before, strict=True))
        assert (await put(cache, A)).blocks == await held(cache) == tier(cache, "hbm")["blocks"] == 4


async def test_a_purge_that_cannot_be_recorded_raises_and_still_holds_here(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store) as cache:
        await put(cache, A)
        await cache.flush()
        faults.errno = {"write": errno.EIO}
        with pytest.raises(KVTierError, match="could not be recorded"):
            await cache.purge(everything=True)
        assert await held(cache) == 0


@pytest.mark.parametrize("lost", [RULES_OFFSETS[:1], RULES_OFFSETS[1:], RULES_OFFSETS])
async def test_damaged_rules_never_revive_a_block(store, lost):
    async with ssd_cache(store) as cache:
        await put(cache, A)
        await cache.purge(everything=True)
    with (store / "kvtier.store").open("r+b") as file:
        for offset in lost:
            os.pwrite(file.fileno(), bytes(12288), offset)
    if lost == RULES_OFFSETS:
        with pytest.raises(KVTierError, match="purge rules"):
            await ssd_cache(store).open()
    else:
        async with ssd_cache(store) as cache:
            assert await held(cache) == 0


async def test_while_new_rules_cannot_be_read_no_record_is_trusted(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store) as purger, ssd_cache(store) as other:
        await put(purger, A)
        await purger.flush()
        await purger.purge(everything=True)
        faults.errno, faults.only = (
            {"read": errno.EIO},
            lambda commands: any(c.offset in RULES_OFFSETS for c in commands),
        )
        monkeypatch.setattr("kvtier.tiers.ssd.sharing.rule_store._RETRY_S", 0.2)
        assert await held(other) == 0
        faults.errno = {}
        await asyncio.sleep(0.25)
        await put(other, A[:2])
        await other.flush()
        assert await held(other) == await held(purger) == 2


async def test_a_purge_names_exactly_one_thing():
    async with open_cache() as cache:
        for options in ({}, {"tenant": "a", "everything": True}, {"everything": "yes"}):
            with pytest.raises(KVTierError, match="exactly one"):
                await cache.purge(**options)


@given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 12))
def test_rules_that_run_out_of_room_void_more_and_never_less(tenants, room):
    rules, digests = Rules(), [tenant_digest(str(number)) for number in range(10)]
    for tenant in tenants:
        rules = rules.with_rules([Target(Kind.TENANT, digests[tenant])], room)
    assert len(rules.numbers) <= room
    column = as_digests(b"".join(digests))
    for epoch in range(len(tenants) + 1):
        for tenant, void in enumerate(rules.voids(column, column, column, np.full(10, epoch))):
            assert void == (tenant in tenants[epoch:]) or (void and len(set(tenants)) > room)


async def test_a_purge_that_is_carried_out_late_spares_what_another_process_put_after_it(store):
    async with ssd_cache(store) as purger, ssd_cache(store) as late:
        await purger.purge(tenant="acme")
        await put(purger, A, tenant="acme")
        await purger.flush()
        await late._engine.tiers.refresh()  # as its reclaim does, between calls
        assert await held(late, tenant="acme") == 4


async def test_so_does_one_that_comes_while_a_process_opens_the_store(store, monkeypatch):
    load = LogTailer.load

    async def load_late(tailer):
        await purger.purge(tenant="acme")
        await put(purger, A, tenant="acme")
        assert await purger.flush()
        await load(tailer)

    async with ssd_cache(store) as purger:
        monkeypatch.setattr(LogTailer, "load", load_late)
        async with ssd_cache(store) as late:
            assert await held(late, tenant="acme") == 4


async def test_a_prefix_takes_every_chain_that_begins_as_it_does(store):
    branch, other = A[:2] + chain("b", 2), chain("c", 4)
    async with ssd_cache(store, host=HOST) as cache:
        for keys, tenant in ((A, None), (branch, None), (other, None), (A, "acme")):
            await put(cache, keys, tenant=tenant)
        await cache.flush()
        await cache.purge(prefix=A[:1], prefix_tenant="acme")
        assert (await held(cache, tenant="acme"), await held(cache)) == (0, 4)
        await cache.purge(prefix=A[:3])
        assert [(await get(cache, keys)).blocks for keys in (A, branch, other)] == [0, 0, 4]
        assert [on_disk(store, keys) for keys in (A, branch, other)] == [0, 0, 4]


@pytest.mark.parametrize("io", ["auto", "threads"])
@pytest.mark.parametrize("erase", ["deallocate", "overwrite"])
@pytest.mark.parametrize("size", [5000, 3 * MIB])
async def test_the_payload_is_gone_from_the_file_and_its_neighbours_are_not(store, io, erase, size):
    kept = chain("kept", 4)
    async with ssd_cache(store, 96 * MIB, io, {"erase": erase}) as cache:
        for count in (2, 4):
            await put(cache, kept[:count], size)
            await put(cache, A[:count], size, tenant="acme")
        await cache.flush()
        allocated = (store / "kvtier.store").stat().st_blocks
        assert on_disk(store, A) == 4
        await cache.purge(tenant="acme")
        assert (on_disk(store, A), (await get(cache, kept, size)).blocks) == (0, 4)
        assert (store / "kvtier.store").stat().st_blocks >= allocated
        assert tier(cache, "ssd")["erased_bytes"] >= 4 * size
    assert tenant_digest("acme") not in (store / "kvtier.store").read_bytes()[FIXED_BYTES:]  # the rule names it


async def test_the_next_put_does_not_write_a_purged_record_back(store):
    async with ssd_cache(store) as cache:
        await put(cache, A, tenant="acme")
        await cache.flush()
        assert tenant_digest("acme") in (store / "kvtier.store").read_bytes()
        await cache.purge(tenant="acme")
        await put(cache, chain("next", 1))
    assert tenant_digest("acme") not in (store / "kvtier.store").read_bytes()[FIXED_BYTES:]  # the rule names it


async def test_bytes_that_no_record_covers_are_erased_too(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store) as cache:
        await put(cache, chain("first", 1))
        await cache.flush()
        faults.errno, faults.only = {"write": errno.EIO}, is_index
        await put(cache, A, tenant="acme")
        assert not await cache.flush()
        faults.errno = {}
        assert on_disk(store, A) == 4
        await cache.purge(tenant="acme")
        assert on_disk(store, A) == 0


async def test_a_purge_that_was_killed_before_erasing_holds_and_is_finished_by_the_next_user(store):
    async with ssd_cache(store) as cache:
        await put(cache, A)
    killed = """
from kvtier.tiers.ssd.erase.scheduler import EraseScheduler
EraseScheduler.erase_purged = lambda _: os._exit(0)
with kvtier.BlockingBlockCache('test', kvtier.Settings(ssd={'path': sys.argv[1]})) as cache:
    cache.purge(everything=True)
"""
    await asyncio.to_thread(processes.run, killed, store)
    assert on_disk(store, A) == 4
    async with ssd_cache(store, None) as cache:
        assert await held(cache) == 0
        await until(lambda: not on_disk(store, A))


def test_a_process_whose_loop_is_blocked_does_not_hold_a_purge_up(store):
    async def fill_and_block():
        async with ssd_cache(store, host=HOST) as cache:
            await put(cache, A)
            await cache.flush()
            with BlockingBlockCache("test", Settings(ssd={"path": store})) as other:
                other.purge(everything=True)
            assert on_disk(store, A) == await held(cache) == 0
            await put(cache, after := chain("after", 2))
            assert await cache.flush()
            assert on_disk(store, after) == 2

    asyncio.run(fill_and_block())


async def test_a_purge_that_cannot_erase_says_so_and_still_holds(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store) as cache:
        await put(cache, A)
        await cache.flush()
        faults.errno, faults.only = {"write": errno.EIO}, lambda commands: not is_index(commands)
        with pytest.raises(KVTierError, match="bytes may still be in the store"):
            await cache.purge(everything=True)
        assert (await held(cache), on_disk(store, A), tier(cache, "ssd")["failed_erasures"]) == (0, 4, 1)
        faults.errno = {}
        await cache.purge(everything=True)
        assert on_disk(store, A) == 0
