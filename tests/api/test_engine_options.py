"""The options of a BlockCache that are for engines which move a prompt in batches, under keys of their own."""

import pytest

import kvtier
from kvtier import KVTierError
from tests.support.blocks import MIB, chain, empties, get, open_cache, put, settled, ssd_cache, tier

KEYS = chain("a", 8)
ONE, TWO = (kvtier.digest({"pool": number}) for number in (1, 2))


async def test_a_scoped_view_hits_under_any_tenant_and_is_purged_by_its_owner():
    async with open_cache() as cache:
        view = cache.scoped(ONE)
        await put(view, KEYS[:2], tenant="acme")
        await put(view, chain("b", 2), tenant="other")
        assert (await get(view, KEYS[:2])).blocks == view.lookup(KEYS, tenant="other") == 2
        assert cache.lookup(KEYS, tenant="acme") == cache.scoped(TWO).lookup(KEYS) == 0
        assert view.namespace("test").lookup(KEYS) == 0
        await cache.purge(tenant="acme")
        assert (view.lookup(KEYS), view.lookup(chain("b", 2))) == (0, 2)
        await cache.purge(everything=True)
        assert view.lookup(chain("b", 2)) == 0


async def test_a_get_behind_a_prefix_reads_only_its_own_keys():
    async with open_cache() as cache:
        await put(cache, KEYS[:6])
        hit = await get(cache, KEYS[4:], prefix=KEYS[:4])
        assert (hit.each, cache.stats()["get"]["asked_blocks"]) == ([True, True, False, False], 4)
        assert (await get(cache, KEYS[:2], prefix=chain("never stored", 3))).blocks == 2


async def test_a_put_behind_a_gap_is_stored_only_if_that_is_allowed():
    async with open_cache() as cache:
        assert (await put(cache, KEYS[2:4], prefix=KEYS[:2])).reason == "missing_prefix"
        assert (await put(cache, KEYS[2:4], prefix=KEYS[:2], allow_gap=True)).blocks == 2
        assert (await put(cache, KEYS[4:], prefix=KEYS[:4], allow_gap=True, decode_from=3)).blocks == 4
        assert (cache.lookup(KEYS), cache.lookup(KEYS[2:]), tier(cache, "host")["decode_writes"]) == (0, 6, 1)
        await cache.purge(prefix=KEYS)
        assert tier(cache, "host")["blocks"] == 0


async def test_decode_from_keeps_only_the_decode_blocks_off_flash(store):
    async with ssd_cache(store, ssd={"admit_decode": False}, host={"capacity": MIB}) as cache:
        await put(cache, KEYS[:2])
        assert (await put(cache, KEYS[2:], prefix=KEYS[:2], decode_from=4)).blocks == 6
        await cache.flush()
        assert tier(cache, "ssd")["blocks"] == 6


@pytest.mark.parametrize(
    ("options", "on_flash"),
    [
        ({}, 0),
        ({"prompt_blocks": 4}, 2),
        ({"chained": False}, 2),
        ({"chained": False, "prompt_blocks": 3}, 0),
        ({"chained": False, "prompt_blocks": 3, "more": True}, 2),
        ({"chained": False, "prompt_blocks": 4}, 2),
    ],
    ids=str,
)
async def test_admission_goes_by_the_length_of_the_whole_prompt(store, options, on_flash):
    async with ssd_cache(store, ssd={"min_prefix_tokens": 64}, host={"capacity": MIB}, chunk_tokens=16) as cache:
        assert (await put(cache, KEYS[:2], **options)).blocks == 2
        await cache.flush()
        assert tier(cache, "ssd")["blocks"] == on_flash


async def test_a_get_of_part_of_a_long_prompt_needs_a_slot():
    long_context = {"threshold_tokens": 64, "slots": 1, "timeout": 0.01}
    async with open_cache(chunk_tokens=16, long_context=long_context) as cache:
        await put(cache, KEYS[:2])
        async with cache.request(KEYS):
            assert (await get(cache, KEYS[:2], prompt_blocks=4)).blocks == 2
            with pytest.raises(kvtier.Overloaded):
                await get(cache, KEYS[:2], prompt_blocks=5)
        assert (await get(cache, KEYS[:2], prompt_blocks=5)).blocks == 2
        await settled(cache)
        assert "long" in {row["length"] for row in cache.stats()["links"]["host_copy"]["classes"] if row["moves"]}


async def test_a_reported_lookup_counts_its_misses_and_is_the_only_line_of_its_prompt(tmp_path):
    async with open_cache(trace={"path": tmp_path / "trace"}) as cache:
        await put(cache, KEYS[:3], record=False)
        cache.report_lookup(KEYS, hit_blocks := await cache.find(KEYS))
        for at in range(hit_blocks):
            await get(cache, KEYS[at : at + 1], record=False)
        gets = cache.stats()["get"]
    assert (gets["blocks"], gets["asked_blocks"], len((tmp_path / "trace").read_text().splitlines())) == (3, 8, 1)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda cache: cache.scoped(b"short"), "scope must be 16 bytes"),
        (lambda cache: cache.scoped("x" * 16), "scope must be 16 bytes"),
        (lambda cache: kvtier.digest({"scale": 1.5}), "'scale' must be"),
        (lambda cache: cache.report_lookup(KEYS, 9), "hit_blocks is 9"),
        (lambda cache: cache.report_lookup(KEYS, -1), "hit_blocks must be"),
        (lambda cache: cache.report_lookup(["text"], 0), "list of bytes"),
        (lambda cache: cache.put(KEYS[4:], empties(4), prefix=KEYS[:4], decode_from=6), "beyond the batch"),
        (lambda cache: cache.put(KEYS, empties(8), decode_from=-1), "decode_from must be"),
        (lambda cache: cache.put(KEYS, empties(8), decode_from=1, phase="decode"), "cannot go with decode_from"),
        (lambda cache: cache.get(KEYS, empties(8), prompt_blocks=1.0), "prompt_blocks must be"),
        (lambda cache: cache.get(KEYS[1:], empties(7), prefix=KEYS[:1], chained=False), "belongs to a chain"),
    ],
)
async def test_misuse_is_refused_with_the_cause(misuse, cause):
    async with open_cache() as cache:
        with pytest.raises(KVTierError, match=cause):
            misuse(cache)


@pytest.mark.parametrize("options", [{"tenant": 5}, {"prefix": "abc"}, {"prefix": None}], ids=str)
async def test_report_lookup_checks_its_options_even_when_nothing_is_recorded(options):
    async with open_cache() as cache:
        with pytest.raises(kvtier.KVTierError, match="must be"):
            cache.report_lookup(KEYS, 0, **options)
        assert cache.stats()["get"]["asked_blocks"] == 0


@pytest.mark.parametrize("fields", [None, "x", {1: 2}, {"a": 1, b"b": 2}, {"\ud800": 1}], ids=ascii)
def test_digest_refuses_anything_but_a_mapping_with_text_names(fields):
    with pytest.raises(kvtier.KVTierError, match="must be a mapping"):
        kvtier.digest(fields)
