"""What a link has moved, for whom, and how fast."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from kvtier.transfer.flow import Label, Move

_HALF_LIFE_S = 2.0
_FRESH_S = 30.0


@dataclass(slots=True)
class ClassTraffic:
    """What one class of requests has moved over a link."""

    moves: int = 0
    moved_bytes: int = 0
    queue_wait_s: float = 0.0


class LinkMeter:
    """A link's totals, and its speed for each size of flow, since small flows are bound by latency."""

    def __init__(self) -> None:
        self.traffic: defaultdict[Label, ClassTraffic] = defaultdict(ClassTraffic)
        self.moved_bytes = 0
        self._speeds: dict[int, tuple[float, float, float]] = {}  # bytes, seconds, and when last measured
        self._busy_since_s = 0.0
        self._waiters = 0
        self._waited_s = self._waiting_since_s = 0.0

    def started(self, move: Move[Any], now_s: float, *, was_idle: bool) -> None:
        traffic = self.traffic[move.flow.label]
        traffic.moves += 1
        traffic.moved_bytes += move.size_bytes
        traffic.queue_wait_s += now_s - move.queued_s
        if was_idle:
            self._busy_since_s = now_s

    def finished(self, move: Move[Any], now_s: float) -> None:
        self.moved_bytes += move.size_bytes
        size = _size_class(move.flow.size_bytes)
        moved, seconds, measured_s = self._speeds.get(size, (0.0, 0.0, now_s))
        keep = 0.5 ** ((now_s - measured_s) / _HALF_LIFE_S)
        self._speeds[size] = keep * moved + move.size_bytes, keep * seconds + now_s - self._busy_since_s, now_s
        self._busy_since_s = now_s

    def seconds_per_byte(self, flow_bytes: int, now_s: float) -> float:
        """Return 0 if there is no recent measurement. The transfer then goes ahead, and provides one."""
        moved, seconds, measured_s = self._speeds.get(_size_class(flow_bytes), (1.0, 0.0, now_s))
        return seconds / moved if now_s - measured_s < _FRESH_S else 0.0

    def count_waiters(self, change: int, now_s: float) -> None:
        self._waited_s, self._waiting_since_s = self.waited_s(now_s), now_s
        self._waiters += change

    def waited_s(self, now_s: float) -> float:
        """Return for how long, in all, some caller has had to queue for the link."""
        return self._waited_s + (now_s - self._waiting_since_s if self._waiters else 0.0)


def _size_class(size_bytes: int) -> int:
    return min(size_bytes, 16 << 20).bit_length() // 2
