"""The ways in which NVMe passthru differs from what one would expect, and that kvtier is right in each."""

import asyncio
import errno
import io
import mmap
import os
import resource
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from kvtier import KVTierError
from kvtier.io import namespace, nvme
from kvtier.io.block import BlockDevice
from kvtier.io.drive import Command
from kvtier.io.namespace import Namespace
from kvtier.io.passthru import PassthruDrive
from kvtier.io.ring import Ring
from kvtier.machine import kernel_version
from kvtier.memory.arena import Arena
from kvtier.memory.buffers import MEMORY
from tests.support import guest
from tests.support.blocks import BLOCK, KIB, MIB, chain, check, get, open_cache, payloads, put, tier
from tests.support.emulated import DRIVES

pytestmark = pytest.mark.guest


@contextmanager
def passthru(name, *, through=None, **changes):
    with io.FileIO(guest.generic_node(name), "r+") as generic, io.FileIO(through or generic.name, "r+") as file:
        found = replace(Namespace.identify(generic.fileno()), **changes)
        with closing(PassthruDrive(file, found, BlockDevice.named(guest.node(name)))) as drive:
            yield drive


def scattered(size, content=None, **fields):
    """Return a command of which no two pages are neighbours in memory, and the memory's owner."""
    arena = Arena(2 * size)
    runs = [(arena.address + at, 4096) for at in range(0, 2 * size, 8192)]
    for position, (address, _) in enumerate(runs):
        MEMORY[address : address + 4096] = content[position * 4096 :][:4096] if content else bytes(4096)
    return Command(fields.pop("offset", 8 * MIB), runs, size, **fields), arena


async def write(drive, size=4096, content=None, **fields):
    command, arena = scattered(size, content, **fields)
    await drive.write([command], arena)
    return command


async def test_commands_are_split_at_the_real_limit(monkeypatch):
    content = os.urandom(4 * MIB)
    with passthru("mdts") as drive:
        assert drive.command_bytes < 4 * MIB and (await write(drive, 4 * MIB, content)).complete
        command, arena = scattered(4 * MIB)
        await drive.read([command], arena)
        assert b"".join(MEMORY[address : address + length] for address, length in command.runs) == content
    assert guest.read_raw(guest.node("mdts"), 8 * MIB, 4 * MIB) == content
    monkeypatch.setattr(BlockDevice, "command_bytes", 4 * MIB)  # what the drive itself allows
    with passthru("mdts") as drive:
        assert (await write(drive, 4 * MIB)).errno == errno.EINVAL


async def test_a_result_is_a_status_and_has_a_name():
    with passthru("fdp") as drive:
        assert (await write(drive)).done_bytes == 4096 and await drive.sync() == 0
        beyond = await write(drive, offset=DRIVES["fdp"].size_bytes)
        assert (beyond.done_bytes, beyond.errno, beyond.error) == (0, errno.EIO, "lba_out_of_range")
    with io.FileIO(guest.generic_node("off"), "r+") as file:
        with pytest.raises(nvme.NvmeError, match="fdp_disabled"):
            namespace._handle_status(file.fileno(), 1)
        with pytest.raises(nvme.NvmeError, match="invalid_opcode"):
            namespace._send(file.fileno(), namespace._IO, nvme.command(0x7C, 1))


async def test_a_wrong_placement_id_would_land_on_the_default_handle_so_that_is_never_leased():
    path = guest.store_on("fdp")
    with passthru("fdp", placement_ids=(0, 99)) as drive:
        assert (await write(drive, 64 * KIB, hint=2)).complete
    assert guest.filled("fdp") == {0: 64 * KIB}
    async with open_cache(ssd={"path": path, "placement": "prompt"}) as cache:
        for prompt_id in (0, 7, 8, 99, 1 << 16, 1 << 70):
            await put(cache, chain(prompt_id, 2), prompt_id=prompt_id)
        await cache.flush()
        assert sum(size for pid, size in guest.filled("fdp").items() if pid >= 3) == 12 * BLOCK


