"""One store on several drives, and a store that is not required."""

import asyncio
import errno
import mmap
import os
import shutil

import pydantic
import pytest

import kvtier
from kvtier.integrations.prometheus import Collector
from kvtier.io import health
from kvtier.keys import tenant_digest
from kvtier.policy.purge.rules import Kind, Rules, Target
from kvtier.tiers.ssd import roster
from kvtier.tiers.ssd.format.superblock import RULES_OFFSETS
from kvtier.tiers.ssd.sharing import rule_store
from tests.cli.commands import OTHER_KEY, key_file, layout_of, store_command, store_json
from tests.support.blocks import (
    KIB,
    MIB,
    chain,
    get,
    on_disk,
    open_tier,
    prefilled,
    put,
    settled,
    ssd_cache,
    tier,
    until,
)
from tests.support.drives import Faults, is_index

SIZE = 128 * KIB
KEYS, OTHERS = chain("a", 24), chain("b", 24)


@pytest.fixture
def paths(tmp_path):
    """Three drives, each mounted at a directory of its own."""
    for name in "abc":
        (tmp_path / name).mkdir()
    return [tmp_path / name / "kv" for name in "abc"]


@pytest.fixture
def quick_breaker(monkeypatch):
    monkeypatch.setattr(health, "MIN_TIMEOUT_S", 0.3)
    monkeypatch.setattr(health, "_FIRST_PROBE_S", 0.05)
    monkeypatch.setattr("kvtier.engine.monitor.TICK_PERIOD_S", 0.02)


def cache_on(paths, capacity=48 * MIB, **settings):
    return ssd_cache(paths, capacity, **settings)


def unmount(path):
    path.parent.rename(path.parent.with_suffix(".away"))


def mount(path):
    path.parent.with_suffix(".away").rename(path.parent)


def in_service(cache):
    return [drive["in_service"] for drive in tier(cache, "ssd")["drives"]]


async def all_ready(cache):
    await until(lambda: all(member.is_ready for member in open_tier(cache, "ssd").members))


async def held(cache, keys, **options):
    """Return how many of the blocks can be read, whether or not those before them can."""
    return (await get(cache, keys, SIZE, chained=False, **options)).blocks


async def test_a_prefix_lies_on_all_drives_and_is_found_in_any_order(paths):
    await prefilled(paths, 48 * MIB, [KEYS], SIZE)
    assert [on_disk(path, KEYS) for path in paths] == [8, 8, 8]
    assert [layout_of(path).capacity_bytes for path in paths] == [16 * MIB] * 3
    async with cache_on(paths[::-1]) as cache:
        assert (await get(cache, KEYS, SIZE)).by_tier == {"ssd": 24}
        links = cache.stats()["links"]
        assert [links[f"ssd{at}_read"]["moved_bytes"] for at in range(3)] == [8 * SIZE] * 3
        family = next(own for own in Collector(cache).collect() if own.name == "kvtier_drive_in_service")
        assert {sample.labels["drive"]: sample.value for sample in family.samples} == dict.fromkeys(map(str, paths), 1)


async def test_drives_of_unequal_sizes_fill_alike_and_evict_in_one_order(paths):
    for path, size in zip(paths, ("4MiB", "8MiB", "16MiB"), strict=True):
        await store_json("init", path, "--capacity", size)
    system = chain("system", 6)
    async with cache_on(paths, None) as cache:
        for turn in range(60):
            assert (await put(cache, system + chain(turn, 8), SIZE)).blocks == 14
        assert await cache.flush()
        found = [(await get(cache, system + chain(turn, 8), SIZE)).blocks for turn in range(60)]
        assert found[:20] == [6] * 20 and found[-15:] == [14] * 15
        assert all(0.6 < drive["used_bytes"] / drive["store_bytes"] < 0.95 for drive in tier(cache, "ssd")["drives"])
        await settled(cache)


async def test_a_drive_that_is_missing_at_the_start_costs_only_its_own_blocks(paths, quick_breaker, caplog):
    await prefilled(paths, 48 * MIB, [KEYS, OTHERS], SIZE)
    unmount(paths[1])
    async with cache_on(paths) as cache:
        assert in_service(cache) == [True, False, True] and f"goes on without {paths[1]}" in caplog.text
        assert await held(cache, KEYS) == 16 and not paths[1].parent.exists()
        before = tier(cache, "ssd")["written_bytes"]
        assert (await put(cache, KEYS, SIZE)).blocks == 24 and await cache.flush()
        assert tier(cache, "ssd")["written_bytes"] - before == 8 * SIZE
        mount(paths[1])
        await all_ready(cache)
        assert [(await get(cache, keys, SIZE)).blocks for keys in (KEYS, OTHERS)] == [24, 24]


