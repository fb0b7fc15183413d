"""Disk use and resident memory stay within what was configured. Each scene runs in a process of its own."""

import asyncio
import ctypes
import errno
import json
import os
import re
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

import kvtier
from kvtier.memory.arena import Arena
from kvtier.tiers.ssd.store import directory, header
from tests.support import processes
from tests.support.blocks import KIB, MIB, chain, get, open_cache, open_tier, put, settled, ssd_cache, tier
from tests.trust.children import become_ordinary, exit_code, fork, refusal, status_bytes

pytestmark = pytest.mark.slow

OVERHEAD_BYTES, OVERHEAD_BYTES_PER_BLOCK = 32 * MIB, 500
"""Beyond `stats()["memory"]` and the imports. A block counts once for each tier that holds it."""

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_libc = ctypes.CDLL(None, use_errno=True)


def isolated(scene, *arguments):
    code = f"import json\nfrom tests.trust.children import Child\nfrom {__name__} import {scene.__name__} as scene\n"
    code += "print(json.dumps(Child(scene, *json.loads(sys.argv[1])).result()))"
    return json.loads(processes.run(code, json.dumps(arguments, default=str)).stdout)


def small_disk(path, size_bytes):
    """Mount a tmpfs that only this process and its children see, and that goes with them."""
    user, group = os.geteuid(), os.getegid()
    assert _libc.unshare(_NEW_USERS | _NEW_MOUNTS) == 0, os.strerror(ctypes.get_errno())
    for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    failed = _libc.mount(b"small", path.encode(), b"tmpfs", ctypes.c_ulong(0), f"size={size_bytes}".encode())
    assert not failed, os.strerror(ctypes.get_errno())
    return Path(path)


def fill(disk):
    with (disk / "filler").open("ab", 0) as filler, pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        while True:
            filler.write(bytes(MIB))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


async def write_and_die(store, life):
    async with ssd_cache(store, 8 * MIB, host={"capacity": 4 * MIB}) as cache:
        for number in range(10 + 7 * life):
            await put(cache, chain((life, number), 4), 40 * KIB, tenant=str(number % 3))
        if life % 2:
            await asyncio.wait([asyncio.ensure_future(cache.purge(tenant="0"))], timeout=0.002 * life)
        die()


def max_used_across_kills(path, forgets_drafts):
    disk, used = small_disk(path, 128 * MIB), []
    if forgets_drafts:
        directory._OURS, directory._holds_a_store = re.compile("(?!)"), lambda path: any(path.glob("*.store"))
    for life in range(12):
        if not (child := fork()):
            if life < 3:  # with all of the store's room taken, and no store yet
                header.begin = die
            with suppress(BaseException):
                asyncio.run(write_and_die(disk / "store", life))
            os._exit(1)
        assert exit_code(child) == -signal.SIGKILL
        used.append(shutil.disk_usage(disk).used)
    return max(used)


@pytest.mark.parametrize("control", [False, True], ids=["tidied", "control"])
def test_disk_use_stays_within_the_capacity_across_repeated_kills(tmp_path, control):
    assert (7 * MIB < isolated(max_used_across_kills, tmp_path, control) <= 8 * MIB) != control


def puts_on_a_full_disk(path, reserves):
    async def main():
        await (cache := ssd_cache(disk / "store", 8 * MIB)).open()
        fill(disk)
        stored = [(await put(cache, chain(number, 8), tenant="acme")).blocks for number in range(128)]
        flushed = await cache.flush()
        await cache.close()
        async with ssd_cache(disk / "store", None) as cache:
            return sum(stored), flushed, (await get(cache, chain(127, 8), tenant="acme")).blocks

    disk = small_disk(path, 12 * MIB)
    if not reserves:
        os.posix_fallocate = lambda fd, _, size_bytes: os.ftruncate(fd, size_bytes)
    return asyncio.run(main())


@pytest.mark.parametrize("control", [False, True], ids=["reserved", "control"])
def test_a_store_keeps_its_room_when_others_fill_the_disk(tmp_path, control):
    assert isolated(puts_on_a_full_disk, tmp_path, not control) == ([0, False, 0] if control else [1024, True, 8])


def life_on_a_full_disk(path):
    """The store has holes, as after a sparse copy, so that its writes need room which is not there."""

    async def main():
        old, secret, seen = chain("old", 8), chain("secret", 8), {}
        async with ssd_cache(disk / "store", 16 * MIB) as cache:
            await put(cache, old)
            await put(cache, secret, tenant="acme")
        punch_out_zeros(disk / "store" / "kvtier.store")
        fill(disk)
        async with ssd_cache(disk / "store", None, host={"capacity": MIB}) as cache:
            seen["put"] = {(await put(cache, chain(number, 8))).blocks for number in range(200)} == {8}
            seen["flushed"] = await cache.flush()
            await settled(cache)
            ssd = tier(cache, "ssd")
            seen["drops counted"], seen["outages"] = ssd["dropped_writes"]["full"] > 0, ssd["outages"]
            seen["new"], seen["old"] = [(await get(cache, keys)).by_tier for keys in (chain(199, 8), old)]
            await cache.purge(tenant="acme")
            seen["purged"] = (await get(cache, secret, tenant="acme")).blocks
            (disk / "filler").unlink()
            await put(cache, chain("later", 8))
            seen["flushed later"] = await cache.flush()
        async with ssd_cache(disk / "store", None) as cache:
            return seen | {"reopened": [(await get(cache, keys)).blocks for keys in (old, chain("later", 8))]}

    disk = small_disk(path, 20 * MIB)
    return asyncio.run(main())


