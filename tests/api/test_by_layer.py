"""A get with `by_layer` returns once its length is settled, and the caller waits for each layer."""

import asyncio
import gc
import time
import weakref
from functools import partial

import pytest
import torch

import kvtier
from kvtier.engine.calls import layered
from kvtier.engine.calls.args import Outcome
from kvtier.engine.calls.layered import layer_groups
from tests.api.test_tensors import FORMS
from tests.support import hybrids
from tests.support.blocks import open_tier, settled, tier, until
from tests.support.tensors import CHUNK, bits, open_cache, random_kv, same, spec

MODEL = spec(head_dim=32)
TOKENS = list(range(4 * CHUNK))
KV = random_kv(MODEL, len(TOKENS))
LAST = MODEL.layers - 1


def arrived(out):
    return [same(out[layer], KV[layer]) for layer in range(MODEL.layers)]


async def in_flight(cache, get=None):
    """Put, and return the hit and the tensor of a get whose layers have yet to be let through."""
    await cache.put(TOKENS, KV)
    hit = await (get or partial(cache.get, TOKENS))(out := torch.zeros_like(KV), by_layer=True)
    assert (hit.tokens, hit.reason, bool(hit.copied)) == (len(TOKENS), None, False)
    return hit, out


@pytest.mark.parametrize("name", ["hbm", "host", "ssd"])
async def test_every_arrangement_is_whole_after_its_last_layer(device, name, store, layer_gate):
    layer_gate.let()
    extra = {"hbm": {"device": device}, "host": {}, "ssd": {"path": store}}[name]
    kv, before = KV.to(device), random_kv(MODEL, len(TOKENS), 1, device)
    async with open_cache(MODEL, **{name: {"capacity": "4MiB", **extra}}) as cache:
        await cache.put(TOKENS, kv)
        for form, start in zip(FORMS, [0, CHUNK, CHUNK + 4, 5] * len(FORMS), strict=False):
            out, read = FORMS[form](before.clone())
            hit = await cache.get(TOKENS, out, start=start, by_layer=True)
            hit.wait_layer(LAST)
            await hit.copied
            assert hit.by_tier == {name: len(TOKENS) - start}
            assert torch.equal(bits(read()), torch.cat([bits(before)[:, :, :start], bits(kv)[:, :, start:]], 2)), form
        await settled(cache)


async def test_layers_arrive_in_order_while_the_caller_blocks_the_event_loop(layer_gate):
    async with open_cache(MODEL) as cache:
        hit, out = await in_flight(cache)
        for layer in range(MODEL.layers):
            assert not arrived(out)[layer]
            layer_gate.let(1)
            hit.wait_layer(layer)
            assert arrived(out) == [own <= layer for own in range(MODEL.layers)]
        hit.copied.result(20)


@pytest.mark.parametrize("waits", [True, False], ids=["waited", "control"])
async def test_each_layers_compute_follows_its_copy_on_a_stream_that_runs_late(late_gpu, monkeypatch, waits):
    monkeypatch.setattr(layered, "GROUP_BYTES", 1)
    out, stream, seen = torch.zeros_like(KV), late_gpu.current_stream(), []
    async with open_cache(MODEL) as cache:
        await cache.put(TOKENS, KV)
        late_gpu.host_may_wait.clear()
        try:
            hit = await cache.get(TOKENS, out, by_layer=True)
            for layer in range(MODEL.layers):
                if waits:
                    hit.wait_layer(layer)
                stream.enqueue(lambda: seen.append(arrived(out)))
            assert not any(arrived(out)), "it is the stream that waits, and not the host"
            stream.synchronize()
        finally:
            late_gpu.host_may_wait.set()
    assert seen == [[waits and own <= layer for own in range(MODEL.layers)] for layer in range(MODEL.layers)]


async def test_its_copies_wait_for_the_compute_that_still_uses_its_pages(caller):
    out = torch.ones_like(KV, device=caller.device)
    async with open_cache(MODEL) as cache:
        await cache.put(TOKENS, KV.to(caller.device))
        caller.compute(bits(out).zero_)
        with caller.on_own_stream():
            (await cache.get(TOKENS, out, by_layer=True)).wait_layer(LAST)
        caller.stream.synchronize()
        assert same(out, KV)


@pytest.mark.parametrize("host_chunks", [0, 2, 8])
async def test_blocks_on_flash_are_verified_first_whether_or_not_ram_has_room(store, layer_gate, host_chunks):
    ssd, chunk_bytes = {"capacity": "4MiB", "path": store}, CHUNK * MODEL.bytes_per_token
    async with open_cache(MODEL, ssd=ssd) as cache:
        await cache.put(TOKENS, KV)
    with (store / "kvtier.store").open("r+b") as file:
        file.seek(file.read().index(bits(KV[1, 0, 3 * CHUNK]).numpy().tobytes()))
        file.write(b"damage")
    async with open_cache(
        MODEL, ssd=ssd, host={"capacity": host_chunks * chunk_bytes} if host_chunks else None
    ) as cache:
        hit = await cache.get(TOKENS, out := torch.zeros_like(KV), by_layer=True)
        assert (hit.tokens, hit.reason) == (3 * CHUNK, "damaged")
        late = min(host_chunks, 3) * CHUNK
        assert not bits(out[:, :, :late]).any() and same(hit.kv[:, :, late:], KV[:, :, late : 3 * CHUNK])
        layer_gate.let()
        hit.wait_layer(LAST)
        assert same(hit.kv, KV[:, :, : 3 * CHUNK]) and not bits(out[:, :, 3 * CHUNK :]).any()
        await settled(cache)


