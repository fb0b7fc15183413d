"""A chain whose head only the fleet has."""

import pytest

from tests.support.blocks import chain, get, put, tier
from tests.tiers.shared.fleet import node, publish

pytestmark = pytest.mark.valkey

KEYS = chain("a", 20)


@pytest.mark.parametrize("published", [10, 20])
@pytest.mark.parametrize("has_flash", [False, True])
async def test_a_head_that_only_the_fleet_holds_does_not_keep_a_put_out_of_ram(valkey, store, published, has_flash):
    await publish(valkey, KEYS[:published])
    async with node(valkey, store if has_flash else None) as cache, node(valkey) as other:
        assert (await put(cache, KEYS[10:], prefix=KEYS[:10])).blocks == 10
        assert await cache.flush()
        assert (await get(cache, KEYS[10:])).by_tier == {"host": 10}
        assert tier(cache, "shared")["read_bytes"] == 0
        assert (await get(other, KEYS)).by_tier == {"shared": 20}


async def test_a_get_from_the_middle_of_a_chain_in_the_fleet_promotes_to_ram(valkey):
    await publish(valkey, KEYS)
    async with node(valkey) as cache:
        assert [(await get(cache, KEYS[10:])).by_tier for _ in range(2)] == [{"shared": 10}, {"host": 10}]
