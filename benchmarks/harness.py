"""What the benchmarks share."""

import asyncio
import mmap
import os
import re
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np
import uvloop

from kvtier.settings.units import MIB

SHORT_SWITCH_INTERVAL_S = 0.0001

directory_option = click.option(
    "--dir", "parent", default=".", type=click.Path(exists=True, file_okay=False), help="On the disk to test."
)
json_option = click.option("--json", "as_json", is_flag=True)


def huge_pages(size_bytes, *, seed=None):
    """Return resident, aligned bytes: zeros, or random ones from a seed."""
    region = mmap.mmap(-1, size_bytes + 2 * MIB, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    region.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(region, np.uint8)
    array = array[-array.ctypes.data % (2 * MIB) :][:size_bytes]
    words = array.view(np.uint64)
    words[:] = 0 if seed is None else np.random.default_rng(seed).integers(0, 2**64, len(words), np.uint64)
    return array


def bytes_read_from_disk():
    return int(re.search(r"^read_bytes: (\d+)", Path("/proc/self/io").read_text(), re.MULTILINE)[1])


def same_bytes(left, right):
    return np.array_equal(left.view(np.uint64), right.view(np.uint64))


@contextmanager
def scratch(parent):
    with tempfile.TemporaryDirectory(prefix="kvtier-bench-", dir=parent) as directory:
        yield Path(directory)
    os.sync()  # so that the next run does not pay for this one's discards


@contextmanager
def busy_thread(switch_interval_s):
    """Run Python that never gives the GIL up by itself."""

    def spin():
        while not stop.is_set():
            sum(range(100))

    stop, before_s = threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(switch_interval_s)
    (thread := threading.Thread(target=spin)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(before_s)


def row(*cells):
    click.echo(f"| {' | '.join(map(str, cells))} |")


def run(work):
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(work)
