"""fio with io_uring and O_DIRECT, on huge pages of its own. It keeps no index and checks no bytes."""

import json
import os
import subprocess
from pathlib import Path

from benchmarks import checks
from benchmarks.contenders.base import preallocate, sync_file_system
from benchmarks.plan import Figures
from kvtier.settings.units import GIB

_JOBS = {"put": "write", "get": "read", "full put": "write"}


def version() -> str | None:
    try:
        return subprocess.check_output(["fio", "--version"], text=True).strip().removeprefix("fio-")
    except FileNotFoundError:
        return None


async def throughput(directory: Path, *, block_bytes: int, blocks: int, depth: int) -> Figures:
    """Write a new preallocated file and sync it, read it, then overwrite it and sync it."""
    checks.require(version(), "fio is not installed. On Debian or Ubuntu: apt-get install fio")
    size_bytes = blocks * block_bytes
    options = {
        "filename": str(preallocate(directory / "file", size_bytes)).replace(":", r"\:"),
        "bs": block_bytes,
        "size": size_bytes,
        "ioengine": "io_uring",
        "direct": 1,
        "fixedbufs": int(os.geteuid() == 0),  # registering needs more memlock than users have
        "thread": 1,
        "iodepth": depth,
        "iodepth_batch_submit": min(depth, 8),
        "iodepth_batch_complete_max": depth,
        "scramble_buffers": 0,
        "invalidate": 0,
        "output-format": "json",
    }
    command = ["fio", *(f"--{name}={value}" for name, value in options.items())]
    environment, figures = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}, {}
    for work, direction in _JOBS.items():
        with checks.cold(size_bytes if direction == "read" else 0):  # a child's reads count once it has ended
            output = subprocess.check_output([*command, "--name=job", f"--rw={direction}"], env=environment, text=True)
        with checks.Stopwatch() as flush:  # fio's rates leave out its own `end_fsync`
            if direction == "write":
                sync_file_system(directory)
        (job,) = json.loads(output[output.index("{") :])["jobs"]
        cpu_s = (job["usr_cpu"] + job["sys_cpu"]) / 100 * job["job_runtime"] / 1000
        figures[f"{work} GiB/s"] = size_bytes / GIB / (size_bytes / job[direction]["bw_bytes"] + flush.wall_s)
        figures[f"{work} CPU s/GiB"] = cpu_s / (size_bytes / GIB)
    return figures
