"""Announcing a purge to the fleet, and deleting what it covers from the server.

Purges that come at the same time share their appends to the log, and their scans of the server's keys.
"""

import asyncio
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from kvtier.index.digests import same
from kvtier.index.tags import NEVER
from kvtier.keys import Key
from kvtier.policy.purge.rules import Target, TargetIndex
from kvtier.runtime import clock
from kvtier.runtime.batching import Batcher
from kvtier.runtime.shutdown import start_task
from kvtier.tiers.shared.format import Head, KeyNames, Piece
from kvtier.tiers.shared.purge.entries import NO_STORE, PurgeEntry
from kvtier.tiers.shared.purge.filter import PurgeFilter, highest
from kvtier.tiers.shared.purge.log import ServerLog
from kvtier.tiers.shared.valkey.client import ValkeyClient
from kvtier.tiers.shared.valkey.replies import Refusal, Unavailable
from kvtier.tiers.shared.valkey.server import Server

_RULES_AT_ONCE = 512
_KEYS_AT_ONCE = 1024


class _Sweep:
    """The state of one scan of the server's keys for some targets."""

    def __init__(self, targets: Collection[Target], log: ServerLog) -> None:
        # A rule that has left the window is older than the window's first entry.
        numbers = {target: log.window.rules.number(target) or log.window.first for target in targets}
        self.rules = TargetIndex(numbers | dict.fromkeys(log.unannounced.intersection(targets), NEVER))
        self.undecided: dict[Key, tuple[Head, list[bytes]]] = {}
        """Blocks that may be on a purged branch, with their keys' names. Their ancestors may come later in the scan."""

    def may_be_on_a_branch(self, head: Head) -> bool:
        return any(
            head.epoch < number and head.depth >= branch.depth and same(head.root, branch.root)
            for branch, number in self.rules.branches.items()
        )


