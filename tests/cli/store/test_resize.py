"""`kvtier store resize` on directories. Devices are in tests/system/guest."""

import asyncio
import dataclasses
import errno
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier import KVTierError
from kvtier.settings import SsdSettings
from kvtier.tiers.ssd.admin import resize_contents
from kvtier.tiers.ssd.admin.resize import resize_store
from kvtier.tiers.ssd.admin.verify import verify_store
from kvtier.tiers.ssd.format import resize_plan
from kvtier.tiers.ssd.format.superblock import DEVICE_BOARD_OFFSET, Superblock, board_size_bytes
from kvtier.tiers.ssd.log.reclaim import Reclaimer
from tests.cli.commands import OTHER_KEY, key_file, layout_of, snapshot, store_command, store_json
from tests.support import processes
from tests.support.blocks import BLOCK, KIB, MIB, chain, get, payload, prefilled, put, ssd_cache, tier

OLD = 2 * MIB
WAYS = {"extended": 5 * MIB, "copied": 80 * MIB, "shrunk": 1400 * KIB, "shrunk in place": 1700 * KIB}
SMALL, LARGE, PURGED = chain("small", 20), chain("large", 3), chain("purged", 2)
LARGE_BYTES = 100 * KIB + 1  # more than a segment


async def fill(store, capacity=OLD, **ssd):
    async with ssd_cache(store, capacity, ssd=ssd) as cache:
        await put(cache, PURGED, tenant="gone")
        await put(cache, SMALL)
        await put(cache, LARGE, LARGE_BYTES)
        await cache.purge(tenant="gone")


async def hits(store, capacity=None, **ssd):
    async with ssd_cache(store, capacity, ssd=ssd) as cache:
        assert (await get(cache, PURGED, tenant="gone")).blocks == 0
        return (await get(cache, SMALL)).blocks + (await get(cache, LARGE, LARGE_BYTES)).blocks


def allocated_bytes(store):
    return sum(path.stat().st_blocks * 512 for path in store.iterdir())


def holds_old_payloads(store):
    return any(payload(key)[:64] in content for content in snapshot(store).values() for key in SMALL)


