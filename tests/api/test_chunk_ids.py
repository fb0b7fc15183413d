"""Every way of naming a chunk gives all its ranks one id, and other chunks other ids."""

import pytest

import kvtier

pytest.importorskip("torch")

from kvtier.api.pool.keys import HashKeys, TokenKeys

TOKENS = list(range(100, 140))
SETTINGS = kvtier.Settings(chunk_tokens=8, host={"capacity": "1MiB"})


def cache_of(**fields):
    sizes = {} if "latent_dim" in fields else {"kv_heads": 1, "head_dim": 8}
    return kvtier.KVCache(kvtier.KVSpec(**{"model": "m", "layers": 2, "dtype": "float32"} | sizes | fields), SETTINGS)


def ids(chain):
    return [chain.chunk_id(position) for position in range(len(chain.keys))]


def chain_of(cache, tokens=TOKENS, tenant=None, adapter=None, media=None):
    return cache._chain(tokens, tenant, adapter, media)


@pytest.mark.parametrize(
    ("size", "other"),
    [
        ({"tp_size": 2}, {"tp_rank": 1}),
        ({"pp_size": 2}, {"pp_rank": 1, "layers": 3}),
        ({"tp_size": 2, "dcp_size": 2, "latent_dim": 8}, {"tp_rank": 1, "dcp_rank": 1}),
    ],
)
def test_ranks_have_other_keys_and_the_same_ids(size, other):
    first, second = chain_of(cache_of(**size)), chain_of(cache_of(**size, **other))
    assert set(first.keys).isdisjoint(second.keys)
    assert ids(first) == ids(second) and len(set(ids(first))) == 5 and first.shard.ranks == 2


@pytest.mark.parametrize("fields", [{}, {"tp_size": 8, "latent_dim": 8}])
def test_a_whole_chunk_is_no_shard(fields):
    assert chain_of(cache_of(**fields)).shard is None


def test_other_chunks_have_other_ids():
    cache = cache_of(tp_size=2)
    others = [
        chain_of(cache, [7, *TOKENS[1:]]),
        chain_of(cache_of(tp_size=2, revision="2")),
        chain_of(cache_of(tp_size=4)),
    ]
    others += [chain_of(cache, **{name: "x"}) for name in ("tenant", "adapter", "media")]
    own = ids(chain_of(cache))
    assert all(set(own).isdisjoint(ids(other)) for other in others)
    with_image = ids(chain_of(cache, media={17: "image"}))
    assert with_image[:2] == own[:2] and set(with_image[2:]).isdisjoint(own)


async def test_a_request_that_grows_and_shrinks_has_the_ids_of_its_tokens():
    async with cache_of(tp_size=2) as cache, cache.request(TOKENS[:11]) as request:
        for draft in [1] * 2, [2] * 9:
            request.extend(draft)
            ids(request._chain)
            request.retract(len(draft))
        request.extend(TOKENS[11:])
        assert ids(request._chain) == ids(request._context.chain) == ids(chain_of(cache))


def test_a_pools_requests_have_the_same_ids_on_every_rank():
    first, second = (cache_of(tp_size=2, tp_rank=rank) for rank in range(2))
    grown = TokenKeys(first._calls, TOKENS[:11], None, None, None)
    grown.extend(TOKENS, 40)
    assert ids(grown.chain) == ids(chain_of(second))
    hashes = [b"%d" % block for block in range(10)]
    grown, whole = HashKeys(first._calls, hashes, 4, 11, None, None), HashKeys(second._calls, hashes, 4, 40, None, None)
    grown.extend(hashes, 40)
    assert ids(grown.chain) == ids(whole.chain) and len(set(ids(whole.chain))) == 5
