"""What only a real GPU shows: its driver, its allocator and its kernels, at a model's real sizes."""

import asyncio
import os
import subprocess
import sys

import pytest
import torch

import kvtier
from kvtier import keys
from kvtier.memory import gpu, pinning
from kvtier.memory.buffers import MEMORY
from kvtier.memory.copier import SCRATCH_BYTES
from tests.api.test_tensors import FORMS, separate_pools
from tests.support.blocks import open_tier, settled, tier
from tests.support.tensors import bits, open_cache, random_kv, same, spec

pytestmark = pytest.mark.gpu

MODEL = spec(layers=8, kv_heads=8, head_dim=128)  # 8 MiB a chunk
TOKENS = list(range(20 * 256))
_SPIN_CYCLES = 1_000_000_000


def open_large(**tiers):
    return open_cache(MODEL, chunk_tokens=256, **tiers or {"host": {"capacity": "512MiB"}})


@pytest.fixture(scope="module")
def kv():
    return random_kv(MODEL, len(TOKENS), device="cuda")


@pytest.mark.parametrize("names", ["hbm", "host", "ssd", "hbm host ssd"])
async def test_calls_of_many_batches_move_every_form_at_once(kv, names, store):
    settings = {"hbm": {"capacity": "2GiB"}, "host": {"capacity": "2GiB"}, "ssd": {"capacity": "4GiB", "path": store}}
    forms = ["dense", "pairs", "heads-first", "pages-of-1", "pool-per-layer", "separate-pools"]
    async with open_large(transfer={"timeout": 60}, **{name: settings[name] for name in names.split()}) as cache:
        await asyncio.gather(*(cache.put(TOKENS, FORMS[form](kv)[0], tenant=form) for form in forms))
        outs = [FORMS[form](torch.zeros_like(kv)) for form in reversed(forms)]
        await asyncio.gather(*(cache.get(TOKENS, out, tenant=f) for f, (out, _) in zip(forms, outs, strict=True)))
        assert [torch.equal(bits(read()), bits(kv)) for _, read in outs] == [True] * len(forms)


async def test_what_another_cache_left_on_flash_reaches_pages_and_cpu_tensors_through_every_tier(kv, store):
    ssd = {"capacity": "1GiB", "path": store}
    async with open_large(ssd=ssd) as cache:
        await cache.put(TOKENS, kv)
    async with open_large(hbm={"capacity": "256MiB"}, host={"capacity": "256MiB"}, ssd=ssd) as cache:
        async with cache.request(TOKENS) as request:
            hit = await request.pages()
            assert hit.tokens == len(TOKENS)
            assert same(hit.kv.pool[:, :, hit.kv.block_table].flatten(2, 3), kv)
        hit = await cache.get(TOKENS, torch.zeros_like(kv, device="cpu"))
        assert hit.by_tier == {"hbm": len(TOKENS)}
        assert same(hit.kv, kv)


async def test_the_driver_pins_the_arena_in_pieces_that_blocks_span_and_lets_go_at_close(kv, monkeypatch):
    monkeypatch.setattr(pinning, "REGISTRATION_BYTES", 6 << 20)
    async with open_large() as cache:
        arena = open_tier(cache, "host").arena
        first_page = torch.frombuffer(MEMORY[arena.address : arena.address + 4096], dtype=torch.uint8)
        assert tier(cache, "host")["pinning"] == "registered"
        assert first_page.is_pinned()
        await cache.put(TOKENS, kv)
        assert same((await cache.get(TOKENS, torch.zeros_like(kv))).kv, kv)
    assert not first_page.is_pinned()


@pytest.mark.parametrize("encrypted", [False, True], ids=["plain", "encrypted"])
async def test_packed_blocks_come_back_from_flash(store, tmp_path, encrypted):
    kv, ssd = torch.randn(MODEL.shape(len(TOKENS))).bfloat16().cuda(), {"capacity": "1GiB", "path": store}
    if encrypted:
        ssd["key_file"] = tmp_path / "key"
        ssd["key_file"].touch(0o600)
        ssd["key_file"].write_text(os.urandom(32).hex())
    out, read = separate_pools(torch.zeros_like(kv))
    async with open_large(ssd=ssd, compression="on") as cache:
        await cache.put(TOKENS, kv)
        assert await cache.flush()
        assert tier(cache, "ssd")["used_bytes"] < 0.8 * kv.nbytes
        assert (await cache.get(TOKENS, out)).by_tier == {"ssd": len(TOKENS)}
    assert same(read(), kv)


