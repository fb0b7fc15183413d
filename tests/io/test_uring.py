import asyncio
import errno
import io
import os

import pytest

from kvtier.io import uring
from kvtier.io.drive import Command
from kvtier.memory.arena import Arena
from kvtier.memory.buffers import MEMORY

PAGES = 1000


@pytest.fixture
async def drive(tmp_path, needs_uring):
    fd = os.open(tmp_path / "file", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(fd, 0, PAGES * 4096)
    with io.FileIO(fd, "r+") as file:
        drive = uring.UringDrive(file)
        yield drive
        drive.close()


def page_by_page(arena, count=PAGES):
    return [Command(page * 4096, [(arena.address + page * 4096, 4096)], 4096) for page in range(count)]


async def test_more_commands_than_the_ring_holds_all_complete(drive):
    source, dest, content = Arena(PAGES * 4096), Arena(PAGES * 4096), os.urandom(PAGES * 4096)
    MEMORY[source.address : source.address + len(content)] = content
    await drive.write(page_by_page(source), source)
    assert await drive.sync() == 0
    await drive.read(page_by_page(dest), dest)
    assert MEMORY[dest.address : dest.address + len(content)] == content


async def test_errors_and_the_end_of_the_file_are_told_apart(drive):
    arena = Arena(8192)
    past_the_end = Command((PAGES - 1) * 4096, [(arena.address, 8192)], 8192)
    no_memory = Command(0, [(4096, 4096)], 4096)
    await drive.read([past_the_end, no_memory], arena)
    assert (past_the_end.done_bytes, past_the_end.errno, no_memory.errno) == (4096, 0, errno.EFAULT)


async def test_a_missed_signal_does_not_stop_the_drive(drive):
    asyncio.get_running_loop().remove_reader(drive._ring.eventfd)
    arena = Arena(8192)
    commands = page_by_page(arena, 2)
    await asyncio.wait_for(drive.read(commands, arena), 20)
    assert all(command.complete for command in commands)
