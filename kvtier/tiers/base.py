"""The `Tier` protocol: all that the engine knows of a place where blocks are kept.

A tier only moves bytes. Its `BlockIndex` decides what it holds and evicts, and `kvtier.policy.tiering` decides which
blocks it is offered. Every tier keeps these rules:

- A read returns exactly the bytes that were written, or a fault. A tier behind I/O checks each block that it reads.
- A failure of the device is a fault in the result, and never an exception.
- `read` and `write` do not return, even when they are cancelled, while a device or a thread still uses their buffers.
- All methods are called on the cache's event loop, and none may block it.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum, auto
from itertools import compress
from typing import Any, NamedTuple, Protocol

from kvtier.errors import Faults
from kvtier.index.block_index import BlockIndex
from kvtier.index.history import MissCause
from kvtier.index.reservations import Reservations
from kvtier.keys import Chain, Key, Origin
from kvtier.memory.arena import Arena
from kvtier.memory.buffers import MEMORY, Buffers, HostBuffers, leading_runs
from kvtier.memory.copier import COPY_BYTES
from kvtier.memory.relay import Places
from kvtier.memory.staging import Staging
from kvtier.policy.purge.coverage import covered_by, evict, present
from kvtier.policy.purge.lineage import Lineage, Place
from kvtier.policy.purge.rules import Target, TargetIndex
from kvtier.policy.tiering import Traits
from kvtier.runtime.link_queue import LinkQueue
from kvtier.tiers.admission import Admission, PutInfo
from kvtier.tiers.purge_log import PurgeLog
from kvtier.transfer.flow import Flow


class Links(NamedTuple):
    """The queues at which a tier's reads and writes wait, so that rates, priorities and fairness apply to them."""

    read: LinkQueue
    write: LinkQueue


class IssuedRead(NamedTuple):
    """A read that a device has been given."""

    ended: asyncio.Future[None]
    """Done when the device is done with the buffers. It must not be cancelled."""
    copy_out: Callable[[Places], bool]
    """Then this verifies each block and copies it to its place. It returns whether all were intact."""


class Purpose(Enum):
    """Which kind of call is looking up keys in a remote tier."""

    FIND = auto()
    GET = auto()
    PUT = auto()


