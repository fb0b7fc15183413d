"""The fleet's purge log: a list on the server that every node follows.

- A node may serve its own blocks only if it can read every purge. So it keeps its position in the log, in memory and in
  its store.
- If the server has lost the entries after that position, and no node restores them, the node drops all its blocks.
- An entry's number is its *epoch*. Each head names the last entry that its writer had applied, with that entry's
  checksum. So a head is invalid once a later rule covers it, or once its log is lost.
"""

import asyncio
import hmac
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Protocol

from kvtier.errors import KVTierError
from kvtier.index.tags import NEVER
from kvtier.policy.purge.rules import EVERYTHING, LogPosition, Target
from kvtier.runtime import clock
from kvtier.runtime.shutdown import hidden_generator
from kvtier.tiers.secret import Secret
from kvtier.tiers.shared.purge import window
from kvtier.tiers.shared.purge.entries import NO_KEY_CHECK, VERSION, LogHeader, PurgeEntry, Restored, checksum_of
from kvtier.tiers.shared.purge.window import LogWindow
from kvtier.tiers.shared.valkey.replies import Command, Refusal, Unavailable
from kvtier.tiers.shared.valkey.server import Server

KEPT_ENTRIES, KEPT_S = 1 << 16, 600
"""The server keeps at least so many entries, and each for at least so long, for nodes that are behind."""

_PAGE = 1024  # entries
_PROBES = 32
_FOLLOWING_S, _RESTART_S = 2.5, 30.0
_TRIM = """if redis.call('LINDEX', KEYS[1], 0) ~= ARGV[1] then return 0 end
redis.call('LSET', KEYS[1], ARGV[2], ARGV[3]) redis.call('LTRIM', KEYS[1], ARGV[2], -1) return 1"""

log = logging.getLogger("kvtier")


class LocalState(Protocol):
    """What the log needs to know of this process's other tiers."""

    def holds_blocks(self) -> bool: ...

    def stored_position(self, salt: bytes) -> LogPosition | None:
        """Return how far the store has followed this fleet's log, if there is a store and it ever has."""


