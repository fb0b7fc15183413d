"""A real GPU as an engine leaves it: nearly full, and busy. These tests need the card to themselves."""

import asyncio
import os
import random
from collections import Counter

import pytest
import torch

import kvtier
from tests.api.test_tensors import separate_pools
from tests.support.gpu_callers import no_memory_left
from tests.support.tensors import bits, open_cache, spec

pytestmark = [pytest.mark.gpu, pytest.mark.driver]

MODEL = spec(layers=32, kv_heads=8, head_dim=128)  # 32 MiB a chunk
CHUNK, PAGE = 256, 16
HOST = {"chunk_tokens": CHUNK, "host": {"capacity": "1GiB"}, "gpu": {"device": "cuda"}}


@pytest.fixture(autouse=True)
def _memory_given_back():
    yield
    torch.cuda.empty_cache()


def noise(*shape):
    return torch.empty(shape, dtype=torch.int16, device="cuda").random_(-(2**15), 2**15).view(torch.bfloat16)


def is_same(left, right):
    return torch.equal(bits(left), bits(right))


@pytest.mark.parametrize("form", ["one tensor", "a tensor for each layer", "heads before tokens"])
async def test_a_pool_that_takes_most_of_the_card_is_right_at_both_ends(form):
    tokens, kv = range(4 * CHUNK), noise(*MODEL.shape(4 * CHUNK))
    pages, count = int(0.8 * torch.cuda.mem_get_info()[0]) // (PAGE * MODEL.bytes_per_token), 4 * CHUNK // PAGE
    table = [*range(count // 2), *range(pages - count // 2, pages)]
    random.Random(0).shuffle(table)
    if form == "one tensor":
        pool = kv.new_zeros(32, 2, pages, PAGE, 8, 128)
    elif form == "a tensor for each layer":
        pool = [kv.new_zeros(2, pages, PAGE, 8, 128) for _ in range(32)]
    else:
        pool = [kv.new_zeros(pages, 2, 8, PAGE, 128).permute(1, 0, 3, 2, 4) for _ in range(32)]
    async with open_cache(MODEL, **HOST) as cache:
        await cache.put(tokens, kv)
        await cache.get(tokens, kvtier.Paged(pool, table))
        for layer, wanted in zip(pool, kv, strict=True):
            assert is_same(layer[:, table].flatten(1, 2), wanted)
            assert not any(bits(plane[count // 2 : pages - count // 2]).any() for plane in layer)
        await cache.put(tokens, kvtier.Paged(pool, table), tenant="back")
        assert is_same((await cache.get(tokens, torch.zeros_like(kv), tenant="back")).kv, kv)


async def test_the_first_calls_work_on_a_card_with_no_memory_left():
    tokens, kv = range(4 * CHUNK), noise(*MODEL.shape(4 * CHUNK))
    (source, _), (out, read) = separate_pools(kv), separate_pools(torch.zeros_like(kv))
    async with open_cache(MODEL, **HOST | {"hbm": {"capacity": "64MiB"}}) as cache:
        with no_memory_left():
            assert (await cache.put(tokens, source)).reason is None
            assert await cache.flush()
            assert (await cache.get(tokens, out, stop=2 * CHUNK)).reason is None
            await (await cache.get(tokens, out, start=2 * CHUNK - 8, by_layer=True)).copied
            assert (await cache.get(tokens)).reason == "full"
    assert is_same(read(), kv)


@pytest.mark.filterwarnings("ignore:.*use of fork")
async def test_a_fork_leaves_the_pinned_pages_where_the_driver_has_them():
    tokens, kv = range(CHUNK), noise(*MODEL.shape(CHUNK))
    async with open_cache(MODEL, **HOST) as cache:
        await cache.put(tokens, kv.cpu(), tenant="before")
        read_end, write_end = os.pipe()
        if not (child := os.fork()):
            os.close(write_end), os.read(read_end, 1), os._exit(0)
        try:
            await cache.put(tokens, kv.cpu(), tenant="after")
            for tenant in "before", "after":
                assert is_same((await cache.get(tokens, torch.zeros_like(kv), tenant=tenant)).kv, kv)
        finally:
            os.close(write_end), os.close(read_end), os.waitpid(child, 0)


async def test_many_callers_beside_a_matmul_get_no_wrong_byte_from_tiers_that_are_too_small(store):
    async def caller(seed):
        chance, out = random.Random(seed), torch.zeros_like(prompts[0])
        for _ in range(25):
            number, count = chance.randrange(len(prompts)), CHUNK * chance.choice([1, 3, 12])
            tokens, kv = [number] * count, prompts[number]
            torch.mm(matrix, matrix, out=product)
            if chance.random() < 0.4:
                calling = cache.put(tokens, kv)
            else:
                out.zero_()
                calling = cache.get(tokens, out, by_layer=chance.random() < 0.3)
            try:
                result = await asyncio.wait_for(calling, chance.choice([None, None, None, 0.003]))
            except TimeoutError:
                seen["cancelled"] += 1
                continue
            if isinstance(result, kvtier.Hit):
                result.wait_layer(MODEL.layers)
                assert is_same(out[:, :, : result.tokens], kv[:, :, : result.tokens])
                seen.update(result.by_tier)

    prompts, seen = [noise(*MODEL.shape(12 * CHUNK)) for _ in range(5)], Counter()
    matrix, product = noise(4096, 4096), noise(4096, 4096)
    tiers = {"hbm": {"capacity": "512MiB"}, "ssd": {"capacity": "3GiB", "path": store}, "transfer": {"timeout": 60}}
    async with open_cache(MODEL, **HOST | tiers) as cache:
        await asyncio.gather(*map(caller, range(6)))
    assert all(seen[name] for name in ("hbm", "host", "ssd", "cancelled"))
