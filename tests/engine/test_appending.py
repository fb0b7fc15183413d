"""Adding to a long chain costs what is added, and gives the same answers as looking the whole chain up."""

import asyncio
import random

import pytest

import kvtier
from kvtier import keys as key_module
from kvtier.api import block_calls
from kvtier.engine.calls import prefixes
from kvtier.engine.calls import put as put_module
from kvtier.index.history import MissCause
from kvtier.index.table import KeyTable
from tests.support.blocks import KIB, MIB, chain, get, open_cache, payloads, put, ssd_cache, tier
from tests.support.fake_time import on_fake_time

SIZE = 64


@pytest.fixture
def touched(monkeypatch):
    """Counts the keys that are hashed or looked up."""
    count = [0]

    def counting(owner, name):
        real = getattr(owner, name)

        def counted(*arguments):
            result = real(*arguments)
            count[0] += len(result) if isinstance(result, list) else 1
            return result

        monkeypatch.setattr(owner, name, counted)

    counting(key_module, "scoped_keys")
    for name in ("find", "find_all", "alike", "intern"):
        counting(KeyTable, name)
    return count


@pytest.mark.parametrize(
    ("caller", "tiers"),
    [
        *(("prefix", tiers) for tiers in ("host", "host and flash", "flash", "small host and flash", "recorded")),
        *(("request", tiers) for tiers in ("host", "small host and flash")),
        ("branches", "host and flash"),
    ],
)
async def test_a_put_behind_a_prefix_costs_what_it_adds(tmpfs, touched, caller, tiers):
    async def work(depth):
        settings = {} if tiers == "flash" else {"host": {"capacity": 128 * KIB if "small" in tiers else 16 * MIB}}
        if "flash" in tiers:
            settings["ssd"] = {"path": tmpfs / str(depth), "capacity": 32 * MIB}
        if tiers == "recorded":
            settings["trace"] = {"path": tmpfs / f"{depth}.jsonl"}
        keys = chain("a", depth + 10)
        async with open_cache(**settings) as cache, cache.request(keys[:depth] * (caller == "request")) as request:
            await put(cache, keys[:depth], SIZE)
            await cache.flush()
            touched[0] = 0
            for at in range(depth, len(keys)):
                if caller == "request":
                    request.extend(keys[at : at + 1])
                    stored = await request.put(payloads(keys[at : at + 1], SIZE), start=at)
                else:
                    stored = await put(
                        cache, keys[at : at + 1], SIZE, prefix=keys[: at if caller == "prefix" else depth]
                    )
                assert stored.blocks == 1
            return touched[0]

    assert await work(2400) < 1.3 * await work(300)


async def test_a_long_prefix_that_has_lost_a_block_is_missing_and_a_repeated_key_is_refused():
    keys = chain("a", 303)
    async with open_cache(host={"capacity": 4 * MIB}) as cache:
        await put(cache, keys[:300], SIZE)
        with pytest.raises(kvtier.KVTierError, match="twice"):
            await put(cache, keys[150:151], SIZE, prefix=keys[:300])
        assert (await put(cache, keys[300:301], SIZE, prefix=keys[:300])).blocks == 1
        (host,) = cache._engine.tiers.all
        host.remove(host.blocks.stored(cache._calls.chain(keys[150:151], None).keys), MissCause.DAMAGED)
        assert (await put(cache, keys[301:], SIZE, prefix=keys[:301])).reason == "missing_prefix"


async def test_a_callers_prefix_may_change_once_put_has_been_called(store):
    keys = chain("a", 302)
    async with ssd_cache(store, host={"capacity": 4 * MIB}, chunk_tokens=1, ssd={"min_prefix_tokens": 302}) as cache:
        await put(cache, prefix := keys[:300], SIZE)
        assert tier(cache, "ssd")["blocks"] == 0
        putting = cache.put(keys[300:], payloads(keys[300:], SIZE), prefix=prefix)
        prefix.reverse()
        await putting
    async with ssd_cache(store) as cache:
        assert (await get(cache, keys, SIZE)).blocks == 302


@pytest.mark.parametrize("seed", range(4))
@on_fake_time
async def test_remembering_prefixes_changes_no_answer(fake, tmpfs, monkeypatch, seed):
    async def story(min_noted_blocks):
        for module in (put_module, block_calls, prefixes):
            monkeypatch.setattr(module, "MIN_NOTED_BLOCKS", min_noted_blocks)
        choose, told, chains = random.Random(seed), [], [[] for _ in range(4)]
        settings = {"host": {"capacity": 160 * KIB, "ttl": 40}, "eviction": "lru"}
        if seed % 2:
            settings["ssd"] = {"path": tmpfs / str(min_noted_blocks), "capacity": 4 * MIB, "admit_decode": False}
        async with open_cache(**settings) as cache:
            for number in range(120):
                keys = chains[at := choose.randrange(4)]
                added, phase = chain(number, choose.randint(1, 3)), choose.choice(["prefill", "decode"])
                stored = await put(cache, added, SIZE, prefix=keys, phase=phase)
                chains[at] = keys + added if stored.reason is None else keys[: cache.lookup(keys)]
                if choose.random() < 0.1:
                    place = choose.choice(cache._engine.tiers.all)
                    place.remove(place.blocks.stored(cache._calls.chain(keys[2:3], None).keys), MissCause.DAMAGED)
                await asyncio.sleep(1)
                told.append((stored.blocks, stored.reason, [cache.lookup(keys) for keys in chains]))
        return told

    assert await story(2) == await story(10**6)
