"""Following the rings of uses of all of a store's drives. A use is posted on one drive, and its blocks lie on any."""

import asyncio
from collections import deque

from kvtier.index.block_index import BlockIndex
from kvtier.policy.uses import BlockUse, count_uses
from kvtier.tiers.ssd.sharing.use_ring import UseRing

_MAX_UNKNOWN = 256
_SLICE_BLOCKS = 4096  # how many are counted before the event loop gets a turn
_BLOCKS_PER_USE = 32  # a use takes as long as so many more blocks


class SharedUses:
    """Counts other processes' uses in the index. Those of blocks that it does not know yet are kept for a while."""

    def __init__(self, blocks: BlockIndex) -> None:
        self.rings: list[UseRing] = []
        self._blocks = blocks
        self._unread: deque[BlockUse] = deque()
        self._unknown: deque[BlockUse] = deque(maxlen=_MAX_UNKNOWN)

    @property
    def has_news(self) -> bool:
        for ring in self.rings:
            self._unread += ring.read()
        return bool(self._unread)

    @property
    def has_unknown(self) -> bool:
        return bool(self._unknown)

    async def follow(self) -> None:
        """Count the new uses. Call it before new records are read, whose blocks would evict these."""
        unread, blocks = self._unread if self.has_news else deque(), 0
        while unread:
            blocks += (use := unread.popleft()).blocks + _BLOCKS_PER_USE
            self._unknown += count_uses(self._blocks, [use])
            if blocks > _SLICE_BLOCKS:
                blocks = 0
                await asyncio.sleep(0)

    def retry(self, *, is_last: bool = False) -> None:
        """Call it after new records have been read. It `is_last` once those of all drives have."""
        left = count_uses(self._blocks, self._unknown)
        self._unknown = deque(() if is_last else left, maxlen=_MAX_UNKNOWN)
