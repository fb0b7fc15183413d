"""A fleet's catalog of names: a list on the server, to which each node appends the names that it lacks."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from kvtier.index.tags import NAMESPACE
from kvtier.policy.catalog import Catalog
from kvtier.runtime import clock
from kvtier.runtime.workers import run_alone
from kvtier.tiers.catalog import RECHECK_S, ServedNames, decode_catalog, encode_catalog
from kvtier.tiers.shared.format import Head, KeyNames
from kvtier.tiers.shared.purge.log import ServerLog
from kvtier.tiers.shared.valkey.client import ValkeyClient
from kvtier.tiers.shared.valkey.replies import Command, Refusal, Unavailable
from kvtier.tiers.shared.valkey.server import Server

MAX_ENTRIES = 4096


class ServerCatalog:
    """Records a cache's names on the server. What cannot be recorded costs only names, and is tried again."""

    def __init__(self, server: Server, log: ServerLog, keys: KeyNames, key: bytes | None, names: ServedNames) -> None:
        self._server, self._keys, self._key, self._names = server, keys, key, names
        self._log, self._version = log, 0
        self._decoded: dict[bytes, Catalog | None] = {}
        self._checked: tuple[object, float] = None, 0.0  # the `_session`, and the time
        self._recording: asyncio.Task[None] | None = None

    def record(self) -> asyncio.Task[None] | None:
        """Start to record the names that are new, or that the server may have lost. Return the task, if one runs."""
        session, checked_s = self._checked
        may_be_lost = session != self._session or clock.now_s() - checked_s > RECHECK_S
        is_due = self._version != self._names.version or (may_be_lost and self._version)
        if self._recording is None or self._recording.done():
            self._recording = self._server.tasks.spawn(self._record()) if is_due and self._server.in_service else None
        return self._recording

    async def read(self) -> tuple[Catalog, bool]:
        """Return the fleet's names, and whether those are all that it has recorded. Raises `Unavailable`."""
        entries = await self._run(("LRANGE", self._keys.catalog, 0, -1))
        catalog = await run_alone(self._decode, entries) if entries else Catalog()
        return catalog, len(entries) < MAX_ENTRIES

    async def count_blocks(self) -> Counter[bytes]:
        """Return how many blocks the server has with each namespace tag. It reads every head. Raises `Unavailable`."""
        counts = Counter[bytes]()
        for primary in await self._server.call("erase", ValkeyClient.primaries):
            cursor = None
            while cursor != 0:
                scan = partial(ValkeyClient.scan, primary=primary, cursor=cursor or 0, pattern=self._keys.heads_pattern)
                cursor, names = _accepted(await self._server.call("erase", scan))
                raws = await self._server.call("erase", partial(ValkeyClient.get, names=names)) if names else []
                heads = map(Head.decode, map(self._keys.key_of_head, names), map(_accepted, raws))
                counts.update(head.scope[NAMESPACE] for head in heads if head)
        return counts

    @property
    def _session(self) -> object:
        """It changes after an outage, and when the server has lost its data, as a new purge log shows."""
        return self._server.client, self._log.position and self._log.position.salt

    async def _record(self) -> None:
        with suppress(Unavailable):
            while True:
                self._version, self._checked = self._names.version, (self._session, clock.now_s())
                own, key = self._names.catalog(), self._keys.catalog
                new = own.beyond((await self.read())[0])
                if new and await self._run(("RPUSH", key, encode_catalog(new, self._key))) > MAX_ENTRIES:
                    await self._run(("LTRIM", key, -MAX_ENTRIES, -1))
                if self._version == self._names.version:
                    return

    def _decode(self, entries: list[bytes]) -> Catalog:
        known = self._decoded
        self._decoded = known = {raw: known.get(raw) or decode_catalog(raw, self._key) for raw in entries}
        parts = list(filter(None, known.values()))
        whole = Catalog(
            tuple(entry for part in parts for entry in part.entries),
            {name: recorded_s for part in parts for name, recorded_s in part.adapters.items()},
            frozenset().union(*(part.with_adapters for part in parts)),
        )
        return Catalog().merged(whole)

    async def _run(self, command: Command) -> Any:
        return _accepted((await self._server.call("erase", partial(ValkeyClient.run_on_blocks, commands=[command])))[0])


def _accepted(reply: Any) -> Any:
    if isinstance(reply, Refusal):
        raise Unavailable(reply.cause)
    return reply
