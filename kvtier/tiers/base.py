"""The Tier protocol, and the hold that a transfer has on a tier's blocks."""

from typing import Any, Protocol

from kvtier.errors import Faults
from kvtier.index.block_index import BlockIndex
from kvtier.index.history import MissCause
from kvtier.index.quotas import Shares
from kvtier.index.reservations import Reservations
from kvtier.index.tags import centiseconds
from kvtier.keys import Origin
from kvtier.memory.buffers import Buffers
from kvtier.settings import Settings
from kvtier.transfer.flow import Flow


class Tier(Protocol):
    """`blocks` decides what the tier holds. The tier moves the bytes of slots that the caller has pinned."""

    name: str
    durable: bool
    """True for a tier on a drive or a server, which reads and writes only buffers that can be lent to a device."""
    reservations: Reservations | None
    """None for a tier whose blocks requests do not claim."""
    batch_bytes: int
    """The most that one `read` or `write` should be given, unless it is a single block."""

    @property
    def blocks(self) -> BlockIndex: ...

    @property
    def in_service(self) -> bool:
        """While it is not, the tier counts as empty and takes nothing."""

    @property
    def losses(self) -> int:
        """Grows whenever something that was admitted may not have become durable."""

    def memory(self, slots: list[int]) -> Buffers | None:
        """Return the blocks in place, or None for a durable tier."""

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        """Fill pending slots."""

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        """Read stored slots. The buffer of a block that fails is zeroed, and the block is dropped."""

    def remove(self, slots: list[int], cause: MissCause) -> None:
        """See that no key leads to these blocks any more, stored or pending."""

    async def scrub(self) -> bool:
        """Clear the tier's free memory after a purge. Return False if some purged block's is still in use."""

    def unchecked(self, slots: list[int]) -> list[int]:
        """Return those of these stored blocks whose payloads may never have been written whole."""

    async def refresh(self) -> bool:
        """Learn what other processes have stored. Return whether there was news."""

    async def flush(self) -> bool:
        """Make what was written durable. Return whether that worked."""

    async def close(self, *, idle: bool) -> None:
        """Release everything. Unless `idle`, a stuck transfer may still use the tier's memory."""

    def stats(self) -> dict[str, Any]:
        """Whatever is particular to this tier."""


def life_cs(settings: Settings) -> int:
    """Return the life of a new block, which is what the durable tiers allow, or else the lowest. 0 is no limit."""
    lowest = (settings.ssd, settings.shared) if settings.ssd or settings.shared else (settings.host or settings.hbm,)
    return centiseconds(min((tier.ttl for tier in lowest if tier and tier.ttl), default=None))


def shares(settings: Settings) -> Shares:
    quota = settings.quota
    return Shares(quota.tenant_share, quota.tenant_shares, quota.namespace_share)


class Pin:
    """Pins on some of a tier's slots. Those that are still pending at release are given up."""

    __slots__ = ("_pending", "slots", "tier")

    def __init__(self, tier: Tier, slots: list[int], *, reserved: bool) -> None:
        """Take over freshly reserved slots, or pin stored ones."""
        self.tier, self.slots = tier, slots
        self._pending = slots if reserved else []
        if not reserved:
            tier.blocks.pin(slots)

    def __len__(self) -> int:
        return len(self.slots)

    def commit(self, faults: Faults) -> None:
        """Make the reserved blocks visible, except those that failed."""
        arrived = self._pending
        self.tier.blocks.commit([s for p, s in enumerate(arrived) if p not in faults] if faults else arrived)
        self._pending = [arrived[position] for position in faults]

    def shorten(self, count: int) -> None:
        """Let go of all but the first `count` slots. Not for after `commit`."""
        surplus = self.slots[count:]
        if surplus:
            self.slots = self.slots[:count]
            if self._pending:
                self._pending = self.slots
                self.tier.blocks.drop(surplus)
            self.tier.blocks.unpin(surplus)

    def release(self) -> None:
        if self._pending:
            self.tier.blocks.drop(self._pending)
        self.tier.blocks.unpin(self.slots)
        self.slots = self._pending = []
