"""When a host is short of memory. This only warns: no tier changes its size."""

from collections.abc import Mapping
from typing import NamedTuple


class Alarm(NamedTuple):
    """The readings at which one warning is raised and cleared, and its text."""

    raise_at: float
    clear_at: float
    words: str


ALARMS = {
    "cgroup": Alarm(0.95, 0.90, "{:.0%} of the cgroup's memory limit is in use"),
    "ram": Alarm(0.95, 0.90, "{:.0%} of the host's RAM is in use"),
    "swap": Alarm(0.01, 0.005, "{:.0%} of this process is swapped out"),
    "psi": Alarm(0.10, 0.02, "tasks stall on memory {:.0%} of the time"),
}


def alarms(readings: Mapping[str, float], raised: set[str]) -> set[str]:
    """Return the alarms that are raised now, given those that were. Each reading is a share, from 0 to 1."""
    return {
        name
        for name, reading in readings.items()
        if reading >= (ALARMS[name].clear_at if name in raised else ALARMS[name].raise_at)
    }
