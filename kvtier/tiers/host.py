"""The host tier: one arena of exactly `host.capacity`."""

from typing import Any, Self

from kvtier.errors import KVTierError
from kvtier.memory.arena import Arena
from kvtier.policy.states import Home
from kvtier.policy.tiering import Traits
from kvtier.runtime.workers import run_alone
from kvtier.settings.units import format_size
from kvtier.tiers.context import TierContext
from kvtier.tiers.memory import MemoryTier


class HostTier(MemoryTier):
    """Blocks in pinned host RAM."""

    name = "host"
    traits = Traits(addressable=True, home=Home.HOST)

    def __init__(self, arena: Arena, ttl_s: float | None, context: TierContext) -> None:
        super().__init__(arena, ttl_s, context)
        self._arena = arena

    @property
    def arena(self) -> Arena:
        return self._arena

    @classmethod
    async def open(cls, context: TierContext) -> Self:
        settings = context.settings.host
        assert settings is not None
        asked = f"host.capacity is {format_size(settings.capacity)}"
        try:
            arena = Arena(settings.capacity)
        except OSError as error:
            raise KVTierError(f"{asked}, which cannot be mapped: {error.strerror}. Lower it.") from None
        if context.numa_node is not None:
            await run_alone(arena.bind, context.numa_node)
        await run_alone(arena.populate)
        return cls(arena, settings.ttl, context)

    def stats(self) -> dict[str, Any]:
        return {
            "pinning": self.arena.pinning,
            "pinned_bytes": self.arena.pinned_bytes,
            "numa_node": self.arena.numa_node,
        }