@pytest.mark.parametrize("how", ["running", "restarted", "forgotten"])
async def test_a_drive_that_returns_revives_nothing_that_was_purged(paths, how, quick_breaker, monkeypatch):
    monkeypatch.setattr(rule_store, "max_rules", lambda version: 3)
    async with cache_on(paths) as cache:
        await put(cache, KEYS, SIZE, tenant="gone")
        await put(cache, OTHERS, SIZE, tenant="kept")
    unmount(paths[0])
    async with cache_on(paths) as cache:
        for tenant in ["gone", *("wxyz" if how == "forgotten" else "")]:
            with pytest.raises(kvtier.KVTierError, match=f"is recorded.*out of service at {paths[0]}"):
                await cache.purge(tenant=tenant)
        if how == "running":
            mount(paths[0])
            await all_ready(cache)
            assert await held(cache, KEYS, tenant="gone") == 0
    if how != "running":
        mount(paths[0])
    async with cache_on(paths) as cache:
        assert await held(cache, KEYS, tenant="gone") == 0
        assert await held(cache, OTHERS, tenant="kept") == (16 if how == "forgotten" else 24)
        await until(lambda: not any(on_disk(path, KEYS) for path in paths))
        assert (await put(cache, KEYS, SIZE, tenant="gone")).blocks == 24
    async with cache_on(paths) as cache:
        assert await held(cache, KEYS, tenant="gone") == 24


@pytest.mark.parametrize("how", ["is unmounted", "fails"])
async def test_a_purge_holds_if_the_drive_that_recorded_it_goes_before_the_others_copy_it(paths, how, monkeypatch):
    await prefilled(paths, 48 * MIB, [KEYS], SIZE)
    async with cache_on(paths) as cache:
        first = open_tier(cache, "ssd").store
        record = first.erase_scheduler.record

        async def record_and_go(*targets, **options):
            count = await record(*targets, **options)
            unmount(first.path) if how == "is unmounted" else first.drive.retire("it has failed")
            return count

        monkeypatch.setattr(first.erase_scheduler, "record", record_and_go)
        with pytest.raises(kvtier.KVTierError, match="is recorded"):
            await cache.purge(everything=True)
        assert await held(cache, KEYS) == 0


async def test_control_without_the_other_drives_rules_a_purge_is_undone(paths, monkeypatch):
    monkeypatch.setattr(Rules, "lacking", lambda *_: {})
    await prefilled(paths, 48 * MIB, [KEYS], SIZE)
    async with cache_on(paths[1:], None) as cache:
        await cache.purge(everything=True)
    async with cache_on(paths) as cache:
        assert await held(cache, KEYS) >= 8


@pytest.mark.parametrize("fault", ["hangs", "fails"])
async def test_a_drive_that_goes_out_of_service_costs_only_its_own_blocks(paths, fault, quick_breaker, monkeypatch):
    faults = Faults(monkeypatch)
    await prefilled(paths, 48 * MIB, [KEYS], SIZE)
    async with cache_on(paths, transfer={"timeout": 0.3}) as cache:
        await put(cache, OTHERS, SIZE, tenant="gone", timeout=20)
        faults.at, kinds = paths[2], ("read", "write", "sync")
        faults.hung, faults.errno = (set(kinds), {}) if fault == "hangs" else (set(), dict.fromkeys(kinds, errno.EIO))
        for turn in range(100):
            await put(cache, chain(turn, 6), SIZE, tenant="lost")
            if not in_service(cache)[2]:
                break
        await until(lambda: not tier(cache, "ssd")["drives"][2]["used_bytes"])
        assert not await cache.flush(), "what the drive had not made durable may be lost"
        assert await held(cache, KEYS, timeout=20) == 16
        assert (await cache.explain(KEYS)).cause == "out_of_service"
        assert (
            (await put(cache, new := chain("new", 24), SIZE, timeout=20)).blocks
            == 24
            == await held(cache, new, timeout=20)
        )
        with pytest.raises(kvtier.KVTierError, match="is recorded"):
            await cache.purge(tenant="gone", timeout=20)
        faults.errno.clear()
        faults.release()
        await all_ready(cache)
        assert [await held(cache, KEYS, timeout=20), await held(cache, OTHERS, tenant="gone")] == [24, 0]
        await settled(cache)