async def test_a_hit_may_lie_in_two_tiers_and_needs_no_out(device, layer_gate):
    layer_gate.let()
    hbm = {"capacity": 2 * CHUNK * MODEL.bytes_per_token, "device": device}
    async with open_cache(MODEL, hbm=hbm, host={"capacity": "1MiB"}) as cache:
        await cache.put(TOKENS, KV.to(device))
        await settled(cache)
        hit = await cache.get(TOKENS, by_layer=True)
        hit.wait_layer(LAST)
        await hit.copied
        assert hit.by_tier == {"hbm": 2 * CHUNK, "host": 2 * CHUNK} and same(hit.kv, KV)


async def test_a_hybrid_has_its_windows_and_states_on_return_and_its_rows_later(device, layer_gate):
    model, tokens = hybrids.hybrid(*hybrids.EVERY_KIND), hybrids.prompt("a", 5)
    out = {name: own.to(device) for name, own in hybrids.blank(model, len(tokens)).items()}
    async with open_cache(model) as cache:
        await hybrids.save(cache, tokens, 4 * CHUNK)
        hit = await cache.get(tokens, out, by_layer=True)
        assert [name for name, own in out.items() if hybrids.is_blank(own)] == ["full", "index"]
        layer_gate.let()
        hit.wait_layer(100)
        await hit.copied
        hybrids.check_restored(model, tokens, {name: own.cpu() for name, own in out.items()}, 4 * CHUNK)


async def test_a_hybrid_whose_checkpoint_is_lost_copies_no_rows_beyond_its_hit(monkeypatch):
    model, tokens = hybrids.hybrid(hybrids.FULL, hybrids.SSM), hybrids.prompt("a", 4)
    async with open_cache(model) as cache:
        await hybrids.save(cache, tokens, 2 * CHUNK)
        await hybrids.save(cache, tokens)
        load, lost = cache._engine._loader.load, []

        async def lose_first_checkpoint(args, **options):
            if args.layered is None and not lost:
                lost.append(args)
                return Outcome.nothing(args, kvtier.Reason.DAMAGED)
            return await load(args, **options)

        monkeypatch.setattr(cache._engine._loader, "load", lose_first_checkpoint)
        hit = await cache.get(tokens, out := hybrids.blank(model, len(tokens)), by_layer=True)
        await hit.copied
        hybrids.check_restored(model, tokens, out, hit.tokens)
        assert hit.tokens == 2 * CHUNK and hybrids.is_blank(out["full"][:, :, hit.tokens :])
        await settled(cache)


async def test_blocks_stay_pinned_until_the_last_layer(layer_gate):
    async with open_cache(MODEL, host={"capacity": KV.nbytes}, transfer={"when_busy": "drop"}) as cache:
        hit, out = await in_flight(cache)
        assert (await cache.put(TOKENS, torch.zeros_like(KV), tenant="other")).tokens == 0
        layer_gate.let()
        await hit.copied
        await settled(cache)
        assert all(arrived(out)) and (await cache.put(TOKENS, KV, tenant="other")).reason is None


async def test_a_purge_lets_a_hit_that_was_returned_arrive_and_then_erases_it(layer_gate):
    async with open_cache(MODEL) as cache:
        hit, out = await in_flight(cache)
        await cache.purge(everything=True)
        assert (await cache.get(TOKENS)).tokens == 0
        await cache.put(TOKENS, torch.ones_like(KV), tenant="other")
        layer_gate.let()
        await hit.copied
        assert all(arrived(out))
        await settled(cache)
        cache._engine.purges._scrubber.tick()
        await until(lambda: tier(cache, "host")["used_bytes"] == KV.nbytes)
        assert bits(KV[0, 0, 0]).numpy().tobytes() not in open_tier(cache, "host").arena._map[:]


@pytest.mark.parametrize("end", ["purge", "close"])
async def test_a_rate_spreads_the_layers_out_until_a_purge_or_a_close_waits_for_them(end):
    model = spec(layers=8, kv_heads=8, head_dim=128)
    kv, rate = random_kv(model, len(TOKENS)), {"hbm_read_rate": "64KiB/s"}  # 4 s for each layer
    async with open_cache(model, hbm={"capacity": "4MiB", "device": "cpu"}, transfer=rate) as cache:
        await cache.put(TOKENS, kv)
        hit = await cache.get(TOKENS, out := torch.zeros_like(kv), by_layer=True)
        hit.wait_layer(0)
        queued = await cache.get(TOKENS, torch.zeros_like(kv), by_layer=True, timeout=0.05)  # it gets no turn
        assert same(out[0], kv[0]) and not bits(out[1:]).any() and not bits(queued.kv).any()
        began_s = time.monotonic()
        await (cache.purge(everything=True) if end == "purge" else cache.close())
        await hit.copied, await queued.copied
        assert same(out, kv) and same(queued.kv, kv) and time.monotonic() - began_s < 20


