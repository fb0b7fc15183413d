"""Gate G1: measures the bandwidth and latency of the drive under a store.

The store is never written or locked, so it may be in use. On a device, only the store's own data is read. In a
directory, a temporary file is written and read back.
"""

import asyncio
import errno
import io
import os
import random
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pydantic

from kvtier.errors import KVTierError, explained
from kvtier.io.block import is_device
from kvtier.io.drive import Command, Drive
from kvtier.memory.arena import Arena
from kvtier.memory.buffers import MEMORY, PAGE_BYTES, Run
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.settings import Settings, problems
from kvtier.settings.units import MIB, format_size
from kvtier.tiers.ssd.format.superblock import USERS_LOCK, Superblock
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.sharing.locks import is_locked_elsewhere
from kvtier.tiers.ssd.store import access, directory
from kvtier.tiers.ssd.store.device import Device
from kvtier.tiers.ssd.store.meter import WriteMeter
from kvtier.tools.gate.results import DriveSamples

_SAMPLES = 8
_COMMAND_BYTES = MIB
_DEPTH = 32
_READS_PER_SAMPLE = 64
_MIN_WRITTEN_BYTES = 256 * MIB  # reads of less data may be served from the drive's own RAM


def locate(store: Path) -> Path:
    """Return the directory or device that `--store` stands for."""
    if os.path.isfile(store):
        try:
            ssd = Settings.from_file(store).ssd
        except pydantic.ValidationError as error:
            raise KVTierError(f"{store}: {problems(error)}") from None
        if ssd is None:
            raise KVTierError(f"The settings in {store} have no ssd.path, so there is no drive to measure.")
        store = ssd.paths[0]
    if not (is_device(store) or os.path.isdir(store)):
        raise KVTierError(f"--store leads to {store}, which is no directory, device or settings file.")
    return store


async def measure(path: Path, sample_bytes: int) -> DriveSamples:
    sample_bytes -= sample_bytes % (_SAMPLES * _COMMAND_BYTES)
    with explained(f"Cannot measure the drive at {path}"):
        return await (_on_device if is_device(path) else _in_directory)(path, sample_bytes)


async def written_ranges(drive: Drive, layout: Superblock, enough_bytes: int) -> list[Run]:
    """Return the ranges of the drive that hold the store's payloads, until they add up to `enough_bytes`.

    Only these are worth reading, since a drive answers a read of unwritten blocks without touching its flash.
    """
    ends: dict[int, int] = {}  # the bytes written in each segment, which fills from its start
    found_bytes = 0
    async for segment, _, found in IndexPages(drive, layout, WriteMeter()).scan_all():
        if (more_bytes := found.end_bytes() - ends.get(segment, 0)) > 0:
            ends[segment], found_bytes = found.end_bytes(), found_bytes + more_bytes
        if found_bytes >= enough_bytes:
            break
    return [(layout.data_offset(segment), end_bytes) for segment, end_bytes in ends.items()]


async def _on_device(path: Path, sample_bytes: int) -> DriveSamples:
    with closing(Device(path, os.O_RDONLY)) as device:
        layout = device.recognise()
        with closing(_DriveBenchmark(device.file)) as bench:
            ranges = await written_ranges(bench.drive, layout, sample_bytes)
            doubt = None
            if (written_bytes := sum(size for _, size in ranges)) < min(sample_bytes, _MIN_WRITTEN_BYTES):
                doubt = f"the store holds only {format_size(written_bytes)}, so reads may not reach the media"
            ranges = ranges or [(0, min(layout.file_bytes, sample_bytes))]
            found = await bench.read(path, ranges, sample_bytes)
            return found.model_copy(update={"doubt": doubt, "in_use": is_locked_elsewhere(device.file, USERS_LOCK)})


async def _in_directory(path: Path, sample_bytes: int) -> DriveSamples:
    # Leave as much space free as the sample takes, for other writers to this filesystem.
    if 2 * sample_bytes > (free_bytes := shutil.disk_usage(path).free):
        raise KVTierError(
            f"--drive-sample is {format_size(sample_bytes)} and needs twice that free, but {path} has "
            f"{format_size(free_bytes)}. Lower it."
        )
    in_use = False
    if os.access(store := path / directory.STORE_NAME, os.R_OK):
        with io.FileIO(store) as theirs:
            in_use = is_locked_elsewhere(theirs, USERS_LOCK)
    file, why_buffered = _open_unnamed(path)
    with file:
        if why_buffered:
            raise KVTierError(f"Cannot measure the drive at {path}: {why_buffered}, so RAM would answer.")
        os.posix_fallocate(file.fileno(), 0, sample_bytes)
        with closing(_DriveBenchmark(file)) as bench:
            written = await bench.bandwidth([(0, sample_bytes)], sample_bytes, write=True)
            found = await bench.read(path, [(0, sample_bytes)], sample_bytes)
            return found.model_copy(update={"write_bandwidth_bytes_per_s": written, "in_use": in_use})


