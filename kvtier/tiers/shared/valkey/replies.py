"""How a request to the shared tier's server can fail, and when to try again."""

from collections.abc import Iterator
from enum import Enum

Command = tuple[str | bytes | int | memoryview, ...]

_FIRST_PROBE_S, _LAST_PROBE_S = 0.05, 2.0


class Unavailable(Exception):
    """The server is out of service, or has just gone out. The text says why."""


class Refusal(Enum):
    """The reply to a command that a working server would not run. Each has a cause, and advice for the operator."""

    FULL = "it is out of memory", "Set its maxmemory-policy to volatile-lru."
    FORBIDDEN = "its ACL forbids a command or a key", "docs/shared.md has the ACL that kvtier needs."
    WRONG_TYPE = "a key of kvtier's holds something else", "Choose another shared.prefix."
    DOWN = "a primary of its cluster is down", "Start it, or let a replica take over."
    OTHER = "it answers a command with an error", "Its `INFO errorstats` tells which."

    def __init__(self, cause: str, advice: str) -> None:
        self.cause, self.advice = cause, advice


def probe_delays_s() -> Iterator[float]:
    """Yield how long to wait before each probe of something that is down."""
    delay_s = _FIRST_PROBE_S
    while True:
        yield delay_s
        delay_s = min(2 * delay_s, _LAST_PROBE_S)
