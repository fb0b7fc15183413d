"""A soak as an ordinary user with 8 MiB of locked memory: python -m tests.trust.soak --seconds 1800

The process is measured after each round of load. The first quarter of the rounds fills the tiers and the bounded
tables. The last quarter is then held to the second, and after the close no thread or descriptor may be left.
"""

import argparse
import asyncio
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import resource
import sys
import tempfile
import time
from array import array
from contextlib import suppress
from pathlib import Path
from statistics import median_low

import uvloop

import kvtier
from tests.support.blocks import MIB
from tests.trust import load
from tests.trust.children import Broken, Child, become_ordinary, require, status_bytes

ALLOWED = {"memory": 6 * MIB, "objects": 10_000, "mappings": 40, "descriptors": 1, "threads": 1}
"""How far each median may rise, however long the run. A worker thread starts only when it is first needed.

The kernel starts and retires io_uring's workers as it likes, so they only have to be gone after the close.
"""

_MIN_ROUNDS = 12
ENDING_S = 10.0


def thread_names():
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            yield (task / "comm").read_text()


def measure(*, trim=False):
    """malloc keeps what was freed, in steps of many MiB, and the load's own payloads come from it."""
    gc.collect()
    if trim:
        ctypes.CDLL(None).malloc_trim(0)
    is_the_kernels = [name.startswith("iou-wrk") for name in thread_names()]
    return {
        "memory": status_bytes("VmRSS"),
        "objects": sys.getallocatedblocks(),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": is_the_kernels.count(False),
        "io_uring workers": is_the_kernels.count(True),
    }


def quarters(values):
    return [median_low(values[part * len(values) // 4 : (part + 1) * len(values) // 4]) for part in range(4)]


def left_over(before):
    """A thread that has been told to end takes a moment."""
    deadline_s = time.monotonic() + ENDING_S
    while True:
        now, names = measure(), ("descriptors", "threads", "io_uring workers")
        left = {name: now[name] - before[name] for name in names if now[name] > before[name]}
        if not left or time.monotonic() > deadline_s:
            return left
        time.sleep(0.05)


async def soak(settings, seconds, seed, trim):
    samples = {name: array("q") for name in ALLOWED}  # the numbers in a list would count as objects
    began_s, told_s = time.monotonic(), 0.0
    async with kvtier.BlockCache("soak", settings) as cache:
        work = load.Load(cache, seed)
        while (elapsed_s := time.monotonic() - began_s) < seconds or len(samples["memory"]) < _MIN_ROUNDS:
            await work.round()
            now = measure(trim=trim)
            for name, values in samples.items():
                values.append(now[name])
            if elapsed_s > told_s + 60:
                told_s = elapsed_s
                print(f"{elapsed_s:5.0f} s:", *(f"{name} {_shown(name, samples[name][-1])}," for name in samples))
        stats = cache.stats()
    counts = work.counts
    for tier in stats["tiers"].values():
        counts.update({f"evictions ({reason})": count for reason, count in tier["evictions"].items()})
    return {name: quarters(values) for name, values in samples.items()}, +counts, stats["io"]


def run(directory, options):
    settings = load.settings(directory, options.settings)
    _import_ahead(settings)
    become_ordinary(directory)
    uvloop.new_event_loop().close()  # libuv keeps one pipe for the life of a process
    gc.collect()
    gc.freeze()  # or each look would spend its time on the modules
    sys.stdout.reconfigure(line_buffering=True)
    before = measure()
    medians, counts, io = asyncio.run(soak(settings, options.seconds, options.seed, not options.no_trim))
    limit_bytes = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    print(f"user {os.geteuid()}, {limit_bytes / MIB:g} MiB of locked memory, I/O by {io}")
    print(", ".join(f"{count} {name}" for name, count in sorted(counts.items())))
    print("median of each quarter, and the rise from the second to the last:")
    problems = []
    for name, values in medians.items():
        rise, allowed = values[3] - values[1], ALLOWED[name]
        row = "".join(f"{_shown(name, value):>12}" for value in (*values, rise))
        print(f"{name:12}{row} (at most {_shown(name, allowed)})")
        problems += [f"{name} rose"] * (rise > allowed)
    problems += [f"{count} {name} outlived the close" for name, count in left_over(before).items()]
    require(not problems, f"leak: {', '.join(problems)}")


def _shown(name, value):
    return f"{value / MIB:.1f} MiB" if name == "memory" else str(value)


def _import_ahead(settings):
    """The user that it becomes may not be allowed to read this Python."""
    names = ["concurrent.futures.thread", "kvtier.api.blocking", "numpy.ma"]
    names += [module.name for module in pkgutil.walk_packages(kvtier.engine.__path__, "kvtier.engine.")]
    names += ["kvtier.tiers.hbm", "kvtier.memory.gpu"] if settings.hbm else []
    names += ["kvtier.tiers.codec.cipher"] if settings.ssd.key_file else []
    for name in names:
        importlib.import_module(name)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", type=json.loads, default={}, help='more, as in {"ssd": {"io": "threads"}}')
    parser.add_argument("--no-trim", action="store_true", help="count the memory that malloc holds free too")
    parser.add_argument("--under", type=Path, help="where to make the store: a place that any user can reach")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(prefix="kvtier-soak-", dir=options.under) as directory:
        try:
            Child(run, Path(directory), options).result()
        except Broken as error:
            print(f"FAILED {error}")
            return 1
    print("passed")
    return 0


if __name__ == "__main__":
    sys.exit(main())
