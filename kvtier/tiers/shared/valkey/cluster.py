"""Sends each command to the primary that has its key's slot, and leaves out the primaries that are down.

valkey-py's own cluster client fails a whole pipeline with one primary, and drops every connection when it does.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from valkey import exceptions
from valkey.crc import VALKEY_CLUSTER_HASH_SLOTS, key_slot

from kvtier.errors import KVTierError
from kvtier.runtime.shutdown import start_task
from kvtier.runtime.waiting import Tasks
from kvtier.settings.url import Seed
from kvtier.tiers.shared.valkey.connections import Endpoint, at_login, unavailable
from kvtier.tiers.shared.valkey.replies import Command, Refusal, Unavailable, probe_delays_s

_MAX_REDIRECTS = _MAX_NODES_ASKED = 3
_LOGIN_TIMEOUT_S = 1.0
_UNKNOWN_HOST = "?"  # a node that is told to announce host names, and has none
_SLOTS: Command = ("CLUSTER", "SLOTS")


class Cluster:
    """The nodes of a cluster and their slots. A command gets `Refusal.DOWN` at once while its primary is down."""

    def __init__(self, seed: Endpoint, on_change: Callable[[], None]) -> None:
        """`on_change` is called whenever `down` may have changed."""
        self.primaries: list[Endpoint] = []
        self.members: list[Endpoint] = []
        """The primaries and their replicas."""
        self._seed, self._nodes, self._on_change = seed, {seed.where: seed}, on_change
        self._owners: list[Endpoint | None] = [None] * VALKEY_CLUSTER_HASH_SLOTS
        self._failures: dict[Endpoint, str] = {}
        self._waiting: dict[asyncio.Timeout, tuple[Endpoint, float]] = {}  # with the tick at which each began
        self._ticks = 0.0
        self._tasks = Tasks()
        self._following: asyncio.Task[None] | None = None

    @property
    def down(self) -> dict[str, str]:
        """The primaries that are down, and why."""
        return {str(node): why for node, why in self._failures.items() if node in self.primaries}

    async def open(self) -> None:
        """Raises `KVTierError` if a primary refuses the login or has a bad certificate."""
        self._set_slots(await self._seed.call(*_SLOTS), self._seed)
        with suppress(TimeoutError):  # a primary that hangs is found out by its first request
            async with asyncio.timeout(_LOGIN_TIMEOUT_S):
                pings = await asyncio.gather(*(node.call("PING") for node in self.primaries), return_exceptions=True)
                for reply in pings:
                    error = at_login(reply, self._seed.address) if isinstance(reply, Exception) else None
                    if isinstance(error, KVTierError):
                        raise error

    async def close(self) -> None:
        await self._tasks.stop(_LOGIN_TIMEOUT_S)
        await asyncio.gather(*(start_task(node.close()) for node in self._nodes.values()))

    def tick(self, ticks: float, max_ticks: float) -> None:
        """Let time pass. A node that has left a request unanswered for more than `max_ticks` is down."""
        self._ticks += ticks
        for node, began in self._waiting.values():
            if self._ticks - began > max_ticks:
                self._mark_down(node, "it does not answer", ("PING",))

    async def run(self, commands: Sequence[Command]) -> list[Any]:
        """Send one pipeline to each primary, all at once, and follow MOVED and ASK."""
        replies: list[Any] = [Refusal.DOWN] * len(commands)
        slots = [key_slot(_key_of(command)) for command in commands]
        left: Sequence[int] = range(len(commands))
        asked_at: dict[int, Endpoint] = {}
        for _ in range(1 + _MAX_REDIRECTS):
            batches: dict[tuple[Endpoint, bool], list[int]] = defaultdict(list)
            for at in left:
                if node := asked_at.get(at) or self._owners[slots[at]]:
                    batches[node, at in asked_at].append(at)
            sent = [self._send(node, [commands[at] for at in ats], asking) for (node, asking), ats in batches.items()]
            left, asked_at, up_to_date = [], {}, None
            answered = await asyncio.gather(*map(start_task, sent))
            for ((node, _), ats), answers in zip(batches.items(), answered, strict=True):
                for at, reply in zip(ats, answers, strict=True):
                    replies[at] = reply
                    if not isinstance(reply, Exception):
                        continue
                    if isinstance(reply, Unavailable):  # a replica may have taken over
                        replies[at] = Refusal.DOWN
                        left.append(at)
                    elif isinstance(reply, exceptions.MovedError | exceptions.ClusterDownError):
                        replies[at], up_to_date = Refusal.DOWN, node
                        left.append(at)
                    elif isinstance(reply, exceptions.AskError) and (target := self._ask_target(reply, node)):
                        asked_at[at] = target
            if left:
                await self.refresh(up_to_date)
            if not (left := [*left, *asked_at]):
                break
        return replies

    async def call(self, node: Endpoint, *command: Any) -> Any:
        """Run a command that has no key on one node."""
        (reply,) = await self._send(node, [command], False)
        return Refusal.DOWN if isinstance(reply, Unavailable) else reply

    async def refresh(self, informed: Endpoint | None = None) -> bool:
        """Ask which primary has which slots, and return whether any node answered.

        The node that is `informed` is asked if there is one, and else a few nodes at once, since any may hang.
        """
        nodes = [node for node in self.members or [self._seed] if node not in self._failures]
        random.shuffle(nodes)  # so that a node which is cut off, and knows nothing new, is not asked every time
        nodes.sort(key=lambda node: node not in self.primaries)
        asked = [informed] if informed else nodes[:_MAX_NODES_ASKED]
        calls = {self._tasks.spawn(self.call(node, *_SLOTS)): node for node in asked}
        pending = set(calls)
        try:
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for call in done:
                    if not call.cancelled() and isinstance(ranges := call.result(), list):
                        self._set_slots(ranges, calls[call])
                        return True
        finally:
            for call in pending:
                call.cancel()
        return False

    async def _send(self, node: Endpoint, commands: list[Command], asking: bool) -> list[Any]:
        """Send a pipeline to one node. Each reply is `Unavailable` if that fails now, and DOWN if the node hangs."""
        if node in self._failures:
            return [Refusal.DOWN] * len(commands)
        pipeline = [each for command in commands for each in (("ASKING",), command)] if asking else commands
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._waiting[limit] = node, self._ticks
                replies = await node.run(pipeline)
        except Exception as error:
            if limit.expired():
                return [Refusal.DOWN] * len(commands)
            failure = unavailable(error, node.address)
            probe: Command = ("PING",)
        else:
            replies = replies[1::2] if asking else replies
            if not _is_cut_off(replies[-1]):
                return replies
            # A node that is cut off answers PING.
            failure, probe = unavailable(replies[-1], node.address), ("TOUCH", _key_of(commands[-1]))
        finally:
            del self._waiting[limit]
        self._mark_down(node, str(failure), probe)
        return [failure] * len(commands)

    def _set_slots(self, ranges: list[Any], asked: Endpoint) -> None:
        owners: list[Endpoint | None] = [None] * VALKEY_CLUSTER_HASH_SLOTS
        primaries, replicas = [], []
        for first, last, *entries in ranges:
            primary, *others = (self._listed_node(entry, asked) for entry in entries)
            owners[first : last + 1] = [primary] * (last + 1 - first)
            primaries.append(primary)
            replicas += others
        self._owners, self.primaries = owners, list(dict.fromkeys(primaries))
        self.members = list(dict.fromkeys([*primaries, *replicas]))
        self._follow_slots()
        self._on_change()

    def _listed_node(self, entry: list[Any], asked: Endpoint) -> Endpoint:
        """Return the node of a CLUSTER SLOTS entry. No host means the one asked; the last field has other names."""
        host, port = (entry[0] or b"").decode(), entry[1]
        if host == _UNKNOWN_HOST:
            host = dict(zip(entry[3][::2], entry[3][1::2], strict=True)).get(b"ip", b"").decode()
        return self._node((host or asked.where[0], port))

    def _ask_target(self, reply: exceptions.AskError, asked: Endpoint) -> Endpoint | None:
        if reply.host != _UNKNOWN_HOST:
            return self._node((reply.host or asked.where[0], reply.port))
        matches = [node for node in self.primaries if node.where[1] == reply.port and node is not asked]
        return matches[0] if len(matches) == 1 else None

    def _node(self, where: Seed) -> Endpoint:
        if where not in self._nodes:
            self._nodes[where] = self._seed.sibling(where)
        return self._nodes[where]

    def _mark_down(self, node: Endpoint, why: str, probe: Command) -> None:
        if node in self._failures:
            return
        self._failures[node] = why
        for limit, (other, _) in self._waiting.items():
            if other is node and not limit.expired():
                limit.reschedule(0)
        self._tasks.spawn(self._probe(node, probe))
        self._follow_slots()
        self._on_change()

    async def _probe(self, node: Endpoint, probe: Command) -> None:
        """Probe a node that is down until it answers, or is no longer a primary."""
        await node.drop_idle_connections()
        for delay_s in probe_delays_s():
            await asyncio.sleep(delay_s)
            with suppress(Exception):
                async with asyncio.timeout(node.timeout_s):
                    if not _is_cut_off((await node.run([probe]))[0]):
                        break
            if node not in self.primaries:
                break
        del self._failures[node]
        self._on_change()

    def _follow_slots(self) -> None:
        """Poll the slot map while some slots have no working primary, since nobody answers MOVED for those."""

        async def follow() -> None:
            for delay_s in probe_delays_s():
                await asyncio.sleep(delay_s)
                if self._is_whole():
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._seed.timeout_s):
                        await self.refresh()

        if (self._following is None or self._following.done()) and not self._is_whole():
            self._following = self._tasks.spawn(follow())

    def _is_whole(self) -> bool:
        return not self.down and all(self._owners)


def _is_cut_off(reply: Any) -> bool:
    """Whether the node serves none of its slots. Other CLUSTERDOWN errors are about one slot, or about writes."""
    return isinstance(reply, exceptions.ClusterDownError) and str(reply) == "The cluster is down"


def _key_of(command: Command) -> Any:
    """Return the key that decides a command's slot. EVAL has its script and a count before it."""
    return command[3 if command[0] == "EVAL" else 1]
