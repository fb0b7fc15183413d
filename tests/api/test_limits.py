"""Each limit can be reached, and a call beyond it is refused by name before anything is hashed, copied or stored."""

import inspect
import itertools
import mmap
from pathlib import Path

import numpy as np
import pytest
import torch
from pydantic import ValidationError

import kvtier
from kvtier import KVTierError, keys, limits
from kvtier.limits import (
    MAX_BLOCK_BYTES,
    MAX_KEY_BYTES,
    MAX_KEYS,
    MAX_MEDIA,
    MAX_NAME_LENGTH,
    MAX_NOTE_BYTES,
    MAX_PARTS,
    MAX_TOKENS,
)
from tests.support.blocks import MIB, chain, empties, held_resources, tier
from tests.support.tensors import CHUNK, random_kv, spec
from tests.trust.fuzzing import memory_within

SETTINGS = {"chunk_tokens": CHUNK, "host": {"capacity": MIB}}
NAME, TOKENS, KV = "n" * MAX_NAME_LENGTH, list(range(CHUNK)), random_kv(spec(), CHUNK)


async def done(result):
    return await result if inspect.iscoroutine(result) else result


async def extend(request, more):
    try:
        return request.extend(more)
    finally:
        request.close()


SHARED_CALLS = {
    "lookup": lambda cache, names, **whose: cache.lookup(names, **whose),
    "find": lambda cache, names, **whose: cache.find(names, **whose),
    "explain": lambda cache, names, **whose: cache.explain(names, **whose),
    "done": lambda cache, names, **whose: cache.done(names, **whose),
    "request": lambda cache, names, **whose: cache.request(names, **whose).close(),
    "purge": lambda cache, names, tenant=None, **rest: cache.purge(prefix=names, prefix_tenant=tenant, **rest),
}
BLOCK_CALLS = SHARED_CALLS | {
    "put": lambda cache, names, **whose: cache.put(names, [b"x"], **whose),
    "get": lambda cache, names, **whose: cache.get(names, empties(1, 1), **whose),
    "put after": lambda cache, names, **whose: cache.put([b"next"], [b"x"], prefix=names, **whose),
    "extend": lambda cache, names, **whose: extend(cache.request([], **whose), names),
}
KV_CALLS = SHARED_CALLS | {
    "put": lambda cache, tokens, **whose: cache.put(tokens, KV, **whose),
    "get": lambda cache, tokens, **whose: cache.get(tokens, **whose),
    "extend": lambda cache, tokens, **whose: extend(cache.request([], **whose), tokens),
}


async def opened(how, plain, blocking, first):
    cache = (blocking if how == "blocking" else plain)(first, kvtier.Settings(**SETTINGS))
    if how != "blocking":
        await cache.open()
    return cache


@pytest.fixture(params=["asyncio", "blocking"])
async def blocks(request):
    yield (cache := await opened(request.param, kvtier.BlockCache, kvtier.BlockingBlockCache, "test"))
    await done(cache.close())


@pytest.fixture(params=["asyncio", "blocking"])
async def kv(request):
    yield (cache := await opened(request.param, kvtier.KVCache, kvtier.BlockingKVCache, spec()))
    await done(cache.close())


async def refused(cache, calls, limit, names, **whose):
    """`names` makes the keys or the tokens. Hashing or reading that many would take more memory than is allowed."""
    for call in calls.values():
        given = names()
        with memory_within(MIB), pytest.raises(KVTierError, match=f"limit of {limit:,}"):
            await done(call(cache, given, **whose))
    assert tier(cache, "host")["writes"] == 0


async def accepted(cache, calls, names, **whose):
    for call in calls.values():
        await done(call(cache, names, **whose))
    assert tier(cache, "host")["writes"] > 0


