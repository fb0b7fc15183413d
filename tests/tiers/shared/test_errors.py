"""Unexpected exceptions, repeated keys and long prefixes, with a shared tier."""

import pytest

from kvtier.tiers.shared.tier import SharedTier
from tests.support.blocks import MIB, chain, get, put, settled
from tests.support.errors import Injected, Injector
from tests.tiers.shared.fleet import node, publish, shared_by

pytestmark = pytest.mark.valkey

KEYS = chain("a", 3)


@pytest.mark.parametrize("method", ["_ask", "read"])
async def test_an_exception_on_the_way_from_the_fleet_reaches_the_get(valkey, store, monkeypatch, caplog, method):
    await publish(valkey, KEYS)
    async with node(valkey, store) as cache:
        Injector(monkeypatch, [point := (SharedTier, method)]).arm(point, 0)
        with pytest.raises(Injected):
            await get(cache, KEYS)
        await settled(cache)
        assert (await get(cache, KEYS)).by_tier == {"shared": 3}
    caplog.clear()


async def test_an_exception_on_the_way_to_the_fleet_fails_the_next_flush(valkey, store, monkeypatch, caplog):
    async with node(valkey, store) as cache:
        Injector(monkeypatch, [point := (SharedTier, "write")]).arm(point, 0)
        assert (await put(cache, KEYS)).blocks == 3
        assert not await cache.flush()
        await settled(cache)
        await shared_by(cache, KEYS)
    assert "Injected" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("host", [0, MIB])
@pytest.mark.parametrize("has_flash", [False, True])
async def test_one_key_twice_in_a_batch_goes_to_the_fleet_and_back(valkey, tmp_path, host, has_flash):
    keys = [KEYS[at] for at in (0, 0, 1, 0, 2, 1)]
    async with node(valkey, has_flash and tmp_path / "one", host=host) as cache:
        await shared_by(cache, keys, chained=False)
    async with node(valkey, has_flash and tmp_path / "other", host=host) as cache:
        assert (await get(cache, keys, chained=False)).blocks == 6
        assert await cache.flush()
        await settled(cache)


async def test_puts_behind_a_long_prefix_ask_the_fleet_only_for_what_they_add(valkey, monkeypatch):
    keys, asked, ask = chain("a", 310), [], SharedTier._ask
    await publish(valkey, keys[:300], 64)
    async with node(valkey) as cache, node(valkey) as other:
        await shared_by(cache, keys[300:301], 64, prefix=keys[:300])
        monkeypatch.setattr(SharedTier, "_ask", lambda tier, keys, **how: asked.extend(keys) or ask(tier, keys, **how))
        for at in range(301, 310):
            await shared_by(cache, keys[at : at + 1], 64, prefix=keys[:at])
        assert len(asked) < 2 * 310  # every ten seconds it asks for all of them
        assert (await get(other, keys, 64)).by_tier == {"shared": 310}
