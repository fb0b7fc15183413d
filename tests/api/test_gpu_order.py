"""Copies and the caller's compute wait for each other: on streams that run as late as they may, and on a real GPU."""

import asyncio
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import kvtier
from kvtier.memory import gpu, pinning
from tests.support import hybrids
from tests.support.blocks import settled, tier, until
from tests.support.late_gpu import LateGpu
from tests.support.tensors import CHUNK, bits, open_cache, random_kv, same, spec

TOKENS = list(range(4 * CHUNK))
KV = random_kv(spec(), len(TOKENS))


@pytest.fixture(params=["hbm", "host", "ssd"])
def tiers(request, caller, store):
    extra = {"hbm": {"device": caller.device}, "host": {}, "ssd": {"path": store}}[request.param]
    return {request.param: {"capacity": "4MiB", **extra}}


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.driver)], ids=["fenced", "control"])
def fenced(request, monkeypatch):
    """The control takes the fence on a stream that has nothing to do with the caller."""
    if not request.param:
        fence = gpu.Gpu.fence
        monkeypatch.setattr(gpu.Gpu, "fence", lambda self, stream=None: fence(self, stream or self.api.Stream()))
    return request.param


async def warm(cache, caller):
    """First use allocates and loads kernels, which would make the device catch up by chance."""
    kv = KV.to(caller.device, copy=True)
    await cache.put(TOKENS, kv, tenant="warm")
    await cache.get(TOKENS, kv, tenant="warm")
    bits(kv).zero_()
    await settled(cache)


async def test_a_put_waits_for_the_compute_that_makes_the_kv(caller, tiers, fenced):
    computed, kv = KV.to(caller.device), torch.zeros_like(KV, device=caller.device)
    async with open_cache(spec(), **tiers) as cache:
        await warm(cache, caller)
        caller.compute(lambda: kv.copy_(computed))
        with caller.on_own_stream():
            putting = cache.put(TOKENS, kv)
        await putting
        assert same((await cache.get(TOKENS)).kv, KV) == fenced


async def test_a_get_waits_for_the_compute_that_still_uses_its_pages(caller, tiers, fenced):
    out = torch.ones_like(KV, device=caller.device)
    async with open_cache(spec(), **tiers) as cache:
        await warm(cache, caller)
        await cache.put(TOKENS, KV.to(caller.device))
        caller.compute(bits(out).zero_)
        with caller.on_own_stream():
            getting = cache.get(TOKENS, out)
        await getting
        caller.stream.synchronize()
        assert same(out, KV) == fenced


async def test_windows_and_states_wait_for_the_callers_compute_too(caller, tiers, fenced):
    model = hybrids.hybrid(*hybrids.EVERY_KIND)
    wanted = {name: own.to(caller.device) for name, own in hybrids.computed(model, TOKENS).items()}
    kv = {name: torch.zeros_like(own) for name, own in wanted.items()}
    async with open_cache(model, **tiers) as cache:
        await cache.put(TOKENS, kv, tenant="warm")
        caller.compute(lambda: [kv[name].copy_(own) for name, own in wanted.items()])
        with caller.on_own_stream():
            putting = cache.put(TOKENS, kv)
        await putting
        got = {name: own.cpu() for name, own in (await cache.get(TOKENS)).kv.items()}
    with nullcontext() if fenced else pytest.raises(AssertionError, match="wrong bytes"):
        hybrids.check_restored(model, TOKENS, got, len(TOKENS))


def test_a_blocking_call_takes_the_stream_of_the_thread_that_makes_it(caller, fenced):
    computed, kv = KV.to(caller.device), torch.zeros_like(KV, device=caller.device)
    with kvtier.BlockingKVCache(spec(), kvtier.Settings(chunk_tokens=CHUNK, host={"capacity": "1MiB"})) as cache:
        cache.put(TOKENS, kv, tenant="warm")
        caller.compute(lambda: kv.copy_(computed))
        with caller.on_own_stream():
            future = cache.submit_put(TOKENS, kv)
        future.result()
        assert same(cache.get(TOKENS).kv, KV) == fenced


@pytest.mark.parametrize("waits", [True, False], ids=["waited", "control"])
async def test_compute_that_follows_a_get_sees_its_copies(late_gpu, monkeypatch, waits):
    out = torch.zeros_like(KV)
    async with open_cache(spec()) as cache:
        await cache.put(TOKENS, KV)
        if not waits:
            monkeypatch.setattr(gpu.Gpu, "synchronize", lambda *_: None)
        await cache.get(TOKENS, out)
        assert same(out, KV) == waits


async def test_a_call_ends_by_its_deadline_while_the_callers_stream_is_stuck(late_gpu):
    go_on, out = threading.Event(), torch.zeros_like(KV)
    async with open_cache(spec()) as cache:
        await cache.put(TOKENS, KV)
        late_gpu.current_stream().enqueue(go_on.wait)
        calls = cache.get(TOKENS, out, timeout=0.02), cache.put(TOKENS, KV, tenant="other", timeout=0.02)
        assert [result.reason for result in await asyncio.gather(*calls)] == ["timeout", "timeout"]
        go_on.set()
        await settled(cache)
        assert not bits(out).any()