@pytest.mark.driver
async def test_two_processes_pin_one_pool_and_one_loads_what_the_other_saved(kv, tmpfs):
    async with open_large(host={"capacity": "256MiB", "path": tmpfs}, gpu={"device": "cuda"}) as cache:
        assert tier(cache, "host")["pinning"] == "registered"
        code = f"from {__name__} import save_to_pool; save_to_pool({str(tmpfs)!r})"
        await asyncio.to_thread(subprocess.run, [sys.executable, "-c", code], check=True)
        assert same((await cache.get(TOKENS, torch.zeros_like(kv))).kv, kv)


def save_to_pool(path):
    settings = kvtier.Settings(host={"capacity": "256MiB", "path": path}, gpu={"device": "cuda"})
    with kvtier.BlockingKVCache(MODEL, settings) as cache:
        cache.put(TOKENS, random_kv(MODEL, len(TOKENS), device="cuda"))


async def test_temporary_gpu_memory_is_bounded_whatever_the_sizes_of_the_calls(kv):
    out = torch.zeros_like(kv)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    async with open_large() as cache:
        for chunks in (*range(1, 9), 20):
            tokens = [chunks] * 256 * chunks
            await asyncio.gather(*(cache.put(tokens, kv, tenant=tenant) for tenant in "ab"))
            await cache.get(tokens, out, tenant="a")
        assert torch.cuda.memory_reserved() - before <= SCRATCH_BYTES


@pytest.mark.driver
async def test_a_call_ends_by_its_deadline_behind_a_long_kernel_and_other_streams_go_on(kv):
    out, other, busy = torch.zeros_like(kv), torch.zeros_like(kv), torch.cuda.Stream()
    async with open_large() as cache:
        await cache.put(TOKENS, kv)
        await cache.get(TOKENS, other)
        with torch.cuda.stream(busy):
            torch.cuda._sleep(_SPIN_CYCLES)
            getting = cache.get(TOKENS, out, timeout=0.02)
        assert (await getting).reason == "timeout"
        assert (await cache.get(TOKENS, other)).reason is None
        assert not busy.query()
        torch.cuda.synchronize()
        await settled(cache)
        assert not bits(out).any()


@pytest.mark.parametrize("delay_s", [0, 0.0005, 0.001, 0.002])
async def test_nothing_writes_to_the_callers_tensor_after_a_cancel(kv, delay_s):
    out = torch.zeros_like(kv)
    async with open_large() as cache:
        await cache.put(TOKENS, kv)
        await cache.get(TOKENS, out)
        getting = asyncio.ensure_future(cache.get(TOKENS, out))
        await asyncio.sleep(delay_s)
        getting.cancel()
        await asyncio.wait([getting])
        bits(out).zero_()
        await settled(cache)
        torch.cuda.synchronize()
        assert not bits(out).any()


@pytest.mark.driver
async def test_pages_stay_pinned_until_a_queued_kernel_has_read_them(kv):
    attention, seen, zeros = torch.cuda.Stream(), torch.zeros_like(kv), torch.zeros_like(kv)
    async with open_large(hbm={"capacity": kv.nbytes}) as cache:
        await cache.put(TOKENS, kv)
        request = cache.request(TOKENS)
        with torch.cuda.stream(attention):
            pages = (await request.pages()).kv
            seen[:, :, :256] = pages.pool[:, :, 0]  # loading a kernel waits for the device
            torch.cuda._sleep(_SPIN_CYCLES)
            for number, page in enumerate(pages.block_table):
                seen[:, :, number * 256 : (number + 1) * 256] = pages.pool[:, :, page]
        released = request.close()
        assert (await cache.put(TOKENS, zeros, tenant="other")).reason == "full"
        await released
        assert (await cache.put(TOKENS, zeros, tenant="other")).reason is None
        assert same(seen, kv)


async def test_deterministic_mode_keeps_every_bit(kv):
    out, read = separate_pools(torch.zeros_like(kv))
    async with open_large() as cache:
        torch.use_deterministic_algorithms(True)
        try:
            await cache.put(TOKENS, kv)
            await cache.get(TOKENS, out)
        finally:
            torch.use_deterministic_algorithms(False)
    assert same(read(), kv)


@pytest.mark.driver
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators_work(allocator):
    command = [sys.executable, "-c", f"from {__name__} import round_trip; round_trip()"]
    subprocess.run(command, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator}, check=True)


