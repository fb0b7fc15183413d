"""A soak's history in a bounded number of windows, however long it runs."""

import math
from collections.abc import Sequence

from kvtier.tools.gate import intervals
from kvtier.tools.gate.plan import Mix
from kvtier.tools.gate.results import Interval, Latency, Soak, SoakWindow

PLANNED_WINDOWS = 96
MAX_WINDOWS = 2 * PLANNED_WINDOWS
_STRETCHES = 15


def window_at(soak: Soak, at_s: float) -> SoakWindow:
    """A soak that is resumed with more time gets wider windows, not more of them."""
    while at_s >= soak.window_s * MAX_WINDOWS:
        soak.windows = [merged(soak.windows[first : first + 2]) for first in range(0, len(soak.windows), 2)]
        soak.window_s *= 2
    number = int(at_s / soak.window_s)
    soak.windows += [SoakWindow() for _ in range(number + 1 - len(soak.windows))]
    return soak.windows[number]


def merged(windows: Sequence[SoakWindow]) -> SoakWindow:
    whole = SoakWindow()
    for window in windows:
        whole.requests += window.requests
        whole.failed += window.failed
        whole.wrong += window.wrong
        for mix, part in window.ttft.items():
            latency = whole.ttft.setdefault(mix, Latency())
            latency.requests += part.requests
            latency.sum_log_s += part.sum_log_s
    return whole


def ttft_s(window: SoakWindow, mix: Mix) -> float | None:
    """Return the geometric mean, if there were any such requests."""
    latency = window.ttft.get(mix)
    return math.exp(latency.sum_log_s / latency.requests) if latency and latency.requests else None


def drift(soak: Soak, mix: Mix, confidence: float) -> Interval | None:
    """Return TTFT in the last third over that in the first. Neighbouring windows are alike, so a sample is several."""
    edges = [len(soak.windows) * number // _STRETCHES for number in range(_STRETCHES + 1)]
    means = [ttft_s(merged(soak.windows[edges[number] : edges[number + 1]]), mix) for number in range(_STRETCHES)]
    third = _STRETCHES // 3
    return intervals.ratio(list(filter(None, means[-third:])), list(filter(None, means[:third])), confidence)
