"""Whose KV a block is. Anything that changes the bytes changes the key."""

import numpy as np
import pydantic
import pytest
import torch

from tests.support.tensors import CHUNK, open_cache, random_kv, same, spec

TOKENS = list(range(4 * CHUNK))


async def found_after_a_restart(store, written, asked, chunk_tokens=CHUNK):
    ssd = {"path": store, "capacity": "4MiB"}
    async with open_cache(written, ssd=ssd) as cache:
        assert (await cache.put(TOKENS, random_kv(written, len(TOKENS)))).tokens == len(TOKENS)
    async with open_cache(asked, ssd=ssd, chunk_tokens=chunk_tokens) as cache:
        return (await cache.get(TOKENS)).tokens


@pytest.mark.parametrize(
    ("written", "asked"),
    [
        ({}, {"model": "org/other"}),
        ({}, {"revision": "b"}),
        ({"model": "ab", "revision": "c"}, {"model": "a", "revision": "bc"}),
        ({}, {"dtype": "float16"}),
        ({"dtype": "float8_e4m3fn"}, {"dtype": "float8_e5m2"}),
        ({"dtype": "float8_e4m3fn"}, {"dtype": "float8_e4m3fnuz"}),
        ({}, {"layout": "scaled"}),
        ({}, {"kv_heads": 4, "head_dim": 4}),
        ({}, {"layers": 6, "kv_heads": 1}),
        ({}, {"latent_dim": 32}),
        ({}, {"tp_size": 2}),
        ({"tp_size": 2}, {"tp_size": 2, "tp_rank": 1}),
        ({}, {"pp_size": 2}),
        ({"pp_size": 2}, {"pp_size": 2, "pp_rank": 1}),
    ],
    ids=str,
)
async def test_another_spec_with_blocks_of_the_same_size_gives_no_hit(store, written, asked):
    assert spec(**written).bytes_per_token == spec(**asked).bytes_per_token
    assert await found_after_a_restart(store, spec(**written), spec(**asked)) == 0


async def test_another_chunk_size_gives_no_hit(store):
    assert await found_after_a_restart(store, spec(), spec(), 2 * CHUNK) == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "BF16", torch.bfloat16])
async def test_the_same_spec_hits_however_it_is_spelt(store, dtype):
    assert await found_after_a_restart(store, spec(), spec(dtype=dtype)) == len(TOKENS)


async def test_every_rank_reads_the_latent_that_one_wrote(store):
    written, asked = (spec(latent_dim=24, tp_size=2, tp_rank=rank) for rank in (0, 1))
    assert await found_after_a_restart(store, written, asked) == len(TOKENS)


async def test_each_tenant_adapter_and_media_has_its_own_kv():
    owners = [
        {},
        *({field: text} for field in ("tenant", "adapter", "media") for text in ("", "x")),
        {"adapter": b"x"},
        {"tenant": "ab", "adapter": "c"},
        {"tenant": "a", "adapter": "bc"},
        {"media": ["a", "b"]},
        {"media": ["b", "a"]},
        {"media": "ab"},
    ]
    async with open_cache(spec()) as cache:
        for seed, owner in enumerate(owners):
            assert cache.lookup(TOKENS, **owner) == await cache.find(TOKENS, **owner) == 0
            await cache.put(TOKENS, random_kv(spec(), len(TOKENS), seed), **owner)
        for seed, owner in enumerate(owners):
            assert same((await cache.get(TOKENS, **owner)).kv, random_kv(spec(), len(TOKENS), seed))


async def test_a_chunk_stands_for_all_the_tokens_before_it():
    async with open_cache(spec()) as cache:
        await cache.put(TOKENS, random_kv(spec(), len(TOKENS)))
        assert cache.lookup(TOKENS[CHUNK:]) == 0
        for changed in (0, CHUNK - 1, CHUNK, 4 * CHUNK - 1):
            assert cache.lookup([*TOKENS[:changed], 999, *TOKENS[changed + 1 :]]) == changed // CHUNK * CHUNK


async def test_tokens_are_a_list_an_array_or_a_tensor():
    forms = (tuple(TOKENS), np.array(TOKENS, np.uint8), torch.tensor(TOKENS), torch.tensor([TOKENS, TOKENS]).T[:, 0])
    async with open_cache(spec()) as cache:
        await cache.put(TOKENS, random_kv(spec(), len(TOKENS)))
        assert [cache.lookup(form) for form in forms] == [len(TOKENS)] * 4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dtype": "int4"}, "dtype"),
        ({"dtype": "fp8"}, "dtype"),
        ({"layers": 0}, "layers"),
        ({"model": ""}, "model"),
        ({"head_dim": None}, "give kv_heads and head_dim"),
        ({"latent_dim": 8, "kv_heads": 1}, "latent_dim alone"),
        ({"tp_rank": 1}, "must be below tp_size"),
        ({"heads": 3}, "heads"),
    ],
)
def test_a_bad_spec_names_its_cause(changes, cause):
    with pytest.raises(pydantic.ValidationError, match=cause):
        spec(**changes)