class ServerEraser:
    """Announces and erases purges. Each call returns why it failed, or None. What failed is kept for a retry."""

    def __init__(self, server: Server, names: KeyNames, log: ServerLog, purge_filter: PurgeFilter) -> None:
        self.failures = self.erased_keys = 0
        self._server, self._names, self._log, self._filter = server, names, log, purge_filter
        self._announcing: Counter[Target] = Counter()
        self._announcements, self._erasures = Batcher(self._announce, server.tasks), Batcher(self._erase, server.tasks)

    @property
    def has_pending(self) -> bool:
        return bool(self._log.unannounced or self._log.unerased)

    async def announce(self, targets: Collection[Target], store: tuple[bytes, int] = (NO_STORE, 0)) -> str | None:
        """Append rules to the log. `store` is the id and epoch of the SSD store that is about to record them too."""
        now_ns = clock.wall_ns()
        self._log.unannounced.update(targets)
        self._announcing.update(targets)
        try:
            problem = await asyncio.shield(
                self._announcements.submit(PurgeEntry(target, now_ns, *store) for target in targets)
            )
        finally:
            for target in targets:
                self._announcing[target] -= 1
                if not self._announcing[target]:
                    del self._announcing[target]
        if problem is None:
            self._log.unannounced.difference_update(target for target in targets if target not in self._announcing)
        return problem

    async def erase(self, targets: Collection[Target]) -> str | None:
        return await asyncio.shield(self._erasures.submit(targets))

    async def retry_pending(self) -> None:
        """Announce and erase what earlier calls could not."""
        log = self._log
        if (unannounced := log.unannounced.difference(self._announcing)) and await self.announce(unannounced) is None:
            log.unerased |= unannounced
        unerased, log.unerased = log.unerased, set()
        if unerased:
            await self.erase(unerased)

    async def _announce(self, rules: list[PurgeEntry]) -> str | None:
        try:
            for start in range(0, len(rules), _RULES_AT_ONCE):
                batch = rules[start : start + _RULES_AT_ONCE]
                if (refusal := await self._log.append(batch)) is Refusal.FULL:  # erasing makes room
                    refusal = await self._sweep([rule.target for rule in rules]) or await self._log.append(batch)
                if refusal is not None:
                    return refusal.cause
        except Unavailable as error:
            return str(error)
        return None

    async def _erase(self, targets: list[Target]) -> str | None:
        try:
            if refusal := await self._sweep(targets):
                raise Unavailable(refusal.cause)
            await self._log.trim()
        except Unavailable as error:
            self._log.unerased.update(targets)
            self.failures += 1
            return str(error)
        return None

    async def _sweep(self, targets: Collection[Target]) -> Refusal | None:
        """Delete the targets' keys. A slot may move to a scanned primary, so a cluster is scanned until it is clean."""
        pattern = self._names.pattern(targets)
        while (client := self._server.client) is not None:
            before, sweep = self.erased_keys, _Sweep(targets, self._log)
            primaries = await self._server.call("erase", ValkeyClient.primaries)
            scans = [self._scan(primary, pattern, sweep) for primary in primaries]
            for outcome in await asyncio.gather(*map(start_task, scans), return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                if outcome is not None:
                    return outcome
            if refusal := await self._delete(self._on_branches(sweep)):
                return refusal
            if not client.is_cluster or self.erased_keys == before:
                return None
        raise Unavailable("it does not answer")

    async def _scan(self, primary: Any, pattern: bytes, sweep: _Sweep) -> Refusal | None:
        cursor = 0
        while True:
            page = await self._server.call(
                "erase", partial(ValkeyClient.scan, primary=primary, cursor=cursor, pattern=pattern)
            )
            if isinstance(page, Refusal):
                return page
            cursor, names = page
            if (refusal := await self._delete(await self._purged_names(names, sweep))) or not cursor:
                return refusal

    async def _delete(self, names: list[bytes]) -> Refusal | None:
        for start in range(0, len(names), _KEYS_AT_ONCE):
            if isinstance(count := await self._server.unlink(names[start : start + _KEYS_AT_ONCE]), Refusal):
                return count
            self.erased_keys += count
        return None

    async def _purged_names(self, names: list[bytes], sweep: _Sweep) -> list[bytes]:
        """Return the names of the purged pieces among these, each after the name of its head.

        A head has its block's full digests. Pieces without a head are judged by the short digests in their names.
        """
        writes: dict[Piece, list[bytes]] = {}
        for name in names:
            if piece := Piece.named(name):
                writes.setdefault(piece, []).append(name)
        if not writes:
            return []
        await self._log.follow()  # some of these blocks may have been put after a later purge
        labels = {piece: Head.of_label(piece.label) for piece in writes}
        suspects = [
            p for p, label in labels.items() if self._is_purged(p.key, label, sweep) or sweep.may_be_on_a_branch(label)
        ]
        head_names = [piece.head_name for piece in suspects]
        raws = await self._server.call("erase", lambda client: client.get(head_names)) if suspects else []
        purged: list[bytes] = []
        for piece, raw in zip(suspects, raws, strict=True):
            if isinstance(raw, Refusal):
                raise Unavailable(raw.cause)
            has_head = raw is not None and raw.startswith(piece.label)
            own = [piece.head_name] * has_head + writes[piece]
            if not has_head or (head := Head.decode(piece.key, raw)) is None or self._is_purged(piece.key, head, sweep):
                purged += own
            elif sweep.may_be_on_a_branch(head):
                sweep.undecided.setdefault(piece.key, (head, []))[1].extend(own)
        return purged

    def _is_purged(self, key: Key, head: Head, sweep: _Sweep) -> bool:
        lineage = self._filter.lineage({})
        return bool(self._filter.purged_in_fleet({key: head})) or highest(sweep.rules, key, head, lineage) > head.epoch

    def _on_branches(self, sweep: _Sweep) -> list[bytes]:
        """Return the names of the undecided blocks that are on a purged branch, or have lost an ancestor."""
        lineage = self._filter.lineage({key: head for key, (head, _) in sweep.undecided.items()})
        return [
            name
            for key, (head, names) in sweep.undecided.items()
            if any(
                head.epoch < number
                and same(head.root, branch.root)
                and lineage.is_on(branch, key, head.parent, head.depth)
                for branch, number in sweep.rules.branches.items()
            )
            for name in names
        ]