@pytest.mark.parametrize("kind", ["read", "write"])
@pytest.mark.parametrize("host", [None, {"capacity": "16MiB"}], ids=["alone", "under RAM"])
async def test_a_batch_that_a_hung_drive_holds_blocks_no_key_and_no_flush(
    paths, kind, host, quick_breaker, monkeypatch
):
    faults, keys = Faults(monkeypatch), KEYS[:6]
    await prefilled(paths, 192 * MIB, [keys] * (kind == "read"), SIZE)
    async with cache_on(paths, None, transfer={"timeout": 0.3}, host=host) as cache:
        faults.at, faults.hung, faults.only = paths[2], {kind}, lambda commands: not is_index(commands)
        waiting = asyncio.create_task((get if kind == "read" else put)(cache, keys, SIZE, timeout=60))
        await until(lambda: not in_service(cache)[2] and not tier(cache, "ssd")["drives"][2]["used_bytes"])
        await asyncio.sleep(0.1)
        assert faults.waiting and not await cache.flush()
        assert (await put(cache, keys, SIZE, timeout=20)).blocks == 6 == await held(cache, keys, timeout=20)
        assert await cache.flush() and sum(on_disk(path, keys) for path in paths[:2]) >= 6
        faults.release()
        await waiting
        await all_ready(cache)
        await settled(cache)
        assert (await get(cache, keys, SIZE, timeout=20)).blocks == 6


async def test_a_block_whose_record_fails_while_its_batch_waits_for_another_drive_is_put_again(paths, monkeypatch):
    slow, failing, keys = Faults(monkeypatch), Faults(monkeypatch), KEYS[:6]
    async with cache_on(paths, 192 * MIB) as cache:
        await put(cache, OTHERS[:6], SIZE)
        assert await cache.flush()
        slow.at, slow.hung, slow.only = paths[0], {"write"}, lambda commands: not is_index(commands)
        failing.at, failing.errno, failing.only = paths[1], {"write": errno.EIO}, is_index
        putting = asyncio.create_task(put(cache, keys, SIZE))
        await until(lambda: tier(cache, "ssd")["io_errors"] and slow.waiting)
        failing.errno.clear()
        slow.release()
        await putting
        assert not await cache.flush()
        assert (await put(cache, keys, SIZE)).blocks == 6 and await cache.flush()
    async with cache_on(paths, None) as cache:
        assert await held(cache, keys) == 6


async def test_a_drive_that_hangs_at_the_start_does_not_keep_the_cache_from_opening(paths, quick_breaker, monkeypatch):
    faults = Faults(monkeypatch)
    await prefilled(paths, 48 * MIB, [KEYS], SIZE)
    faults.at, faults.hung = paths[0], {"read"}
    faults.release = lambda: faults.hung.clear()
    async with cache_on(paths, transfer={"timeout": 0.3}) as cache:
        assert await held(cache, KEYS, timeout=20) >= 16
        faults.hung.clear()
        await all_ready(cache)
        assert await held(cache, KEYS, timeout=20) == 24


async def test_a_drive_whose_files_are_removed_costs_only_its_own_blocks(paths):
    async with cache_on(paths, host={"capacity": "1MiB"}) as cache:
        await put(cache, KEYS, SIZE)
        assert await cache.flush()
        in_ram = tier(cache, "host")["blocks"]
        shutil.rmtree(paths[0])
        await asyncio.sleep(0.02)
        await cache.find(KEYS)
        assert in_service(cache) == [False, True, True] and not paths[0].exists()
        assert tier(cache, "ssd")["blocks"] == sum(on_disk(path, KEYS) for path in paths[1:]) > 12
        assert tier(cache, "host")["blocks"] == in_ram


@pytest.mark.parametrize("count", [1, 3])
async def test_a_hung_drive_that_is_unmounted_keeps_a_callers_memory_until_it_answers(paths, count, monkeypatch):
    monkeypatch.setattr(roster, "_IDLE_TIMEOUT_S", 0.01)
    faults = Faults(monkeypatch)
    await prefilled(paths[:count], 48 * MIB, [KEYS], SIZE)
    async with cache_on(paths[:count]) as cache:
        faults.at, faults.hung, member = paths[0], {"read"}, open_tier(cache, "ssd").members[0]
        buffers = [mmap.mmap(-1, SIZE) for _ in KEYS]
        getting = asyncio.create_task(cache.get(KEYS, buffers, zero_copy=True))
        await until(lambda: faults.waiting)
        unmount(paths[0])
        while member.store is not None:
            await cache.find(OTHERS)
            await asyncio.sleep(0.01)
        assert faults.waiting and not getting.done()
        faults.release()
        await getting
        await until(lambda: not member.leaving)
        await settled(cache)


