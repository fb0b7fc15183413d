"""An event loop whose clock jumps to the next timer, and a drive that takes a set time on that clock.

The store's file is real. Threads' work is done at once, so a run is the same every time.
"""

import asyncio
import functools
import os
import selectors

from kvtier.io import block
from kvtier.memory.buffers import MEMORY
from kvtier.runtime import clock
from kvtier.runtime.native_pool import NativePool
from kvtier.runtime.workers import Workers
from kvtier.tiers.ssd.store import access

_EPOCH_NS = 1_800_000_000 * 10**9


def on_fake_time(test):
    """Run a coroutine test on the clock of its `fake` fixture."""

    @functools.wraps(test)
    def run(**fixtures):
        fixtures["fake"].run(test(**fixtures))

    return run


class FakeTime:
    def __init__(self, monkeypatch):
        self.now_s = 1000.0
        self.wall_offset_s = 0.0
        self.drive = Drive(self)
        monkeypatch.setattr(clock, "now_s", lambda: self.now_s)
        monkeypatch.setattr(clock, "wall_ns", lambda: _EPOCH_NS + int((self.now_s + self.wall_offset_s) * 1e9))
        monkeypatch.delattr(NativePool, "run_uninterrupted")
        monkeypatch.setattr(Workers, "_enqueue", lambda workers, job: job())
        monkeypatch.setattr(
            access, "open_drive", lambda file, *_: (_Open(self.drive, file), access.Access("fake", True))
        )

    def run(self, work):
        with asyncio.Runner(loop_factory=lambda: _Loop(self)) as runner:
            return runner.run(work)

    async def timed(self, work):
        began_s = self.now_s
        return await work, self.now_s - began_s


class Drive:
    """Serves reads and writes in one line, in order of arrival."""

    def __init__(self, time):
        self.bytes_per_s = 1 << 30
        self.hung = False
        self.waiting = []
        self.log = []
        """(time of completion, kind, bytes) of each command."""
        self._time, self._free_s = time, 0.0

    def moved_bytes(self, kind, from_s=0.0, to_s=float("inf")):
        return sum(size for at_s, own, size in self.log if own == kind and from_s <= at_s < to_s)

    def release(self):
        self.hung = False
        while self.waiting:
            self.submit(*self.waiting.pop(0))

    def submit(self, size_bytes, finish):
        if self.hung:
            self.waiting.append((size_bytes, finish))
        else:
            self._free_s = max(self._free_s, self._time.now_s) + size_bytes / self.bytes_per_s
            asyncio.get_running_loop().call_at(self._free_s, finish)


class _Open:
    def __init__(self, drive, file):
        self._drive, self._file = drive, file

    def read(self, commands, keep):
        return self._run("read", os.preadv, commands, keep)

    def write(self, commands, keep):
        return self._run("write", os.pwritev, commands, keep)

    def discard(self, commands):
        block.discard(self._file.fileno(), commands)
        return self._run("discard", None, [], None)

    def sync(self):
        return self._run("sync", None, [], None, 0)

    def close(self):
        pass

    def _run(self, kind, call, commands, keep, result=None):
        future = asyncio.get_running_loop().create_future()

        def finish(keep=keep):
            for command in () if self._file.closed else commands:  # a close does not wait for a drive that hangs
                views = [MEMORY[address : address + length] for address, length in command.runs]
                command.done_bytes = call(self._file.fileno(), views, command.offset)
                self._drive.log.append((clock.now_s(), kind, command.size_bytes))
            future.set_result(result)

        self._drive.submit(sum(command.size_bytes for command in commands), finish)
        return future


class _Selector(selectors.SelectSelector):
    def __init__(self, time):
        super().__init__()
        self._time = time

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self._time.now_s += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, time):
        super().__init__(_Selector(time))
        self._fake, self._clock_resolution = time, 1e-7

    def time(self):
        return self._fake.now_s

    def _write_to_self(self):
        pass
