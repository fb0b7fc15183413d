"""Requests by tokens: async and blocking, and pages in place."""

import asyncio
import threading

import pytest
import torch

import kvtier
from tests.support.blocks import held_resources, settled, tier
from tests.support.tensors import CHUNK, open_cache, random_kv, same, spec

TOKENS = list(range(4 * CHUNK))


def read(hit):
    pool, table = hit.kv.pool, hit.kv.block_table
    return torch.cat([pool[:, :, page] for page in table], 2)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model", [spec(), spec(head_dim=7, dtype="float32"), spec(latent_dim=18)], ids=range(3))
async def test_pages_are_the_tier_itself_and_stay_right_while_it_churns(model, device):
    kv, capacity = random_kv(model, len(TOKENS), device=device), int(9.7 * CHUNK * model.bytes_per_token)
    async with open_cache(model, hbm={"capacity": capacity, "device": device}, host={"capacity": "4MiB"}) as cache:
        await cache.put(TOKENS, kv)
        for turn in range(8):
            await cache.put(TOKENS[: (1 + turn % 4) * CHUNK], kv, tenant=f"before {turn}")
            await cache.put(TOKENS, kv, tenant=f"also {turn}")
            async with cache.request([*TOKENS, 1, 2]) as request:
                hit = await request.pages()
                assert (hit.tokens, hit.reason, sum(hit.by_tier.values())) == (len(TOKENS), None, len(TOKENS))
                assert hit.kv.pool.untyped_storage().nbytes() == tier(cache, "hbm")["capacity_bytes"]
                for number in range(3):
                    await cache.put(TOKENS, random_kv(model, len(TOKENS), 1, device), tenant=f"{turn} {number}")
                assert same(read(hit), kv)
        assert tier(cache, "host")["hits"]


@pytest.mark.parametrize("end", ["close", "preempt"])
async def test_pages_stay_pinned_until_the_kernels_that_read_them_are_done(late_gpu, end):
    go_on, kv = threading.Event(), random_kv(spec(), len(TOKENS))
    async with open_cache(spec(), hbm={"capacity": kv.nbytes, "device": "cpu"}) as cache:
        await cache.put(TOKENS, kv)
        request, attention = cache.request(TOKENS), late_gpu.Stream()
        before = late_gpu.current_stream()
        late_gpu.use(attention)
        await request.pages()
        late_gpu.use(before)
        attention.enqueue(go_on.wait)
        getattr(request, end)()
        assert (await cache.put(TOKENS, kv, tenant="other")).reason == "full"
        assert not request.close()
        go_on.set()
        await request.close()
        assert (await cache.put(TOKENS, kv, tenant="other")).reason is None


async def test_a_turn_is_loaded_extended_token_by_token_and_found_by_the_next():
    kv, owner = random_kv(spec(), len(TOKENS)), {"tenant": "acme", "adapter": "lora"}
    async with open_cache(spec(), host={"capacity": "1MiB"}) as cache:
        await cache.put(TOKENS[:CHUNK], kv, **owner)
        async with cache.request(TOKENS[: 2 * CHUNK + 3], kind="chat", **owner) as request:
            hit = await request.get()
            assert (hit.tokens, hit.reason) == (CHUNK, "miss")
            for token in TOKENS[2 * CHUNK + 3 :]:
                await request.extend([token])
            assert (await request.put(kv, start=hit.tokens, stop=len(TOKENS))).tokens == len(TOKENS)
        assert same((await cache.get(TOKENS, **owner)).kv, kv)
        assert (await cache.explain(TOKENS)).cause == "never_stored"
        stats = cache.stats()
        assert (stats["tiers"]["host"]["decode_writes"], stats["get"]["asked_blocks"], stats["get"]["blocks"]) == (
            2,
            6,
            5,
        )
        moved = {(c["length"], c["kind"]): c["moved_bytes"] for c in stats["links"]["host_copy"]["classes"]}
        assert moved == {("short", ""): kv.nbytes * 5 // 4, ("short", "chat"): kv.nbytes}
        await settled(cache)


def test_a_blocking_loop_polls_its_requests():
    kv, long_context = random_kv(spec(), len(TOKENS)), {"threshold_tokens": CHUNK, "slots": 1}
    settings = kvtier.Settings(chunk_tokens=CHUNK, hbm={"capacity": "1MiB", "device": "cpu"}, long_context=long_context)
    with kvtier.BlockingKVCache(spec(), settings) as cache:
        with cache.request(TOKENS[:-1]) as first:
            second, late = cache.request(TOKENS), cache.request(TOKENS, timeout=0.01)
            with pytest.raises(kvtier.Overloaded):
                late.ready.result()
            late.close()
            pages = second.submit_pages()
            first.report_prefill(len(TOKENS) - 1, 100.0)
            first.extend(TOKENS[-1:])
            assert (first.state, first.put(kv, stop=len(TOKENS)).tokens) == ("decode", len(TOKENS))
            assert not second.ready and not pages.done()
        assert second.ready and same(read(pages.result()), kv)
        second.close(done=True).result()
        cache.done(TOKENS)
        assert cache.explain(TOKENS).cause is None
        assert not held_resources(cache)


async def test_a_request_belongs_to_the_caches_loop():
    async with open_cache(spec()) as cache:
        with pytest.raises(kvtier.KVTierError, match="event loop that opened it"):
            await asyncio.to_thread(cache.request, TOKENS)


async def test_a_long_request_hashes_no_token_twice_and_stores_what_a_plain_get_finds(monkeypatch):
    model, tokens = spec(), list(range(303 * CHUNK))
    kv = random_kv(model, len(tokens))
    async with open_cache(model, host={"capacity": "32MiB"}) as cache:
        async with cache.request(tokens[: 300 * CHUNK]) as request:
            await request.put(kv)
            with monkeypatch.context() as patch:
                patch.delattr(kvtier.keys, "chained_keys")
                patch.delattr(kvtier.keys, "sha256")
                for start in range(300 * CHUNK, len(tokens), CHUNK):
                    request.extend(tokens[start : start + CHUNK])
                    assert (await request.put(kv, start=start, stop=start + CHUNK)).tokens == start + CHUNK
        assert same((await cache.get(tokens)).kv, kv)


@pytest.mark.parametrize("way", ["into out", "into a new tensor", "request", "pages"])
async def test_every_way_to_load_counts_each_block_that_it_asked_for_once(store, way):
    kv = random_kv(spec(), len(TOKENS))
    tiers = {"host": {"capacity": "1MiB"}, "ssd": {"path": store, "capacity": "8MiB"}}
    async with open_cache(spec(), **tiers) as cache:
        await cache.put(TOKENS, kv, stop=CHUNK)
    async with open_cache(spec(), hbm={"capacity": "1MiB", "device": "cpu"}, **tiers) as cache:
        if way.startswith("into"):
            await cache.get(TOKENS, kv if way == "into out" else None)
        else:
            async with cache.request(TOKENS) as request:
                await (request.pages() if way == "pages" else request.get())
        stats = cache.stats()
    assert (sum(each["hits"] for each in stats["tiers"].values()), stats["get"]["asked_blocks"]) == (1, 4)
