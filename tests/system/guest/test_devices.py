"""Making stores on raw devices, sharing them, and leaving alone what is not ours."""

import asyncio
import io
import os
import stat
import struct
from contextlib import contextmanager
from pathlib import Path

import pytest

from kvtier import KVTierError
from kvtier.machine import kernel_version
from kvtier.tiers.ssd.store.device_lock import open_exclusively
from kvtier.tools.gate.drive import measure
from tests.support import guest
from tests.support.blocks import BLOCK, MIB, chain, get, open_cache, put, tier, until

pytestmark = pytest.mark.guest


def write_partition_table(path):
    with path.open("r+b") as file:
        file.write(bytes(446) + struct.pack("<4xB3xII48xH", 0x83, 2048, 65536, 0xAA55))
        os.fsync(file.fileno())


@contextmanager
def blank(path, tmp_path):
    yield


@contextmanager
def formatted(path, tmp_path):
    guest.run("mkfs.ext4", "-qF", "-L", "photos", path, "16M")
    yield


@contextmanager
def mounted(path, tmp_path):
    guest.run("mkfs.ext4", "-qF", "-E", "lazy_itable_init=0", path, "16M")
    with guest.mounted(path, tmp_path / "my disk"):
        os.sync()
        yield


@contextmanager
def swapping(path, tmp_path):
    guest.run("mkswap", path)
    guest.run("swapon", path)
    try:
        yield
    finally:
        guest.run("swapoff", path)


@contextmanager
def partitioned(path, tmp_path):
    write_partition_table(path)
    guest.run("blockdev", "--rereadpt", path)
    try:
        yield
    finally:
        guest.run("blockdev", "--rereadpt", guest.wipe("plain"))


@contextmanager
def held(path, tmp_path):
    with io.FileIO(os.open(path, os.O_RDWR | os.O_EXCL), "r+"):
        yield


@pytest.fixture
def drive():
    yield guest.wipe("plain")
    guest.wipe("plain")


