"""Admitting ranks' shards together: the first rank to reach a chunk decides for all, and the others follow.

A shared mark says that some chunks of a put are admitted, and an exclusive one that the put ends there. One excludes
the other, so ranks that decide at the same moment still agree.
"""

import io

from kvtier.tiers.ssd.format.superblock import FIRST_VERDICT_LOCK
from kvtier.tiers.ssd.sharing.marks import Mark, MarkKind, Marks

_ADMITTED, _REFUSED = MarkKind.SHARED, MarkKind.EXCLUSIVE


class Verdicts:
    """The decisions on recent puts. A put is named by its last chunk. Each answer is a count of admitted blocks."""

    def __init__(self, file: io.FileIO) -> None:
        self.marks = Marks(file, FIRST_VERDICT_LOCK)
        self._refused_at: dict[int, int] = {}  # the kernel does not show a process its own locks

    def find(self, name: int, position: int) -> int | None:
        """Return the decision on the blocks from `position` on, or None if there is none yet."""
        if self._refused_at.get(name) == position and self.marks.has(name):
            return 0
        if (mark := self.marks.in_the_way(name, Mark(MarkKind.EXCLUSIVE, position, position + 1))) is None:
            return None
        return mark.stop - position if mark.kind is _ADMITTED else 0

    def decide(self, name: int, position: int, count: int) -> int:
        """Admit so many blocks, or with 0 refuse them. Return what holds, since another rank may have been first."""
        if not count:
            if not self.marks.set(name, Mark(_REFUSED, position, position + 1)):
                return self.find(name, position) or 0
            self._refused_at = {own: at for own, at in self._refused_at.items() if self.marks.has(own)}
            self._refused_at[name] = position
        while count > 0 and not self.marks.set(name, wanted := Mark(_ADMITTED, position, position + count)):
            if (refusal := self.marks.in_the_way(name, wanted)) is None:
                break
            count = refusal.start - position
        return max(count, 0)
