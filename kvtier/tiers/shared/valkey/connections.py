"""The connections to one server, and the messages for when they cannot be made."""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from libvalkey import pack_command
from valkey import exceptions
from valkey.asyncio import Connection
from valkey.asyncio.cluster import ClusterParser

from kvtier.errors import KVTierError
from kvtier.runtime.shutdown import start_task
from kvtier.settings.url import Address, Seed, format_seed
from kvtier.tiers.shared.valkey import wire
from kvtier.tiers.shared.valkey.replies import Command, Refusal, Unavailable

_MIN_LINGER_S = 10.0
_KEEPALIVE_S = 30  # sooner than load balancers and NAT forget an idle connection, which they may do silently
_COPIED_BYTES = 32 << 10
_PLAIN_COMMANDS = frozenset(("MGET", "GET", "SET", "TOUCH", "UNLINK"))
_EMPTY_VALUE = b"\r\n$0\r\n"


class _WholeChunks(asyncio.StreamReader):
    """A stream reader that hands the parser each chunk as it arrived.

    The base class's buffer would copy a chunk twice, so it only gets one zero byte for each, to wake the reader.
    """

    chunks: deque[bytes]

    def feed_data(self, data: Any) -> None:
        if data:
            self.chunks.append(bytes(data))
            super().feed_data(b"\0")

    async def read(self, n: int = -1) -> bytes:
        byte = await super().read(1)  # a byte other than zero was buffered before this class took over
        return self.chunks.popleft() if byte == b"\0" and self.chunks else byte


class _Connection(Connection):
    """A connection of valkey-py with less copying, and with a TLS context that is shared."""

    def __init__(self, *, tls: ssl.SSLContext | None, **options: Any) -> None:
        """valkey-py would make a TLS context for each connection, which blocks the event loop for 30 ms."""
        super().__init__(**options)
        self._tls = tls

    @property
    def is_stale(self) -> bool:
        """Whether the server has closed it, or has sent something, since the last reply."""
        reader: Any = self._reader
        return self._writer is None or self._writer.is_closing() or reader.at_eof() or bool(reader.chunks)

    async def _connect(self) -> None:
        await super()._connect()  # type: ignore[no-untyped-call]
        reader: Any = self._reader
        reader.__class__, reader.chunks = _WholeChunks, deque()
        if self._tls is None and self._writer is not None:
            self._writer.transport.set_write_buffer_limits(0)

    async def send(self, commands: Sequence[Command]) -> None:
        chunks = self.pack_commands(commands)
        if self._tls is not None or len(chunks) == 1:
            return await self.send_packed_command(chunks)
        await self.connect()  # type: ignore[no-untyped-call]
        assert self._writer is not None
        try:
            return await wire.send(self._writer, chunks)
        except OSError as error:
            raise exceptions.ConnectionError(f"Error while writing to {self._host_error()}: {error}") from None

    async def receive_fetched(self, commands: Sequence[Any]) -> list[Any] | None:
        """Return the replies to fetches that have found all their values, or None if they have to be parsed."""
        if self._writer is None or self.is_stale or set(map(type, commands)) != {wire.Fetch}:
            return None
        transport: Any = self._writer.transport
        return await wire.Receiver(transport, commands).replies()

    def _connection_arguments(self) -> dict[str, Any]:
        return {**super()._connection_arguments(), "ssl": self._tls}

    def pack_commands(self, commands: Any) -> list[Any]:
        """Pack with libvalkey, around the large values, which stay where they are. valkey-py takes 2 µs an argument."""
        chunks: list[Any] = []
        small: list[bytes] = []
        for command in commands:
            if command[0] == "SET" and len(value := command[2]) > _COPIED_BYTES:
                before, _, after = pack_command((*command[:2], b"", *command[3:])).rpartition(_EMPTY_VALUE)
                chunks += b"".join([*small, before, b"\r\n$%d\r\n" % len(value)]), value
                small = [after]
            elif command[0] in _PLAIN_COMMANDS:
                small.append(pack_command(command))
            else:
                small += self.pack_command(*command)
        return [*chunks, b"".join(small)]


