"""LMCache's L2 adapters, with O_DIRECT, driven as its controllers drive them: submit, then wait on an eventfd."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import torch
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.distributed.l2_adapters import fs_native_l2_adapter, raw_block_l2_adapter
from lmcache.v1.memory_management import MemoryFormat, MemoryObjMetadata, TensorMemoryObj

from benchmarks import checks
from benchmarks.contenders.base import Batch, Room, Store, preallocate
from benchmarks.memory import Arena, Chain
from kvtier.settings.units import KIB, MIB

HEADER_BYTES, META_BYTES = 4 * KIB, 16 * MIB


def shape_of(block_bytes: int) -> torch.Size:
    """Keys and values of one layer and 256 tokens, in bfloat16."""
    return torch.Size([2, 1, 256, block_bytes // KIB])


def memory_objects(arena: Arena, chain: Chain) -> list[TensorMemoryObj]:
    shape, dtype = shape_of(chain.block_bytes), torch.bfloat16
    layout = {"fmt": MemoryFormat.KV_2LTD, "shapes": [shape], "dtypes": [dtype]}
    return [
        TensorMemoryObj(torch.from_numpy(block), MemoryObjMetadata(shape, dtype, at, len(block), 1, **layout), None)
        for at, block in zip(chain.offsets, arena.blocks(chain), strict=True)
    ]


def raw_device(directory: Path, room: Room) -> str:
    return str(preallocate(directory / "device", room.blocks * (room.block_bytes + HEADER_BYTES) + META_BYTES))


class _Adapter(Store):
    def __init__(self, directory: Path, arena: Arena, room: Room, adapter) -> None:
        super().__init__(directory, arena, room)
        self._adapter = adapter
        self._stores: dict[int, asyncio.Future] = {}
        self._loads: dict[int, asyncio.Future] = {}
        self._events = {adapter.get_store_event_fd(): self._stored, adapter.get_load_event_fd(): self._loaded}

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        for descriptor in self._events:
            self._loop.add_reader(descriptor, self._wake, descriptor)
        return self

    def prepare(self, chain: Chain) -> Batch:
        return [ObjectKey(key, "benchmark", 0) for key in chain.keys], memory_objects(self.arena, chain)

    async def put(self, batch: Batch) -> None:
        done = self._stores[self._adapter.submit_store_task(*batch)] = self._loop.create_future()
        checks.require((await done).is_successful(), "a put failed")

    async def get(self, batch: Batch) -> None:
        done = self._loads[self._adapter.submit_load_task(*batch)] = self._loop.create_future()
        checks.require((await done).popcount() == len(batch[0]), "a get missed")

    async def remove(self, batches: Sequence[Batch]) -> None:
        for keys, _ in batches:
            self._adapter.delete(keys)

    async def close(self) -> None:
        for descriptor in self._events:
            self._loop.remove_reader(descriptor)
        self._adapter.close()

    def _wake(self, descriptor: int) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(descriptor)
        self._events[descriptor]()

    def _stored(self) -> None:
        for task, result in self._adapter.pop_completed_store_tasks().items():
            self._stores.pop(task).set_result(result)

    def _loaded(self) -> None:
        for task in list(self._loads):
            if (result := self._adapter.query_load_result(task)) is not None:
                self._loads.pop(task).set_result(result)


class RawBlock(_Adapter):
    """With io_uring and registered buffers. Its index is never checkpointed while it is timed."""

    def __init__(self, directory: Path, arena: Arena, room: Room, **options: int) -> None:
        config = raw_block_l2_adapter.RawBlockL2AdapterConfig(
            device_path=raw_device(directory, room),
            slot_bytes=room.block_bytes + HEADER_BYTES,
            meta_total_bytes=META_BYTES,
            meta_enable_periodic=False,
            io_engine="io_uring",
            **options,
        )
        memory = L1MemoryDesc(arena.address, len(arena.array), 4 * KIB, len(arena.array))
        super().__init__(directory, arena, room, raw_block_l2_adapter.RawBlockL2Adapter(config, memory))


class FsNative(_Adapter):
    def __init__(self, directory: Path, arena: Arena, room: Room, **options: int) -> None:
        config = fs_native_l2_adapter.FSNativeL2AdapterConfig(str(directory), use_odirect=True, **options)
        super().__init__(directory, arena, room, fs_native_l2_adapter._create_fs_native_l2_adapter(config))
