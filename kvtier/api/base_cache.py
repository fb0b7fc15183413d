"""What `KVCache` and `BlockCache` have in common: opening, closing, flushing, statistics and purges."""

from collections.abc import Coroutine
from typing import Any, Self

from kvtier.api.options import call_timeout_s
from kvtier.engine.core import Engine
from kvtier.engine.lifecycle import CallOnLoop
from kvtier.errors import KVTierError
from kvtier.keys import Chain, tenant_digest
from kvtier.policy.catalog import Fields
from kvtier.policy.purge.rules import Kind, Target
from kvtier.settings import Settings


class BaseCache:
    """A cache that owns one engine, and serves one namespace of it."""

    _namespace: bytes

    def __init__(self, settings: Settings | None, block_bytes: int | None = None) -> None:
        self._settings = checked_settings(settings)
        self._engine = Engine(self._settings.in_force(), block_bytes)

    @property
    def settings(self) -> Settings:
        return self._settings

    def open(self) -> Coroutine[Any, Any, None]:
        """Allocate the tiers' memory and open the store. `async with` does this."""
        return self._open(None)

    async def close(self) -> None:
        """Let running calls end, flush, and release everything. Bounded, and safe to repeat.

        A cache that is still open when `asyncio.run` ends is closed then, with up to 5 s to flush.
        """
        await self._engine.close()

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def flush(self) -> bool:
        """Wait until what was put and admitted survives a crash.

        Return False if some of it does not: a block that a put reported as stored was dropped or failed since the
        last flush, or the drive made no progress for `transfer.timeout`.
        """
        return await self._engine.flush()

    def stats(self) -> dict[str, Any]:
        """Return sizes and counters, ready for JSON. Any thread may call this, after `close` too."""
        return self._engine.stats()

    def _open(self, call_on_loop: CallOnLoop | None) -> Coroutine[Any, Any, None]:
        """`call_on_loop` is for a blocking cache, whose event loop has a thread of its own."""
        return self._engine.open(call_on_loop)

    async def _purge(
        self,
        tenant: str | None,
        prefix: Chain | None,
        first: int,
        everything: bool,
        timeout: float | None,
        **prefix_options: object,
    ) -> None:
        """Check a purge's options and run it.

        `first` is the position in `prefix` of the first block to remove. `prefix_options` are the caller's options
        that mean nothing without a prefix.
        """
        if not self.settings.enabled:
            raise KVTierError("enabled is false, so this cache cannot reach what is stored, and has purged nothing.")
        if not isinstance(everything, bool) or everything + (tenant is not None) + (prefix is not None) != 1:
            advice = " The tenant of a prefix is prefix_tenant=." if prefix is not None and tenant is not None else ""
            raise KVTierError(f"purge takes exactly one of tenant=, prefix= and everything=True.{advice}")
        if prefix is None and (stray := [name for name, value in prefix_options.items() if value is not None]):
            raise KVTierError(f"{stray[0]}= only goes with prefix=.")
        if prefix is not None and not prefix.keys:
            raise KVTierError(
                "prefix= must cover one whole block or more. Blocks are known only by all of their tokens."
            )
        if prefix is not None and first >= len(prefix.keys):
            raise KVTierError(
                f"start= lies beyond the last of the {len(prefix.keys)} whole blocks of prefix=, so it names none. "
                "Pass all of the conversation as prefix=."
            )
        timeout_s = None if timeout is None else call_timeout_s(self.settings, timeout)
        if prefix is not None:
            targets = await self._engine.targets_of(prefix, first)
        elif everything:
            targets = [Target(Kind.NAMESPACE, self._namespace)]
        else:
            targets = [Target(Kind.TENANT, tenant_digest(tenant))]
        await self._engine.purge(targets, timeout_s)

    def _serve(self, namespace: bytes, *names: Fields) -> None:
        """`names` are what operators see of the namespace. Of two with one model, the later counts."""
        self._namespace = namespace
        for fields in {own.get("model"): own for own in names}.values():
            self._engine.names.add(namespace, fields)
        self._engine.expiry.add_namespace(namespace)


def checked_settings(settings: Settings | None) -> Settings:
    if not isinstance(settings, Settings | None):
        raise KVTierError(f"settings must be a kvtier.Settings, not {type(settings).__name__}.")
    return settings or Settings()
