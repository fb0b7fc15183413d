"""fio with io_uring and O_DIRECT, on huge pages of its own. It keeps no index and checks no bytes."""

import json
import os
import subprocess
from pathlib import Path

from benchmarks import checks
from benchmarks.contenders.base import preallocate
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
        "end_fsync": 1,
        "output-format": "json",
    }
    command = ["fio", *(f"--{name}={value}" for name, value in options.items())]
    for work, direction in _JOBS.items():
        command += [f"--name={work}", f"--rw={direction}", "--stonewall"]
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    with checks.cold(size_bytes):  # a child's reads count once it has ended
        output = subprocess.check_output(command, env=environment, text=True)
    figures = {}
    for job in json.loads(output[output.index("{") :])["jobs"]:
        work = job["jobname"]
        cpu_s = (job["usr_cpu"] + job["sys_cpu"]) / 100 * job["job_runtime"] / 1000
        figures[f"{work} GiB/s"] = job[_JOBS[work]]["bw_bytes"] / GIB
        figures[f"{work} CPU s/GiB"] = cpu_s / (size_bytes / GIB)
    return figures
