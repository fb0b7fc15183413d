"""What the HBM and host tiers share: blocks as runs of pages in one region."""

from collections.abc import Sequence
from itertools import chain
from typing import Protocol

from kvtier.columns import Column, column, extend, pick, scatter
from kvtier.errors import Faults
from kvtier.index.history import MissCause
from kvtier.index.reservations import Reservations
from kvtier.index.tags import centiseconds
from kvtier.keys import Origin
from kvtier.memory.buffers import PAGE_BYTES, Buffers, Runs, padded_sizes, round_up, zero_padding
from kvtier.memory.pages import Pages
from kvtier.runtime.workers import run_alone
from kvtier.tiers.base import Tier
from kvtier.tiers.context import TierContext
from kvtier.transfer.flow import Flow


class Region(Protocol):
    """A fixed amount of memory, handed out in pages."""

    pages: Pages

    def buffers(self, runs: Sequence[Runs], sizes: Sequence[int]) -> Buffers: ...

    def close(self) -> None: ...


class _PageSpace:
    """Where each block lies in the region. Nearly every block is one run of pages, which costs no Python object."""

    keeps_evicted = False

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._start = column("Q")
        self._split: dict[int, Runs] = {}

    def cost(self, size_bytes: int) -> int:
        return round_up(size_bytes, self._pages.page_bytes)

    def grow(self, extra: int) -> None:
        extend(extra, self._start)

    def mark_live(self, slots: Sequence[int], sizes: Column) -> None:
        blocks = self._pages.take_all(lengths := pick(sizes, slots))
        if self._pages.page_bytes == PAGE_BYTES and padded_sizes(lengths) is not lengths:
            # The rest of a last page would keep an earlier block's bytes, where no purge of it could clear them.
            zero_padding(blocks)
        scatter(self._start, slots, [runs[0][0] for runs in blocks])
        if sum(map(len, blocks)) > len(blocks):
            self._split.update((slot, runs) for slot, runs in zip(slots, blocks, strict=True) if len(runs) > 1)

    def mark_evicted(self, slots: Sequence[int], sizes: Column) -> None:
        self._pages.give(chain.from_iterable(self.runs(slots, pick(sizes, slots))))
        for slot in slots if self._split else ():
            self._split.pop(slot, None)

    def runs(self, slots: Sequence[int], sizes: Sequence[int]) -> list[Runs]:
        whole = zip(zip(pick(self._start, slots), sizes, strict=True))
        return list(map(self._split.get, slots, whole) if self._split else whole)


class MemoryTier(Tier):
    """A tier whose blocks lie in one region of addressable memory."""

    in_service = True

    def __init__(self, region: Region, ttl_s: float | None, context: TierContext) -> None:
        self._region, self._copier = region, context.copier
        self._space = _PageSpace(region.pages)
        self.blocks = context.new_index(region.pages.capacity_bytes, self._space)
        self.blocks.tags.stay_cs = centiseconds(ttl_s)
        self.reservations = Reservations(self.blocks)
        self._removed_in_use: set[int] = set()

    def accepts(self, source: Buffers) -> bool:
        return True

    def route(self, last_link: str) -> Sequence[str]:
        return (last_link,)

    def runs(self, slots: list[int]) -> list[Runs]:
        return self._space.runs(slots, self.blocks.sizes(slots))

    def memory(self, slots: list[int]) -> Buffers:
        sizes = self.blocks.sizes(slots)
        return self._region.buffers(self._space.runs(slots, sizes), sizes)

    async def write(self, slots: list[int], source: Buffers, origin: Origin, flow: Flow) -> Faults:
        await self._copier.copy(source, self.memory(slots), flow)
        return {}

    async def read(self, slots: list[int], dest: Buffers, flow: Flow) -> Faults:
        await self._copier.copy(self.memory(slots), dest, flow)
        return {}

    def remove(self, slots: list[int], cause: MissCause) -> None:
        # A pinned block stays in memory but loses its tags, so no later purge could tell whether it covers the block.
        self._removed_in_use.update(filter(self.blocks.pinned, slots))
        super().remove(slots, cause)

    async def scrub(self) -> bool:
        """Zero the free pages. A removed block that a transfer or a request still pins has to wait."""
        blocks = self.blocks
        left = [slot for slot in self._removed_in_use if blocks.state[slot] and not blocks.tags.scope[slot]]
        self._removed_in_use = set(filter(blocks.pinned, left))
        blocks.drop([slot for slot in left if not blocks.pinned(slot)])
        await self._region.pages.scrub()
        return not self._removed_in_use

    async def close(self, *, idle: bool) -> None:
        if idle:
            await run_alone(self._region.close)
