"""Stopping a request's load, and taking its tokens back."""

import asyncio
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvtier
from kvtier.keys import pack_tokens
from kvtier.token_keys import ChainSeed, TokenHasher
from tests.support.blocks import chain, payloads, ssd_cache
from tests.support.drives import Faults, is_index
from tests.support.hybrids import FULL, SSM, blank, hybrid, is_blank, prompt, save
from tests.support.tensors import CHUNK, open_cache, random_kv, same, spec

TOKENS = prompt("a", 4)


async def hang_reads(faults, get):
    faults.hung, faults.only = {"read"}, lambda commands: not is_index(commands)
    loading = asyncio.ensure_future(get)
    while not faults.waiting:
        await asyncio.sleep(0.001)
    return loading


@pytest.mark.parametrize("end", ["close", "preempt"])
@pytest.mark.parametrize("model", [hybrid(FULL), hybrid(FULL, SSM)])
async def test_a_get_ends_with_its_request_and_then_leaves_the_callers_memory_alone(model, end, store, monkeypatch):
    faults = Faults(monkeypatch)
    async with open_cache(model, ssd={"path": store, "capacity": "16MiB"}, transfer={"timeout": 600}) as cache:
        await save(cache, TOKENS)
        await cache.flush()
        request = cache.request(TOKENS)
        loading = await hang_reads(faults, request.get(out := blank(model, len(TOKENS))))
        getattr(request, end)()
        hit = await loading
        assert (hit.tokens, hit.reason) == (0, "cancelled")
        faults.release()
        await asyncio.sleep(0.05)
        assert all(map(is_blank, out.values()))
        if end == "preempt":
            assert (await request.get(out)).tokens == len(TOKENS)


async def test_a_get_that_has_not_begun_when_its_request_is_preempted_never_does():
    async with open_cache(model := hybrid(FULL)) as cache:
        await save(cache, TOKENS)
        request = cache.request(TOKENS)
        get = request.get(out := blank(model, len(TOKENS)))
        request.preempt()
        assert (await get).reason == "cancelled" and is_blank(out["full"]) and request.state == "waiting"


async def test_a_close_is_done_only_once_a_drive_has_let_go_of_the_callers_memory(store, monkeypatch):
    faults, keys = Faults(monkeypatch), chain("a", 2)
    memory = torch.empty(3 * 4096, dtype=torch.uint8)
    buffers = memory[-memory.data_ptr() % 4096 :][:8192].split(4096)
    async with ssd_cache(store) as cache:
        await cache.put(keys, payloads(keys, 4096))
        await cache.flush()
        request = cache.request(keys)
        loading = await hang_reads(faults, request.get(list(buffers), zero_copy=True))
        closed = request.close()
        await asyncio.sleep(0.05)
        assert not closed and not loading.done()
        faults.release()
        await closed
        assert (await loading).each == [False, False]


@given(st.integers(0, 9), st.lists(st.integers(-9, 9), max_size=12), st.sets(st.integers(0, 30), max_size=3))
def test_keys_after_any_extends_and_retracts_are_those_of_the_tokens_that_are_left(first, changes, media):
    seed, tokens = ChainSeed.of(bytes(16), bytes(16), None, dict.fromkeys(media, "image"), 4), list(range(first))
    keys = seed.keys(pack_tokens(tokens))
    hasher = TokenHasher(seed, pack_tokens(tokens), keys)
    for number, change in enumerate(changes):
        if change >= 0:
            tokens += [number] * change
            keys += hasher.extend(pack_tokens([number] * change))
        else:
            hasher.retract(count := min(-change, len(tokens) - first))
            del tokens[len(tokens) - count :], keys[len(tokens) // 4 :]
        assert keys == seed.keys(pack_tokens(tokens))


async def test_rejected_drafts_are_taken_back_across_a_chunks_edge():
    kv, events = random_kv(spec(), len(TOKENS)), []
    async with open_cache(spec()) as cache:
        cache.subscribe(events.append)
        async with cache.request(TOKENS[:30]) as request:
            request.extend([TOKENS[30], 7, 7, 7])
            request.retract(3)
            request.extend(TOKENS[31:50])
            with pytest.raises(kvtier.KVTierError, match="cannot take back 21 tokens, since extend has added only 20"):
                request.retract(21)
            assert (await request.put(kv)).tokens == 3 * CHUNK
        assert same((await cache.get(TOKENS)).kv, kv[:, :, : 3 * CHUNK])
        while not events:
            await asyncio.sleep(0.001)
        assert [token for event in events for note in event.notes for token in json.loads(note)["tokens"]] == TOKENS[
            :48
        ]