class Tier(Protocol):
    """A place where blocks are kept. Inherit from it for the defaults, which suit a local tier of one process."""

    name: str
    """The name of its section in the settings. Results and metrics show it, and nothing compares it."""
    traits: Traits
    batch_bytes: int = COPY_BYTES
    """The most that one `read` or `write` is given, unless a single block is larger."""
    links: Links | None = None
    """A tier behind I/O must set this. Copies in memory wait at the copier's links."""
    staging: Staging | None = None
    """A tier behind I/O must set this. Its blocks pass through these buffers, and not a caller's."""
    fills_staging: bool = False
    """Whether `write` takes `StagingBuffers` that are still empty, and copies from their source as it encodes."""
    reservations: Reservations | None = None
    """For a tier that is a home of requests."""
    purge_log: PurgeLog | None = None
    """For a tier that can hold blocks which its index does not list: a remote one, or one that processes share."""
    blocks: BlockIndex

    @property
    def in_service(self) -> bool:
        """False during an outage. The tier then counts as empty, and takes nothing."""
        return True

    @property
    def link_sets(self) -> Mapping[str, Links]:
        """The queues of each of the tier's devices, by a name for the metrics. Blocks are spread evenly over those."""
        return {self.name: self.links} if self.links else {}

    @property
    def losses(self) -> int:
        """A count that grows whenever an admitted block may have been lost. A flush fails if it has grown."""
        return sum(self.blocks.counters.dropped_writes.values())

    @property
    def arena(self) -> Arena | None:
        """The host memory that a GPU's driver should pin."""
        return self.staging.arena if self.staging else None

    @abstractmethod
    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        """Store the bytes of these pending blocks. Return the position in `slots` of each that failed, with why."""

    @abstractmethod
    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        """Read these stored blocks. A block that fails has its buffer zeroed, and is removed from the tier."""

    @abstractmethod
    async def close(self, *, idle: bool) -> None:
        """Release everything. Unless the cache is `idle`, a stuck transfer may still be using the tier's memory."""

    def memory(self, slots: list[int]) -> Buffers | None:
        """Return these blocks in place, or None if the tier is behind I/O."""
        return None

    def issue_read(self, slots: list[int], room: HostBuffers, flow: Flow) -> IssuedRead | None:
        """Give the device a short read of pinned blocks this instant, or return None. `read` deals with any fault."""
        return None

    async def read_headers(self, keys: Sequence[Key], size_bytes: int) -> dict[Key, bytes]:
        """Return the first whole pages of these stored blocks. They are not verified, and the blocks need no pins.

        A block that cannot be read is left out. A local tier behind I/O must override this.
        """
        if not isinstance(found := self.memory(self.blocks.table.find_all(keys)), HostBuffers):
            return {}
        starts = (leading_runs(runs, size_bytes) for runs in found.runs)
        headers = (b"".join(MEMORY[start : start + length] for start, length in runs) for runs in starts)
        return dict(zip(keys, headers, strict=True))

    def accepts(self, source: Buffers) -> bool:
        """Whether `write` can use the caller's buffers as they are: no hung device could hold on to them."""
        return False

    def route(self, last_link: str) -> Sequence[str]:
        """Return the links that a get from this tier crosses, given the one from host RAM to its destination."""
        return *(f"{name}_read" for name in self.link_sets), last_link

    def admission(self, put: PutInfo) -> Admission:
        """For a persistent tier: return the policy that decides which of one put's blocks are written here."""
        return Admission(self, self.name, put)

    def remove(self, slots: list[int], cause: MissCause) -> None:
        """Remove these stored or pending blocks, even if they are pinned. No key may lead to them afterwards."""
        evict(self.blocks, slots, cause)

    async def prepare_purge(self, targets: Collection[Target], stamps: Mapping[Target, int]) -> None:
        """For a tier in memory that processes share: learn of a purge, just before `covered` is asked."""
        return

    def covered(self, targets: TargetIndex, lineage: Lineage) -> list[int]:
        """Return the slots that a purge should remove."""
        return covered_by(self.blocks, targets, lineage)

    def discarded(self, keys: set[Key]) -> list[Place]:
        """For a tier in which a discarded block can come back: return the places of such blocks, for a purge."""
        return []

    async def scrub(self) -> bool:
        """Erase the bytes of removed blocks. A purge waits for this. Return False to be called again later."""
        return True

    async def flush(self) -> bool:
        """Make all finished writes survive a crash. Return whether that worked."""
        return True

    def unchecked(self, slots: list[int]) -> list[int]:
        """Return those of these stored blocks that a crash may have torn. A put reads them back, to mend them."""
        return []

    async def refresh(self) -> bool:
        """Add to the index what other processes on this node have stored. Return whether there was anything."""
        return False

    def share_use(self, chain: Chain, start: int, stop: int, *, is_hit: bool) -> None:
        """Tell the other processes on this tier that some blocks have hit, in whichever tier, or were put again."""
        return

    async def look_up(self, keys: Sequence[Key], purpose: Purpose, timeout_s: float | None, *, linked: bool) -> None:
        """For a remote tier: bring the index up to date for these keys. If they are `linked`, a miss ends the rest."""
        return

    def add_namespace(self, namespace: bytes) -> None:
        """Learn that the cache now serves one more namespace, to whose blocks its time to live applies."""

    async def start(self) -> None:
        """Finish opening. The tier is in the cache's stack by now, so it is closed if this fails."""

    def tick(self) -> None:
        """Start any background work that is due. The engine calls this every second."""

    def stats(self) -> dict[str, Any]:
        """Return the figures that are particular to this tier. They are added to its entry in the cache's `stats()`."""
        return {}


class Pin:
    """Keeps some of a tier's blocks from eviction while a transfer uses them.

    Blocks that were allocated for the transfer become visible at `commit`. Any still pending at `release` are dropped.
    """

    __slots__ = ("_pending", "slots", "tier")

    def __init__(self, tier: Tier, slots: list[int], *, pending: bool = False) -> None:
        """`pending` slots have just been allocated, and so are pinned already."""
        self.tier, self.slots = tier, slots
        self._pending = slots if pending else []
        if not pending:
            tier.blocks.pin(slots)

    def __len__(self) -> int:
        return len(self.slots)

    def commit(self, faults: Faults) -> None:
        """Make the pending blocks visible, except those that failed."""
        arrived = self._pending
        self.tier.blocks.commit([s for p, s in enumerate(arrived) if p not in faults] if faults else arrived)
        self._pending = [arrived[position] for position in faults]

    def remove_pending(self) -> None:
        """Take their keys from the pending blocks, which keep their room until the pin is released."""
        self.tier.remove(list(compress(self._pending, present(self.tier.blocks, self._pending))), MissCause.DRIVE_OUT)

    def shorten(self, count: int) -> None:
        """Release all but the first `count` slots. Call it only before `commit`."""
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
