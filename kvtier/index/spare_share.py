"""How much of a full tier its spare side blocks may keep. The share adapts as ARC's does.

The tier remembers the spare blocks that it lately went without, and as many bytes of the other blocks that it lately
evicted. Hits that were lost to the first kind raise the share, and hits that were lost to the second lower it. So the
share settles where one more byte would gain as much on either side. While the other blocks are in demand, that is at 0.
"""

from collections import OrderedDict
from collections.abc import Sequence

_WINDOWS_PER_TIER = 8  # each history covers this fraction of the tier, and a step is scaled up by as much
_HALF_LIFE = 4  # of the balance, in times that the tier is filled with new rows
_MAX_HISTORY_BLOCKS = 1 << 16


class _Ghosts:
    """The bytes that were lately given up at each block of a chain, by the fingerprint of that block's key."""

    def __init__(self, limit_bytes: int) -> None:
        self._costs: OrderedDict[int, int] = OrderedDict()
        self._room_bytes = limit_bytes

    def add(self, fingerprints: Sequence[int], costs: Sequence[int]) -> None:
        known = self._costs
        for fingerprint, cost in zip(fingerprints, costs, strict=True):
            known[fingerprint] = known.pop(fingerprint, 0) + cost
        self._room_bytes -= sum(costs)
        while len(known) > (1 if self._room_bytes < 0 else _MAX_HISTORY_BLOCKS):
            self._room_bytes += known.popitem(last=False)[1]

    def take(self, fingerprints: Sequence[int]) -> list[int]:
        """Forget those of the blocks that are known. Return their bytes."""
        costs = list(map(self._costs.pop, filter(self._costs.__contains__, fingerprints)))
        self._room_bytes += sum(costs)
        return costs


class SpareShare:
    """One tier's share. All blocks are named by fingerprints, a side block by its parent's."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self.spares, self.others = (_Ghosts(capacity_bytes // _WINDOWS_PER_TIER) for _ in range(2))
        # The balance may be negative, so that a chance hit gets no room in a tier whose other blocks are in demand.
        self._balance_bytes = 0
        self._side_bytes = 0  # of the latest spare checkpoint that a hit lacked

    @property
    def size_bytes(self) -> int:
        return max(self._balance_bytes, 0)

    def note_short_hit(self, last: int, lost_blocks: int, row_bytes: int) -> None:
        """Learn that a hit would have had more blocks, of `row_bytes` each, if `last` had had its side blocks."""
        if self.others.take([last]):
            self._move(-lost_blocks, row_bytes)
        elif costs := self.spares.take([last]):
            self._side_bytes = costs[0]
            self._move(lost_blocks, row_bytes)

    def note_arrivals(self, fingerprints: Sequence[int], row_bytes: int) -> None:
        """Learn that these blocks of a chain are being put. Any that was lately evicted would have been a hit."""
        turnovers = len(fingerprints) * row_bytes / self._capacity_bytes
        self._balance_bytes = int(self._balance_bytes * 0.5 ** (turnovers / _HALF_LIFE))
        self._move(-len(self.others.take(fingerprints)), row_bytes)

    def _move(self, blocks: int, row_bytes: int) -> None:
        moved_bytes = self._balance_bytes + blocks * (row_bytes + self._side_bytes) * _WINDOWS_PER_TIER
        self._balance_bytes = min(max(moved_bytes, -self._capacity_bytes), self._capacity_bytes)
