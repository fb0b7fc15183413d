"""What the shared suite measures. A putter or getter is prepared off the clock, and so is `deliver`."""

import asyncio
import re
import subprocess
from contextlib import AbstractAsyncContextManager
from functools import partial

import numpy as np
from valkey.asyncio import ConnectionPool, Valkey

import kvtier
from benchmarks import checks, harness
from benchmarks.contenders import DEFAULT, ZERO_COPY
from kvtier.settings.units import MIB
from tests.support.valkey import _program


def server_version():
    try:
        return re.search(r"v=(\S+)", subprocess.check_output([_program("valkey-server"), "--version"], text=True))[1]
    except FileNotFoundError:
        return None


class KVTier(AbstractAsyncContextManager):
    """One cache puts and another gets, each with no other tier. A get asks, checksums, and fills the buffers."""

    def __init__(self, port, source, *, zero_copy=False):
        settings = kvtier.Settings(shared={"url": f"valkey://127.0.0.1:{port}", "timeout": 30})
        self._writer, self._reader = (kvtier.BlockCache("benchmark", settings) for _ in range(2))
        self._options = {"zero_copy": zero_copy, "timeout": 120}

    async def __aenter__(self):
        await asyncio.gather(self._writer.open(), self._reader.open())
        return self

    async def __aexit__(self, *exception):
        await asyncio.gather(self._writer.close(), self._reader.close())

    def putter(self, keys, source):
        async def put(rows):
            checks.whole(await self._writer.put(keys, rows, **self._options))

        return partial(put, list(source))

    def getter(self, keys, dest):
        return partial(self._reader.get, keys, list(dest), **self._options)

    def deliver(self, hit, dest):
        checks.whole(hit)


class Bare(AbstractAsyncContextManager):
    """A value for each block. A get ends with `bytes`, which are not checked, and not copied anywhere."""

    def __init__(self, port, source, *, pipeline_bytes, lanes):
        self._client = Valkey.from_pool(
            ConnectionPool(host="127.0.0.1", port=port, socket_read_size=MIB, socket_timeout=None)
        )
        self._count, self._lanes = max(pipeline_bytes // source[0].nbytes, 1), lanes

    async def __aexit__(self, *exception):
        await self._client.aclose()

    def putter(self, keys, source):
        return partial(self._run, [("SET", key, row.data) for key, row in zip(keys, source, strict=True)])

    def getter(self, keys, dest):
        return partial(self._run, [("GET", key) for key in keys])

    def deliver(self, values, dest):
        for row, value in zip(dest, values, strict=True):
            row[:] = np.frombuffer(value, np.uint8)

    async def _run(self, commands):
        lanes = asyncio.Semaphore(self._lanes)

        async def send(some):
            async with lanes, self._client.pipeline(transaction=False) as pipeline:
                for command in some:
                    pipeline.execute_command(*command)
                return await pipeline.execute()

        parts = [commands[start : start + self._count] for start in range(0, len(commands), self._count)]
        return [reply for replies in await asyncio.gather(*map(send, parts)) for reply in replies]


OWN = {DEFAULT: KVTier, ZERO_COPY: partial(KVTier, zero_copy=True)}
BARE = {
    "valkey-py, one pipeline": partial(Bare, pipeline_bytes=1 << 40, lanes=1),
    "valkey-py, 4 pipelines of 2 MiB at a time": partial(Bare, pipeline_bytes=2 * MIB, lanes=4),
}


def lmcache():
    from lmcache.inprocess.v1.storage_backend.connector.redis_connector import RedisConnector, RESPConnector

    from benchmarks.contenders.lmcache_l2 import shape_of
    from benchmarks.contenders.lmcache_local import HostTier, engine_keys

    class Connector(AbstractAsyncContextManager):
        """As its remote backend calls it, from and to its own host tier. Its lookup is left out."""

        def __init__(self, port, source, *, native):
            size_bytes, loop = source[0].nbytes, asyncio.get_running_loop()
            host = HostTier(harness.huge_pages(3 * source.nbytes), size_bytes).backend
            self._held = [host.allocate(shape_of(size_bytes), host.metadata.kv_dtype) for _ in source]
            for held, row in zip(self._held, source, strict=True):
                np.frombuffer(held.byte_array, np.uint8)[:] = row
            if native:
                self._connector = RESPConnector("127.0.0.1", port, loop, host)
            else:
                self._connector = RedisConnector(f"redis://127.0.0.1:{port}", loop, host)

        async def __aexit__(self, *exception):
            for held in self._held:
                held.ref_count_down()
            await self._connector.pq_executor.shutdown_async(wait=False)

        def putter(self, keys, source):
            return partial(self._connector.batched_put, engine_keys(keys), self._held)

        def getter(self, keys, dest):
            connector, keys = self._connector, engine_keys(keys)
            if connector.support_batched_get():
                return partial(connector.batched_get, keys)
            return lambda: asyncio.gather(*map(connector.get, keys))

        def deliver(self, objects, dest):
            for row, held in zip(dest, objects, strict=True):
                row[:] = np.frombuffer(held.byte_array, np.uint8)
                held.ref_count_down()

    return {"LMCache redis://": partial(Connector, native=False), "LMCache resp://": partial(Connector, native=True)}