def round_trip():
    kv = random_kv(MODEL, 1024, device="cuda")
    out, read = separate_pools(torch.zeros_like(kv))
    with kvtier.BlockingKVCache(MODEL, kvtier.Settings(host={"capacity": "64MiB"})) as cache:
        cache.put(TOKENS, separate_pools(kv)[0])
        cache.get(TOKENS, out)
    assert same(read(), kv)


@pytest.mark.driver
@pytest.mark.parametrize("loads", [True, False], ids=["loaded at open", "control"])
def test_the_first_calls_of_a_process_do_not_wait_for_another_streams_kernel(loads):
    code = f"from {__name__} import first_calls_overtake; assert first_calls_overtake({loads}) == {loads}"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"CUDA_MODULE_LOADING": "LAZY"}, check=True)


def first_calls_overtake(loads):
    pool, busy = random_kv(MODEL, 1024, device="cuda").unflatten(2, (-1, 16)), torch.cuda.Stream()
    gpu.gpu_for(pool.device).has_kernels = not loads
    with kvtier.BlockingKVCache(MODEL, kvtier.Settings(hbm={"capacity": "16MiB"}, host={"capacity": "64MiB"})) as cache:
        with torch.cuda.stream(busy):
            torch.cuda._sleep(2 * _SPIN_CYCLES)
        assert cache.put(TOKENS, kvtier.Paged(pool, range(64))).tokens == 1024
        assert cache.get(TOKENS, kvtier.Paged(pool, range(64)), start=3).tokens == 1024
        cache.purge(everything=True)
        return not busy.query()


def capture_beside_calls(kv):
    """Capture a graph in torch's default mode, while the cache's threads query and wait for events."""
    out, graph, counter = torch.zeros_like(kv), torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with kvtier.BlockingKVCache(MODEL, kvtier.Settings(host={"capacity": "512MiB"})) as cache:
        calls = [cache._inner.put(TOKENS, kv), cache._inner.get(TOKENS, out, by_layer=True)]
        counter += 1
        with torch.cuda.graph(graph):
            counter += 1
            [cache._runner.run(call) for call in calls][-1].copied.result()
            with pytest.raises(kvtier.KVTierError, match="being captured"):
                cache.get(TOKENS, out)
    graph.replay()
    assert (counter.item(), same(out, kv)) == (2, True)


def test_copies_that_run_during_a_graph_capture_do_not_void_it(kv):
    capture_beside_calls(kv)


async def test_tokens_or_a_table_on_the_gpu_work_and_are_warned_of_once(kv, caplog):
    keys._warn_of_stall.cache_clear()
    async with open_large() as cache:
        paged = kvtier.Paged(kv.unflatten(2, (-1, 16)), torch.arange(len(TOKENS) // 16, device="cuda"))
        assert (await cache.put(torch.tensor(TOKENS, device="cuda"), paged)).tokens == len(TOKENS)
    assert caplog.text.count("Pass a copy that is on the CPU") == 1


async def test_chunks_that_are_larger_than_the_scratch_are_cut_between_layers():
    model = spec(layers=80, kv_heads=8, head_dim=128)  # 80 MiB a chunk
    kv = random_kv(model, 512, device="cuda")
    out, read = separate_pools(torch.zeros_like(kv))
    async with open_cache(model, chunk_tokens=256, host={"capacity": "160MiB"}) as cache:
        await cache.put(TOKENS, separate_pools(kv)[0])
        await cache.get(TOKENS, out)
    assert same(read(), kv)


@pytest.mark.parametrize("waits", [True, pytest.param(False, marks=pytest.mark.driver)], ids=["waited", "control"])
async def test_each_layers_kernels_wait_for_copies_that_are_still_queued(kv, waits):
    out, seen, device = torch.zeros_like(kv), torch.zeros_like(kv), gpu.gpu_for(kv.device)
    async with open_large() as cache:
        await cache.put(TOKENS, kv)
        await (await cache.get(TOKENS, seen, by_layer=True)).copied  # loading a kernel waits for the device
        bits(seen[0]).copy_(bits(out[0]))
        for lane in device._lanes.values():
            with torch.cuda.stream(lane.stream):
                torch.cuda._sleep(_SPIN_CYCLES)
        hit = await cache.get(TOKENS, out, by_layer=True)
        for layer in range(MODEL.layers):
            if waits:
                hit.wait_layer(layer)
            bits(seen[layer]).copy_(bits(out[layer]))
        await hit.copied
    assert same(seen, kv) == waits


def test_the_runtimes_own_calls_are_found(kv):
    assert gpu.gpu_for(kv.device).runtime is not None, "kvtier works without them, but more slowly"
