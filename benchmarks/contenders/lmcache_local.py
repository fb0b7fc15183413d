"""LMCache in the engine's own process: its host tier, its token hashing, and the raw block plug-in."""

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from lmcache.inprocess.v1.config import LMCacheEngineConfig
from lmcache.inprocess.v1.metadata import LMCacheMetadata
from lmcache.inprocess.v1.storage_backend.local_cpu_backend import LocalCPUBackend
from lmcache.inprocess.v1.storage_backend.plugins.rust_raw_block_backend import RustRawBlockBackend
from lmcache.inprocess.v1.token_database import ChunkedTokenDatabase
from lmcache.utils import CacheEngineKey
from lmcache.v1 import memory_management

from benchmarks import checks
from benchmarks.contenders.base import Batch, Room, Store
from benchmarks.contenders.lmcache_l2 import META_BYTES, memory_objects, raw_device, shape_of
from benchmarks.memory import Arena, Chain
from kvtier.settings.units import GIB, KIB

_TIMEOUT_S = 60


def engine_keys(keys: Sequence[bytes]) -> list[CacheEngineKey]:
    return [CacheEngineKey("benchmark", 1, 0, int.from_bytes(key[:7]), torch.bfloat16) for key in keys]


class HostTier:
    """`LocalCPUBackend` on the given memory. It only hands out buffers: the engine copies into them."""

    def __init__(self, memory: np.ndarray, block_bytes: int, **options) -> None:
        self.config = LMCacheEngineConfig.from_defaults(
            chunk_size=256, local_cpu=True, max_local_cpu_size=len(memory) / GIB, **options
        )
        self.metadata = LMCacheMetadata("benchmark", 1, 1, 0, 0, torch.bfloat16, (1, 2, 256, 1, block_bytes // KIB))
        with patch.object(memory_management, "_allocate_cpu_memory", lambda *_, **__: torch.from_numpy(memory)):
            self.backend = LocalCPUBackend(self.config, self.metadata, "cpu")
        self._shape = shape_of(block_bytes)
        self._tokens = ChunkedTokenDatabase(self.config, self.metadata)

    def put(self, keys: Sequence[CacheEngineKey]) -> None:
        """As its engine stores a prompt. `batched_allocate` is for layers, and cannot evict whole chunks."""
        objects = [self.backend.allocate(self._shape, torch.bfloat16) for _ in keys]
        self.backend.batched_submit_put_task(keys, objects)
        for held in objects:
            held.ref_count_down()

    def keys_of(self, tokens: list[int]) -> list[CacheEngineKey]:
        return [key for _, _, key in self._tokens.process_tokens(tokens)]

    def held(self, keys: Sequence[CacheEngineKey]) -> int:
        return self.backend.batched_contains(keys)

    def close(self) -> None:
        self.backend.clear()


class RawBlockPlugin(Store):
    """A get takes its buffers from the host tier, so its blocks land side by side even where others' are scattered."""

    def __init__(self, directory: Path, arena: Arena, room: Room) -> None:
        super().__init__(directory, arena, room)
        options = {
            "device_path": raw_device(directory, room),
            "use_odirect": True,
            "io_engine": "io_uring",
            "meta_total_bytes": META_BYTES,
            "meta_enable_periodic": False,
        }
        extra = {f"rust_raw_block.{name}": value for name, value in options.items()}
        sources = arena.slots(room.block_bytes)
        pages = arena.array[sources[0] :][: 2 * len(sources) * room.block_bytes]
        host = HostTier(pages, room.block_bytes, extra_config=extra)
        # The tier spans the arena, so that all of it is registered with io_uring. This keeps gets off the source.
        self._sources = [host.backend.allocate(shape_of(room.block_bytes), torch.bfloat16) for _ in sources]
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._backend = RustRawBlockBackend(host.config, host.metadata, host.backend, self._loop, "cpu")
        self._got: deque[list] = deque()
        self._unwiped: list[Chain] = []
        arena.dest[:] = 0

    def prepare(self, chain: Chain) -> Batch:
        return engine_keys(chain.keys), memory_objects(self.arena, chain)

    async def put(self, batch: Batch) -> None:
        done, stored = threading.Event(), count(1)

        def one_more(key: CacheEngineKey) -> None:
            if next(stored) == len(batch[0]):
                done.set()

        self._backend.batched_submit_put_task(*batch, on_complete_callback=one_more)
        checks.require(done.wait(_TIMEOUT_S), "a put failed")

    async def get(self, batch: Batch) -> None:
        self._got.append(self._backend.batched_get_blocking(batch[0]))

    def wipe(self, chain: Chain) -> None:
        while self._unwiped:
            self.arena.wipe(self._unwiped.pop())

    def landed(self, chain: Chain) -> Chain:
        objects = self._got.popleft()
        checks.require(None not in objects, "a get missed")
        offsets = [held.data_ptr - self.arena.address for held in objects]
        for held in objects:
            held.ref_count_down()
        self._unwiped.append(replace(chain, offsets=offsets))
        return self._unwiped[-1]

    async def remove(self, batches: Sequence[Batch]) -> None:
        for keys, _ in batches:
            checks.require(self._backend.batched_remove(keys) == len(keys), "a removal failed")

    async def close(self) -> None:
        self._backend.close()
        for held in self._sources:
            held.ref_count_down()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
