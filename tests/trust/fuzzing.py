"""What the fuzz tests share.

They draw the same few examples every time. `FUZZ_SCALE=50 pytest tests/trust/test_fuzz_*.py -m "" --timeout 0` draws
fifty times as many, and new ones.
"""

import asyncio
import logging
import os
import shutil
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from logging.handlers import BufferingHandler
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st

from kvtier.memory.buffers import PAGE_BYTES
from kvtier.tiers.ssd.format import records
from kvtier.tiers.ssd.format.records import RECORD_BYTES, RECORDS_PER_PAGE, Records
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tiers.ssd.store.directory import STORE_NAME
from tests.support.blocks import KIB, MIB, chain, get, put, settled, ssd_cache

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
UNTIL_IT_FAILS = settings(max_examples=1000, phases=[Phase.generate], report_multiple_bugs=False)
"""For a control, which needs no smallest example."""


def examples(count):
    return settings(max_examples=count * SCALE, derandomize=SCALE == 1, print_blob=SCALE > 1)


@contextmanager
def memory_within(max_bytes=4 * MIB):
    """This sees what Python, numpy and the C module allocate, but not mapped memory."""
    tracemalloc.start()
    try:
        yield
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes <= max_bytes, f"it took {peak_bytes:,} bytes"


def outcome(errors, parse, *arguments, max_bytes=4 * MIB):
    """Return the result, or None after one of these errors. Any other fails the test, and so does much memory."""
    with memory_within(max_bytes), suppress(errors):
        return parse(*arguments)


def unsigned(bits):
    """Numbers for a field of this width, most of them next to a limit of some type."""
    edges = {(1 << shift) + step for shift in (0, 12, 16, 20, 30, 31, 32, 40, 62, 63, 64) for step in (-1, 0, 1)}
    most = (1 << bits) - 1
    near = st.sampled_from(sorted(edge for edge in edges if edge <= most))
    return st.one_of(near, st.just(most), st.integers(0, 20), st.integers(0, most))


@st.composite
def mutated(draw, valid, words=(b"\0", b"\xff" * 8)):
    """Valid bytes, with a few stretches replaced, repeated or cut off."""
    data = bytearray(draw(valid))
    for _ in range(draw(st.integers(0, 3))):
        at, length = draw(st.integers(0, len(data))), draw(st.sampled_from([0, 1, 1, 2, 8, len(data)]))
        twice = bytes(data[at : at + length]) * 2
        data[at : at + length] = draw(st.binary(max_size=4) | st.sampled_from([*words, twice]))
    return bytes(data)


ODD_VALUES = st.recursive(
    st.one_of(
        st.sampled_from([None, True, -1, 10**400, -(10**400), 1e308, "", "nan", "1e999", "\ud800", "\0", "~\udc80"]),
        unsigned(64),
        st.floats(),
        st.lists(st.integers(0, 0x10FFFF).map(chr) | st.sampled_from("a1 "), max_size=8).map("".join),
    ),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["", "a", "_b", "\ud800"]), inner, max_size=2)
    ),
    max_leaves=3,
)
"""Anything that JSON can spell."""


SMALL, LARGE = 3000, 40 * KIB
CHAINS = [(chain("small", 4), SMALL), (chain("large", 3), LARGE), (chain("other", 3), SMALL)]
"""What a store holds before it is damaged. Some large blocks span two segments."""
PURGED = chain("purged", 2)
BUDGET = {"write_budget_per_day": "1GiB"}


class Image:
    """The bytes of a store's file."""

    def __init__(self, raw):
        self.raw = bytearray(raw)
        self.layout = Superblock.decode([bytes(raw[:PAGE_BYTES])], "the image")

    def write(self, offset, content):
        self.raw[offset : offset + len(content)] = content

    def records(self):
        """Return each intact record, by its segment and its position there."""
        layout, found = self.layout, {}
        for segment in range(layout.segments):
            pages = bytes(self.raw[layout.index_offset(segment) : layout.data_offset(segment)])
            intact = Records.decode(pages, 0, layout.record_seed(segment))
            found |= {
                (segment, at): record for at, record in zip(intact.positions.tolist(), intact.each(), strict=True)
            }
        return found

    def record_offset(self, segment, position):
        page, row = divmod(position, RECORDS_PER_PAGE)
        return self.layout.index_offset(segment) + page * PAGE_BYTES + row * RECORD_BYTES

    def forge(self, segment, position, record):
        """Write a record with a right checksum, whatever it says."""
        sealed = records._with_checksum(records._RECORD.pack(*record), self.layout.record_seed(segment))
        self.write(self.record_offset(segment, position), sealed)

    def save(self, directory):
        """Make this the only store under `directory`, and return its path."""
        shutil.rmtree(path := directory / "store", ignore_errors=True)
        path.mkdir()
        (path / STORE_NAME).write_bytes(self.raw)
        return path


def sound_image():
    """Return a store of 1 MiB with `CHAINS`, a ledger, and a rule that voids `PURGED`."""
    return Image(_sound_bytes())


@cache
def _sound_bytes():
    async def fill(path):
        async with ssd_cache(path, MIB, ssd=BUDGET) as cache:
            await put(cache, PURGED, SMALL, tenant="gone")
            await cache.purge(tenant="gone")
            for keys, size in CHAINS:
                for count in range(1, len(keys) + 1):  # the batches of one put may reach the log in any order
                    assert (await put(cache, keys[:count], size)).blocks == count

    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory, ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, fill(Path(directory))).result()  # the caller may be in an event loop
        return (Path(directory) / STORE_NAME).read_bytes()


@asynccontextmanager
async def no_logged_errors():
    """A bug in the background is only logged. This blames the example that met it, and not the whole test."""
    handler, logger = BufferingHandler(1000), logging.getLogger("kvtier")
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    assert not list(map(handler.format, handler.buffer))


async def served(cache):
    """Return how many blocks of each of `CHAINS` hit. A wrong byte fails the test."""
    return [(await get(cache, keys, size)).blocks for keys, size in CHAINS]


async def use(path, **ssd):
    """Read a store, purge, write until it reclaims, and open it again. Return what it served at first."""
    async with no_logged_errors(), ssd_cache(path, None, ssd=ssd) as cache:
        first = await served(cache)
        await cache.purge(tenant="nobody")
        for number in range(8):
            await put(cache, chain(number, 3), LARGE)
            await get(cache, CHAINS[0][0], SMALL)  # so that reclaim has something to move
        for keys, size in CHAINS:
            await put(cache, keys, size)
        await cache.flush()
        await settled(cache)
    async with no_logged_errors(), ssd_cache(path, None, ssd=ssd) as cache:
        await served(cache)
    return first
