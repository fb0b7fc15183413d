"""Whether one call's blocks go to flash, and whether they go to the fleet, as it walks its chain."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from kvtier.engine.calls.batch import Batch
from kvtier.engine.calls.call import CallArgs
from kvtier.engine.parts import Parts
from kvtier.index.history import MissCause
from kvtier.memory.buffers import padded_bytes, round_up
from kvtier.policy.admission import min_blocks
from kvtier.tiers.base import Tier

_BRIEF_TIMEOUT_S = 0.1
_FLASH_BACKLOG_SHARE = 8


class Door(ABC):
    """Once it has turned a block away it stays shut, so what its tier has of a chain is whole from the root."""

    def __init__(self, parts: Parts, tier: Tier, args: CallArgs, decode_from: int | None, whole_blocks: float) -> None:
        """The chain is judged by `whole_blocks`, which is how long it is or will be."""
        settings, chain = parts.settings, args.chain
        own = getattr(settings, tier.name)
        self._parts, self._tier = parts, tier
        self._drops = settings.transfer.when_busy == "drop"
        # A call that another tier can serve must not fail because this one hangs.
        self.patience_s = math.inf if args.timeout_s is None or len(parts.tiers) == 1 else args.timeout_s / 2
        if self._drops:
            self.hurry()
        self._decode_from = None if own.admit_decode else decode_from
        self._min_blocks = min_blocks(own.min_prefix_tokens, settings.chunk_tokens) if chain.linked else 0
        if self._decode_from is not None and whole_blocks < math.inf:
            whole_blocks = min(whole_blocks, self._decode_from)
        self._admitted_bytes = 0
        self.refusal = None if whole_blocks >= self._min_blocks else MissCause.SHORT_PREFIX

    def hurry(self) -> None:
        if len(self._parts.tiers) > 1:
            self.patience_s = min(self.patience_s, _BRIEF_TIMEOUT_S)

    async def ask(self, position: int, sizes: Sequence[int]) -> bool:
        """Decide on the blocks from `position` on. Return True if that meant a wait, in which the tiers changed."""
        if self.refusal is not None:
            return False
        if not self._tier.in_service:
            self.refusal = MissCause.OUT_OF_SERVICE
        elif self._decode_from is not None and position >= self._decode_from:
            self.refusal = MissCause.DECODE
        elif self._must_wait(position, sizes):
            try:
                async with asyncio.timeout(None if self.patience_s == math.inf else self.patience_s):
                    await self._wait(position, sizes)
            except TimeoutError:
                self.refusal = MissCause.BUSY
            return True
        return False

    def affordable(self, sizes: Sequence[int]) -> int:
        """Return how many of these blocks may go now."""
        return len(sizes)

    def let_in(self, batch: Batch, sizes: Sequence[int]) -> None:
        self._admitted_bytes += sum(sizes)

    @abstractmethod
    def _must_wait(self, position: int, sizes: Sequence[int]) -> bool:
        """It may refuse instead."""

    @abstractmethod
    async def _wait(self, position: int, sizes: Sequence[int]) -> None: ...


class FlashDoor(Door):
    """What it waits for is the write budget, which is on the drive."""

    def affordable(self, sizes: Sequence[int]) -> int:
        return self._parts.ledger.affordable(sizes) if self._parts.ledger else len(sizes)

    def let_in(self, batch: Batch, sizes: Sequence[int]) -> None:
        super().let_in(batch, sizes)
        if self._parts.ledger is not None:
            batch.undo.append(self._parts.ledger.set_aside(padded_bytes(sizes)))

    def _must_wait(self, position: int, sizes: Sequence[int]) -> bool:
        ledger, ram = self._parts.ledger, self._parts.lowest_ram
        # Blocks that wait for the drive are pinned in RAM. Other puts' may take half of it.
        others_bytes = self._tier.blocks.pending_bytes - self._admitted_bytes
        if self._drops and ram is not None and others_bytes >= ram.blocks.capacity_bytes // 2:
            self.refusal = MissCause.BUSY
        elif ledger is not None:
            if ledger.could_cover(needed_bytes := self._needed_bytes(position, sizes)):
                return not ledger.covers(needed_bytes)
            self.refusal = MissCause.WRITE_BURST
        return False

    async def _wait(self, position: int, sizes: Sequence[int]) -> None:
        ledger = self._parts.ledger
        assert ledger is not None
        if not await ledger.secure(self._needed_bytes(position, sizes), padded_bytes(sizes)):
            self.refusal = MissCause.IO_ERROR if ledger.failing else MissCause.WRITE_BUDGET

    def _needed_bytes(self, position: int, sizes: Sequence[int]) -> int:
        """A head that is shorter than the least prefix would be wear for nothing."""
        return round_up(sizes[0]) * max(self._min_blocks - position, 1)


class FleetDoor(Door):
    """Blocks that wait for the server are pinned in a local tier. A put waits for them only while it keeps up."""

    def _must_wait(self, position: int, sizes: Sequence[int]) -> bool:
        if self._is_backed_up() and (self._drops or self._lags()):
            self.refusal = MissCause.BUSY
        return self.refusal is None and self._is_backed_up()

    async def _wait(self, position: int, sizes: Sequence[int]) -> None:
        began_s = asyncio.get_running_loop().time()
        while self._is_backed_up() and not self._lags():
            await self._parts.released.wait()
        self.patience_s -= asyncio.get_running_loop().time() - began_s

    def _lags(self) -> bool:
        return self._parts.shared is not None and self._parts.shared.server.is_slow

    def _is_backed_up(self) -> bool:
        source = self._parts.lowest_ram or self._parts.tiers[0]
        max_bytes = source.blocks.capacity_bytes // (_FLASH_BACKLOG_SHARE if source.durable else 2)
        backlog_bytes = self._tier.blocks.pending_bytes - self._admitted_bytes * self._drops
        return source is not self._tier and backlog_bytes >= max_bytes


def doors(parts: Parts, args: CallArgs, decode_from: int | None, whole_blocks: float) -> dict[Tier, Door]:
    kinds: dict[str, type[Door]] = {"ssd": FlashDoor, "shared": FleetDoor}
    return {
        tier: kinds[tier.name](parts, tier, args, decode_from, whole_blocks) for tier in parts.tiers if tier.durable
    }
