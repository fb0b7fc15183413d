"""Letting a read hand its blocks straight to the get that began it, in the pass that verifies them."""

import asyncio
from collections.abc import Callable

from kvtier.memory.relay import CHECKING, UNKNOWN, WHOLE, Gate, Places


class IsWhole(asyncio.Future[bool]):
    """Tells whether a chain has arrived without a fault, up to the end of some batch. Threads ask its `gate`."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = Gate([UNKNOWN])
        self._next: asyncio.Future[None] | None = None

    def note_checking(self) -> None:
        self.gate[0] = CHECKING
        self._wake_next()

    def settle(self, answer: bool) -> None:
        if not self.done():
            self.set_result(answer)
            if answer:
                self.gate[0] = WHOLE
            self._wake_next()

    async def checking(self) -> None:
        """Wait until the batch is being checked, or has been. Only the next batch may."""
        if not (self.done() or self.gate[0]):
            self._next = self.get_loop().create_future()
            await self._next

    def _wake_next(self) -> None:
        if self._next is not None and not self._next.done():
            self._next.set_result(None)


class DirectDelivery:
    """The `Delivery` of one batch. Whatever it leaves is copied from the read's buffers afterwards."""

    def __init__(
        self,
        places: Places,
        owner: object,
        head_is_whole: IsWhole | None,
        is_whole: IsWhole | None,
        begin_loan: Callable[[], Callable[[], None]],
        claim_read: Callable[[], bool],
    ) -> None:
        """The two answers are for the batch before and for this one. Independent blocks have neither.

        `claim_read` returns whether nobody else needs the read's buffers, and if so sees to it that nobody will.
        """
        self.places, self.owner, self.count = places, owner, 0
        self.before = Gate([WHOLE]) if head_is_whole is None else head_is_whole.gate
        self.own = Gate([WHOLE]) if is_whole is None else is_whole.gate
        self._head_is_whole, self._is_whole = head_is_whole, is_whole
        self._begin_loan: Callable[[], Callable[[], None]] | None = begin_loan
        self._claim_read = claim_read
        self._end_loan: Callable[[], None] = lambda: None

    async def wait_for_turn(self) -> None:
        if self._head_is_whole is not None:
            await self._head_is_whole.checking()

    def begin(self) -> bool | None:
        if self._begin_loan is None:
            return None
        try:
            self._end_loan = self._begin_loan()
        except asyncio.CancelledError:  # the get has ended, and its batch has yet to hear of it
            return None
        if self._is_whole is not None:
            self._is_whole.note_checking()
        return not self._claim_read()

    def withdraw(self) -> None:
        """Let go of the get's memory. The read may go on for others who have joined it."""
        self.places, self.owner, self._begin_loan, self._claim_read = (), None, None, lambda: False

    def end(self, count: int) -> None:
        self.count = count
        self._end_loan()
