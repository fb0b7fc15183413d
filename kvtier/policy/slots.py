"""A limit on how many requests run at once."""

from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class Slots(Generic[T]):
    """Gives out slots in order of arrival. To lower the limit takes none away: it only holds back those who wait."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.holders: set[T] = set()
        self.queue: OrderedDict[T, None] = OrderedDict()

    def ask(self, who: T) -> None:
        self.queue[who] = None

    def leave(self, who: T) -> None:
        self.holders.discard(who)
        self.queue.pop(who, None)

    def next_batch(self) -> list[T]:
        """Return those who get a slot now."""
        granted = []
        while self.queue and (self.limit is None or len(self.holders) < self.limit):
            who, _ = self.queue.popitem(last=False)
            self.holders.add(who)
            granted.append(who)
        return granted
