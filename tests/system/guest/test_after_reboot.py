import json

import pytest

from tests.support import guest
from tests.support.blocks import get, open_cache, put, tier
from tests.system.guest.reboot import BLOCK_BYTES, BLOCKS, NEWEST, SCENES, keys, notes

pytestmark = pytest.mark.guest


@pytest.mark.parametrize("scene", SCENES.values(), ids=SCENES)
async def test_it_gives_right_bytes_or_a_miss_and_the_newest_flushed_prefixes_hit(scene):
    hit_blocks = 0
    async with open_cache(ssd={"path": guest.node(scene.drive), "io": scene.io}, transfer={"timeout": 60}) as cache:
        for writer, flushed in enumerate(json.loads(notes(scene).read_text())):
            hits = [(await get(cache, keys(writer, number), BLOCK_BYTES)).blocks for number in range(flushed + 3)]
            assert hits[flushed - NEWEST : flushed] == [BLOCKS] * NEWEST
            hit_blocks += sum(hits)
        assert scene.capacity / 3 < hit_blocks * BLOCK_BYTES < scene.capacity
        assert tier(cache, "ssd")["damaged"] == 0
        await put(cache, keys("later", 0), BLOCK_BYTES)
        assert (await get(cache, keys("later", 0), BLOCK_BYTES)).blocks == BLOCKS
