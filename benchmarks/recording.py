"""What recording costs a cache, and whether the recording replays with the hits that the cache had.

Each request of TRACE is a get and then a put of its whole prompt, in blocks of 4 KiB on a host tier.
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import click

import kvtier
from kvtier.cli.common.replay import takes_trace
from kvtier.eviction import POLICIES
from kvtier.settings.units import KIB
from kvtier.tools.sim.replay import SimCache, SimMemory, replay
from kvtier.tools.traces.reader import load
from kvtier.tools.traces.trace import Trace

BLOCK_BYTES, CAPACITY_BLOCKS = 4 * KIB, 8192


async def serve(trace: Trace, path: Path | None) -> tuple[float, int]:
    """Return the CPU seconds of all threads, and the blocks that hit."""
    host, recording = {"capacity": CAPACITY_BLOCKS * BLOCK_BYTES}, path and {"path": path}
    settings = kvtier.Settings(chunk_tokens=trace.block_tokens, host=host, trace=recording)
    buffers, hits = [bytearray(BLOCK_BYTES) for _ in range(trace.lengths.max())], 0
    async with kvtier.BlockCache("benchmark", settings) as cache:
        began_s = time.process_time()
        for keys in trace.chains():
            hits += (await cache.get(keys, buffers[: len(keys)])).blocks
            await cache.put(keys, buffers[: len(keys)])
    return time.process_time() - began_s, hits


@click.command(help=__doc__)
@takes_trace
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
def main(trace: Trace, rounds: int) -> None:
    off_s, on_s = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as directory:
            off_s.append(asyncio.run(serve(trace, None))[0])
            seconds, hits = asyncio.run(serve(trace, path := Path(directory, "trace.jsonl")))
            on_s.append(seconds)
            recorded, size_bytes = load(path), path.stat().st_size
    off_us, on_us = (statistics.median(each) / len(trace) * 1e6 for each in (off_s, on_s))
    replayed = replay(recorded, SimCache([SimMemory(CAPACITY_BLOCKS, POLICIES["arc"])])).sum()
    click.echo(f"A request: {trace.lengths.mean():.0f} blocks, and {size_bytes / len(trace):.0f} bytes recorded")
    click.echo(f"CPU for a request: {off_us:.0f} µs, and {on_us:.0f} µs while recording")
    click.echo(f"Blocks that hit: {hits:,} in the cache, and {replayed:,} in a replay of its recording")


if __name__ == "__main__":
    main()
