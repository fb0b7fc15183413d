"""Letting a copy return once it is queued on a GPU, so that its thread can queue the next, and another can wait."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from kvtier.memory.buffers import Buffers, copy

Wait = Callable[[], None]

_threads = threading.local()


def queue_copy(source: Buffers, dest: Buffers) -> list[Wait]:
    """Queue a copy, and return what waits for it. If it raises, nothing of it is left running."""
    waits: list[Wait] = []
    _threads.waits = waits
    try:
        copy(source, dest)
    except BaseException:
        _wait(waits)
        raise
    finally:
        _threads.waits = None
    return waits


def wait_or_defer(wait: Wait) -> None:
    """Wait now, unless this thread is in `queue_copy`."""
    if (waits := getattr(_threads, "waits", None)) is None:
        wait()
    else:
        waits.append(wait)


def finish(queued: Future[list[Wait]]) -> None:
    _wait(queued.result())


def _wait(waits: list[Wait]) -> None:
    for wait in waits:
        wait()