async def test_a_drive_with_fdp_off_takes_placed_writes_and_is_still_reported():
    with passthru("off", placement_ids=(0, 1)) as drive:
        assert (await write(drive, hint=2)).complete
    async with open_cache(ssd={"path": guest.store_on("off"), "io": "passthru"}) as cache:
        await put(cache, chain("a", 3))
        assert (await get(cache, chain("a", 3))).blocks == 3
        found = tier(cache, "ssd")
    assert (found["io"], found["hints"], found["why_no_hints"]) == ("passthru", "none", "the drive does not offer FDP")


async def test_placement_ids_come_from_the_drive_and_segments_take_turns_in_its_groups():
    async with open_cache(ssd={"path": guest.store_on("groups"), "placement": "prompt"}) as cache:
        for number in range(4):
            await put(cache, chain(number, number + 1), prompt_id=number)
    filled = {pid: size // BLOCK for pid, size in guest.filled("groups").items() if pid & 0xFF >= 3}
    assert filled == {0x0003: 1, 0x4004: 2, 0x0005: 3, 0x4006: 4}


@pytest.mark.parametrize("name", ["fdp", "few"], ids=["4096-byte sectors", "512-byte sectors"])
async def test_a_command_moves_exactly_its_buffers_length(name):
    path, content = guest.wipe(name), os.urandom(516 * KIB)
    before = guest.host_written_bytes(name)
    with passthru(name) as drive:
        await write(drive, len(content), content)
    assert guest.host_written_bytes(name) - before == len(content)
    assert guest.read_raw(path, 8 * MIB - 4096, len(content) + 8192) == bytes(4096) + content + bytes(4096)


def test_no_buffer_is_registered_so_a_low_memlock_limit_and_a_fork_do_no_harm():
    path = guest.store_on("fdp")

    async def work(say):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 * MIB, 8 * MIB))
        guest.become_nobody()
        async with open_cache(ssd={"path": path}, host={"capacity": "16MiB"}) as cache:
            await put(cache, chain("a", 12), MIB)
            if not (child := os.fork()):
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0 and await cache.flush()
        async with open_cache(ssd={"path": path}) as cache:
            return (await get(cache, chain("a", 12), MIB)).by_tier, cache.stats()["io"]

    with guest.given_to_nobody(path, guest.generic_node("fdp")), guest.Child(work) as user:
        assert user.hear() == ({"ssd": 12}, "passthru" if kernel_version() >= (6, 2) else "uring")


def test_an_ordinary_user_gets_placement_but_not_the_drives_counters():
    path, allowed = guest.wipe("fdp"), kernel_version() >= (6, 2)

    async def use():
        async with open_cache(ssd={"path": path, "placement": "worker"}) as cache:
            await put(cache, chain("a", 3))
            assert (await get(cache, chain("a", 3))).blocks == 3
            return tier(cache, "ssd")

    def work(say):
        guest.become_nobody()
        say(guest.kvtier_json("store", "init", path, "--erase"))
        say(asyncio.run(use()))
        return guest.kvtier_json("store", "inspect", path)

    with guest.given_to_nobody(path, guest.generic_node("fdp")), guest.Child(work) as user:
        made, stats, found = user.hear(), user.hear(), user.hear()
    assert stats["drive"] is found["drive"] is None
    if allowed:
        assert (made["unit_bytes"], stats["hints"], guest.filled("fdp")[3]) == (MIB, "fdp", 3 * BLOCK)
        assert "CAP_SYS_ADMIN" in found["why_no_drive_counters"]
    else:
        assert (made["fdp"], stats["hints"]) == (False, "none") and "from this user" in stats["why_no_hints"]


def test_a_user_who_lacks_a_node_is_told_which():
    path = guest.store_on("fdp")

    def work(say):
        guest.become_nobody()
        return guest.doctor(path=path, io="passthru")

    with guest.Child(work) as user:
        assert f"Permission denied: '{path}'" in user.hear()["disk"]["found"]
    with guest.given_to_nobody(path), guest.Child(work) as user:
        why = f"may not write to {guest.generic_node('fdp')}" if kernel_version() >= (6, 2) else "from this user"
        assert why in user.hear()["I/O"]["found"]


