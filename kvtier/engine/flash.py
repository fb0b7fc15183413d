"""Whether one put's blocks go to flash, as it walks its chain."""

import asyncio
import math
from collections.abc import Sequence

from kvtier.devices.memory import padded_bytes, round_up
from kvtier.engine.call import Order
from kvtier.engine.parts import Parts
from kvtier.policy.admission import flash_admits
from kvtier.policy.history import Fate

_DROP_PATIENCE_S = 0.1


class FlashDoor:
    """Once it has turned a block away it stays shut, so what flash has of a chain is whole from the root."""

    def __init__(self, parts: Parts, order: Order, decode_from: int | None, *, more: bool) -> None:
        settings, chain = parts.settings, order.chain
        assert settings.ssd is not None
        self._parts = parts
        # The budget is on the drive, and a put that RAM can take must not fail because that hangs.
        half_s = math.inf if order.timeout_s is None else order.timeout_s / 2
        patience_s = min(half_s, _DROP_PATIENCE_S) if settings.transfer.when_busy == "drop" else half_s
        self._patience_s = patience_s if len(parts.tiers) > 1 and patience_s < math.inf else None
        self._decode_from = None if settings.ssd.admit_decode else decode_from
        least_tokens, chunk_tokens = settings.ssd.min_prefix_tokens, settings.chunk_tokens
        self._least_blocks = -(-least_tokens // chunk_tokens) if chain.linked else 0
        admitted = flash_admits(chain, more=more, chunk_tokens=chunk_tokens, min_prefix_tokens=least_tokens)
        if self._decode_from is not None and self._decode_from < self._least_blocks and not more:
            admitted = False
        self.admitted_bytes = 0
        self.refusal = None if admitted else Fate.SHORT_PREFIX

    async def ask(self, position: int, sizes: Sequence[int]) -> bool:
        """Decide on the blocks from `position` on. Return True if that meant a wait, in which the tiers changed."""
        parts, ledger = self._parts, self._parts.ledger
        if self.refusal is not None:
            return False
        if self._decode_from is not None and position >= self._decode_from:
            self.refusal = Fate.DECODE
        elif parts.settings.transfer.when_busy == "drop" and self._backlog_is_full():
            self.refusal = Fate.BUSY
        elif ledger is not None:
            # A head that is shorter than the least prefix would be wear for nothing.
            needed_bytes = round_up(sizes[0]) * max(self._least_blocks - position, 1)
            if not ledger.could_cover(needed_bytes):
                self.refusal = Fate.WRITE_BURST
            elif not ledger.covers(needed_bytes):
                try:
                    async with asyncio.timeout(self._patience_s):
                        if not await ledger.secure(needed_bytes, padded_bytes(sizes)):
                            self.refusal = Fate.WRITE_BUDGET
                except TimeoutError:
                    self.refusal = Fate.BUSY
                return True
        return False

    def _backlog_is_full(self) -> bool:
        """Blocks that wait for the drive are pinned in RAM. Other puts' may take half of it."""
        *ram, ssd = (tier.blocks for tier in self._parts.tiers)
        return bool(ram) and ssd.pending_bytes - self.admitted_bytes >= ram[-1].capacity_bytes // 2
