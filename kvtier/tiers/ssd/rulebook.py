"""The store's purge rules: two copies in its header, and a token on the board that tells of a change."""

import asyncio
import os

from kvtier.devices import clock
from kvtier.devices.drive import Command, Drive
from kvtier.devices.memory import aligned
from kvtier.devices.waiting import outlast
from kvtier.policy.purge import Rules, Target
from kvtier.tiers.ssd.format import BOARD_ENTRY_BYTES, MOST_RULES, RULES_BYTES, RULES_LOCK, RULES_OFFSETS, Superblock
from kvtier.tiers.ssd.sharing import Board, Locks

_POLL_S, _RETRY_S = 0.002, 1.0
_ALL_VOID = Rules(epoch=1 << 32, floor=1 << 32)


class Rulebook:
    def __init__(self, drive: Drive, layout: Superblock, locks: Locks, board: Board) -> None:
        self.rules = Rules()
        self._drive, self._layout, self._locks, self._board = drive, layout, locks, board
        self._seen = b""
        self._retry_s: float | None = None  # while the latest rules are not known

    @property
    def has_changed(self) -> bool:
        retry = self._retry_s is not None and clock.now_s() > self._retry_s
        return retry or self._board.read_rules_token() != self._seen

    def in_force(self) -> Rules:
        """While there may be a rule that could not be read, no record can be trusted."""
        return self.rules if self._retry_s is None else _ALL_VOID

    async def load(self) -> bool:
        """Return False if the rules have changed, and cannot be read."""
        token, found = self._board.read_rules_token(), await self._read()
        if found is not None and found.epoch >= self.rules.epoch:
            self.rules = found
        is_news, self._seen = token != self._seen, token
        self._retry_s = clock.now_s() + _RETRY_S if found is None else None
        return found is not None or not is_news

    async def add(self, target: Target) -> bool:
        """Return whether the rule is durable, and the others have been told."""
        while not self._locks.try_lock(RULES_LOCK):
            await asyncio.sleep(_POLL_S)
        try:
            if (found := await self._read()) is None:
                return False
            buffer = aligned(RULES_BYTES)
            buffer[:] = self._layout.encode_rules(found.with_rule(target, MOST_RULES))
            # Both, so that losing one revives nothing, and in turn, so that a power cut tears only one.
            for offset in RULES_OFFSETS:
                await outlast(self._drive.write([command := Command.over(offset, buffer)], buffer))
                sync_errno = await outlast(self._drive.sync())
                if sync_errno or not command.complete:
                    return False
            return await self._board.post_rules_token(os.urandom(BOARD_ENTRY_BYTES))
        finally:
            self._locks.unlock(RULES_LOCK)

    async def _read(self) -> Rules | None:
        copies = [aligned(RULES_BYTES) for _ in RULES_OFFSETS]
        commands = [Command.over(offset, copy) for offset, copy in zip(RULES_OFFSETS, copies, strict=True)]
        await outlast(self._drive.read(commands, copies))
        read = [bytes(copy) for copy, command in zip(copies, commands, strict=True) if command.complete]
        intact = [rules for copy in read if (rules := self._layout.decode_rules(copy)) is not None]
        return max(intact, key=lambda rules: rules.epoch, default=None)
