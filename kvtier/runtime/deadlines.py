"""Deadlines that cost no timer for work that ends long before them."""

import asyncio
from typing import Protocol

_SET_AFTER_S = 0.1


class Deadline(Protocol):
    """As much of an `asyncio.Timeout` as is needed."""

    def when(self) -> float | None: ...

    def reschedule(self, when_s: float, /) -> None: ...


class Deadlines:
    """Sets each distant deadline's timer only once its work has lasted for a while."""

    def __init__(self) -> None:
        self._unset: dict[Deadline, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def start(self, deadline: Deadline, timeout_s: float | None) -> None:
        """Have a timeout that has been entered expire so long from now. Call `forget` when it has been left."""
        if timeout_s is None:
            return
        loop = asyncio.get_running_loop()
        if timeout_s <= 2 * _SET_AFTER_S:
            deadline.reschedule(loop.time() + timeout_s)
        else:
            self._unset[deadline] = loop.time() + timeout_s
            self._timer = self._timer or loop.call_later(_SET_AFTER_S, self._set_all)

    def forget(self, deadline: Deadline) -> None:
        self._unset.pop(deadline, None)

    def _set_all(self) -> None:
        unset, self._unset, self._timer = self._unset, {}, None
        for deadline, when_s in unset.items():
            if deadline.when() is None:  # otherwise it has been brought forward
                deadline.reschedule(when_s)
