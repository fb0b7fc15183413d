"""Spreading bulk work over the turns of the event loop, so that the program's own tasks are never kept waiting long."""

import asyncio
import math
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar, cast

from kvtier.runtime import clock

T = TypeVar("T")

_TURN_S = 0.0003
_SLOW_TURN_S, _SLOW_FOR_S = 0.003, 1.0


class TurnBudget:
    """The time that bulk work may take in one turn of the loop. The step that uses it up still runs to its end.

    On a loop whose turns are long anyway, as beside a busy thread, the budget grows with them.
    """

    def __init__(self) -> None:
        self.left_s = _TURN_S
        self.line: dict[object, None] = {}
        """The work that waits for a later turn, in order."""
        self._spent_until_s: float | None = None  # None until this turn has had a step
        self._slow_until_s = -math.inf

    @property
    def turns_are_slow(self) -> bool:
        """Whether a turn that was timed has lately taken several milliseconds, as each does beside a busy thread."""
        return clock.now_s() < self._slow_until_s

    def time_turn(self) -> None:
        asyncio.get_running_loop().call_soon(self._note_turn, clock.now_s())

    def spend(self, began_s: float) -> None:
        if self._spent_until_s is None:
            asyncio.get_running_loop().call_soon(self._renew)
        self._spent_until_s = clock.now_s()
        self.left_s -= self._spent_until_s - began_s

    def _note_turn(self, began_s: float) -> None:
        if (now_s := clock.now_s()) - began_s > _SLOW_TURN_S:
            self._slow_until_s = now_s + _SLOW_FOR_S

    def _renew(self) -> None:
        others_s = clock.now_s() - (self._spent_until_s or 0)
        self.left_s, self._spent_until_s = max(_TURN_S, others_s / 2), None


class Budgeted(Coroutine[Any, Any, T]):
    """A coroutine whose steps wait for a turn that has some budget left. A cancel does not wait."""

    def __init__(self, work: Coroutine[Any, Any, T], budget: TurnBudget) -> None:
        self._work, self._budget = work, budget

    def send(self, value: Any = None) -> Any:
        line = self._budget.line
        if self._budget.left_s <= 0 or next(iter(line), self) is not self:
            line[self] = None
            return None  # which is what `asyncio.sleep(0)` yields
        line.pop(self, None)
        began_s = clock.now_s()
        try:
            return self._work.send(value)
        finally:
            self._budget.spend(began_s)

    __next__ = send

    def throw(self, *error: Any) -> Any:
        self._budget.line.pop(self, None)
        return self._work.throw(*error)

    def close(self) -> None:
        self._budget.line.pop(self, None)
        self._work.close()

    def __await__(self) -> Generator[Any, Any, T]:
        return cast(Generator[Any, Any, T], self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
