"""Admission: which of a put's blocks are written to a persistent tier.

A tier makes one `Admission` for each put. Once that has refused a block it refuses the rest, so the tier's part of a
chain has no holes.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvtier.index.history import MissCause
from kvtier.keys import Chain
from kvtier.policy.admission import min_blocks
from kvtier.policy.tiering import TierRoles, TierView
from kvtier.settings import PersistentTierSettings, Settings

_BRIEF_TIMEOUT_S = 0.1


class PutInfo(NamedTuple):
    """What an admission policy is told of a put, and of the cache in which it is made."""

    settings: Settings
    roles: TierRoles[Any]
    linked: bool
    """Whether the keys are a chain."""
    whole_blocks: float
    """How long the prompt is or will be. Infinite if that is unknown: more will follow, or the keys are no chain."""
    decode_from: int | None
    """The position of the first block with decoded tokens."""
    timeout_s: float | None
    """The call's."""
    is_backfill: bool = False
    """Whether the blocks are a get's, from a slower tier. A get hardly waits for admission."""
    chain: Chain | None = None


class Admission:
    """The rules that every persistent tier has: `min_prefix_tokens`, `admit_decode`, outages and `when_busy`.

    A tier with limits of its own overrides `must_wait` and `wait`, and perhaps `affordable` and `admit`.
    """

    def __init__(self, tier: TierView, name: str, put: PutInfo) -> None:
        settings, whole_blocks = put.settings, put.whole_blocks
        own: PersistentTierSettings = getattr(settings, name)
        self.tier, self.roles = tier, put.roles
        self.drops_when_busy = settings.transfer.when_busy == "drop"
        needed_blocks = min_blocks(own.min_prefix_tokens, settings.chunk_tokens)
        self.min_blocks = needed_blocks if put.linked else 0
        self.admitted_bytes = 0
        self.timeout_s = math.inf
        """The longest wait for this tier. A call that another tier can serve must not fail because this one hangs."""
        if len(put.roles.local) + len(put.roles.remote) > 1:
            self.timeout_s = math.inf if put.timeout_s is None else put.timeout_s / 2
            if self.drops_when_busy or put.is_backfill:
                self.timeout_s = min(self.timeout_s, _BRIEF_TIMEOUT_S)
        self._decode_from = None if own.admit_decode else put.decode_from
        if self._decode_from is not None and put.linked and whole_blocks < math.inf:
            whole_blocks = min(whole_blocks, self._decode_from)
        self.refusal = None if whole_blocks >= needed_blocks else MissCause.SHORT_PREFIX
        """Why the tier takes no more of this put, or None while it does."""

    async def decide(self, position: int, sizes: Sequence[int]) -> bool:
        """Set `refusal` if the blocks from `position` on are not admitted. Return True if deciding took a wait."""
        if self.refusal is not None:
            return False
        if not self.tier.in_service:
            self.refusal = MissCause.OUT_OF_SERVICE
        elif self._decode_from is not None and position >= self._decode_from:
            self.refusal = MissCause.DECODE
        elif self.must_wait(position, sizes):
            try:
                async with asyncio.timeout(None if self.timeout_s == math.inf else self.timeout_s):
                    await self.wait(position, sizes)
            except TimeoutError:
                self.refusal = MissCause.BUSY
            return True
        return False

    def must_wait(self, position: int, sizes: Sequence[int]) -> bool:
        """Return whether these blocks have to `wait` before they can be admitted, or else set `refusal`."""
        if self.is_backlogged():
            self.refusal = MissCause.BUSY
        return False

    def is_backlogged(self, share: float = 0.5) -> bool:
        """Blocks stay pinned in RAM until they are written here. Those of other puts may take up this share of it."""
        if not (self.drops_when_busy and self.roles.memory):
            return False
        others_bytes = self.tier.blocks.pending_bytes - self.admitted_bytes
        return others_bytes >= int(self.roles.memory[-1].blocks.capacity_bytes * share)

    async def wait(self, position: int, sizes: Sequence[int]) -> None:
        """Wait until these blocks can be admitted, or set `refusal`."""

    def affordable(self, sizes: Sequence[int]) -> int:
        """Return how many of these blocks may be written now."""
        return len(sizes)

    def admit(self, sizes: Sequence[int]) -> Callable[[], None] | None:
        """Note that these blocks will be written. The result, if any, is called when their write has ended."""
        self.admitted_bytes += sum(sizes)
        return None