class ServerLog:
    """Reads, appends to, trims and restores the log on the server, and queues its new rules for this process."""

    def __init__(
        self, server: Server, name: bytes, secret: Secret | None, node: LocalState, on_loss: Callable[[], None]
    ) -> None:
        self.news: list[PurgeEntry] = []
        """Rules that this process has yet to apply."""
        self.past: list[PurgeEntry] = []
        """Rules that this node may have applied before. They cover only those of its blocks that are older."""
        self.unannounced: set[Target] = set()
        """The targets of this process's purges that are not in the log yet."""
        self.unerased: set[Target] = set()
        """The targets that are in the log, and whose keys have yet to be deleted from the server."""
        self.window = LogWindow(b"", 0)
        self._server, self._name, self._secret, self._node, self._on_loss = server, name, secret, node, on_loss
        self._where = f"{name.decode()} on {server.address}"
        self._header = LogHeader(VERSION, b"", b"")
        self._read_s = 0.0
        self._may_trim = True
        self._loading = asyncio.Lock()
        self._reloading: asyncio.Task[None] | None = None

    @property
    def position(self) -> LogPosition | None:
        return self.window.position if self.window.entries else None

    @property
    def identity(self) -> bytes:
        """It changes whenever the server has lost or dropped entries. It is empty until the log has been read."""
        return self._header.salt and self._header.salt + self._header.trimmed.to_bytes(8)

    def poll_command(self) -> tuple[int, Command]:
        """Return the number of the last known entry, and a command that reads the log from that entry on."""
        return (start := max(self.window.end - 1, 0)), self._range(start, _PAGE)

    async def take_reply(self, start: int, reply: Any) -> None:
        """Take in the reply to such a command. If it does not start with a known entry, the log is loaded afresh."""
        while True:
            at, was_reloading = start - self.window.first, self._reloading is not None
            known = self.window.entries[at : at + _PAGE] if at >= 0 and not was_reloading else []
            if known and isinstance(reply, list) and reply and reply[: len(known)] == known[: len(reply)]:
                self._queue(self.window.add(reply[len(known) :]))
                if len(reply) < _PAGE:
                    self._read_s = clock.now_s()
                    return
            else:
                self._reloading = self._reloading or self._server.tasks.spawn(self._reload())
                await asyncio.shield(self._reloading)
                if self._server.client is None:
                    raise Unavailable("its purge log cannot be read")
                if not was_reloading:  # a reload that began earlier may have read the end too early, so read again
                    return
            start, command = self.poll_command()
            reply = await self._run(command)

    async def follow(self) -> None:
        start, command = self.poll_command()
        await self.take_reply(start, await self._run(command))

    async def append(self, rules: Sequence[PurgeEntry]) -> Refusal | None:
        while True:
            length = await self._run(("RPUSHX", self._name, *(raw for rule in rules for raw in rule.encode())))
            if isinstance(length, Refusal):
                return length
            await self.follow()  # this makes a new log, if there was none to append to
            if length:
                return None

    async def trim(self) -> None:
        """Delete the oldest entries from the server, if it has twice as many as it should keep."""
        header, cut = self._header, self.window.end - KEPT_ENTRIES
        if not self._may_trim or cut - header.trimmed < KEPT_ENTRIES:
            return
        near = filter(None, map(PurgeEntry.decode, self._or_raise(await self._run(self._range(cut, _PROBES)))))
        if all(clock.wall_ns() - rule.wall_ns > KEPT_S * 10**9 for rule in near):
            trimmed = header._replace(version=VERSION, trimmed=cut).encode()
            arguments = self._name, header.encode(), cut - header.trimmed, trimmed
            if isinstance(refusal := await self._run(("EVAL", _TRIM, 1, *arguments)), Refusal):
                self._may_trim = False
                log.warning("The purge log %s cannot be trimmed: %s. %s", self._where, refusal.cause, refusal.advice)

    async def load(self) -> None:
        """Find this node's place in the log, and read on from there. Raises `KVTierError` if it cannot use the log."""
        async with self._loading:
            await self._load()

    async def _load(self) -> None:
        was_following, before = self._was_following(), self.window
        own_position = self.position
        while True:
            raw = await self._open()
            position = own_position or self._node.stored_position(self._header.salt)
            is_in_step = position is not None and await self._has(position)
            is_lost = position is not None and not is_in_step and not self._was_trimmed(position)
            if is_lost and before.entries:
                await self._restore(before, complete=was_following)
            first = before.end if is_in_step and before.entries else await self._window_start()
            unread = position.number + 1 if position and is_in_step else 0 if self._node.holds_blocks() else first
            start = max(min(first, unread), self._header.trimmed + bool(self._header.trimmed))
            entries = [entry async for page in self._pages(start) for entry in page]
            if await self._first_entry() == raw:  # the log was not trimmed or replaced while it was read
                break
        if not (is_in_step and before.entries):
            if before.entries:
                self._on_loss()
            self.window = LogWindow(self._header.salt, max(first, start))
        known = set(before.entries)
        self.window.add(entries[self.window.end - start :])
        rules = [
            rule._replace(position=LogPosition(self._header.salt, number, checksum_of(raw)))
            for number, raw in enumerate(entries, start)
            if number >= unread and raw not in known and (rule := PurgeEntry.decode(raw))
        ]
        self._queue(rules) if before.entries else self.past.extend(rules)
        if position is not None and not is_in_step:
            restored = filter(None, map(Restored.decode, entries))
            if not (is_lost and any(each.covers(position) for each in restored)):
                self._drop_local_blocks()
        self._read_s = clock.now_s()

    def _was_following(self) -> bool:
        """Whether this process followed the log until the server went away, and that was only a restart.

        After a hang, a pause of this process or a long outage, this process may have been cut off while others purged.
        """
        now_s, server = clock.now_s(), self._server
        if server.in_service:
            return now_s - self._read_s <= _FOLLOWING_S
        noticed_in_time = not server.has_hung and server.out_since_s - self._read_s <= _FOLLOWING_S
        return noticed_in_time and now_s - self._read_s <= _RESTART_S

    def _drop_local_blocks(self) -> None:
        if self._node.holds_blocks():
            self.past.append(PurgeEntry(EVERYTHING, NEVER))
            log.warning(
                "The purge log %s lacks entries that this node may not have heard, so it drops all its blocks. "
                "A server with `appendonly yes` keeps the log across a restart.",
                self._where,
            )

    async def _restore(self, before: LogWindow, *, complete: bool) -> None:
        """Repeat the rules that the server has lost, for the nodes that never read them."""
        entries = [entry async for page in self._pages(await self._window_start()) for entry in page]
        kept = _latest_rules(entries)
        lost = [
            rule._replace(is_repeat=True)
            for target, rule in _latest_rules(before.entries).items()
            if target not in kept or kept[target].wall_ns < rule.wall_ns
        ]
        repeats = [raw for rule in lost for raw in rule.encode()]
        if complete:
            # Restorations in the lost log are repeated too, if this process has all of that log.
            earlier = [] if before.first else filter(None, map(Restored.decode, before.entries))
            restorations = {*earlier, Restored(before.salt, before.first, before.end - 1)}
            repeats += [restoration.encode() for restoration in restorations.difference(map(Restored.decode, entries))]
        for start in range(0, len(repeats), _PAGE):
            if not self._or_raise(await self._run(("RPUSHX", self._name, *repeats[start : start + _PAGE]))):
                raise Unavailable("it does not keep the purge log")
        if before.salt == self._header.salt:  # a failover or an old snapshot, which may have brought blocks back
            self.unerased.update(rule.target for rule in lost)

    def _queue(self, rules: list[PurgeEntry]) -> None:
        for rule in rules:
            (self.past if rule.is_repeat else self.news).append(rule)

    async def _reload(self) -> None:
        try:
            await self.load()
        except (Unavailable, KVTierError) as error:
            self._server.trip(str(error).rstrip("."))
        finally:
            self._reloading = None

    async def _open(self) -> bytes:
        """Read the log's header, after making the log if there is none. Of nodes that race to, the first wins."""
        if (raw := await self._first_entry()) is None:
            salt = os.urandom(16)
            # Nodes of format 1 can read the log until it is trimmed.
            header = LogHeader(1, salt, _key_check(self._secret, salt))
            self._or_raise(await self._run(("RPUSH", self._name, header.encode())))
            if (raw := await self._first_entry()) is None:
                raise Unavailable("it does not keep the purge log")
        self._header = check_header(raw, self._secret, self._where)
        return raw

    async def _first_entry(self) -> bytes | None:
        return next(iter(self._or_raise(await self._run(("LRANGE", self._name, 0, 0)))), None)

    def _was_trimmed(self, position: LogPosition) -> bool:
        return position.salt == self._header.salt and 0 < self._header.trimmed >= position.number

    async def _has(self, position: LogPosition) -> bool:
        if position.salt != self._header.salt or self._was_trimmed(position):
            return False
        found = self._or_raise(await self._run(self._range(position.number, 1)))
        return list(map(checksum_of, found)) == [position.checksum]

    async def _window_start(self) -> int:
        """Return the number from which there are enough entries for a window, and not many more."""
        start, step = self._header.trimmed, max(window.ENTRIES // 4, 1)
        while True:
            probes = [self._range(start + window.ENTRIES + step * n, 1) for n in range(1, _PROBES + 1)]
            found = sum(bool(self._or_raise(reply)) for reply in await self._server.run("log", probes))
            start += step * found
            if found < _PROBES:
                return start + (0 < start == self._header.trimmed)

    @hidden_generator
    async def _pages(self, start: int) -> AsyncIterator[list[bytes]]:
        while True:
            yield (page := self._or_raise(await self._run(self._range(start, _PAGE))))
            if len(page) < _PAGE:
                return
            start += _PAGE

    def _range(self, start: int, count: int) -> Command:
        index = max(start - self._header.trimmed, 0)
        return "LRANGE", self._name, index, index + count - 1

    async def _run(self, command: Command) -> Any:
        return (await self._server.run("log", [command]))[0]

    def _or_raise(self, reply: Any) -> Any:
        if reply in (Refusal.FULL, Refusal.OTHER):
            raise Unavailable(f"its purge log cannot be used, because {reply.cause}. {reply.advice}".rstrip("."))
        if reply is Refusal.FORBIDDEN:
            raise KVTierError(f"{self._server.address} cannot be used: {reply.cause}. {reply.advice}")
        if reply is Refusal.WRONG_TYPE:
            raise _foreign(self._where)
        return reply


def _latest_rules(entries: Iterable[bytes]) -> dict[Target, PurgeEntry]:
    return {
        rule.target: rule for rule in sorted(filter(None, map(PurgeEntry.decode, entries)), key=attrgetter("wall_ns"))
    }


def check_header(first: bytes, secret: Secret | None, where: str) -> LogHeader:
    """Decode a log's first entry. Raise unless this process can share blocks with the fleet that keeps the log."""
    if (header := LogHeader.decode(first)) is None:
        raise _foreign(where)
    fleet = f"the fleet that keeps {where}"
    if not 1 <= header.version <= VERSION:
        problem = f"A newer kvtier, with format {header.version}, is used by {fleet}. Upgrade"
    elif hmac.compare_digest(header.key_check, _key_check(secret, header.salt)):
        return header
    elif secret is None:
        problem = f"Blocks are encrypted by {fleet}. Give its key in shared.key_file"
    elif header.key_check == NO_KEY_CHECK:
        problem = f"{secret.source} asks for encryption, but there is none in {fleet}. Leave the key out"
    else:
        problem = f"{secret.source} holds the wrong key for {fleet}. Give its own in shared.key_file"
    raise KVTierError(f"{problem}, or choose another shared.prefix. Nothing was changed.")


def _key_check(secret: Secret | None, salt: bytes) -> bytes:
    return secret.key_check(salt) if secret else NO_KEY_CHECK


def _foreign(where: str) -> KVTierError:
    return KVTierError(f"The key {where} is not kvtier's. Choose another shared.prefix.")
