"""Fills stores three times over and leaves them, so it is the last of its boot."""

import asyncio
import json
import multiprocessing
from contextlib import ExitStack
from functools import partial
from itertools import count

import pytest

from tests.support import guest
from tests.support.blocks import get, open_cache, put, tier
from tests.system.guest.reboot import BLOCK_BYTES, BLOCKS, NEWEST, SCENES, keys, notes

pytestmark = [pytest.mark.guest, pytest.mark.timeout(400)]


async def write(path, scene, near_the_end, writer, say):
    """Say how many chains are flushed once that is this writer's share. One that is to be killed goes on."""
    chains = 3 * scene.capacity // (scene.writers * BLOCKS * BLOCK_BYTES) + 1
    async with open_cache(ssd={"path": path, "io": scene.io}, transfer={"timeout": 60}) as cache:
        for number in count() if scene.killed else range(chains):
            if number == chains - NEWEST:  # or one that lags would rightly evict the other's newest
                await asyncio.to_thread(near_the_end.wait)
            stored = await put(cache, keys(writer, number), BLOCK_BYTES, phase="prefill" if number % 3 else "decode")
            assert stored.blocks == BLOCKS
            if number % 8 == 0:  # so that reclaim has something to keep
                await get(cache, keys(writer, number // 16), BLOCK_BYTES)
            if number == chains - 1:
                assert await cache.flush()
                assert tier(cache, "ssd")["drive_errors"] == {}
            if number == chains:
                say(chains)
    return chains


@pytest.mark.parametrize("scene", SCENES.values(), ids=SCENES)
def test_a_store_is_filled_three_times_over(scene):
    path = guest.store_on(scene.drive, scene.capacity)
    work = partial(write, path, scene, multiprocessing.get_context("fork").Barrier(scene.writers))
    with ExitStack() as stack:
        writers = [stack.enter_context(guest.Child(partial(work, n))) for n in range(scene.writers)]
        flushed = [writer.hear() for writer in writers]
    assert sum(flushed) * BLOCKS * BLOCK_BYTES >= 3 * scene.capacity
    notes(scene).write_text(json.dumps(flushed))
