"""Every token that a get misses is counted once, under its cause."""

import asyncio

import numpy as np
import pytest
import torch

import kvtier
from kvtier.index.history import CAUSES, History, MissCause
from tests.support.blocks import BLOCK, MIB, chain, empties, get, open_cache, put, ssd_cache
from tests.support.drives import Faults
from tests.support.fake_time import on_fake_time


def missed(cache):
    """Return the missed blocks by cause."""
    tokens = cache.stats()["tokens"]
    assert tokens["hit"] + sum(tokens["missed"].values()) == tokens["asked"]
    return {cause: count / cache.settings.chunk_tokens for cause, count in tokens["missed"].items() if count}


async def test_a_turn_whose_history_was_partly_evicted_tells_that_from_what_is_new():
    async with open_cache(host={"capacity": 8 * BLOCK}) as cache:
        await put(cache, chain("a", 6))
        await put(cache, chain("b", 6))
        assert (await get(cache, chain("a", 9))).blocks == 2
        assert missed(cache) == {"evicted": 4, "never_stored": 3}
        cache.report_lookup(chain("a", 7), 2)
        assert missed(cache) == {"evicted": 8, "never_stored": 4}


async def test_a_disabled_cache_says_so():
    async with open_cache(host={"capacity": MIB}, enabled=False) as cache:
        cache.report_lookup(chain("a", 3), 0)
        assert missed(cache) == {"disabled": 3}


async def test_independent_keys_have_their_own_causes():
    async with open_cache(host={"capacity": 2 * BLOCK}) as cache:
        for name in b"a", b"b", b"c":
            await put(cache, [name])
        await get(cache, [b"new", b"c", b"a"], chained=False)
        assert missed(cache) == {"evicted": 1, "never_stored": 1}


@on_fake_time
async def test_expired_purged_and_discarded_blocks_are_told_apart(fake):
    async with open_cache(host={"capacity": MIB, "ttl": "10s"}) as cache:
        await put(cache, chain("old", 1))
        await asyncio.sleep(11)
        await put(cache, chain("purged", 2), tenant="t")
        await put(cache, chain("discarded", 3))
        await cache.purge(tenant="t")
        await cache.discard(chain("discarded", 3))
        await get(cache, chain("old", 1))
        await get(cache, chain("purged", 2), tenant="t")
        await get(cache, chain("discarded", 3))
        assert missed(cache) == {"expired": 1, "purged": 2, "discarded": 3}


async def test_the_slowest_tier_gives_the_cause(store):
    async with ssd_cache(store, ssd={"min_prefix_tokens": 10_000}, host={"capacity": 2 * BLOCK}) as cache:
        for name in "ab":
            await put(cache, chain(name, 2))
        await get(cache, chain("a", 2))
        assert missed(cache) == {"not_admitted": 2}


async def test_held_blocks_count_under_what_stopped_the_get(store, monkeypatch):
    faults = Faults(monkeypatch)
    async with ssd_cache(store, transfer={"ssd_read_rate": MIB}) as cache:
        await put(cache, chain("a", 4))
        await cache.flush()
        faults.hung.add("read")
        await get(cache, chain("a", 5), timeout=0.01)
        faults.release()
        assert missed(cache) == {"timeout": 4, "never_stored": 1}
        async with cache.request(chain("a", 6)) as request:
            request.report_prefill(1024, 1e-9)
            assert (await request.get(empties(6))).reason == "slower_than_recompute"
        assert missed(cache) == {"timeout": 4, "declined": 4, "never_stored": 3}


@pytest.mark.parametrize("gives_out", [False, True])
async def test_rows_without_a_state_to_go_on_from_are_told_from_new_ones(gives_out):
    parts = [kvtier.Part("full", 1, (2, 8), "float32"), kvtier.Part("ssm", 1, (8,), "float32", state=True)]
    spec, tokens = kvtier.KVSpec(model="m", revision="1", parts=parts), list(range(20))

    def kv(count):
        return {"full": torch.zeros(1, count, 2, 8), "ssm": torch.zeros(1, 8)}

    async with kvtier.KVCache(spec, kvtier.Settings(host={"capacity": MIB}, chunk_tokens=4)) as cache:
        await cache.put(tokens[:12], kv(12))
        await cache.get([*tokens[:8], *[99] * 12], *[kv(20)] * gives_out)
        assert missed(cache) == {"no_checkpoint": 2, "never_stored": 3}


def test_the_quick_lookup_has_the_latest_cause_of_recent_blocks_and_none_for_others():
    history, prints = History(0), np.random.default_rng(0).integers(1, 2**63, 80_000, np.uint64)
    history.note(prints[:70_000].tolist(), MissCause.EVICTED)
    history.note(prints[69_900:70_000].tolist(), MissCause.EXPIRED)
    found = history.causes(prints)
    assert np.mean(found[69_900:70_000] == CAUSES.index(MissCause.EXPIRED) + 1) > 0.95
    assert np.mean(found[65_000:69_900] == CAUSES.index(MissCause.EVICTED) + 1) > 0.9
    assert np.mean(found[4_464:70_000] > 0) > 0.93
    assert not found[:4_000].any() and not found[70_000:].any()