@pytest.mark.parametrize(
    ("state", "found"),
    [
        (blank, "Add --erase"),
        (formatted, "another signature (ext4 'photos')"),
        (mounted, "my disk"),
        (swapping, "in use as swap"),
        (partitioned, "has partitions (nvme"),
        (held, "held by another program"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_is_not_a_store_is_refused_by_name_and_never_written(drive, tmp_path, state, found):
    with state(drive, tmp_path):
        before = guest.write_commands(drive)
        for path in (drive, guest.generic_node("plain")):
            refused = guest.kvtier("store", "init", path, *["--erase"] * (state is not blank))
            assert refused.exit_code == 1 and found in refused.stderr
            with pytest.raises(KVTierError, match="is not a kvtier store"):
                asyncio.run(open_cache(ssd={"path": path, "capacity": "16MiB"}).open())
        assert "is not a kvtier store" in guest.kvtier("store", "inspect", drive).stderr
        assert guest.write_commands(drive) == before
    guest.kvtier_json("store", "init", guest.wipe("plain"), "--erase")
    assert guest.write_commands(drive) != before


def test_a_capacity_must_fit_and_another_is_warned_of(drive):
    assert "which has 128MiB" in guest.kvtier("store", "init", drive, "--capacity=1GiB", "--erase").stderr
    guest.kvtier_json("store", "init", drive, "--capacity=32MiB", "--erase")
    assert "has 32MiB" in guest.doctor(path=drive, capacity="64MiB")["capacity"]["found"]
    assert "erase the kvtier store" in guest.kvtier("store", "init", drive).stderr
    assert "no such device" in guest.doctor(path="/dev/nvme99n1", capacity="64MiB")["disk"]["found"]


async def test_a_damaged_superblock_is_mended_but_a_partition_table_in_its_place_is_not(drive):
    async with open_cache(ssd={"path": guest.store_on("plain")}) as cache:
        await put(cache, chain("a", 2))
    sound = guest.read_raw(drive, 0, 4096)
    with drive.open("r+b") as file:
        file.write(bytes(512))
    async with open_cache(ssd={"path": drive}) as cache:
        assert (await get(cache, chain("a", 2))).blocks == 2 and guest.read_raw(drive, 0, 4096) == sound
    write_partition_table(drive)
    with pytest.raises(KVTierError, match=r"was a kvtier store, but now it carries another signature \(dos\)"):
        await open_cache(ssd={"path": drive}).open()
    assert guest.read_raw(drive, 0, 4096)[510:512] == b"\x55\xaa"


async def test_a_signature_that_spares_both_superblocks_keeps_the_store_shut(drive):
    guest.store_on("plain")
    with drive.open("r+b") as file:  # the header of a RAID member, in the format that lies at the end
        file.seek(-65536, os.SEEK_END)
        file.write(struct.pack("<III", 0xA92B4EFC, 0, 90).ljust(4096, b"\0"))
    with pytest.raises(KVTierError, match="linux_raid_member"):
        await open_cache(ssd={"path": drive}).open()


async def test_a_partition_can_be_a_store(drive):
    with partitioned(drive, None):
        partition = Path(f"{drive}p1")
        await asyncio.to_thread(guest.kvtier_json, "store", "init", partition, "--erase")
        with pytest.raises(KVTierError, match="is a partition"):
            await open_cache(ssd={"path": partition, "io": "passthru"}).open()
        async with open_cache(ssd={"path": partition}) as cache:
            await put(cache, chain("a", 3))
            assert (await get(cache, chain("a", 3))).blocks == 3
        assert guest.read_raw(drive, 0, 4096)[510:512] == b"\x55\xaa"


async def test_processes_share_a_device_whichever_way_they_reach_it():
    path = guest.store_on("fdp")

    async def other(say):
        async with open_cache(ssd={"path": path, "io": "threads"}) as cache:
            await put(cache, chain("theirs", 3))
            await cache.flush()
            return (await get(cache, chain("ours", 4))).blocks

    async with open_cache(ssd={"path": guest.generic_node("fdp")}) as cache:
        await put(cache, chain("ours", 4))
        await cache.flush()
        with guest.Child(other) as child:
            assert child.hear() == 4
        assert (await get(cache, chain("theirs", 3))).blocks == 3
        refused = await asyncio.to_thread(guest.kvtier, "store", "init", path, "--erase")
        assert "in use by a kvtier process" in refused.stderr


async def left_alone_on(path):
    """Return a cache that was opened second, just after the process that held the device was killed."""

    async def first(say):
        async with open_cache(ssd={"path": path}):
            say("open")
            await asyncio.sleep(600)

    with guest.Child(first) as child:
        child.hear()
        await (cache := open_cache(ssd={"path": path})).open()
    return cache


def is_held(path):
    if file := open_exclusively(path):
        file.close()
    return file is None


async def test_the_device_stays_held_for_as_long_as_any_process_has_it_open():
    path = guest.store_on("fdp")

    cache = await left_alone_on(path)
    await until(lambda: is_held(path))
    assert (await put(cache, chain("a", 1))).blocks == 1
    await cache.close()
    await until(lambda: not is_held(path))


@pytest.mark.parametrize("stays", [True, False], ids=["held", "overwritten"])
async def test_a_cache_whose_device_was_taken_stops_writing(caplog, stays):
    path = guest.store_on("fdp")

    cache = await left_alone_on(path)
    while not (stranger := open_exclusively(path)):  # before the event loop, and so the cache, has a turn
        pass
    with stranger:
        if not stays:
            stranger.write(b"theirs" * MIB)
            os.fsync(stranger.fileno())
            stranger.close()
        before = guest.write_commands(path)
        assert (await put(cache, chain("a", 1))).reason == "io_error"
        while "has taken" not in caplog.text:  # with the purge rules overwritten, the put never got as far as a write
            await asyncio.sleep(0.05)
        await cache.close()
        assert guest.write_commands(path) == before
    guest.wipe("fdp")


async def test_a_container_needs_the_hosts_own_node(tmp_path):
    path = guest.store_on("plain")
    os.mknod(copy := tmp_path / "copy", stat.S_IFBLK | 0o600, path.stat().st_rdev)
    (bound := tmp_path / "bound").touch()
    guest.run("mount", "--bind", path, bound)
    async with open_cache(ssd={"path": path}) as cache:
        await put(cache, chain("a", 2))
        await cache.flush()
        with pytest.raises(KVTierError, match="bind mount"):
            await open_cache(ssd={"path": copy}).open()
        async with open_cache(ssd={"path": bound}) as second:
            assert (await get(second, chain("a", 2))).blocks == 2
    guest.run("umount", bound)


async def test_a_block_device_that_is_not_nvme_works():
    async with open_cache(ssd={"path": guest.store_on("scsi_debug", 4 * MIB)}) as cache:
        for number in range(50):
            await put(cache, chain(number, 8))
        assert (await get(cache, chain(49, 8))).blocks == 8
        assert (cache.stats()["io"], tier(cache, "ssd")["hints"]) == ("uring", "none")


@pytest.mark.parametrize("name", ["fdp", "scsi_debug"])
async def test_doctor_knows_whether_a_files_hints_reach_its_drive(name, tmp_path):
    by_group = Path("/sys/bus/pseudo/drivers/scsi_debug/group_number_stats")

    def hinted():
        if name == "fdp":
            return [size for pid, size in guest.filled(name).items() if pid]
        return by_group.read_text().splitlines()[2:4] if by_group.exists() else []  # short-lived, and medium

    guest.run("mkfs.ext4", "-qF", path := guest.wipe(name), "48M")
    with guest.mounted(path, tmp_path / "disk") as disk:
        before = hinted()
        async with open_cache(ssd={"path": disk / "kv", "capacity": 16 * MIB}) as cache:
            for phase in ("decode", "prefill"):
                await put(cache, chain(phase, 1), BLOCK, phase=phase)
                await cache.flush()
        reached = sum(count != old for count, old in zip(hinted(), before, strict=True))
        said = (await asyncio.to_thread(guest.doctor, path=disk / "kv"))["hints"]["found"]
    guest.wipe(name)
    takes_them = name == "scsi_debug" and kernel_version() >= (6, 9)
    assert (reached, "None reach the drive" in said) == ((2, False) if takes_them else (0, True))


async def test_the_gate_measures_a_device_that_is_in_use_without_writing_to_it():
    async with open_cache(ssd={"path": (path := guest.store_on("plain"))}) as cache:
        await put(cache, chain("a", 4), MIB)
        await cache.flush()
        before = guest.write_commands(path)
        samples = await measure(path, 8 * MIB)
        assert min(samples.read_bandwidth_bytes_per_s) > 0 and guest.write_commands(path) == before
        assert (await get(cache, chain("a", 4), MIB)).blocks == 4
