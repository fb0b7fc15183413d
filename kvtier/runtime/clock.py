"""The clocks that the engine hands to its decisions. They are finer than an event loop's, which may count in ms."""

import os
import time
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

now_s = time.monotonic
wall_ns = time.time_ns

LATEST_NS = 2**62
"""Some time in 2116. A time beyond it is damage."""


@cache
def boot_id() -> bytes:
    """Return an id that two processes share exactly if their monotonic clocks agree."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return os.urandom(16)
    with suppress(OSError):
        boot += Path("/proc/self/timens_offsets").read_bytes()
    return sha256(boot).digest()[:16]


class Anchor(NamedTuple):
    """One moment by three clocks, from which another process can work out the age clock's time."""

    age_ns: int = 0
    wall_ns: int = 0
    monotonic_ns: int = 0
    boot: bytes = bytes(16)


class AgeClock:
    """The time by which blocks age: the wall clock's, but never going back or slower than the monotonic one.

    So a step of the wall clock can only make a block older. Any thread may read it.
    """

    def __init__(self) -> None:
        self._offset_ns = -LATEST_NS

    def now_ns(self) -> int:
        return self.reach(wall_ns())

    def reach(self, time_ns: int) -> int:
        """Go forward to this time, unless it has passed. Return the time."""
        monotonic_ns = int(now_s() * 1e9)
        if time_ns - monotonic_ns > self._offset_ns:
            self._offset_ns = min(time_ns, LATEST_NS) - monotonic_ns
        return monotonic_ns + self._offset_ns

    def anchor(self) -> Anchor:
        return Anchor(self.now_ns(), wall_ns(), int(now_s() * 1e9), boot_id())

    def follow(self, anchor: Anchor, if_unknown_ns: int) -> None:
        """Catch up with an anchor. If the clocks cannot tell how old that is, it is `if_unknown_ns` old."""
        here = self.anchor()
        if anchor.boot == here.boot and anchor.monotonic_ns <= here.monotonic_ns:
            self.reach(anchor.age_ns + here.monotonic_ns - anchor.monotonic_ns)
        else:
            self.reach(
                anchor.age_ns + (here.wall_ns - anchor.wall_ns if anchor.wall_ns <= here.wall_ns else if_unknown_ns)
            )

    def drift_ns(self, anchor: Anchor) -> int:
        """Return how far the clocks have moved apart since an anchor of this boot."""
        here = self.anchor()
        passed_ns = here.monotonic_ns - anchor.monotonic_ns
        return max(abs(here.age_ns - anchor.age_ns - passed_ns), abs(here.wall_ns - anchor.wall_ns - passed_ns))