async def test_each_try_of_a_damaged_drive_leaves_nothing_behind(paths):
    await prefilled(paths, 48 * MIB, [])
    with (paths[0] / "kvtier.store").open("r+b") as file:
        for offset in RULES_OFFSETS:
            os.pwrite(file.fileno(), b"damage", offset)
    async with cache_on(paths) as cache:
        await (ssd := open_tier(cache, "ssd")).purge_log._roster.recover()
        assert in_service(cache) == [False, True, True] and len(ssd.index.maps) == 2


async def test_drives_are_added_and_removed_with_the_others_blocks_kept(paths, caplog):
    async with cache_on(paths[:2], 32 * MIB) as cache:
        await cache.purge(everything=True)
        await put(cache, KEYS, SIZE)
    async with cache_on(paths, 40 * MIB) as cache:
        assert (await get(cache, KEYS, SIZE)).blocks == 24 and not caplog.text
        await put(cache, OTHERS, SIZE)
    assert layout_of(paths[2]).capacity_bytes == 8 * MIB
    async with cache_on(paths[1:], 24 * MIB) as cache:
        assert await held(cache, KEYS + OTHERS) == sum(on_disk(path, KEYS + OTHERS) for path in paths[1:]) > 24


async def test_processes_that_list_other_drives_hear_each_others_purges(paths):
    host = {"capacity": "8MiB"}
    async with cache_on(paths[:1], 16 * MIB, host=host) as old, cache_on(paths, host=host) as new:
        for purger, other in (old, new), (new, old):
            await put(other, KEYS, SIZE)
            assert await other.flush()
            await purger.purge(everything=True)
            assert await held(other, KEYS) == 0
        await put(new, KEYS, SIZE)
    async with cache_on(paths) as cache:
        assert await held(cache, KEYS) == 24


async def test_a_purge_erases_all_drives_from_a_cache_or_the_command(paths):
    await prefilled(paths, 48 * MIB, [KEYS, OTHERS], SIZE)
    async with cache_on(paths) as cache:
        await cache.purge(prefix=KEYS, start=9)
        assert sum(on_disk(path, KEYS) for path in paths) == 9 == await held(cache, KEYS)
        assert (await store_json("purge", *paths, "--everything"))["purged_blocks"] == 33
        assert not any(on_disk(path, KEYS + OTHERS) for path in paths) and not await held(cache, OTHERS)


async def test_the_write_budget_is_the_whole_stores(paths):
    budget = {"write_budget_per_day": "60MiB", "write_burst": "6MiB"}
    async with cache_on(paths, ssd=budget) as cache:
        for turn in range(20):
            await put(cache, chain(turn, 6), SIZE)
        stats = tier(cache, "ssd")
        assert 3 * MIB < stats["flash_bytes"] <= 6 * MIB == stats["write_budget"]["burst_bytes"]


async def test_encrypted_drives_with_headers_list_what_they_hold(paths, tmp_path):
    pytest.importorskip("cryptography")
    settings = kvtier.Settings(ssd={"path": paths, "capacity": "48MiB", "key_file": key_file(tmp_path)})
    async with kvtier.BlockCache("test", settings, note_bytes=8) as cache:
        await put(cache, KEYS, SIZE)
    async with kvtier.BlockCache("test", settings, note_bytes=8) as cache:
        assert sorted(key for event in await cache.held() for key in event.keys) == sorted(KEYS)
        assert (await get(cache, KEYS, SIZE)).blocks == 24
    with pytest.raises(kvtier.KVTierError, match="wrong key"):
        await cache_on(paths, ssd={"key_file": key_file(tmp_path, OTHER_KEY), "required": False}).open()


