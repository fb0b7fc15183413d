"""vLLM's fs tier: its own thread pool, I/O functions and C extension, with O_DIRECT, but not its engine."""

import asyncio
import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import ModuleType, SimpleNamespace

from benchmarks.contenders.base import Batch, Room, Store, remove_all
from benchmarks.environment import HOME, VLLM_EXTENSION, VLLM_TIER
from benchmarks.memory import Arena, Chain

_THREADS = 16  # vLLM's default, for reads and for writes


def _load(name: str, path: Path) -> ModuleType:
    spec = spec_from_file_location(name, path)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_tier() -> tuple[ModuleType, ModuleType]:
    stand_ins = {
        "vllm": SimpleNamespace(),
        "vllm.logger": SimpleNamespace(init_logger=logging.getLogger),
        "vllm.v1.kv_offload.tiering.base": SimpleNamespace(JobId=int),
        "vllm.fs_io_C": _load("vllm.fs_io_C", HOME / VLLM_EXTENSION),
    }
    sys.modules.update(stand_ins)
    try:
        return _load("vllm_io", HOME / VLLM_TIER / "io.py"), _load("vllm_pool", HOME / VLLM_TIER / "thread_pool.py")
    finally:
        for name in stand_ins:  # or LMCache would take vLLM for installed
            del sys.modules[name]


_io, _thread_pool = _load_tier()
if not _io._HAS_FSIO_C:
    raise ImportError("vLLM's fs tier did not find its C extension")


class FsTier(Store):
    """vLLM runs a request's blocks on one thread. Cutting a call into `jobs` stands for that many requests."""

    def __init__(self, directory: Path, arena: Arena, room: Room, *, jobs: int) -> None:
        super().__init__(directory, arena, room)
        self._jobs, self._memory = jobs, memoryview(arena.array)
        self._pool = _thread_pool.DualQueueThreadPool(_THREADS, _THREADS)

    def prepare(self, chain: Chain) -> Batch:
        # vLLM spreads its files over two levels of folders, which a new store would have to make for every block.
        paths = [f"{self.directory}/{key.hex()[0]}/{key.hex()}.bin" for key in chain.keys]
        jobs = min(self._jobs, len(paths))
        return [(paths[job::jobs], self._memory, chain.offsets[job::jobs], chain.block_bytes) for job in range(jobs)]

    async def put(self, batch: Batch) -> None:
        await self._run(self._pool.enqueue_store, _io.batch_store_block, batch)

    async def get(self, batch: Batch) -> None:
        await self._run(self._pool.enqueue_load, _io.batch_load_block, batch)

    async def remove(self, batches: Sequence[Batch]) -> None:
        """The tier has no eviction of its own."""
        remove_all(path for batch in batches for paths, *_ in batch for path in paths)

    async def close(self) -> None:
        self._pool.shutdown()

    async def _run(self, enqueue: Callable, move: Callable, jobs: Batch) -> None:
        loop = asyncio.get_running_loop()
        done, finished, errors = loop.create_future(), count(1), []

        def task(job: tuple) -> None:
            try:
                move(*job, True)
            except Exception as error:
                errors.append(error)
            if next(finished) == len(jobs):
                loop.call_soon_threadsafe(done.set_result, None)

        for number, job in enumerate(jobs):
            enqueue(number, 1, [partial(task, job)])
        await done
        self._pool.get_finished()
        if errors:
            raise errors[0]