async def test_a_key_may_have_4_kib(blocks):
    wide = memoryview(np.zeros(MAX_KEY_BYTES // 8 + 1, np.int64))
    for key in (bytes(MAX_KEY_BYTES + 1), bytearray(MAX_KEY_BYTES + 1), wide):
        await refused(blocks, BLOCK_CALLS, MAX_KEY_BYTES, lambda key=key: [key])
    for key in (bytes(MAX_KEY_BYTES), bytearray(MAX_KEY_BYTES), wide[1:]):
        await accepted(blocks, BLOCK_CALLS, [key])


async def test_too_many_keys_are_refused_unread(blocks):
    for names in ([b"k"] * (MAX_KEYS + 1), range(10**30)):
        await refused(blocks, BLOCK_CALLS, MAX_KEYS, lambda names=names: names)


async def test_an_endless_iterator_of_keys_is_read_only_up_to_the_limit(blocks, monkeypatch):
    for module in (keys, limits):
        monkeypatch.setattr(module, "MAX_KEYS", 100)
    await refused(blocks, BLOCK_CALLS, 100, lambda: itertools.repeat(b"k"))
    await refused(blocks, BLOCK_CALLS, MAX_KEY_BYTES, lambda: (bytes(64 << 10) for _ in itertools.count()))
    assert blocks.lookup(iter(chain("a", 100))) == 0


def test_a_batch_may_have_a_million_keys():
    assert len(keys.block_keys(keys.NO_KEY, keys.NO_KEY, itertools.repeat(b"k", MAX_KEYS))) == MAX_KEYS
    with pytest.raises(KVTierError, match="limit of 1,048,576"):
        keys.block_keys(keys.NO_KEY, keys.NO_KEY, itertools.repeat(b"k"))


async def test_a_prefix_and_what_extends_a_request_count_towards_the_chain(blocks, monkeypatch):
    monkeypatch.setattr(limits, "MAX_KEYS", 4)
    names, request = chain("a", 5), blocks.request(chain("a", 3))
    for form in (list, iter):
        with pytest.raises(KVTierError, match="limit of 4"):
            await done(blocks.put(form(names[3:]), [b"x"] * 2, prefix=form(names[:3])))
        with pytest.raises(KVTierError, match="limit of 4"):
            request.extend(form(names[3:]))
    request.extend(names[3:4])
    assert (await done(request.put([b"x"] * 4))).blocks == 4
    request.close()


async def test_a_block_may_have_1_gib(blocks):
    with mmap.mmap(-1, MAX_BLOCK_BYTES + 1) as untouched:
        array = np.frombuffer(untouched, np.uint8)
        for call, block in itertools.product((blocks.put, blocks.get), (array, [array[:-1], array[-1:]])):
            with pytest.raises(KVTierError, match=r"limit .* 1 GiB"):
                await done(call([b"k"], [block]))
        assert (await done(blocks.put([b"k"], [bytes(MAX_BLOCK_BYTES)]))).reason == "full"
        del array, block
    assert not held_resources(blocks)


async def test_endless_buffers_are_refused_unread(blocks):
    request = blocks.request([b"k"])
    for buffers in (itertools.repeat(b"x"), range(10**30)):
        with pytest.raises(KVTierError, match="buffers"):
            await done(blocks.put([b"k"], buffers))
        with pytest.raises(KVTierError, match="buffers"):
            await done(request.put(buffers))
    request.close()


def test_a_chunk_may_have_1_gib():
    tokens = MAX_BLOCK_BYTES // (even := spec(layers=4)).bytes_per_token
    assert kvtier.KVCache(even, kvtier.Settings(chunk_tokens=tokens)).spec == even
    for kind in (kvtier.KVCache, kvtier.BlockingKVCache):
        with pytest.raises(KVTierError, match="limit of 1 GiB"):
            kind(even, kvtier.Settings(chunk_tokens=tokens + 1))


async def test_a_tenant_and_a_namespace_may_have_4096_characters(blocks):
    await refused(blocks, BLOCK_CALLS, MAX_NAME_LENGTH, lambda: [b"k"], tenant=NAME + "n")
    for call in (type(blocks), blocks.namespace, lambda name: blocks.purge(tenant=name)):
        with pytest.raises(KVTierError, match="4,097 characters, more than the limit of 4,096"):
            await done(call(NAME + "n"))
    await accepted(blocks.namespace(NAME), BLOCK_CALLS, [b"k"], tenant=NAME)


async def test_each_name_of_a_kv_call_may_have_4096_characters(kv):
    for whose in ({"tenant": NAME + "n"}, {"adapter": bytes(4097)}, {"media": NAME + "n"}, {"media": ["", NAME + "n"]}):
        await refused(kv, KV_CALLS, MAX_NAME_LENGTH, lambda: TOKENS, **whose)
    await refused(kv, KV_CALLS, MAX_MEDIA, lambda: TOKENS, media=["m"] * (MAX_MEDIA + 1))
    await accepted(kv, KV_CALLS, TOKENS, tenant=NAME, adapter=bytes(4096), media=[NAME])


@pytest.mark.parametrize("field", ["model", "revision", "layout"])
def test_each_name_in_a_spec_may_have_4096_characters(field):
    assert getattr(spec(**{field: NAME}), field) == NAME
    with pytest.raises(ValidationError, match=f"(?s){field}.*at most 4096 characters"):
        spec(**{field: NAME + "n"})


async def test_too_many_tokens_or_chunks_are_refused_unread(kv):
    beyond = MAX_TOKENS + 1
    for tokens in (range(beyond), range(10**30), np.broadcast_to(1, beyond), torch.ones(1, dtype=int).expand(beyond)):
        await refused(kv, KV_CALLS, MAX_TOKENS, lambda tokens=tokens: tokens)
    await refused(kv, KV_CALLS, MAX_KEYS, lambda: range((MAX_KEYS + 1) * CHUNK))
    for call in KV_CALLS.values():
        with pytest.raises(KVTierError, match="flat list"):
            await done(call(kv, itertools.count()))
    with pytest.raises(KVTierError, match=f"block_table has more entries than the limit of {MAX_TOKENS:,}"):
        await done(kv.put(TOKENS, kvtier.Paged(KV.unsqueeze(2), range(beyond))))


async def test_what_extends_a_request_counts_towards_its_tokens(kv, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOKENS", CHUNK)
    request = kv.request(TOKENS[:-1])
    with pytest.raises(KVTierError, match=f"limit of {CHUNK}"):
        request.extend([7, 7])
    request.extend(TOKENS[-1:])
    assert (await done(request.put(KV, stop=CHUNK))).tokens == kv.lookup(TOKENS) == CHUNK
    request.close()


def test_the_api_page_states_each_limit():
    section = (Path(__file__).parents[2] / "docs/api.md").read_text().split("## Limits")[1].split("\n## ")[0]
    stated = [row.split("|")[2].split()[0] for row in section.splitlines() if row.startswith("| ")][1:]
    numbers = MAX_KEY_BYTES, MAX_BLOCK_BYTES >> 30, MAX_KEYS, MAX_TOKENS, MAX_NAME_LENGTH, MAX_MEDIA
    numbers += MAX_PARTS, MAX_BLOCK_BYTES >> 30, MAX_NOTE_BYTES
    assert stated == [f"{number:,}" for number in numbers]