async def test_a_drive_whose_reads_the_kernel_will_not_pass_on_goes_through_the_block_layer(monkeypatch):
    """QEMU's drives all have an effects log, so the kernel's refusal is a fake."""
    send = namespace._send

    def refuse_io(fd, queue, command):
        if queue == namespace._IO:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return send(fd, queue, command)

    guest.store_on("plain")
    monkeypatch.setattr(namespace, "_send", refuse_io)
    async with open_cache(ssd={"path": (path := guest.generic_node("plain"))}) as cache:
        await put(cache, chain("a", 3))
        assert ((await get(cache, chain("a", 3))).blocks, cache.stats()["io"]) == (3, "uring")
    with pytest.raises(KVTierError, match="only with CAP_SYS_ADMIN"):
        await open_cache(ssd={"path": path, "io": "passthru"}).open()


@pytest.mark.parametrize("reported_in", ["configuration", "handle status"])
def test_doctor_warns_of_a_time_limit_on_reclaim_units(monkeypatch, reported_in):
    """QEMU reports none, so one is written into its answer."""
    path, receive = guest.store_on("fdp"), namespace._receive
    opcode, at = (nvme.GET_LOG_PAGE, 16 + 24) if reported_in == "configuration" else (nvme.MANAGEMENT_RECEIVE, 16 + 4)

    def with_limit(fd, queue, sent, *rest):
        data = receive(fd, queue, sent, *rest)
        return data[:at] + bytes([90]) + data[at + 1 :] if sent == opcode and len(data) > at else data

    assert "reclaim units" not in guest.doctor(path=path)
    monkeypatch.setattr(namespace, "_receive", with_limit)
    found = guest.doctor(path=path)["reclaim units"]
    assert found["status"] == "warn" and "after 90 s" in found["found"]


async def test_passthru_ignores_an_exclusive_holder_so_kvtier_does_not():
    path = guest.store_on("fdp")
    with io.FileIO(os.open(path, os.O_RDWR | os.O_EXCL), "r+"):
        with passthru("fdp") as drive:
            assert (await write(drive)).complete
        with pytest.raises(KVTierError, match="held by another program"):
            await open_cache(ssd={"path": guest.generic_node("fdp")}).open()


async def test_the_wrong_node_ring_or_namespace_fails_cleanly(monkeypatch, tmp_path):
    (file := tmp_path / "file").touch()
    for wrong in ({"through": guest.node("fdp")}, {"through": file}, {"nsid": 2}):
        with passthru("fdp", **wrong) as drive:
            assert (await write(drive)).errno in (errno.EINVAL, errno.EOPNOTSUPP)
    monkeypatch.setattr("kvtier.io.uring.Ring", lambda depth, wide: Ring(depth))
    with passthru("fdp") as drive:
        assert (await write(drive)).errno == errno.EOPNOTSUPP


@pytest.mark.parametrize("name", ["fdp", "plain"])
async def test_either_node_opens_the_store_and_a_controller_is_refused(name):
    path = guest.store_on(name)
    async with open_cache(ssd={"path": guest.generic_node(name)}) as cache:
        await put(cache, chain("a", 3))
        assert cache.stats()["io"] == "passthru"
    async with open_cache(ssd={"path": path}) as cache:
        assert (await get(cache, chain("a", 3))).blocks == 3
        assert cache.stats()["io"] == ("passthru" if DRIVES[name].handles else "uring")
    with pytest.raises(KVTierError, match="It is a controller"):
        await open_cache(ssd={"path": "/dev/nvme0"}).open()


async def test_a_namespace_with_metadata_goes_through_the_block_layer():
    path = guest.store_on("metadata")
    with pytest.raises(KVTierError, match="formatted with metadata"):
        await open_cache(ssd={"path": path, "io": "passthru"}).open()
    async with open_cache(ssd={"path": path}) as cache:
        await put(cache, chain("a", 3))
        assert (await get(cache, chain("a", 3))).blocks == 3


async def test_memory_that_is_off_a_page_is_staged_and_not_left_for_the_kernel_to_copy():
    keys = chain("a", 2)
    async with open_cache(ssd={"path": guest.store_on("fdp")}) as cache:
        await cache.put(keys, payloads(keys))
        for skip, fallbacks in [(0, 0), (512, 1)]:
            buffers = [memoryview(mmap.mmap(-1, 2 * BLOCK))[skip : skip + BLOCK] for _ in keys]
            check(keys, buffers, hit := await cache.get(keys, buffers, zero_copy=True))
            assert (hit.blocks, cache.stats()["get"]["zero_copy_fallbacks"]) == (2, fallbacks)