class Endpoint:
    """One server, and a pool of connections to it. Its calls raise valkey-py's errors."""

    def __init__(self, address: Address, where: Seed, tls: ssl.SSLContext | None, timeout_s: float) -> None:
        self.address, self.where, self.timeout_s, self._tls = address, where, timeout_s, tls
        self._idle: list[_Connection] = []
        self._closed = False

    def __str__(self) -> str:
        return format_seed(self.where)

    def sibling(self, where: Seed) -> "Endpoint":
        """Return another node of the same cluster."""
        return Endpoint(self.address, where, self._tls, self.timeout_s)

    async def call(self, *command: Any) -> Any:
        (reply,) = await self.run([command])
        if isinstance(reply, Exception):
            raise reply
        return reply

    async def run(self, commands: Sequence[Command]) -> list[Any]:
        """Send a pipeline. An error that the server answers with is returned as that command's reply.

        Servers and proxies close idle connections, and may do so just as one is used. So a pipeline that fails on
        an old connection is sent again on a new one, and must be harmless to run twice.
        """
        while self._idle:
            if (connection := self._idle.pop()).is_stale:
                await connection.disconnect(nowait=True)
                continue
            with suppress(exceptions.ConnectionError):
                return await self._exchange(connection, commands)
            break
        host, port = self.where
        options = _options(self.address, self.timeout_s)
        return await self._exchange(_Connection(tls=self._tls, host=host, port=port, **options), commands)

    async def drop_idle_connections(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*(start_task(connection.disconnect()) for connection in idle), return_exceptions=True)

    async def close(self) -> None:
        self._closed = True
        await self.drop_idle_connections()

    async def _exchange(self, connection: _Connection, commands: Sequence[Command]) -> list[Any]:
        replies: list[Any] = []
        try:
            await connection.send(commands)
            replies = await connection.receive_fetched(commands) or []
            while len(replies) < len(commands):
                try:
                    replies.append(await connection.read_response())
                except exceptions.ResponseError as error:
                    replies.append(error.with_traceback(None))
        finally:
            if len(replies) < len(commands) or self._closed:
                await connection.disconnect(nowait=True)
            else:
                self._idle.append(connection)
        return replies


def tls_context(address: Address) -> ssl.SSLContext | None:
    """Load the certificates afresh, so that a renewed one is used from the next outage on. This blocks."""
    if (tls := address.tls) is None:
        return None
    context, name = ssl.create_default_context(), "ssl_ca_certs"
    context.check_hostname = tls.check_hostname
    try:
        if tls.ca_certs:
            context.load_verify_locations(tls.ca_certs)
        if tls.certfile or tls.keyfile:
            name = "ssl_certfile or ssl_keyfile"
            context.load_cert_chain(tls.certfile or "", tls.keyfile, password="")
    except OSError as error:
        raise KVTierError(f"shared.url's {name} cannot be loaded: {error.strerror}. Give paths of PEM files.") from None
    return context


def at_login(error: Exception, address: Address) -> Exception:
    """Explain a failed login. The server's own text is left out, since it may quote the password."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return KVTierError(
            f"The certificate of {address} is not trusted: {cause.verify_message.rstrip('.')}. "
            "Give its authority's in shared.url, with ?ssl_ca_certs=PATH, and a host that it names."
        )
    if isinstance(error, exceptions.NoPermissionError):
        problem = f"The user of shared.url may not run PING or CLUSTER SLOTS on {address}"
        return KVTierError(f"{problem}. {Refusal.FORBIDDEN.advice}")
    if isinstance(error, exceptions.ResponseError) and ("DB index" in str(error) or "SELECT" in str(error)):
        return KVTierError(f"{address} has no database {address.database}. Leave the number out of shared.url.")
    if isinstance(error, exceptions.AuthenticationError) or (address.password and "AUTH" in str(error).upper()):
        return KVTierError(
            f"{address} refuses the user and password of shared.url. Write it as valkey://user:password@host."
        )
    return unavailable(error, address)


def unavailable(error: Exception, address: Address) -> Unavailable:
    words = str(error).rstrip(". ") or type(error).__name__
    return Unavailable(words.replace(address.password, "***") if address.password else words)


def _options(address: Address, timeout_s: float) -> dict[str, Any]:
    return {
        "parser_class": ClusterParser,
        "db": address.database,
        "username": address.username,
        "password": address.password,
        "socket_timeout": None,
        "socket_connect_timeout": timeout_s,
        "socket_keepalive": True,
        "socket_keepalive_options": {
            socket.TCP_KEEPIDLE: _KEEPALIVE_S,
            socket.TCP_KEEPINTVL: _KEEPALIVE_S // 10,
            # Without this, a connection that is closed with unsent bytes would stay for as long as the server hangs.
            socket.TCP_USER_TIMEOUT: int(max(_MIN_LINGER_S, 2 * timeout_s) * 1000),
        },
    }