def _open_unnamed(path: Path) -> tuple[io.FileIO, str | None]:
    """Open a temporary file in this directory. Also return why it has no direct I/O, if it has none."""
    try:
        return access.open_file(path, os.O_RDWR | os.O_TMPFILE)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
    name = path / f".kvtier-gate-{os.urandom(8).hex()}"  # a store ignores hidden files
    try:
        return access.open_file(name, os.O_RDWR | os.O_CREAT)
    finally:
        name.unlink(missing_ok=True)


class _DriveBenchmark:
    """Timed direct I/O on one file or device, through the I/O backend that the cache would choose."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._errors = file, Counter[str]()
        self._arena = Arena(_DEPTH * _COMMAND_BYTES)
        self._memory = MEMORY[self._arena.address : self._arena.address + _DEPTH * _COMMAND_BYTES]
        self._words = np.frombuffer(self._memory, np.uint64).reshape(_DEPTH, -1)
        self._words[:] = np.random.PCG64(0).random_raw(self._words.shape)  # random, since some drives compress
        self.drive, self._access = access.open_drive(file, None, "auto", None)

    def close(self) -> None:
        self.drive.close()

    async def read(self, path: Path, ranges: list[Run], total_bytes: int) -> DriveSamples:
        bandwidth = await self.bandwidth(ranges, total_bytes, write=False)
        latency = await asyncio.to_thread(self._latency, ranges)
        return DriveSamples(
            path=str(path),
            io=self._access.io,
            in_use=False,
            read_bandwidth_bytes_per_s=bandwidth,
            write_bandwidth_bytes_per_s=[],
            read_latency_s=latency,
            errors=self._errors,
        )

    async def bandwidth(self, ranges: list[Run], total_bytes: int, *, write: bool) -> list[float]:
        """Move `total_bytes` with `_DEPTH` commands in flight. Return `_SAMPLES` rates, in bytes per second."""
        pieces = cycle(
            (at, min(_COMMAND_BYTES, offset + size - at))
            for offset, size in ranges
            for at in range(offset, offset + size, _COMMAND_BYTES)
        )
        samples = []
        for _ in range(_SAMPLES):
            queue, began_s = islice(pieces, total_bytes // _SAMPLES // _COMMAND_BYTES), time.perf_counter()
            moved = await asyncio.gather(*(self._worker(worker, queue, write) for worker in range(_DEPTH)))
            if write and (code := await wait_uninterrupted(self.drive.sync())):
                self._errors[errno.errorcode[code]] += 1
            samples.append(sum(moved) / (time.perf_counter() - began_s))
        return samples

    async def _worker(self, worker: int, queue: Iterator[Run], write: bool) -> int:
        moved_bytes = 0
        for offset, size_bytes in queue:
            command = Command.over(offset, self._memory[worker * _COMMAND_BYTES :][:size_bytes])
            if write:
                self._words[worker, :: PAGE_BYTES // 8] += 1  # new pages each time, since some drives deduplicate
            await wait_uninterrupted((self.drive.write if write else self.drive.read)([command], self._arena))
            moved_bytes += command.done_bytes
            if not command.complete:
                self._errors[command.error] += 1
        return moved_bytes

    def _latency(self, ranges: list[Run]) -> list[float]:
        """Return `_SAMPLES` medians of the time to read one random page.

        The reads are plain system calls, because a trip through the event loop takes as long as a fast drive does.
        """
        rng, page, times = random.Random(0), self._memory[:PAGE_BYTES], []
        for offset, size in rng.choices(ranges, [size for _, size in ranges], k=_SAMPLES * _READS_PER_SAMPLE):
            at, began_s = offset + rng.randrange(0, size, PAGE_BYTES), time.perf_counter()
            try:
                os.preadv(self._file.fileno(), [page], at)
            except OSError as error:
                self._errors[errno.errorcode[error.errno or errno.EIO]] += 1
            times.append(time.perf_counter() - began_s)
        return [statistics.median(times[at : at + _READS_PER_SAMPLE]) for at in range(0, len(times), _READS_PER_SAMPLE)]
