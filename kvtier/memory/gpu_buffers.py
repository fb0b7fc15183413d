"""Blocks that lie in a caller's GPU memory, by address."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import ClassVar

import numpy as np

from kvtier.memory.buffers import Buffers, Runs, merge
from kvtier.memory.copier import GPU_COPY_BYTES
from kvtier.memory.gpu import GpuFence
from kvtier.memory.hbm_pool import by_address
from kvtier.memory.row_table import LONG_RUN_BYTES, MIN_ROW_BYTES, RowTable, Step, through_scratch

_MIN_GATHERED_PIECES = 16  # a copy for each of fewer pieces costs less than a table and a kernel


@dataclass(frozen=True, slots=True)
class GpuBuffers:
    """A batch of blocks as `Buffers`. Many short pieces of one length move by a kernel, and others by a copy each."""

    all_runs: Sequence[Runs]
    """Those of the whole call, of which this batch begins at `first`."""
    sizes: Sequence[int]
    fence: GpuFence
    keep: object
    first: int = 0
    tables: list[RowTable | None] = field(default_factory=list)
    """The call's table, once it has been built. Every `cut` shares this list."""

    rank: ClassVar[int] = 2
    on_gpu: ClassVar[bool] = True

    def cut(self, start: int, stop: int) -> "GpuBuffers":
        return replace(self, sizes=self.sizes[start:stop], first=self.first + start)

    def lend(self) -> None:
        """A drive cannot reach device memory."""

    async def ready(self) -> None:
        await self.fence.passed()

    def copy_to(self, other: Buffers) -> None:
        self._exchange(other, gather=True)

    def copy_from(self, other: Buffers) -> None:
        self._exchange(other, gather=False)

    def _exchange(self, other: Buffers, *, gather: bool) -> None:
        gpu = self.fence.gpu
        with gpu.copying():
            with gpu.planning:
                if not self.tables:
                    self.tables.append(self._table())
            if (table := self.tables[0]) is not None:

                def arrange(step: Step) -> None:
                    table.move(step, self.first, range(1), 0, gather=gather)

                through_scratch(gpu, other, range(1), table.max_blocks, arrange, gather=gather)
                return
            mine = list(chain.from_iterable(self.all_runs[self.first : self.first + len(self.sizes)]))
            with gpu.lane(not gather) as lane:
                gpu.queue_copies(lane, mine, merge(by_address(other).runs), inward=not gather, on_gpu=other.on_gpu)

    def _table(self) -> RowTable | None:
        blocks = self.all_runs
        if len(blocks) * len(blocks[0]) < _MIN_GATHERED_PIECES or len(set(map(len, blocks))) > 1:
            return None
        addresses, lengths = np.moveaxis(np.array(blocks, np.int64), 2, 0)
        start, length, pieces = int(addresses.min()), int(lengths[0, 0]), len(blocks[0])
        if (lengths != length).any() or length >= LONG_RUN_BYTES or pieces * length > GPU_COPY_BYTES:
            return None
        row_bytes = math.gcd(length, int(np.gcd.reduce((addresses - start).ravel())))
        if row_bytes < MIN_ROW_BYTES or not RowTable.room(length // row_bytes, pieces):
            return None
        gpu = self.fence.gpu
        memory = gpu.bytes_at(start, int(addresses.max()) + length - start).view(-1, row_bytes)
        return RowTable(gpu, memory, np.arange(length // row_bytes)[None], (addresses - start) // row_bytes)
