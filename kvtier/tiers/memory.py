"""What the HBM and host tiers share: blocks as runs of pages in one region."""

from array import array
from collections.abc import Sequence
from typing import Protocol

from kvtier.devices.copier import COPY_BYTES, Copier
from kvtier.devices.memory import Buffers, Runs, round_up
from kvtier.devices.pages import Pages
from kvtier.devices.workers import run_alone
from kvtier.errors import Faults
from kvtier.eviction import POLICIES
from kvtier.eviction.base import FIRST_SLOT
from kvtier.keys import Origin
from kvtier.policy.claims import Claims
from kvtier.policy.history import Fate
from kvtier.policy.purge import disown
from kvtier.policy.residency import Residency
from kvtier.transfer.flow import Flow


class Region(Protocol):
    pages: Pages

    def buffers(self, runs: Sequence[Runs], sizes: Sequence[int]) -> Buffers: ...

    def close(self) -> None: ...


class _PageSpace:
    """Each wanted slot's runs. Nearly every block is one run, which costs no Python object."""

    lingers = False

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._start = array("Q", [0] * FIRST_SLOT)
        self._split: dict[int, Runs] = {}

    def cost(self, size_bytes: int) -> int:
        return round_up(size_bytes, self._pages.page_bytes)

    def grow(self, extra: int) -> None:
        self._start.frombytes(bytes(extra * self._start.itemsize))

    def want(self, slots: Sequence[int], sizes: Sequence[int]) -> None:
        for slot in slots:
            runs = self._pages.take(sizes[slot])
            self._start[slot] = runs[0][0]
            if len(runs) > 1:
                self._split[slot] = runs

    def unwant(self, slots: Sequence[int], sizes: Sequence[int]) -> None:
        for slot in slots:
            self._pages.give(self._split.pop(slot, ()) or ((self._start[slot], sizes[slot]),))

    def runs(self, slots: Sequence[int], sizes: Sequence[int]) -> list[Runs]:
        split, start = self._split, self._start
        return [split.get(slot) or ((start[slot], sizes[slot]),) for slot in slots]


class MemoryTier:
    durable = False
    batch_bytes = COPY_BYTES

    def __init__(self, region: Region, eviction: str, copier: Copier) -> None:
        self._region, self._copier = region, copier
        self._space = _PageSpace(region.pages)
        capacity_bytes = region.pages.capacity_bytes
        self.blocks = Residency(capacity_bytes, POLICIES[eviction](capacity_bytes), self._space)
        self.claims: Claims | None = Claims(self.blocks)

    def runs(self, slots: list[int]) -> list[Runs]:
        return self._space.runs(slots, self.blocks.size)

    def memory(self, slots: list[int]) -> Buffers:
        sizes = self.blocks.size
        return self._region.buffers(self.runs(slots), [sizes[slot] for slot in slots])

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        await self._copier.copy(source, self.memory(slots), flow)
        return {}

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        await self._copier.copy(self.memory(slots), dest, flow)
        return {}

    def purge(self, slots: list[int]) -> None:
        blocks = self.blocks
        in_use = [slot for slot in slots if blocks.pinned(slot)]
        blocks.drop([slot for slot in slots if not blocks.pinned(slot)], Fate.PURGED)
        disown(blocks, in_use)

    async def refresh(self) -> bool:
        return False

    async def flush(self) -> bool:
        return True

    async def close(self, *, idle: bool) -> None:
        if idle:
            await run_alone(self._region.close)
