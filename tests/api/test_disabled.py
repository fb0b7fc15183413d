"""A cache with `enabled = false`."""

import pytest

import kvtier
from kvtier.integrations.prometheus import Collector
from tests.support.blocks import chain, payloads
from tests.support.hybrids import EVERY_KIND, FULL, hybrid, prompt, restore, save

TOKENS = prompt("a", 2)


@pytest.fixture
def off(tmp_path):
    """Each of these would fail, take memory or leave a file, if it were opened."""
    tiers = {"hbm": {"capacity": "1TiB"}, "host": {"capacity": "1TiB"}, "ssd": {"path": tmp_path / "store"}}
    others = {"trace": {"path": tmp_path / "trace"}, "long_context": {"threshold_tokens": 1, "slots": 1}}
    yield kvtier.Settings(enabled=False, chunk_tokens=16, **tiers, **others)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("parts", [(FULL,), EVERY_KIND])
async def test_every_get_misses_and_every_put_does_nothing(parts, off):
    async with kvtier.KVCache(hybrid(*parts), off) as cache:
        assert await save(cache, TOKENS) == kvtier.Stored(0, kvtier.Reason.DISABLED)
        hits = await restore(cache, TOKENS), await cache.get(TOKENS)
        assert [(hit.tokens, hit.reason) for hit in hits] == [(0, "disabled")] * 2
        assert cache.lookup(TOKENS) == await cache.find(TOKENS) == 0 and await cache.flush()
        assert (await cache.explain(TOKENS)).cause == "disabled"
        async with cache.request(TOKENS) as one, cache.request(TOKENS) as other:
            one.report_prefill(4, 0.1)
            assert not (await other.get()).tokens
        cache.done(TOKENS)
        assert cache.settings is off and not cache.stats()["tiers"] and list(Collector(cache).collect())


async def test_pages_are_empty(off):
    async with kvtier.KVCache(hybrid(FULL), off) as cache, cache.request(TOKENS) as request:
        hit = await request.pages()
        assert (hit.tokens, hit.kv["full"].block_table) == (0, [])


def test_a_block_cache_is_off_too_and_refuses_to_seem_to_purge(off):
    keys, buffers = chain("a", 2), [bytearray(8), bytearray(8)]
    with kvtier.BlockingBlockCache("a", off.model_copy(update={"hbm": None}), note_bytes=8) as cache:
        for options in {}, {"part": "state", "span": 1}:
            assert cache.put(keys, payloads(keys), **options).each == [False, False]
        for options in {}, {"part": "state"}, {"prompt_blocks": 100}:
            assert cache.get(keys, buffers, **options).each == [False, False]
        cache.discard(keys)
        assert (cache.sizes(keys), cache.positions(keys), cache.held()) == ([None, None], [], [])
        with cache.request(keys) as request:
            assert request.pages() == []
        with pytest.raises(kvtier.KVTierError, match="enabled is false"):
            cache.purge(everything=True)
