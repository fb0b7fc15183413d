"""Passthru's retries and deallocations, on statuses and paths that the emulated drive cannot give."""

import errno
import io
import os
import struct
from contextlib import closing

import pytest

from kvtier.io import nvme, uring
from kvtier.io.block import BlockDevice
from kvtier.io.drive import Command
from kvtier.io.namespace import Namespace
from kvtier.io.passthru import PassthruDrive
from kvtier.memory.buffers import MEMORY, aligned


def multipath_disk(sysfs, *paths):
    """Lay out a subsystem as sysfs does. Each path is a controller's state, a namespace's number and an ANA state."""
    (entry := sysfs / "nvme-subsys0/nvme0n1/queue").mkdir(parents=True)
    (entry / "discard_max_hw_bytes").write_text(str(1 << 30))
    for number, (state, namespace, ana_state) in enumerate(paths):
        (path := sysfs / f"nvme{number}/nvme0c{number}n{namespace}").mkdir(parents=True)
        (path.parent / "state").write_text(f"{state}\n")
        (sysfs / f"nvme-subsys0/nvme{number}").symlink_to(path.parent)
        if ana_state:
            (path / "ana_state").write_text(f"{ana_state}\n")
    return BlockDevice(entry.parent)


@pytest.fixture
def scripted(monkeypatch, tmp_path, needs_uring):
    """Return a maker of a drive whose commands get these results in turn and then succeed, and of what it sent."""
    monkeypatch.setattr(uring, "_POLL_S", 0.001)

    def make(file, results, paths=(("live", 1, "optimized"),)):
        drive = PassthruDrive(file, Namespace(1, nvme.Format(4096, 0, 0)), multipath_disk(tmp_path, *paths))
        sent, results, reap = [], iter(results), drive._ring.reap

        def push_command(tag, fd, operation, encoded):
            address, length = struct.unpack_from("<Q4xI", encoded, 24)
            sent.append((address, bytes(MEMORY[address : address + length])))
            drive._ring.push(tag, uring.OP_FSYNC, fd, 0, 0, 0, 0, 0)

        drive._ring.push_command = push_command
        drive._ring.reap = lambda count: [(tag, next(results, 0)) for tag, _ in reap(count)]
        return drive, sent

    with io.FileIO(os.devnull) as file:
        yield lambda *arguments: make(file, *arguments)


async def read(drive, pages=1):
    buffer = aligned(pages * 4096)
    with closing(drive):
        await drive.read([command := Command.over(0, buffer)], buffer)
    return command


@pytest.mark.parametrize("status", [0x300, 0x301, 0x302, 0x303, 0x360, 0x370, 0x371, 0x3FF], ids=hex)
async def test_a_status_that_blames_the_path_is_retried_until_another_takes_over(scripted, status):
    drive, _ = scripted([status] * 12)
    command = await read(drive)
    assert (command.complete, command.errno, command.status) == (True, 0, 0)


@pytest.mark.parametrize("result", [0x006, 0x281, 0x806, -errno.EINVAL, -errno.ENODEV], ids=hex)
@pytest.mark.parametrize("failures", [5, 6])
async def test_a_failure_that_may_not_last_is_retried_five_times(scripted, result, failures):
    drive, sent = scripted([result] * failures)
    assert ((await read(drive)).complete, len(sent)) == (failures == 5, 6)


async def test_each_part_of_a_split_command_has_its_own_retries(scripted):
    drive, _ = scripted(([0x006] * 5 + [0]) * 2)
    assert (await read(drive, pages=2)).complete


@pytest.mark.parametrize("result", [0x4281, 0x4301, -errno.EFAULT], ids=hex)
async def test_a_final_failure_is_not_retried(scripted, result):
    drive, sent = scripted([result])
    assert ((await read(drive)).complete, len(sent)) == (False, 1)


@pytest.mark.parametrize(
    ("paths", "waits"),
    [
        ([("live", 1, "change")], True),
        ([("live", 1, "inaccessible"), ("live", 1, "persistent-loss")], True),
        ([("connecting", 1, "optimized"), ("live", 1, "inaccessible")], True),
        ([("resetting", 1, None), ("live", 11, "optimized")], True),
        ([("live", 1, "inaccessible"), ("live", 1, "non-optimized")], False),
        ([("connecting", 1, None), ("live", 1, None)], False),
        ([("deleting", 1, "optimized"), ("connecting", 2, None)], False),
        ([], False),
    ],
)
async def test_a_command_waits_while_no_path_is_usable_but_one_may_become_so(scripted, paths, waits):
    drive, _ = scripted([-errno.EINVAL] * 12, paths)
    assert (await read(drive)).complete == waits


@pytest.mark.parametrize(("state", "waits"), [("resetting", True), ("live", False), ("dead", False)])
def test_without_multipath_the_one_controller_is_the_path(tmp_path, state, waits):
    (tmp_path / "state").write_text(state)
    assert BlockDevice(tmp_path / "nvme0n1").awaits_path() == waits


async def test_a_deallocation_passes_a_whole_page_with_zeros_after_its_range(scripted):
    drive, sent = scripted([])
    with closing(drive):
        await drive.discard([Command(5 * 4096, [], 3 * 4096)])
    ((address, data),) = sent
    assert (address % 4096, data) == (0, struct.pack("<IIQ", 0, 3, 5) + bytes(4080))