@pytest.mark.parametrize("damage", ["not mounted", "no header", "dangling link"])
async def test_a_store_that_is_not_required_is_taken_up_when_it_is_back(paths, damage, quick_breaker):
    await prefilled(path := paths[0], 16 * MIB, [KEYS], SIZE)
    unmount(path)
    if damage == "no header":
        shutil.copytree(path.parent.with_suffix(".away"), path.parent)
        with (path / "kvtier.store").open("r+b") as file:
            file.write(bytes(64 * KIB))
    elif damage == "dangling link":
        path.parent.mkdir()
        path.symlink_to(paths[1] / "nowhere")
    if damage != "not mounted":
        with pytest.raises(kvtier.KVTierError):
            await cache_on(path, 16 * MIB).open()
    async with cache_on(path, 16 * MIB, ssd={"required": False}, host={"capacity": "8MiB"}) as cache:
        assert (await put(cache, OTHERS, SIZE)).blocks == 24 and not await cache.flush()
        await asyncio.sleep(0.1)
        assert [await held(cache, keys) for keys in (KEYS, OTHERS)] == [0, 24] and list(Collector(cache).collect())
        with pytest.raises(kvtier.KVTierError, match="could not be recorded"):
            await cache.purge(tenant="someone")
        shutil.rmtree(path.parent, ignore_errors=True)
        mount(path)
        await all_ready(cache)
        assert [await held(cache, keys) for keys in (KEYS, OTHERS)] == [24, 24]
        await cache.flush()  # reports what was put meanwhile
        await put(cache, OTHERS, SIZE)
        assert await cache.flush() and on_disk(path, OTHERS) == 24


async def test_a_cache_without_its_store_hears_of_a_purge_as_soon_as_another_can_make_one(paths):
    paths[0].parent.rmdir()
    async with cache_on(paths[0], ssd={"required": False}, host={"capacity": "8MiB"}) as cache:
        await put(cache, KEYS, SIZE)
        await store_json("init", paths[0], "--capacity=16MiB")
        assert (await store_command("purge", paths[0], "--everything")).exit_code == 0
        assert await held(cache, KEYS) == 0


async def test_a_list_needs_one_drive_and_refuses_a_copy(paths):
    with pytest.raises(kvtier.KVTierError, match="no store at"):
        await cache_on(paths, None).open()
    await prefilled(paths[0], 16 * MIB, [])
    shutil.copytree(paths[0], paths[1])
    with pytest.raises(kvtier.KVTierError, match="one store twice"):
        await cache_on(paths[:2]).open()


def test_a_list_is_read_from_any_source_and_checked(monkeypatch, tmp_path):
    (file := tmp_path / "kv.yaml").write_text("ssd:\n  path:\n    - /one/kv\n    - file:///other/kv\n")
    monkeypatch.setenv("KVTIER_SSD_PATH", '["/one/kv", "/other/kv"]')
    from_variable = kvtier.Settings()
    monkeypatch.delenv("KVTIER_SSD_PATH")
    assert from_variable == kvtier.Settings.from_file(file) == kvtier.Settings(**from_variable.model_dump(mode="json"))
    assert list(map(os.fspath, from_variable.ssd.paths)) == ["/one/kv", "/other/kv"]
    for path, words in [
        ([], "from 1 to 64"),
        (["/a", "/a/"], "twice"),
        (["/a", "/a-b", "/a/b"], "inside another"),
        (["/a", ["/b"]], "not a list"),
        ("/a,/b", "write a list"),
    ]:
        with pytest.raises(pydantic.ValidationError, match=words):
            kvtier.Settings(ssd={"path": path})


async def test_a_purge_that_is_recorded_while_an_earlier_one_is_being_copied_reaches_every_drive(paths, monkeypatch):
    copy_from, is_copying, may_go_on = rule_store.RuleStore.copy_from, asyncio.Event(), asyncio.Event()

    async def slow_copy(store, others):
        is_copying.set()
        await may_go_on.wait()
        return await copy_from(store, others)

    async with ssd_cache(paths, 24 * MIB) as cache:
        await put(cache, KEYS, SIZE, tenant="second")
        monkeypatch.setattr(rule_store.RuleStore, "copy_from", slow_copy)
        stores = open_tier(cache, "ssd").stores
        for tenant in ("first", "second"):
            await stores[0].erase_scheduler.record([Target(Kind.TENANT, tenant_digest(tenant))], is_local=True)
            if tenant == "first":
                applying = asyncio.ensure_future(cache.find(KEYS))
                await is_copying.wait()
        await stores[0].rule_store.follow()
        may_go_on.set()
        await applying
        assert [store.rule_store.rules.epoch for store in stores] == [2, 2, 2]
