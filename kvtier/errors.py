"""The error that misuse raises, and the reasons that a call gives for doing less than it was asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum


class KVTierError(Exception):
    """Misuse: a wrong shape, a bad setting, a closed cache. A miss, a full tier or damage never raises."""


class Overloaded(KVTierError):
    """A request got no slot in time."""


class StoreUnavailable(KVTierError):
    """A store is absent, damaged or busy. Unlike a mistake in the settings, that may pass."""


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn an error of the system into misuse, with `what` before its cause."""
    try:
        yield
    except OSError as error:
        raise KVTierError(f"{what}: {error.strerror or error}.") from None


class Reason(StrEnum):
    """Why a put or a get stopped short. Members compare equal to their text."""

    MISS = "miss"
    TIMEOUT = "timeout"
    BUSY = "busy"
    FULL = "full"
    DAMAGED = "damaged"
    IO_ERROR = "io_error"
    MISSING_PREFIX = "missing_prefix"
    NOT_ADMITTED = "not_admitted"
    WRITE_BUDGET = "write_budget"
    SLOWER_THAN_RECOMPUTE = "slower_than_recompute"
    PARTIAL_CHUNK = "partial_chunk"
    PURGED = "purged"
    CLOSED = "closed"
    CANCELLED = "cancelled"
    DISABLED = "disabled"

    def __repr__(self) -> str:
        return repr(self.value)


ENDS_A_CALL = (Reason.TIMEOUT, Reason.PURGED, Reason.CLOSED)
"""After one of these, a call that has several steps takes no further one."""

Faults = dict[int, Reason]
"""The blocks of a batch that failed, by position. Empty when all went well."""