async def test_a_close_waits_for_the_layers(layer_gate):
    async with open_cache(MODEL) as cache:
        hit, out = await in_flight(cache)
        layer_gate.let_soon()
    assert hit.copied and all(arrived(out))
    hit.wait_layer(LAST)


async def test_a_close_that_gives_up_on_the_layers_leaves_them_their_memory(layer_gate, monkeypatch):
    monkeypatch.setattr("kvtier.engine.core.STOP_TIMEOUT_S", 0.01)
    async with open_cache(MODEL, host={"capacity": "1MiB"}, transfer={"timeout": 0.2}) as cache:
        hit, out = await in_flight(cache)
    layer_gate.let()
    await hit.copied
    assert all(arrived(out))


@pytest.mark.parametrize("turns", range(8))
async def test_a_get_that_is_cancelled_leaves_nothing_running(turns):
    async with open_cache(MODEL) as cache:
        await cache.put(TOKENS, KV)
        getting = asyncio.ensure_future(cache.get(TOKENS, out := torch.zeros_like(KV), by_layer=True))
        for _ in range(turns + 1):
            await asyncio.sleep(0)
        getting.cancel()
        await asyncio.wait([getting])
        await settled(cache)
        assert not bits(out).any() if getting.cancelled() else all(arrived(out))


@pytest.mark.parametrize("end", ["close", "preempt"])
async def test_a_request_that_ends_still_completes_its_hit(layer_gate, end):
    async with open_cache(MODEL) as cache:
        hit, out = await in_flight(cache, (request := cache.request(TOKENS)).get)
        getattr(request, end)()
        await asyncio.sleep(0.01)
        assert not request.close() and not hit.copied
        layer_gate.let()
        await request.close()
        assert hit.copied and all(arrived(out))


async def test_a_requests_put_reads_only_after_the_last_layer(layer_gate):
    async with open_cache(MODEL) as cache, cache.request(TOKENS) as request:
        _, out = await in_flight(cache, request.get)
        await cache.purge(everything=True)
        layer_gate.let_soon()
        await request.put(out)
        assert same((await cache.get(TOKENS)).kv, KV)


async def test_a_copy_that_fails_is_raised_to_whoever_waits(layer_gate, caplog):
    async with open_cache(MODEL) as cache:
        hit, _ = await in_flight(cache)
        layer_gate.error = RuntimeError("the bus is on fire")
        layer_gate.let()
        with pytest.raises(kvtier.KVTierError, match="incomplete"):
            hit.wait_layer(0)
        await settled(cache)
    assert "on fire" in caplog.text
    caplog.clear()


def test_a_blocking_cache_and_its_requests_load_by_layer(layer_gate):
    with kvtier.BlockingKVCache(MODEL, kvtier.Settings(chunk_tokens=CHUNK)) as cache, cache.request(TOKENS) as request:
        cache.put(TOKENS, KV)
        for get in partial(cache.get, TOKENS), request.get:
            hit = get(out := torch.zeros_like(KV), by_layer=True)
            assert not any(arrived(out))
            layer_gate.let(MODEL.layers)
            hit.wait_layer(LAST)
            assert all(arrived(out))


async def test_a_hit_does_not_keep_a_pool_alive_once_it_is_copied():
    async with open_cache(MODEL) as cache:
        await cache.put(TOKENS, KV)
        hit = await cache.get(TOKENS, out := torch.zeros_like(KV), by_layer=True)
        await settled(cache)
        copy, storage = hit._layered, weakref.ref(out.untyped_storage())
        del hit, out
        await until(lambda: gc.collect() >= 0 and storage() is None)
        assert copy.copied


@pytest.mark.parametrize("enabled", [True, False])
async def test_misses_and_plain_gets_have_nothing_to_wait_for_and_misuse_is_refused(enabled):
    async with open_cache(MODEL, enabled=enabled) as cache:
        for hit in await cache.get(TOKENS, by_layer=True), await cache.get(TOKENS):
            hit.wait_layer(LAST)
            assert hit.copied and hit.tokens == 0
        with pytest.raises(kvtier.KVTierError, match="layer"):
            hit.wait_layer(-1)
        with pytest.raises(kvtier.KVTierError, match="by_layer must be True or False"):
            cache.get(TOKENS, by_layer=1)


@pytest.mark.parametrize(
    ("layer_mib", "max_mib", "counts"), [(8, 64, [2, 4, 8, 6]), (100, 64, [1] * 20), (2, 10, [5] * 4), (0.5, 64, [20])]
)
def test_groups_of_layers_start_small_and_double_up_to_their_limit(layer_mib, max_mib, counts):
    groups = list(layer_groups(20, int(20 * layer_mib) << 20, max_mib << 20))
    assert [len(group) for group in groups] == counts and [n for group in groups for n in group] == list(range(20))
