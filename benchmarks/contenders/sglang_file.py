"""SGLang's fast_file: a file for each block, through the page cache."""

import asyncio
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import sglang  # noqa: F401
import torch

from benchmarks import checks
from benchmarks.contenders.base import Batch, Room, Store, remove_all, sync_file_system
from benchmarks.memory import Arena, Chain

# The evictor wants one size parser from a module that imports most of the server.
sys.modules["sglang.srt.utils"] = SimpleNamespace(__path__=[])
sys.modules["sglang.srt.utils.common"] = SimpleNamespace(human_readable_int=int)

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig  # noqa: E402
from sglang.srt.mem_cache.storage.fast_file import HiCacheFastFile  # noqa: E402

_CALLERS = 64


class FastFile(Store):
    buffered = True

    def __init__(self, directory: Path, arena: Arena, room: Room, *, read_workers: int) -> None:
        super().__init__(directory, arena, room)
        one_rank = (0, 1, 0, 1, 0, 1, False, False, True, "benchmark")
        config = HiCacheStorageConfig(*one_rank, extra_config={"read_workers": read_workers})
        self._backend = HiCacheFastFile(config, file_path=str(directory))
        self._callers = ThreadPoolExecutor(_CALLERS)

    def prepare(self, chain: Chain) -> Batch:
        return [key.hex() for key in chain.keys], [torch.from_numpy(block) for block in self.arena.blocks(chain)]

    async def put(self, batch: Batch) -> None:
        checks.require(await self._call(self._backend.batch_set, *batch), "a put failed")

    async def get(self, batch: Batch) -> None:
        found = await self._call(self._backend.batch_get, *batch)
        checks.require(all(block is not None for block in found), "a get missed")

    async def sync(self) -> None:
        await self._call(sync_file_system, self.directory)

    async def chill(self, batch: Batch) -> None:
        await self._call(_drop_cached, self._paths(batch))

    async def remove(self, batches: Sequence[Batch]) -> None:
        """Its own evictor would unlink them one after the other."""
        remove_all(path for batch in batches for path in self._paths(batch))

    async def close(self) -> None:
        self._callers.shutdown()
        self._backend.close()

    def _paths(self, batch: Batch) -> list[str]:
        return [self._backend._page_path(self._backend._get_suffixed_key(key)) for key in batch[0]]

    async def _call(self, function: Callable, *arguments):
        if self.room.concurrent:
            return await asyncio.get_running_loop().run_in_executor(self._callers, function, *arguments)
        return function(*arguments)


def _drop_cached(paths: Sequence[str]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)
