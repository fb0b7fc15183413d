"""Looking up blocks on the server."""

from collections.abc import Iterator, Sequence
from functools import partial

from kvtier.keys import Key
from kvtier.runtime import clock
from kvtier.tiers.shared.format import Head, KeyNames
from kvtier.tiers.shared.lookup_cache import LookupCache, StoredHead
from kvtier.tiers.shared.purge.filter import PurgeFilter
from kvtier.tiers.shared.purge.log import ServerLog
from kvtier.tiers.shared.valkey.client import ValkeyClient
from kvtier.tiers.shared.valkey.server import Server

KEYS_AT_ONCE = 1024


class HeadFinder:
    """Fetches heads, and leaves out those that must not be served."""

    def __init__(
        self, server: Server, names: KeyNames, log: ServerLog, purge_filter: PurgeFilter, cache: LookupCache
    ) -> None:
        self._server, self._names, self._log, self._filter, self._cache = server, names, log, purge_filter, cache

    async def find(self, keys: Sequence[Key], *, whole: bool) -> dict[Key, StoredHead]:
        """Return the heads that are intact, and neither purged nor expired. The same request reads the purge log.

        With `whole`, all of a block's pieces must be there too, and the server counts that check as a use of each.
        """
        names, (start, poll) = list(map(self._names.head, keys)), self._log.poll_command()
        *values, news = await self._server.call("lookup", lambda client: client.get(names, poll))
        await self._log.take_reply(start, news)
        found, wall_ns, has_life = {}, clock.wall_ns(), self._cache.life_cs > 0
        for key, raw in zip(keys, values, strict=True):
            if not raw or (head := Head.decode(key, raw)) is None:
                continue
            if not (has_life or head.ttl_cs) or self._cache.is_alive(head, wall_ns):
                found[key] = raw, head
        for key in self._filter.purged_anywhere({key: head for key, (_, head) in found.items()}):
            found.pop(key, None)
        for pieces in self._pieces(found.copy()) if whole else ():
            present = await self._server.call("lookup", partial(ValkeyClient.touch, groups=list(pieces.values())))
            for key, is_present in zip(pieces, present, strict=True):
                if not is_present:
                    del found[key]
        return found

    def _pieces(self, found: dict[Key, StoredHead]) -> Iterator[dict[Key, list[bytes]]]:
        """Yield the names of the blocks' pieces, a request's worth at a time."""
        pieces: dict[Key, list[bytes]] = {}
        count = 0
        for key, (raw, head) in found.items():
            pieces[key] = self._names.pieces(key, raw, head.stored_bytes)
            if (count := count + len(pieces[key])) >= KEYS_AT_ONCE:
                yield pieces
                pieces, count = {}, 0
        if pieces:
            yield pieces