async def test_the_command_in_the_warning_of_a_changed_capacity_applies_it(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    await fill(store := Path("-it's a $store; really"))
    assert await hits(store, 5 * MIB + 123) == 23
    command = re.search("Run `(.*)`", caplog.text)[1]
    variables = {"PATH": str(Path(sys.executable).parent), "PYTHONPATH": str(Path(__file__).parents[3])}
    await asyncio.to_thread(subprocess.run, command, shell=True, cwd="/", env=variables, check=True)
    caplog.clear()
    assert await hits(store, 5 * MIB + 123) == 23 and not caplog.text


@pytest.mark.parametrize("way", ["extended", "copied"])
async def test_a_grown_store_keeps_its_blocks_purges_and_budget_and_uses_the_new_room(store, way):
    await fill(store, write_budget_per_day="1GiB")
    (store / "kvtier.store").chmod(0o660)
    old, done = layout_of(store), await store_json("resize", store, "--capacity", f"{WAYS[way]}B")
    assert (done["previous_capacity_bytes"], done["capacity_bytes"], done["emptied"]) == (OLD, WAYS[way], False)
    assert (done["segment_bytes"] == old.segment_bytes) == (way == "extended")
    assert (store / "kvtier.store").stat().st_mode & 0o777 == 0o660
    async with ssd_cache(store, WAYS[way], ssd={"write_budget_per_day": "1GiB"}) as cache:
        assert tier(cache, "ssd")["write_budget"]["spent_bytes"] > 20 * BLOCK
        await put(cache, more := chain("more", OLD // BLOCK))
        assert (await get(cache, more)).blocks == len(more)
    assert await hits(store) == 23 and 0.9 * WAYS[way] < allocated_bytes(store) <= WAYS[way]


async def test_a_copy_of_a_log_that_has_wrapped_holds_the_same_blocks(store):
    chains = [chain(number, 8) for number in range(40)]
    await prefilled(store, OLD, chains)

    async def held():
        async with ssd_cache(store, None) as cache:
            return [(await get(cache, keys)).blocks for keys in chains]

    before = await held()
    await store_json("resize", store, "--capacity=80MiB")
    assert await held() == before and 0 < sum(before) < 320


async def test_a_copy_that_does_not_fit_is_given_up(store, monkeypatch):
    await prefilled(store, 8 * MIB, [chain(number, 64) for number in range(24)], 4096)
    before = snapshot(store)
    monkeypatch.setattr(resize_plan, "needs_copy", lambda *_: True)
    monkeypatch.setattr(resize_plan, "reshaped", lambda old, _: dataclasses.replace(old, segments=8))
    assert "Ask for a larger capacity" in (await store_command("resize", store, "--capacity=9MiB")).stderr
    assert snapshot(store) == before


def fill_the_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1, free=0))


@pytest.mark.parametrize(("drives", "is_copied"), [(1, True), (1, False), (3, True), (3, False)])
async def test_a_shrunk_store_keeps_the_newest_blocks_that_fit_and_their_old_prefix(
    tmp_path, monkeypatch, drives, is_copied
):
    paths, system, size = [tmp_path / str(number) for number in range(drives)], chain("system", 12), 70 * KIB + 1
    chains = [system + chain(number, 8) for number in range(drives * 30)]  # the log wraps
    await prefilled(paths, drives * 16 * MIB, chains, size)
    if not is_copied:
        fill_the_disk(monkeypatch)
    before, done = layout_of(paths[0]), await store_json("resize", *paths, f"--capacity={drives * 6}MiB")
    assert (layout_of(paths[0]).segment_bytes < before.segment_bytes) == is_copied
    assert all(own["dropped_blocks"] and not own["emptied"] for own in done.get("drives", [done]))
    assert sum(map(allocated_bytes, paths)) <= drives * 6 * MIB
    async with ssd_cache(paths, None) as cache:
        whole = [(await get(cache, keys, size)).blocks == len(keys) for keys in chains]
        fitting = (tier(cache, "ssd")["capacity_bytes"] // (72 * KIB) - 12) // 8
        assert all(whole[-fitting * 2 // 3 :]) and sum(whole) >= 0.8 * fitting and not whole[0]
        assert (await put(cache, more := chain("more", 20), size)).blocks == 20 == (await get(cache, more, size)).blocks
    for path in paths:
        assert (await store_json("verify", path))["ok"]


@pytest.mark.parametrize("can_punch", [True, False])
async def test_a_store_that_can_neither_be_copied_nor_keep_its_segments_is_emptied(store, monkeypatch, can_punch):
    if not can_punch:
        monkeypatch.setattr(resize_contents, "_punch", lambda *_: False)
    await fill(store, 16 * MIB)
    fill_the_disk(monkeypatch)
    assert holds_old_payloads(store)
    assert (await store_json("resize", store, "--capacity=1MiB", "--yes"))["emptied"]
    assert not holds_old_payloads(store) and 0.8 * MIB < allocated_bytes(store) <= MIB
    assert await hits(store, MIB) == 0
    await prefilled(store, MIB, [SMALL])
    assert await hits(store) == 20


async def test_emptying_asks_first_and_refuses_without_a_terminal(store, monkeypatch):
    await fill(store, 16 * MIB)
    fill_the_disk(monkeypatch)
    before, shrink = snapshot(store), ("resize", store, "--capacity=1MiB")
    refused = await store_command(*shrink, input="y\n")
    assert refused.exit_code == 1 and "erases every block" in refused.stderr and "Add --yes" in refused.stderr
    monkeypatch.setattr(sys.modules["kvtier.cli.store.command"], "_has_terminal", lambda: True)
    for answer in ("n\n", "\n"):
        assert (await store_command(*shrink, input=answer)).exit_code == 1
    assert snapshot(store) == before
    assert "It is empty" in (await store_command(*shrink, input="y\n")).stdout


@pytest.mark.parametrize("way", WAYS)
async def test_a_resize_needs_no_key_and_keeps_the_stores(store, tmp_path, way):
    pytest.importorskip("cryptography")
    await fill(store, key_file=key_file(tmp_path))
    assert (await store_json("resize", store, f"--capacity={WAYS[way]}B", "--yes"))["encrypted"]
    assert await hits(store, key_file=key_file(tmp_path)) == 23
    with pytest.raises(KVTierError, match="wrong key"):
        await hits(store, key_file=key_file(tmp_path, OTHER_KEY))


async def test_a_resize_is_refused_while_the_store_is_open_or_room_is_lacking(store, monkeypatch):
    await fill(store)
    async with ssd_cache(store, OLD):
        for capacity in WAYS.values():
            assert "in use by a kvtier" in (await store_command("resize", store, f"--capacity={capacity}B")).stderr
    before = snapshot(store)
    assert "is free there" in (await store_command("resize", store, "--capacity=200TiB")).stderr
    usage = shutil.disk_usage(store)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2 * MIB))
    assert "only 2 MiB is free" in (await store_command("resize", store, "--capacity=5MiB")).stderr
    assert "has 2MiB already" in (await store_command("resize", store, "--capacity=2MiB")).stdout
    assert snapshot(store) == before
    await store_json("resize", store, "--capacity=3MiB")  # only what it adds must be free


@pytest.mark.parametrize("way", ["extended", "copied"])
async def test_a_volume_that_fills_up_meanwhile_gets_its_room_back(store, monkeypatch, way):
    await fill(store)
    before, allocate = snapshot(store), os.posix_fallocate

    def run_out(fd, offset, size_bytes):
        allocate(fd, offset, size_bytes - MIB)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", run_out)
    assert "No space left" in (await store_command("resize", store, f"--capacity={WAYS[way]}B")).stderr
    assert snapshot(store) == before


async def test_resize_makes_no_store_and_touches_no_other_files(store, tmp_path):
    assert "There is no store" in (await store_command("resize", store, "--capacity=4MiB")).stderr
    (tmp_path / "kvtier.store").write_text("mine")
    assert "not a kvtier store" in (await store_command("resize", tmp_path, "--capacity=4MiB", "--yes")).stderr
    assert snapshot(tmp_path) == {"kvtier.store": b"mine"}


def resize(store, capacity):
    return resize_store(SsdSettings(path=store, capacity=capacity), may_empty=True)


def states_of_a_resize(store, capacity, monkeypatch):
    """Return copies of the store as a kill before each step would leave it, and a power cut in a header's write."""
    states, copying = [], []

    def keep(tear=None):
        copying.append(True)
        states.append(state := store.with_name(f"{'cut' if tear is None else 'torn'}-{len(states)}"))
        subprocess.run(["cp", "-r", "--sparse=always", store, state], check=True)
        if tear is not None:
            with (state / "kvtier.store").open("r+b") as file:
                os.pwrite(file.fileno(), b"torn" * 128, tear)
        copying.clear()

    def watch(owner, name):
        def watched(*arguments):
            if not copying:
                keep()
                in_header = name == "pwrite" and arguments[2] < DEVICE_BOARD_OFFSET
                if in_header and os.path.samestat(os.fstat(arguments[0]), (store / "kvtier.store").stat()):
                    keep(tear=arguments[2])
            return call(*arguments)

        call = getattr(owner, name)
        patch.setattr(owner, name, watched)

    with monkeypatch.context() as patch:
        for name in ("pwrite", "fsync", "posix_fallocate", "ftruncate", "truncate", "rename"):
            watch(os, name)
        watch(resize_contents, "_punch")
        watch(Reclaimer, "_move_out")
        resize(store, capacity)
    return states


async def check_after_a_cut(store, way):
    """Return the size that the store had."""
    damage = {found["kind"] for found in (await asyncio.to_thread(verify_store, store))["damage"]}
    assert damage <= ({"superblock", "rules_copy"} if "torn" in store.name else set())
    subprocess.run(["cp", "-r", "--sparse=always", store, opened := store.with_name("opened")], check=True)
    found, capacity = await hits(opened), layout_of(opened).capacity_bytes
    assert (capacity, found) in [(OLD, 23), (WAYS[way], 23)]
    assert sum(path.stat().st_size for path in opened.iterdir()) <= capacity
    await asyncio.to_thread(resize, store, WAYS[way])
    assert sum(path.stat().st_size for path in store.iterdir()) <= WAYS[way]
    assert await hits(store, WAYS[way]) == 23
    for path in (opened, store):
        shutil.rmtree(path)
    return capacity


@pytest.mark.parametrize("way", ["extended", *(pytest.param(way, marks=pytest.mark.slow) for way in list(WAYS)[1:])])
async def test_a_resize_cut_at_any_step_leaves_a_whole_store_and_can_be_finished(store, monkeypatch, way):
    await fill(store)
    states = await asyncio.to_thread(states_of_a_resize, store, WAYS[way], monkeypatch)
    assert {await check_after_a_cut(state, way) for state in states} == {OLD, WAYS[way]}


_KILLED = """
    import signal
    from kvtier.settings import SsdSettings
    from kvtier.tiers.ssd.admin.resize import resize_store

    def resize(path, capacity, syncs):
        def sync(fd, real=os.fsync):
            nonlocal syncs
            real(fd)
            if not (syncs := syncs - 1):
                os.kill(os.getpid(), signal.SIGKILL)
        os.fsync = sync
        resize_store(SsdSettings(path=path, capacity=capacity), may_empty=True)

    for line in sys.stdin:
        capacity, syncs, after_s, path = line.rstrip().split(" ", 3)
        if not (child := os.fork()):
            resize(path, int(capacity), int(syncs))
            os._exit(0)
        if float(after_s):
            time.sleep(float(after_s))
            os.kill(child, signal.SIGKILL)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "moments",
    [[(2, 0)], [(0, ms / 1000) for ms in range(2, 30, 3)]],
    ids=["after a sync", "by the clock"],
)
async def test_a_resize_survives_sigkill(store, moments):
    await fill(store)
    statuses = set()
    with processes.started(_KILLED) as killer:
        for way, (syncs, after_s) in itertools.product(WAYS, moments):
            shutil.copytree(store, victim := store.with_name("victim"))
            print(WAYS[way], syncs, after_s, victim, file=killer.stdin)
            statuses.add(int(killer.stdout.readline()))
            await check_after_a_cut(victim, way)
    assert statuses - {0} == {-signal.SIGKILL}


_CAPACITIES = st.integers(20, 44).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1)))


@given(_CAPACITIES, _CAPACITIES)
def test_any_growth_is_laid_out_within_the_capacity_as_a_store_that_opens(one, other):
    small, large = sorted((one, other))
    old = Superblock.plan(bytes(16), small, 0)
    new = resize_plan.same_segments_in_file(old, large)
    if resize_plan.needs_copy(old, new, fresh := Superblock.plan(bytes(16), large, 0)):
        assert fresh.segment_bytes > old.segment_bytes and fresh.records_per_segment >= old.records_per_segment
    else:
        assert Superblock.decode([new.encode()], "") == new and new.data_offset(3) == old.data_offset(3)
    assert 0.9 * large < new.file_bytes + board_size_bytes(new.segments) < large and new.segments >= old.segments
    old = Superblock.plan_device(bytes(16), small, 0, 0)
    new = resize_plan.same_segments_on_device(old, min(large, resize_plan.max_on_device_bytes(old)))
    assert Superblock.decode([new.encode()], "") == new and new.segments >= old.segments
    assert DEVICE_BOARD_OFFSET + board_size_bytes(new.segments) <= new.header_bytes
    assert resize_plan.same_segments_on_device(old, small) == old
