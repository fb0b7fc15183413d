"""Looking up blocks on the server."""

from collections.abc import Iterator, Sequence
from functools import partial

from kvtier.keys import Key
from kvtier.runtime import clock
from kvtier.tiers.shared.format import Head, Names
from kvtier.tiers.shared.lookup_cache import Found, LookupCache
from kvtier.tiers.shared.purge.filter import PurgeFilter
from kvtier.tiers.shared.purge.log import ServerLog
from kvtier.tiers.shared.valkey.client import ValkeyClient
from kvtier.tiers.shared.valkey.server import Server

KEYS_AT_ONCE = 1024


class Finder:
    """Fetches heads, and leaves out those that must not be served."""

    def __init__(
        self, server: Server, names: Names, log: ServerLog, screen: PurgeFilter, directory: LookupCache
    ) -> None:
        self.server, self.names, self.log, self.screen, self.directory = server, names, log, screen, directory

    async def find(self, keys: Sequence[Key], *, whole: bool) -> dict[Key, Found]:
        """Return the heads that are intact, and neither purged nor expired. The same request reads the purge log.

        With `whole`, all of a block's pieces must be there too, and the server counts that check as a use of each.
        """
        names, (start, question) = list(map(self.names.head, keys)), self.log.question()
        *values, news = await self.server.call("ask", lambda client: client.get(names, question))
        await self.log.hear(start, news)
        found, wall_ns, has_life = {}, clock.wall_ns(), self.directory.life_cs > 0
        for key, raw in zip(keys, values, strict=True):
            if not raw or (head := Head.decode(key, raw)) is None:
                continue
            if not (has_life or head.ttl_cs) or self.directory.is_alive(head, wall_ns):
                found[key] = raw, head
        for key in self.screen.void_here({key: head for key, (_, head) in found.items()}):
            found.pop(key, None)
        for pieces in self._pieces(found.copy()) if whole else ():
            present = await self.server.call("ask", partial(ValkeyClient.touch, groups=list(pieces.values())))
            for key, is_present in zip(pieces, present, strict=True):
                if not is_present:
                    del found[key]
        return found

    def _pieces(self, found: dict[Key, Found]) -> Iterator[dict[Key, list[bytes]]]:
        """Yield the names of the blocks' pieces, a request's worth at a time."""
        pieces: dict[Key, list[bytes]] = {}
        count = 0
        for key, (raw, head) in found.items():
            pieces[key] = self.names.pieces(key, raw, head.size_bytes)
            if (count := count + len(pieces[key])) >= KEYS_AT_ONCE:
                yield pieces
                pieces, count = {}, 0
        if pieces:
            yield pieces
