"""The drives of the simulated store: their files, which of them have faults, and which one is not mounted."""

import os
from collections import Counter
from pathlib import Path

from kvtier.settings import DriveSettings
from kvtier.tiers.ssd.store import access, directory
from tests.trust.simulation.drive import FaultyDrive

_DEAD = {"read_eio": 1, "write_eio": 1, "sync_eio": 1}


class Drives:
    def __init__(self, monkeypatch, random, ssd, on_fault, on_write):
        self.each = {path: FaultyDrive(random, path.parent.name, on_fault, on_write) for path in ssd["path"]}
        self.weak = random.sample(list(self.each), random.choice([1, 1, len(self.each)]))
        """The paths of those that have faults, and that may be unmounted."""
        self.away = None
        """The path of the one that is not mounted."""
        self._random, self._ssd = random, ssd
        monkeypatch.setattr(access, "open_drive", self._open)

    def __iter__(self):
        return iter(self.each.values())

    @property
    def faults(self):
        return sum((drive.faults for drive in self), Counter())

    def make_unequal_stores(self):
        """A cache would give directories on one disk equal shares. It is still left to make some of them."""
        for path in self._random.sample(list(self.each), self._random.randint(0, len(self.each))):
            size_bytes = self._ssd["capacity"] // len(self.each) * self._random.choice([2, 3, 5]) // 2
            settings = DriveSettings(path=path, capacity=size_bytes, key_file=self._ssd["key_file"])
            directory.make_store(settings, erase=False)

    def image(self):
        return b"".join(drive.image() for drive in self)

    def strike(self, odds):
        """Give some of the weak drives these odds of faults. Beside others, one may fail every command instead."""
        random = self._random
        for path in random.sample(self.weak, random.randint(1, len(self.weak))):
            self.each[path].odds = _DEAD if len(self.each) > 1 and random.random() < 0.1 else odds
        return {drive.name: drive.odds for drive in self}

    def heal(self):
        for drive in self:
            drive.odds = {}

    def unmount(self):
        """Its path goes, but what is open stays so, as after a lazy unmount."""
        self.away = self._random.choice(self.weak)
        self.away.parent.rename(self.away.parent.with_suffix(".away"))

    def mount(self):
        path, self.away = self.away, None
        path.parent.with_suffix(".away").rename(path.parent)

    def _open(self, file, *_):
        store = Path(os.readlink(f"/proc/self/fd/{file.fileno()}")).parent
        return self.each[store.parent.with_suffix("") / store.name].open(file), access.Access("simulated", True)