@pytest.mark.parametrize("per_layer", [False, True])
async def test_a_batch_of_scattered_pages_is_one_gather_and_one_scatter(late_gpu, per_layer):
    model = spec(head_dim=32)
    pool = random_kv(model, 64 * CHUNK).unflatten(2, (-1, 4))
    tokens = list(range(32 * CHUNK))
    paged = kvtier.Paged([layer.clone() for layer in pool] if per_layer else pool, range(0, 256, 2))
    async with open_cache(model) as cache:
        await cache.put(tokens, paged)
        await cache.get(tokens, paged)
    assert late_gpu.kernels == ["add.out", "index_select.out", "add.out", "index_put_.default"]
    is_whole_batch = [copy.width_bytes == len(tokens) * model.bytes_per_token for copy in late_gpu.copies]
    assert is_whole_batch == [False, True, True, False]  # the others are the tables


async def test_host_memory_is_registered_in_pieces_and_released_at_close(late_gpu, monkeypatch):
    monkeypatch.setattr(pinning, "REGISTRATION_BYTES", 8192)
    model = spec(head_dim=24)
    kv = random_kv(model, len(TOKENS))
    async with open_cache(model, hbm={"capacity": "4KiB", "device": "cpu"}, host={"capacity": "100KiB"}) as cache:
        assert tier(cache, "host")["pinning"] == "registered"
        assert (sum(late_gpu.registered.values()), max(late_gpu.registered.values())) == (100 * 1024, 8192)
        await cache.put(TOKENS, kv)
        assert same((await cache.get(TOKENS)).kv, kv)
    assert not late_gpu.registered


async def test_host_memory_is_registered_when_the_first_gpu_tensor_comes(caller):
    async with open_cache(spec()) as cache:
        await cache.put(TOKENS, KV.to(caller.device))
        await until(lambda: tier(cache, "host")["pinning"] == "registered")


@pytest.mark.parametrize("head_dim", [8, 128], ids=["by indexing", "by one kernel"])
async def test_a_scatter_in_deterministic_mode_keeps_every_bit(late_gpu, head_dim):
    kv = random_kv(model := spec(head_dim=head_dim, kv_heads=1), len(TOKENS))
    bits(kv)[..., ::3] = -1  # as wider floats, these are NaNs
    pool, table = torch.zeros_like(kv).unflatten(2, (-1, 2)), range(len(TOKENS) // 2)[::-1]
    async with open_cache(model) as cache:
        await cache.put(TOKENS, kv)
        torch.use_deterministic_algorithms(True)
        try:
            await cache.get(TOKENS, kvtier.Paged(pool, table))
        finally:
            torch.use_deterministic_algorithms(False)
    assert "index_put_.default" in late_gpu.kernels
    assert torch.equal(bits(pool).flip(2).flatten(2, 3), bits(kv))


@pytest.mark.parametrize("names_it", [True, pytest.param(False, marks=pytest.mark.driver)], ids=["named", "control"])
async def test_after_names_the_event_that_a_put_waits_for(caller, names_it):
    computed, kv = KV.to(caller.device), torch.zeros_like(KV, device=caller.device)
    async with open_cache(spec()) as cache:
        await warm(cache, caller)
        caller.compute(lambda: kv.copy_(computed))
        await cache.put(TOKENS, kv, after=caller.event() if names_it else None)
        assert same((await cache.get(TOKENS)).kv, KV) == names_it


@pytest.mark.parametrize("entry", ["cache", "request", "pool"])
async def test_after_lets_a_get_pass_compute_that_it_does_not_depend_on(late_gpu, entry):
    async def get(after, timeout):
        bits(out).zero_()
        if entry == "pool":
            pool.request([*TOKENS, 0]).load([0], after=after, timeout=timeout)
            return (await pool.poll(timeout=10)).loaded[0][1]
        call = partial(cache.get, TOKENS) if entry == "cache" else cache.request(TOKENS).get
        return await call(out, after=after, timeout=timeout)

    go_on, out, earlier = threading.Event(), torch.zeros_like(KV), late_gpu.Event()
    async with open_cache(spec()) as cache:
        await cache.put(TOKENS, KV)
        pool = cache.attach(out.unsqueeze(2))
        earlier.record(late_gpu.current_stream())
        late_gpu.current_stream().enqueue(go_on.wait)
        try:
            for after in earlier, False:
                assert (await get(after, 10)).tokens == len(TOKENS) and same(out, KV)
            assert (await get(None, 0.02)).reason == "timeout"
        finally:
            go_on.set()


async def test_an_after_that_marks_nothing_is_refused(caller):
    async with open_cache(spec()) as cache:
        for after, message in (caller.new_event(), "not been recorded"), (True, "must be a torch.cuda.Event"):
            with pytest.raises(kvtier.KVTierError, match=message):
                cache.put(TOKENS, KV.to(caller.device), after=after)


async def test_an_event_cannot_order_cpu_tensors():
    (event := LateGpu().Event()).record(LateGpu.Stream())
    async with open_cache(spec()) as cache:
        assert (await cache.put(TOKENS, KV, after=False)).reason is None
        with pytest.raises(kvtier.KVTierError, match="not on a GPU"):
            cache.get(TOKENS, after=event)
