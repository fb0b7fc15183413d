"""SIGKILLs under load: python -m tests.trust.kills --kills 1000 [--seed S] [--ssd JSON]

Four workers share a store, and each is replaced when it is killed. Rounds alternate between two kinds of store:

- A keeping store is new each time. Purges leave it under half full while its log wraps, so reclaim moves blocks with no
  need to evict, and every flushed entry must hit. Should a worker evict all the same, it says so first, and each
  block that it evicts excuses one entry.
- A churning store lasts the whole run, and is always full.

A store has one drive, or two or three of unequal sizes. Of several, the smallest is *weak*: it is unmounted now and
then, and for some workers it fails or hangs. Puts and purges go on meanwhile.

Half of the workers share a pool of RAM, a quarter have RAM of their own, and the rest have none.

The seed fixes each worker's choices, and the machine the rest. A failed run leaves its stores behind.
"""

import argparse
import asyncio
import itertools
import json
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvtier.settings import SsdSettings
from kvtier.tiers.ssd.store.directory import inspect, make_store
from tests.support.blocks import MIB
from tests.trust import audit, worker
from tests.trust.children import Broken, Child, require
from tests.trust.journal import Event, Journal

SEATS, ROUND_KILLS = 4, 25
CAPACITY_BYTES = 8 * MIB
_STUCK_S = 90.0
_MADE_AHEAD = {1: [], 2: [2 * MIB], 3: [3 * MIB // 2, 4 * MIB]}
"""By the number of drives, the sizes of all but the last, which the first worker makes from what is left."""


def aside(function, *arguments):
    """Run a coroutine in a fork, so that the process which forks workers never has a thread."""
    return Child(lambda: asyncio.run(function(*arguments))).result()


@dataclass
class Life:
    number: int
    child: Child
    steps: int
    """It is killed `delay_s` after this many steps, so that a slow machine kills at the same points."""
    delay_s: float
    stuck_s: float
    due_s: float | None = None


class Run:
    def __init__(self, directory, seed, ssd):
        self.counts, self.disk_share, self.room_share = Counter(), 0.0, 2.0
        self._directory, self._seed, self._ssd = directory, seed, ssd
        self._pools = tempfile.TemporaryDirectory(prefix="kvtier-kills-", dir="/dev/shm")
        self._choose, self._lives, self._fresh_bytes = random.Random(seed), 0, {}

    def run(self, kills):
        churning, shapes = {}, zip(itertools.cycle([3, 1, 2, 1]), itertools.cycle([1, 3]))
        while left := kills - self.counts["kills"]:
            keeping_drives, drives = next(shapes)
            keeping, most = self._scene("keeping", keeping_drives, keeps=True), min(ROUND_KILLS, (left + 1) // 2)
            self._round(keeping, most - self._kill_creators(keeping, most // 8))
            self._retire(keeping)
            if drives not in churning:
                churning[drives] = self._scene(f"churning-{drives}", drives, keeps=False)
            self._round(churning[drives], min(ROUND_KILLS, kills - self.counts["kills"]))
            print(f"{self.counts['kills']} of {kills} kills", file=sys.stderr)
        for scene in churning.values():
            self._retire(scene)

    def summary(self):
        counts = self.counts
        return (
            f"{counts['kills']} kills ({counts['opening']} during open, {counts['creating']} of those during creation)"
            f" on {counts['stores']} stores\n"
            f"{counts[Event.PUTTING]} puts, {counts[Event.FLUSHED]} flushes ({counts[Event.NOT_FLUSHED]} more returned"
            f" False), {counts[Event.PURGED]} purges ({counts[Event.PURGING] - counts[Event.PURGED]} more were cut),"
            f" {counts[Event.EVICTED]} evictions\n"
            f"{counts[Event.CHECKED]} blocks read back: none wrong\n"
            f"{counts['flushed']} flushed entries hit at the end of their round, through"
            f" {counts['put_bytes'] // CAPACITY_BYTES} wraps and {counts['rewritten_bytes'] / MIB:.1f} MiB of rewrites:"
            f" none lost, but for {counts['missed']} more to {counts['excuses']} evictions\n"
            f"{counts['on several']} kills on several drives, with {counts['unmounts']} unmounts,"
            f" {counts[Event.STRUCK]} failures or hangs, and {counts[Event.UNERASED]} purges that missed a drive\n"
            f"{counts['from the pool']} blocks hit in a pool of RAM whose users had all been killed, and no page of it"
            " was lost\n"
            f"{counts['purged']} purged entries: none served\n"
            f"disk use at most {self.disk_share:.2%} of the capacity, room at least {self.room_share:.1%} of a fresh"
            " store's, no locks or stray files"
        )

    def _scene(self, name, drives, *, keeps):
        """Each drive is mounted at a directory of its own."""
        home = self._directory / name
        pool = {"path": Path(self._pools.name, name), "capacity": 2 * MIB}
        ssd = self._ssd | {"path": [home / str(number) / "kv" for number in range(drives)], "capacity": CAPACITY_BYTES}
        for path in ssd["path"]:
            path.parent.mkdir(parents=True)
        for drive, size_bytes in zip(SsdSettings(**ssd).drives(), _MADE_AHEAD[drives], strict=False):
            make_store(drive.model_copy(update={"capacity": size_bytes}), erase=False)
        return worker.Scene(home, ssd, Journal(home / "journal", keeps), keeps, pool)

    def _start(self, scene, seat):
        self._lives += 1
        run, choose = worker.Worker(scene, seat, self._lives, self._seed).run, self._choose
        steps, max_s = (1, 0.03) if choose.random() < 0.15 else (choose.randint(2, 240 if scene.keeps else 120), 0.005)
        child = Child(lambda: asyncio.run(run()))
        return Life(self._lives, child, steps, choose.uniform(0, max_s), time.monotonic() + _STUCK_S)

    def _kill(self, scene, life):
        life.child.kill()
        scene.journal.follow()
        self.counts["kills"] += 1
        self.counts["on several"] += scene.weak is not None
        self.counts["opening"] += life.number not in scene.journal.opened
        self._check_disk_use(scene)

    def _check_disk_use(self, scene):
        self.disk_share = max(self.disk_share, audit.check_disk_use(scene.paths, CAPACITY_BYTES) / CAPACITY_BYTES)

    def _kill_creators(self, scene, most):
        """Kill lone workers just after they have begun a file, until one gets the store made. Return how many."""
        store = scene.paths[-1]
        for killed in range(most):
            if (store / "kvtier.store").exists():
                return killed
            before, life = set(store.glob("*")), self._start(scene, 0)
            while set(store.glob("*")) <= before and not life.child.has_ended and time.monotonic() < life.stuck_s:
                time.sleep(0.0001)
            time.sleep(self._choose.uniform(0, 0.002) * killed)
            self._kill(scene, life)
            self.counts["creating"] += not any(store.glob("*.board"))
        return most

    def _round(self, scene, kills):
        journal, first, seated = scene.journal, len(scene.journal.entries), {}
        remount_s = time.monotonic()
        try:
            while kills or seated:
                # The last store would get another size if it were made while a drive is away.
                if scene.weak is not None and time.monotonic() > remount_s and any(scene.paths[-1].glob("*.board")):
                    remount_s = time.monotonic() + self._remount(scene) * self._choose.uniform(0.05, 1)
                for seat in range(SEATS):
                    if kills and seat not in seated:
                        seated[seat], kills = self._start(scene, seat), kills - 1
                time.sleep(0.003)
                journal.follow()
                for seat, life in list(seated.items()):
                    now_s = time.monotonic()
                    require(now_s < life.stuck_s, f"stuck: worker {life.number} after {journal.steps[life.number]}")
                    if life.due_s is None and journal.steps[life.number] >= life.steps:
                        life.due_s = now_s + life.delay_s
                    if life.child.has_ended or (life.due_s is not None and now_s >= life.due_s):
                        self._kill(scene, seated.pop(seat))
        finally:
            for life in seated.values():
                with suppress(Broken):
                    life.child.kill()
        if scene.weak is not None and not scene.weak.exists():
            self._remount(scene)
        for store in scene.paths:
            if (store / "kvtier.store").exists():
                audit.check_locks(store)
        self.counts["from the pool"] += aside(worker.check_pool, scene)
        self.counts[Event.CHECKED] += aside(worker.check_all, scene, first)
        journal.follow()
        for store in scene.paths:
            audit.check_files(store)

    def _remount(self, scene):
        """Unmount the weak drive, or mount it again. Return for how long at most it stays so."""
        mount = scene.weak.parent
        if not mount.exists():
            mount.with_suffix(".away").rename(mount)
            return 3.0
        mount.rename(mount.with_suffix(".away"))
        self.counts["unmounts"] += 1
        return 1.0

    def _check_room(self, store):
        """Each drive is filled alone. Logs that wrap side by side cut chains at points that differ from run to run."""
        ssd = self._ssd | {"path": store, "capacity": (size_bytes := inspect(store).capacity_bytes)}
        if size_bytes not in self._fresh_bytes:
            self._fresh_bytes[size_bytes] = aside(audit.room_bytes, ssd | {"path": self._directory / "fresh"})
            shutil.rmtree(self._directory / "fresh")
        audit.check_room(held_bytes := aside(audit.room_bytes, ssd), self._fresh_bytes[size_bytes])
        self.room_share = min(self.room_share, held_bytes / self._fresh_bytes[size_bytes])

    def _retire(self, scene):
        journal = scene.journal
        for store in scene.paths:
            self._check_room(store)
        self._check_disk_use(scene)
        self.counts.update(journal.counts, stores=1, purged=len(journal.purged))
        if scene.keeps:
            self.counts.update(
                flushed=len(journal.flushed - journal.missed),
                missed=len(journal.missed),
                excuses=journal.counts[Event.EVICTED],
                put_bytes=journal.put_bytes,
                rewritten_bytes=journal.counts[Event.REWROTE],
            )
        journal.close()
        shutil.rmtree(scene.home)
        shutil.rmtree(scene.pool["path"], ignore_errors=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ssd", type=json.loads, default={}, help="more ssd settings, but not path or capacity")
    parser.add_argument("--under", type=Path, help="where to make the stores: a filesystem with O_DIRECT")
    options = parser.parse_args(arguments)
    directory, began_s = Path(tempfile.mkdtemp(prefix="kvtier-kills-", dir=options.under)), time.monotonic()
    run = Run(directory, options.seed, options.ssd)
    try:
        run.run(options.kills)
    except Broken as error:
        print(f"FAILED {error}\nafter {run.counts['kills']} kills with seed {options.seed}; see {directory}")
        return 1
    directory.rmdir()
    print(f"{run.summary()}\npassed in {time.monotonic() - began_s:.0f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
