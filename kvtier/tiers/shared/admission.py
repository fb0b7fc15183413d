"""Admission to the shared tier, which must never hold up the local ones."""

import asyncio
from collections.abc import Sequence

from kvtier.index.history import MissCause
from kvtier.policy.tiering import TierView
from kvtier.runtime.waiting import Signal
from kvtier.tiers.admission import Admission, PutInfo
from kvtier.tiers.shared.valkey.server import Server

_RAM_BACKLOG_SHARE, _DRIVE_BACKLOG_SHARE = 1 / 2, 1 / 8


class BacklogAdmission(Admission):
    """Bounds the blocks that wait for the server, since each is pinned in a local tier until it is sent.

    When the backlog is full, a put waits if the server is keeping up, and is refused if the server is slow.
    """

    def __init__(self, tier: TierView, name: str, put: PutInfo, server: Server, released: Signal) -> None:
        super().__init__(tier, name, put)
        self._server, self._released = server, released

    def must_wait(self, position: int, sizes: Sequence[int]) -> bool:
        if self._is_backed_up() and (self.drops_when_busy or self._server.is_slow):
            self.refusal = MissCause.BUSY
        return self.refusal is None and self._is_backed_up()

    async def wait(self, position: int, sizes: Sequence[int]) -> None:
        began_s = asyncio.get_running_loop().time()
        while self._is_backed_up() and not self._server.is_slow:
            await self._released.wait()
        self.timeout_s -= asyncio.get_running_loop().time() - began_s

    def _is_backed_up(self) -> bool:
        memory, drives = self.roles.memory, self.roles.drives
        if not memory and not drives:
            return False
        pinning, share = (memory[-1], _RAM_BACKLOG_SHARE) if memory else (drives[0], _DRIVE_BACKLOG_SHARE)
        backlog_bytes = self.tier.blocks.pending_bytes - self.admitted_bytes * self.drops_when_busy
        return backlog_bytes >= int(pinning.blocks.capacity_bytes * share)
