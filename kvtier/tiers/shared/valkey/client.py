"""The shared tier's commands, for one server or a cluster. valkey-py's errors stop here."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

from valkey import exceptions

from kvtier.errors import KVTierError
from kvtier.runtime.workers import run_alone
from kvtier.settings.url import Address, Seed
from kvtier.tiers.shared.valkey.buffers import WireBuffers
from kvtier.tiers.shared.valkey.cluster import Cluster
from kvtier.tiers.shared.valkey.connections import Endpoint, at_login, tls_context, unavailable
from kvtier.tiers.shared.valkey.replies import Command, Refusal, Unavailable
from kvtier.tiers.shared.valkey.wire import Fetch

_SCAN_COUNT = 1000
_LARGE_BYTES = 32 << 10  # libvalkey copies a smaller value sooner than Python finds it in a buffer
_OUTAGES = (exceptions.ClusterDownError, exceptions.ReadOnlyError)
_REFUSALS: dict[type[Exception], Refusal] = {
    exceptions.OutOfMemoryError: Refusal.FULL,
    exceptions.NoPermissionError: Refusal.FORBIDDEN,
}


class ValkeyClient:
    """One session with a server or a cluster. The reply to a command that failed is a `Refusal`.

    A call raises `Unavailable` if a single server fails. In a cluster, a block's command gets `Refusal.DOWN` while its
    primary is down, and only the purge log's commands raise, since no block may be used while the log cannot be read.
    No call has a timeout, because `Server` watches them all. Any command may reach the server twice, if its connection
    closes before the reply.
    """

    def __init__(self, node: Endpoint) -> None:
        self.cluster: Cluster | None = None
        self._node = node

    @classmethod
    async def connect(
        cls, address: Address, seed: Seed, timeout_s: float, on_primaries_change: Callable[[], None] = lambda: None
    ) -> Self:
        """Raises `KVTierError` for a mistake in the settings, and `Unavailable` if trying again may help."""
        tls = await run_alone(tls_context, address) if address.tls else None
        client = cls(node := Endpoint(address, seed, tls, timeout_s))
        try:
            if b"cluster" in (facts := await _hello(node)):
                if address.database:
                    raise KVTierError(
                        "shared.url names a database, and a cluster is used with the first alone. Set shared.prefix."
                    )
                client.cluster = Cluster(node, on_primaries_change)
                await client.cluster.open()
            elif b"replica" in facts:
                raise Unavailable("it is a replica, and shared.url must lead to the primary")
            elif len(address.seeds) > 1:
                raise KVTierError(
                    f"shared.url names several servers, but {seed[0]} is not part of a cluster. Name one."
                )
        except BaseException as error:
            await client.close()
            if isinstance(error, KVTierError) or not isinstance(error, Exception):
                raise
            raise at_login(error, address) from None
        return client

    @property
    def is_cluster(self) -> bool:
        return self.cluster is not None

    @property
    def nodes(self) -> list[Seed]:
        """The nodes through which a cluster can be found again. The primaries that are down come last."""
        if (cluster := self.cluster) is None:
            return []
        down = cluster.down
        return [node.where for node in sorted(cluster.members, key=lambda node: str(node) in down)]

    async def primaries(self) -> list[Endpoint]:
        """Return all primaries, even those that are down. A cluster is asked afresh, since it may have grown."""
        if self.cluster is None:
            return [self._node]
        if not await self.cluster.refresh():
            raise Unavailable("no node of its cluster answers")
        return self.cluster.primaries

    async def run(self, commands: Sequence[Command]) -> list[Any]:
        """Run commands on the purge log."""
        return _from_log(await self.run_on_blocks(commands))

    async def run_on_blocks(self, commands: Sequence[Command]) -> list[Any]:
        try:
            replies = await (self.cluster or self._node).run(commands)
        except Exception as error:
            raise unavailable(error, self._node.address) from None
        return [self._refusal(reply) if isinstance(reply, Exception) else reply for reply in replies]

    async def get(self, names: Sequence[bytes], *also: Command) -> list[Any]:
        """Return the value of each key or None, and then the replies to the commands on the purge log in `also`."""
        if self.is_cluster or not names:  # an MGET cannot span slots
            replies = await self.run_on_blocks([*(("GET", name) for name in names), *also])
            _from_log(replies[len(names) :])
            return replies
        values, *others = await self.run([("MGET", *names), *also])
        return (values if isinstance(values, list) else [values] * len(names)) + others

    async def fetch(self, names: Sequence[bytes], sizes: Sequence[int], buffers: WireBuffers) -> list[Any]:
        """Do `get` for values that should have these sizes. Large ones may come as views of `buffers`."""
        if sum(sizes) < len(sizes) * _LARGE_BYTES:
            return await self.get(names)
        if self.is_cluster:
            pairs = zip(names, sizes, strict=True)
            return await self.run_on_blocks([Fetch.of(("GET", name), [size], buffers) for name, size in pairs])
        (values,) = await self.run_on_blocks([Fetch.of(("MGET", *names), sizes, buffers)])
        return values if isinstance(values, list) else [values] * len(names)

    async def touch(self, groups: Sequence[list[bytes]]) -> list[bool]:
        """Tell for each group of keys, which share a slot, whether all are there."""
        if not self.is_cluster and len(groups) > 1:
            names = [name for group in groups for name in group]
            if await self.run_on_blocks([("TOUCH", *names)]) == [len(names)]:
                return [True] * len(groups)
        counts = await self.run_on_blocks([("TOUCH", *group) for group in groups])
        for at, group in enumerate(groups):
            if counts[at] is Refusal.OTHER:  # the group's slot is being moved, so each key is asked for alone
                counts[at] = (await self.run_on_blocks([("TOUCH", name) for name in group])).count(1)
        return [count == len(group) for count, group in zip(counts, groups, strict=True)]

    async def unlink(self, names: Sequence[bytes]) -> int | Refusal:
        """Delete keys, and return how many there were. A cluster gets one key a command, as a moving slot needs."""
        groups = [[name] for name in names] if self.is_cluster else [names]
        replies = await self.run_on_blocks([("UNLINK", *group) for group in groups])
        return next((reply for reply in replies if isinstance(reply, Refusal)), None) or sum(replies)

    async def scan(self, *, primary: Endpoint, cursor: int, pattern: bytes) -> tuple[int, list[bytes]] | Refusal:
        page = await self._call(primary, "SCAN", cursor, "MATCH", pattern, "COUNT", _SCAN_COUNT)
        return page if isinstance(page, Refusal) else (int(page[0]), page[1])

    async def info(self) -> list[dict[str, Any]]:
        """Return each primary's `INFO`, which is empty if that is not allowed or the primary is down."""
        found = []
        for primary in await self.primaries():
            text = await self._call(primary, "INFO")
            lines = [] if isinstance(text, Refusal) else text.decode().splitlines()
            fields = (line.split(":", 1) for line in lines if ":" in line)
            found.append({name: int(value) if value.isdigit() else value for name, value in fields})
        return found

    async def close(self) -> None:
        await (self.cluster or self._node).close()

    async def _call(self, node: Endpoint, *command: Any) -> Any:
        try:
            reply = await self.cluster.call(node, *command) if self.cluster else (await node.run([command]))[0]
        except Exception as error:
            raise unavailable(error, node.address) from None
        return self._refusal(reply) if isinstance(reply, Exception) else reply

    def _refusal(self, error: Exception) -> Refusal:
        if isinstance(error, _OUTAGES):
            raise unavailable(error, self._node.address) from None
        return _REFUSALS.get(type(error), Refusal.WRONG_TYPE if "WRONGTYPE" in str(error) else Refusal.OTHER)


def _from_log(replies: list[Any]) -> list[Any]:
    if Refusal.DOWN in replies:
        raise Unavailable("the primary that keeps the purge log is down, or its whole cluster is")
    return replies


async def _hello(node: Endpoint) -> list[Any]:
    """Return what the server says of itself, which has its mode and its role."""
    await node.call("PING")
    with suppress(exceptions.ResponseError):  # a proxy may not know HELLO
        return list(await node.call("HELLO", 2))
    return []