def punch_out_zeros(path):
    raw, hole, keep_size_and_punch = path.read_bytes(), bytes(4 * KIB), 3
    with path.open("r+b") as file:
        for start in range(128 * KIB, len(raw), len(hole)):  # past the header
            if raw.startswith(hole, start):
                where = ctypes.c_int64(start), ctypes.c_int64(len(hole))
                assert _libc.fallocate(file.fileno(), keep_size_and_punch, *where) == 0


def test_a_full_disk_only_drops_writes(tmp_path):
    assert isolated(life_on_a_full_disk, tmp_path) == {
        "put": True,
        "flushed": False,
        "drops counted": True,
        "outages": 0,
        "new": {"host": 8},
        "old": {"ssd": 8},
        "purged": 0,
        "flushed later": True,
        "reopened": [8, 8],
    }


def store_on_too_small_a_disk(path):
    disk = small_disk(path, 4 * MIB)
    return refusal(lambda: asyncio.run(ssd_cache(disk / "store", 8 * MIB).open())), shutil.disk_usage(disk).used


def test_a_store_that_does_not_fit_is_refused_and_takes_no_room(tmp_path):
    message, used_bytes = isolated(store_on_too_small_a_disk, tmp_path)
    assert (message, used_bytes) == (f"ssd.capacity is 8 MiB, but only 4 MiB is free at {tmp_path}/store.", 0)


def resident_memory(user, with_ssd, size_bytes, rounds_up):
    """Return by how much the process has grown once open, at its peak and once closed, and what it may take."""

    async def client(cache, name):
        count = min(2 * MIB // size_bytes, 256)
        for number in range(100 * MIB // (count * size_bytes)):
            await put(cache, chain((name, number), count), size_bytes)
            if number % 4 == 0:
                await get(cache, chain((name, number // 2), count), size_bytes)

    async def main():
        ssd = {"path": Path(place, "store"), "capacity": 200 * MIB} if with_ssd else None
        async with open_cache(host={"capacity": 72 * MIB}, ssd=ssd) as cache:
            grown = {"open": status_bytes("VmRSS") - before_bytes}
            if with_ssd:  # or what the load leaves untouched of these buffers would hide as much overhead
                (staging := open_tier(cache, "ssd").staging.arena).touch(staging.pages.capacity_bytes)
            await asyncio.gather(*(client(cache, name) for name in "abc"))
            stats = cache.stats()
        grown |= {"peak": status_bytes("VmHWM") - before_bytes, "closed": status_bytes("VmRSS") - before_bytes}
        blocks = sum(each["blocks"] for each in stats["tiers"].values())
        return grown | {"configured": stats["memory"]["process_ram_bytes"], "blocks": blocks, "user": os.geteuid()}

    if rounds_up:
        make = Arena.__init__
        Arena.__init__ = lambda arena, size_bytes: make(arena, 1 << size_bytes.bit_length())
    assert kvtier.BlockCache and kvtier.Settings  # imported now, by one who may read this Python
    with tempfile.TemporaryDirectory() as place:
        if user == "ordinary":
            become_ordinary(place)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
        before_bytes = status_bytes("VmRSS")
        return asyncio.run(main())


def overhead_bytes(grown):
    return OVERHEAD_BYTES + OVERHEAD_BYTES_PER_BLOCK * grown["blocks"]


@pytest.mark.parametrize("user", ["root", "ordinary"])
@pytest.mark.parametrize(("with_ssd", "size_bytes"), [(False, MIB + 1), (True, MIB + 1), (True, 4 * KIB)])
def test_resident_memory_is_the_configured_size_and_a_stated_overhead(user, with_ssd, size_bytes):
    if user == "root" and os.geteuid():
        pytest.skip("this needs root")
    grown = isolated(resident_memory, user, with_ssd, size_bytes, False)
    assert (grown["user"] == 0) == (user == "root")
    assert grown["open"] >= 72 * MIB
    assert grown["configured"] <= grown["peak"] <= grown["configured"] + overhead_bytes(grown)
    assert grown["closed"] <= overhead_bytes(grown)


def test_an_arena_that_is_rounded_up_exceeds_the_stated_overhead():
    grown = isolated(resident_memory, "ordinary", False, MIB + 1, True)
    assert grown["peak"] > grown["configured"] + overhead_bytes(grown)
