"""G1. Stated figures are absurdly low or high, so that no test depends on the speed of this drive."""

import asyncio
import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from kvtier.io.drive import Command
from kvtier.tiers.ssd.store import access, directory
from kvtier.tools.gate import drive
from tests.support.blocks import ssd_cache

MIB = 1 << 20
MODEST = "--drive-sample=8MiB", "--read-bandwidth=1kB/s", "--write-bandwidth=1kB/s", "--read-latency=1h"

pytestmark = pytest.mark.usefixtures("needs_uring")


def contents(store):
    return {path.name: path.read_bytes() for path in store.iterdir()}


async def fill(store, blocks):
    async with ssd_cache(store, capacity="16MiB") as cache:
        stored = await cache.put([bytes([number]) for number in range(blocks)], [bytearray(b"\xaa" * MIB)] * blocks)
        assert stored.blocks == blocks
        await cache.flush()


@pytest.fixture
def on_real_time():
    """A cache's deadlines would pass at once on the loop that the command runs on."""
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield runner.run


@pytest.fixture
def as_device(store, monkeypatch):
    """Let a store's file stand in for a device. Return the ranges that are read from it for bandwidth."""
    reads = []

    def opened(path, mode):
        assert mode == os.O_RDONLY
        file, layout = access.open_file(path / directory.STORE_NAME, mode)[0], directory.inspect(path)
        return SimpleNamespace(file=file, close=file.close, recognise=lambda: layout)

    def over(offset, buffer):
        reads.append((offset, len(buffer)))
        return Command.over(offset, buffer)

    monkeypatch.setattr(drive, "is_device", lambda path: path == store)
    monkeypatch.setattr(drive, "Device", opened)
    monkeypatch.setattr(drive, "Command", SimpleNamespace(over=over))
    return reads


def test_a_store_in_use_is_left_as_it_was(gate, on_real_time, store, tmp_path):
    (settings := tmp_path / "kv.toml").write_text(f'[ssd]\npath = "{store}"')
    cache = on_real_time(ssd_cache(store, capacity="4MiB").__aenter__())
    before = contents(store)
    done = gate("--store", settings, *MODEST)
    assert contents(store) == before
    on_real_time(cache.__aexit__(None, None, None))
    assert (done.status, done.gate("G1"), done.result["drive"]["in_use"]) == (4, "pass", True)


def test_each_figure_that_is_not_met_fails_and_one_not_stated_is_skipped(gate, tmp_path):
    stated = "--read-bandwidth=900PB/s", "--write-bandwidth=900PB/s", "--read-latency=0.00001us"
    done = gate("--store", tmp_path, *MODEST, *stated)
    assert (done.status, done.having("fail", "G1")) == (1, {"read bandwidth", "write bandwidth", "read latency"})
    assert gate("--store", tmp_path, "--read-latency=1h", "--resume", out=done.out).gate("G1") == "skipped"


def test_a_device_is_read_only_where_it_was_written(gate, on_real_time, store, as_device):
    on_real_time(fill(store, 9))
    before = contents(store)
    done = gate("--store", store, *MODEST[:2], MODEST[3])
    assert done.gate("G1") == "pass" and "Write bandwidth was not measured" in done.stdout
    assert contents(store) == before
    data = before[directory.STORE_NAME]
    assert as_device and all(data[at : at + size] == b"\xaa" * size for at, size in as_device)


def test_an_empty_device_and_its_write_bandwidth_are_inconclusive(gate, on_real_time, store, as_device):
    on_real_time(fill(store, 0))
    assert gate("--store", store, *MODEST).having("inconclusive", "G1") == {"written data", "write bandwidth"}


def test_a_read_error_fails(gate, tmp_path, monkeypatch):
    def broken(*_):
        raise OSError(errno.EIO, "")

    monkeypatch.setattr(os, "preadv", broken)
    assert gate("--store", tmp_path, *MODEST).having("fail", "G1") == {"I/O errors"}


def test_no_file_stays_behind_where_files_cannot_be_unnamed(gate, store, monkeypatch):
    def open_file(path, flags, real=access.open_file):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "")
        return real(path, flags)

    store.mkdir()
    monkeypatch.setattr(access, "open_file", open_file)
    assert gate("--store", store, *MODEST).gate("G1") == "pass"
    assert not contents(store)


def test_what_cannot_be_measured_is_refused(gate, tmp_path, tmpfs, monkeypatch):
    (settings := tmp_path / "kv.toml").write_text('[ssd]\npath = "x"\ncolour = 1')
    for path, cause in ((tmpfs, "RAM would answer"), (tmp_path / "none", "no directory"), (settings, "ssd.colour")):
        done = gate("--store", path, *MODEST)
        assert done.status == 2 and cause in done.stderr
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=15 * MIB))
    assert "needs twice that free" in gate("--store", tmp_path, *MODEST).stderr
