"""NIXL's POSIX backend, with io_uring and O_DIRECT. It only transfers: it has no index and no eviction."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from nixl_cu12._api import nixl_agent, nixl_agent_config

from benchmarks import checks
from benchmarks.contenders.base import Batch, Room, Store, preallocate
from benchmarks.memory import Arena, Chain

_NAME = "benchmark"
_POLL_S = 1e-4


class Posix(Store):
    """Chains take the file's slots in the order in which they are first named, and start again at its end."""

    def __init__(self, directory: Path, arena: Arena, room: Room) -> None:
        super().__init__(directory, arena, room)
        size_bytes = room.blocks * room.block_bytes
        self._file = os.open(preallocate(directory / "file", size_bytes), os.O_RDWR | os.O_DIRECT)
        config = nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False, backends=[])
        self._agent = nixl_agent(_NAME, config)
        self._agent.create_backend("POSIX", {"use_uring": "true"})
        self._registered = [
            self._agent.register_memory([(arena.address, len(arena.array), 0, "")], "DRAM"),
            self._agent.register_memory([(0, size_bytes, self._file, "")], "FILE"),
        ]
        self._first_slots: dict[str, int] = {}
        self._taken = 0

    def prepare(self, chain: Chain) -> Batch:
        if chain.name not in self._first_slots:
            self._first_slots[chain.name] = self._taken
            self._taken += len(chain.offsets)
        slots = [(self._first_slots[chain.name] + at) % self.room.blocks for at in range(len(chain.offsets))]
        memory = [(self.arena.address + offset, chain.block_bytes, 0) for offset in chain.offsets]
        file = [(slot * self.room.block_bytes, chain.block_bytes, self._file) for slot in slots]
        return self._agent.get_xfer_descs(memory, "DRAM"), self._agent.get_xfer_descs(file, "FILE")

    async def put(self, batch: Batch) -> None:
        self._transfer("WRITE", batch)

    async def get(self, batch: Batch) -> None:
        self._transfer("READ", batch)

    async def remove(self, batches: Sequence[Batch]) -> None:
        """The next put overwrites them."""

    async def close(self) -> None:
        for memory in self._registered:
            self._agent.deregister_memory(memory)
        os.close(self._file)

    def _transfer(self, direction: str, batch: Batch) -> None:
        handle = self._agent.initialize_xfer(direction, *batch, _NAME)
        state = self._agent.transfer(handle)
        while state == "PROC":
            time.sleep(_POLL_S)
            state = self._agent.check_xfer_state(handle)
        handle.release()
        checks.require(state == "DONE", f"a transfer ended in {state}")
