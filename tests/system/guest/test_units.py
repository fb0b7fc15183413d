"""Segments and the drive's reclaim units stay in step."""

import asyncio
import errno

import pytest

from kvtier.io.namespace import Namespace
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tiers.ssd.log.handles import FdpHandles
from kvtier.tiers.ssd.log.segment import OpenSegment
from kvtier.tiers.ssd.store import header
from tests.support import guest
from tests.support.blocks import BLOCK, KIB, MIB, chain, get, open_cache, put, tier, until
from tests.support.drives import Faults, is_index

pytestmark = pytest.mark.guest

HANDLE = 3


def one_stream(path):
    return open_cache(ssd={"path": path, "placement": "worker"})


def in_unit(drive="fdp"):
    return guest.filled(drive).get(HANDLE, 0)


async def nothing(*_):
    pass


@pytest.mark.parametrize("control", [False, True], ids=["waits", "control"])
async def test_a_segment_waits_for_the_last_ones_writes(monkeypatch, control):
    if control:
        monkeypatch.setattr(OpenSegment, "all_landed", nothing)
    faults = Faults(monkeypatch)
    async with one_stream(guest.store_on("fdp")) as cache:
        faults.hung, faults.only = {"write"}, lambda commands: not is_index(commands) and not faults.waiting
        slow = asyncio.create_task(put(cache, chain("slow", 1), 384 * KIB))
        await until(lambda: faults.waiting)
        spanning = asyncio.create_task(put(cache, chain("spanning", 1), 768 * KIB))
        await asyncio.wait([spanning], timeout=2)
        faults.release()
        await asyncio.gather(slow, spanning)
    assert (in_unit() == 128 * KIB) != control


@pytest.mark.parametrize("control", [False, True], ids=["moves on", "control"])
async def test_a_segment_that_ends_short_does_not_share_its_unit(monkeypatch, control):
    if control:
        monkeypatch.setattr(FdpHandles, "start_unit", nothing)
    faults = Faults(monkeypatch)
    async with one_stream(guest.store_on("fdp")) as cache:
        await put(cache, chain("written", 1), 256 * KIB)
        faults.errno, faults.only = {"write": errno.EIO}, lambda commands: not is_index(commands)
        assert (await put(cache, chain("a hole", 1), 256 * KIB)).reason == "io_error"
        faults.errno = {}
        await put(cache, chain("spanning", 1), 576 * KIB)
    assert (in_unit() == 64 * KIB) != control


async def test_a_restart_carries_on_in_the_same_unit():
    path = guest.store_on("fdp")
    for number in range(3):
        async with one_stream(path) as cache:
            await put(cache, chain(number, 1), 384 * KIB)
        assert in_unit() == (number + 1) * 384 * KIB % MIB
    assert (await asyncio.to_thread(guest.kvtier_json, "store", "inspect", path))["used_segments"] == 2


@pytest.mark.parametrize("control", [False, True], ids=["skips", "control"])
async def test_after_a_kill_the_segment_skips_what_was_never_recorded(monkeypatch, control):
    path = guest.store_on("fdp")

    async def die_unrecorded(say):
        faults = Faults(monkeypatch)
        await (cache := one_stream(path)).open()
        await put(cache, chain("flushed", 1), 128 * KIB)
        await cache.flush()
        faults.hung, faults.only = {"write"}, is_index
        say((await put(cache, chain("orphan", 1), 256 * KIB)).blocks)
        await asyncio.sleep(600)

    with guest.Child(die_unrecorded) as writer:
        assert writer.hear() == 1
    if control:
        monkeypatch.setattr(FdpHandles, "catch_up", nothing)
    async with one_stream(path) as cache:
        assert [cache.lookup(chain(name, 1)) for name in ("flushed", "orphan")] == [1, 0]
        await put(cache, chain("spanning", 1), 768 * KIB)
        assert (await get(cache, chain("spanning", 1), 768 * KIB)).blocks == 1
    used_segments = (await asyncio.to_thread(guest.kvtier_json, "store", "inspect", path))["used_segments"]
    assert (in_unit(), used_segments) == (128 * KIB, 1 if control else 2)  # the control's segment has spilt over


@pytest.mark.parametrize("io", ["passthru", "uring", "threads"])
async def test_evicted_blocks_are_readable_until_their_segment_is_deallocated(io):
    path = guest.store_on("fdp", 9 * MIB)
    layout = Superblock.decode(header.read(path), path)
    async with open_cache(ssd={"path": path, "io": io}) as cache:
        for number in range(layout.segments):
            await put(cache, chain(number, 1), MIB)
        assert tier(cache, "ssd")["evictions"]["capacity"] >= 3
        assert cache.lookup(chain(0, 1)) == 1 and any(guest.read_raw(path, layout.data_offset(0) + BLOCK, BLOCK))
        await put(cache, chain("next lap", 1))
        assert cache.lookup(chain(0, 1)) == 0 and (await get(cache, chain(1, 1), MIB)).blocks == 1
    assert not any(guest.read_raw(path, layout.data_offset(0) + BLOCK, MIB - BLOCK))


def test_a_store_too_small_for_its_units_is_refused_with_the_size_that_it_needs():
    path = guest.wipe("huge")
    before = guest.write_commands(path)
    refused = guest.kvtier("store", "init", path, "--capacity", "100GiB", "--erase")
    assert refused.exit_code == 1 and "units of 16 GiB" in refused.stderr and "130GiB or more" in refused.stderr
    assert guest.write_commands(path) == before
    made = guest.kvtier_json("store", "init", path, "--capacity", "130GiB", "--erase")
    assert (made["segments"], made["segment_bytes"]) == (8, 16 << 30)


async def test_a_small_store_on_large_units_uses_fewer_streams():
    async with open_cache(ssd={"path": guest.store_on("huge"), "placement": "prompt"}) as cache:
        for number in range(5):
            await put(cache, chain(number, 2), prompt_id=number)
            assert (await get(cache, chain(number, 2))).blocks == 2
        assert (tier(cache, "ssd")["streams"], tier(cache, "ssd")["leased_segments"]) == (1, 1)
    assert {pid: size for pid, size in guest.filled("huge").items() if pid >= HANDLE} == {HANDLE: 10 * BLOCK}


async def test_a_segment_whose_writer_left_before_its_unit_was_started_gets_a_new_one(monkeypatch):
    path = guest.store_on("fdp")
    guest.run("nvme", "write", path, "-s", 30000, "-c", 0, "-z", 4096, "-d", "/dev/zero", "-T", 2, "-S", HANDLE)

    async def leave_early(say):
        monkeypatch.setattr(FdpHandles, "start_unit", lambda *_: say("leased") or asyncio.sleep(600))
        async with one_stream(path) as cache:
            await put(cache, chain("never written", 1))

    with guest.Child(leave_early) as writer:
        assert (writer.hear(), in_unit()) == ("leased", 4096)
    async with one_stream(path) as cache:
        await put(cache, chain("a", 1))
    assert in_unit() == BLOCK


async def test_a_segment_ends_early_in_a_unit_that_is_short(monkeypatch):
    real = Namespace.room_bytes
    short = lambda *arguments: {hint: room - 64 * KIB for hint, room in real(*arguments).items()}  # noqa: E731
    path = guest.store_on("fdp")
    monkeypatch.setattr(Namespace, "room_bytes", short)
    async with one_stream(path) as cache:
        for number in range(4):
            await put(cache, chain(number, 1), 256 * KIB)
        assert (await get(cache, chain(3, 1), 256 * KIB)).blocks == 1
    assert in_unit() == 64 * KIB
