"""A real drive with faults in front of it."""

import asyncio
import os
from functools import partial
from pathlib import Path

from kvtier.tiers.ssd.store import access


class Faults:
    """Steers every drive that is opened after it is made."""

    def __init__(self, monkeypatch):
        self.hung = set()
        """Commands of these kinds (read, write, sync) wait for `release`."""
        self.errno = {}
        """Commands of these kinds fail."""
        self.only = lambda commands: True
        self.at = None
        """If set, only the drive at this path has the faults."""
        self.waiting = []
        self.issued = []
        open_drive = access.open_drive

        def open_faulty(*arguments):
            drive, how = open_drive(*arguments)
            return _Drive(drive, self, Path(os.readlink(f"/proc/self/fd/{arguments[0].fileno()}")).parent), how

        monkeypatch.setattr(access, "open_drive", open_faulty)

    def release(self, count=None):
        """Let some waiting commands through, or all of them and all that follow."""
        if count is None:
            self.hung.clear()
        released, self.waiting = self.waiting[:count], self.waiting[count:] if count else []
        for start in released:
            start()


def is_index(commands):
    """Index pages move in buffers of their own, and payloads in arenas or the caller's memory."""
    return isinstance(commands.keep, memoryview)


class _Commands(list):
    keep = None


class _Drive:
    def __init__(self, drive, faults, path):
        self._drive, self._faults, self._path = drive, faults, path

    def read(self, commands, keep):
        return self._run("read", commands, keep, lambda: self._drive.read(commands, keep))

    def write(self, commands, keep):
        return self._run("write", commands, keep, lambda: self._drive.write(commands, keep))

    def discard(self, commands):
        return self._run("discard", commands, None, lambda: self._drive.discard(commands))

    def sync(self):
        return self._run("sync", [], None, self._drive.sync)

    def close(self):
        self._drive.close()
        self._faults.release()

    def _run(self, kind, commands, keep, issue):
        faults, batch = self._faults, _Commands(commands)
        batch.keep = keep
        faults.issued.append((kind, batch))
        if (
            faults.at not in (None, self._path)
            or not faults.only(batch)
            or (kind not in faults.hung and kind not in faults.errno)
        ):
            return issue()
        future = asyncio.get_running_loop().create_future()
        if kind in faults.errno:
            for command in commands:
                command.errno = faults.errno[kind]
            future.set_result(faults.errno[kind] if kind == "sync" else None)
        else:
            faults.waiting.append(lambda: issue().add_done_callback(partial(_pass_on, future)))
        return future


def _pass_on(future, done):
    if not future.done():
        future.cancel() if done.cancelled() else future.set_result(done.result())
