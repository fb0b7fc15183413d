"""A pool with `by_layer` reports a load before it is copied, and hands back or saves pages only after that."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvtier
from tests.api.pool.test_ranks import Group
from tests.support.hybrids import EVERY_KIND, FULL, SSM, computed, hybrid, prompt
from tests.support.paged_engine import PagedEngine, WrongKv, settings, settle
from tests.support.tensors import CHUNK, bits, random_kv, same, spec

TOKENS = [*prompt("a", 4), 1]
LAST = FULL.layers - 1


async def reported(cache, engine, prompts=(TOKENS,)):
    """Put prompts, and load them until polls have reported all. Return the pool, and each request with its table."""
    pool, loads = cache.attach(engine.pools, by_layer=True), []
    for tokens in prompts:
        await cache.put(tokens, computed(cache.spec, tokens[:64]), stop=64)
        loads.append((pool.request(tokens), engine.allocate(len(tokens))))
        loads[-1][0].load(loads[-1][1])
    hits = []
    while len(hits) < len(prompts):
        hits += (await pool.poll(timeout=10)).loaded
    assert [(hit.tokens, bool(hit.copied)) for _, hit in hits] == [(64, False)] * len(prompts)
    return pool, loads


@pytest.mark.parametrize("parts", [(FULL,), EVERY_KIND], ids=["rows", "hybrid"])
@pytest.mark.parametrize("model_thread", ["the loop's", "another"])
async def test_one_wait_covers_every_load_that_was_reported(layer_gate, parts, model_thread):
    def forward():
        for layer in range(FULL.layers):
            pool.wait_layer(layer)

    engine, prompts = PagedEngine(model := hybrid(*parts)), [TOKENS, [*prompt("b", 4), 1]]
    async with kvtier.KVCache(model, settings()) as cache:
        pool, loads = await reported(cache, engine, prompts)
        with pytest.raises(WrongKv):  # the control
            engine.check(TOKENS, 64, loads[0][1])
        layer_gate.let_soon()
        await asyncio.to_thread(forward) if model_thread == "another" else forward()
        for tokens, (request, table) in zip(prompts, loads, strict=True):
            engine.compute(tokens, 64, 65, table)
            request.computed(65, tokens, table)
        await settle(pool)
        assert not pool._tracker.arriving


@pytest.mark.parametrize("end", ["release", "preempt"])
async def test_pages_come_back_only_after_the_last_layer(layer_gate, end):
    engine = PagedEngine(model := hybrid(FULL))
    async with kvtier.KVCache(model, settings()) as cache:
        pool, ((request, table),) = await reported(cache, engine)
        getattr(request, end)(table)
        layer_gate.let(LAST)
        assert not (await pool.poll(timeout=0.02)).free
        layer_gate.let()
        while not (await pool.poll(timeout=10)).free:
            pass
        engine.check(TOKENS, 64, table)
        await pool.poll()
        assert not pool._tracker.arriving


async def test_tokens_that_were_computed_without_the_wait_are_refused(layer_gate):
    engine, tokens = PagedEngine(model := hybrid(FULL)), prompt("b", 1, TOKENS[:64])
    async with kvtier.KVCache(model, settings()) as cache:
        pool, ((request, table),) = await reported(cache, engine, [tokens])
        layer_gate.let()
        await settle(pool)  # the copy has ended by now, but may not have when the model ran
        pool.wait_layer(LAST - 1)
        with pytest.raises(kvtier.KVTierError, match="call wait_layer before each layer"):
            request.computed(80, tokens, table)
        await settle(pool)
        assert cache.lookup(tokens) == 64
        pool.wait_layer(LAST)
        engine.compute(tokens, 64, 80, table)
        request.computed(80, tokens, table)
        await settle(pool)
        assert cache.lookup(tokens) == 80


async def test_a_failed_copy_stops_the_model_until_its_request_is_released(layer_gate, caplog):
    engine = PagedEngine(model := hybrid(FULL))
    async with kvtier.KVCache(model, settings()) as cache:
        pool, ((request, table),) = await reported(cache, engine)
        layer_gate.error = RuntimeError("the bus is on fire")
        layer_gate.let()
        with pytest.raises(kvtier.KVTierError, match="incomplete"):
            pool.wait_layer(LAST)
        await settle(pool)
        with pytest.raises(kvtier.KVTierError, match="has not waited"):
            request.computed(65, TOKENS, table)
        request.release(table)
        pool.wait_layer(LAST)
    caplog.clear()


@pytest.mark.parametrize(("parts", "tokens"), [((FULL,), 48), ((FULL, SSM), 16)])
def test_ranks_agree_and_a_longer_load_does_not_overwrite_what_is_computed(parts, tokens, layer_gate):
    def serve(rank):
        engine = PagedEngine(model := hybrid(*parts))
        with kvtier.BlockingKVCache(model, settings()) as cache:
            for end in [16, 64] if rank else [16, 48]:
                cache.put(TOKENS, computed(model, TOKENS[:end]), stop=end)
            pool, table = cache.attach(engine.pools, all_reduce=group.of(rank), by_layer=True), engine.allocate(65)
            (request := pool.request(TOKENS)).load(table)
            while not (loaded := pool.poll(timeout=10).loaded):
                pass
            pool.wait_layer(LAST)
            other = [*TOKENS[:tokens], *[7] * (65 - tokens)]  # as a kernel whose results differ in their last bits
            engine.compute(other, loaded[0][1].tokens, 65, table)
            request.release(table)
            while not pool.poll(timeout=10).free:
                pass
            engine.check(other, 65, table)
            return loaded[0][1].tokens

    group = Group(2)
    layer_gate.let_soon()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(serve, range(2))) == [tokens] * 2


@pytest.mark.parametrize("by_layer", [False, True])
def test_a_pool_on_a_gpu_is_saved_after_its_compute_and_loaded_before_it(caller, by_layer):
    model = spec(head_dim=32)
    kv = random_kv(model, 64, device=caller.device)
    tensor, seen = torch.zeros_like(kv).repeat(1, 1, 2, 1, 1).unflatten(2, (-1, CHUNK)), torch.zeros_like(kv)
    with kvtier.BlockingKVCache(model, settings()) as cache, caller.on_own_stream():
        pool = cache.attach(tensor, by_layer=by_layer)
        caller.compute(lambda: tensor[:, :, :4].copy_(kv.unflatten(2, (-1, CHUNK))))
        pool.request(TOKENS).computed(64, TOKENS, range(4))
        assert cache.flush()
        pool.request(TOKENS).load(range(4, 8), after=False)
        while not pool.poll(timeout=10).loaded:
            pass
        for layer in range(model.layers):
            pool.wait_layer(layer)
            caller.launch(lambda layer=layer: bits(seen[layer]).copy_(bits(tensor[layer, :, 4:]).flatten(1, 2)))
        caller.stream.synchronize()
        assert same(seen, kv)
