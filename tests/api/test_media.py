"""Media with positions: they change the keys from their own chunk on."""

import pytest

from kvtier import KVTierError
from tests.support.tensors import CHUNK, open_cache, random_kv, spec

TOKENS = list(range(6 * CHUNK))
CAT = {2 * CHUNK + 3: "cat"}


@pytest.mark.parametrize(
    ("media", "chunks"),
    [
        (CAT, 6),
        (CAT | {len(TOKENS): "beyond the tokens"}, 6),
        (CAT | {5 * CHUNK: "dog"}, 5),
        ({2 * CHUNK + 3: "dog"}, 2),
        ({2 * CHUNK + 4: "cat"}, 2),
        ({}, 2),
        (None, 2),
        (CAT | {0: "dog"}, 0),
        ("cat", 0),
    ],
)
async def test_a_medium_leaves_all_that_comes_before_it_a_hit(media, chunks):
    async with open_cache(spec()) as cache:
        await cache.put(TOKENS, random_kv(spec(), len(TOKENS)), media=CAT)
        assert (await cache.get(TOKENS, media=media)).tokens == chunks * CHUNK


async def test_a_request_reaches_a_medium_that_lies_beyond_its_prompt():
    async with open_cache(spec()) as cache, cache.request(TOKENS[:20], media=CAT) as request:
        request.extend(TOKENS[20:])
        await request.put(random_kv(spec(), len(TOKENS)), stop=len(TOKENS))
        assert (cache.lookup(TOKENS, media=CAT), cache.lookup(TOKENS)) == (len(TOKENS), 2 * CHUNK)


@pytest.mark.parametrize(
    ("media", "cause"),
    [({-1: "a"}, "position in media"), ({"3": "a"}, "position in media"), ({3: 7}, r"media\[3\] must be a digest")],
)
async def test_bad_media_are_refused_with_the_cause(media, cause):
    async with open_cache(spec()) as cache:
        with pytest.raises(KVTierError, match=cause):
            cache.lookup(TOKENS, media=media)
