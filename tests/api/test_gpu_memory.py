"""What a cache takes and calls on a GPU: scratch, pinned RAM, its NUMA node, and the steps of a copy."""

import asyncio
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import kvtier
from kvtier.engine.calls.get import Get
from kvtier.engine.calls.pacing import Pacing
from kvtier.engine.footprint import Footprint
from kvtier.memory import gpu, lanes, pinning, row_table
from kvtier.memory.arena import Arena
from kvtier.memory.buffers import round_up
from kvtier.memory.copier import QUEUED_COPIES, SCRATCH_BYTES, Copier
from kvtier.memory.lanes import Lane
from kvtier.runtime import numa
from kvtier.tensors import chunks
from tests.api.test_tensors import FORMS
from tests.support.blocks import open_tier, tier, until
from tests.support.tensors import CHUNK, bits, open_cache, random_kv, same, spec

MODEL = spec(head_dim=32)
TOKENS = list(range(8 * CHUNK))
KV = random_kv(MODEL, len(TOKENS))
CHUNK_BYTES = CHUNK * MODEL.bytes_per_token
NAMED = {"host": {"capacity": "1MiB"}, "gpu": {"device": "cpu"}}  # which the stand-in makes a GPU


def gpu_bytes(cache):
    return cache.stats()["memory"]["process_gpu_bytes"]


def no_room(*_, **__):
    raise torch.cuda.OutOfMemoryError


@pytest.mark.parametrize("moment", ["open", "attach", "first call"])
async def test_scratch_is_taken_once_as_soon_as_the_gpu_is_known(late_gpu, monkeypatch, moment):
    async with open_cache(MODEL, **NAMED if moment == "open" else {}) as cache:
        if moment != "open":
            assert gpu_bytes(cache) == 0
            cache.attach(KV.unsqueeze(2)) if moment == "attach" else await cache.get(TOKENS)
        assert gpu_bytes(cache) == SCRATCH_BYTES
        async with open_cache(MODEL, **NAMED):  # which shares the scratch, and must not take it away
            monkeypatch.setattr(Lane, "_allocate", no_room)
        await cache.put(TOKENS, KV)
        assert same((await cache.get(TOKENS)).kv, KV)
    assert not any(lane._scratch for lane in late_gpu.gpu._lanes.values())


def test_the_footprint_counts_scratch_if_the_settings_name_a_gpu():
    named = {}, {"gpu": {"device": "cpu"}}, {"gpu": {"device": "cuda:1"}}, {"hbm": {"capacity": "4KiB"}}
    found = [Footprint.of(kvtier.Settings(**own)).process_gpu_bytes for own in named]
    assert found == [0, 0, SCRATCH_BYTES, SCRATCH_BYTES + 4096]


async def test_a_gpu_without_room_for_scratch_is_named_as_the_cause(late_gpu, monkeypatch, caplog):
    async with open_cache(MODEL) as cache:
        monkeypatch.setattr("kvtier.engine.gpus.RETRY_S", 0)
        with monkeypatch.context() as full:
            full.setattr(Lane, "_allocate", no_room)
            with pytest.raises(kvtier.KVTierError, match=r"no room for the 280 ?MiB"):
                await open_cache(MODEL, **NAMED).open()
            with pytest.raises(kvtier.KVTierError, match="no room"):
                cache.attach(KV.unsqueeze(2))
            assert [(await call(TOKENS, KV.clone())).reason for call in (cache.put, cache.get)] == ["full", "full"]
        assert caplog.text.count("no room") == 1
        assert (await cache.put(TOKENS, KV)).reason is None
        monkeypatch.setattr("kvtier.tensors.capture.CallerStream.allocate", no_room)
        assert ((hit := await cache.get(TOKENS)).tokens, hit.reason) == (0, "full")


@pytest.mark.parametrize("refusals", [1, 3], ids=["passing", "lasting"])
async def test_a_piece_that_the_driver_refuses_is_tried_again_and_costs_no_other(
    late_gpu, monkeypatch, caplog, refusals
):
    monkeypatch.setattr(pinning, "REGISTRATION_BYTES", piece_bytes := 32 << 10)
    monkeypatch.setattr(pinning, "RETRY_DELAYS_S", (0, 0))
    left = iter(range(refusals, -10, -1))
    late_gpu.refuses = lambda address: address % (1 << 20) == piece_bytes and next(left) > 0
    async with open_cache(MODEL, **NAMED) as cache:
        found, is_lasting = tier(cache, "host"), refusals == 3
        assert found["pinned_bytes"] == sum(late_gpu.registered.values()) == (1 << 20) - is_lasting * piece_bytes
        assert (found["pinning"] != "registered") == ("would not pin 32" in caplog.text) == is_lasting
        await cache.put(TOKENS, KV)
        hit = await cache.get(TOKENS, by_layer=True)
        await hit.copied
        assert same(hit.kv, KV)
    assert not late_gpu.registered


@pytest.mark.parametrize(
    ("setting", "of_gpu", "node"), [("auto", 0, 0), ("auto", -1, None), ("off", 0, None), (0, 1, 0)]
)
@pytest.mark.parametrize("device", ["cpu", None], ids=["at open", "late"])
async def test_ram_lies_on_the_gpus_numa_node(late_gpu, monkeypatch, tmp_path, setting, of_gpu, node, device):
    late_gpu.pci, probe = "0000:3b:00.0", Arena(4096)
    (tmp_path / late_gpu.pci).mkdir()
    (tmp_path / late_gpu.pci / "numa_node").write_text(f"{of_gpu}\n")
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)
    probe.bind(0)
    node = None if probe.numa_node is None else node  # some kernels and containers forbid it
    async with open_cache(MODEL, host={"capacity": "1MiB"}, gpu={"device": device, "numa_node": setting}) as cache:
        await cache.put(TOKENS, KV)
        await until(lambda: tier(cache, "host")["pinned_bytes"])
        assert tier(cache, "host")["numa_node"] == node
        if probe.numa_node is not None:
            address, maps = open_tier(cache, "host").arena.address, Path("/proc/self/numa_maps").read_text()
            assert bool(re.search(rf"^{address:x} prefer:0", maps, re.MULTILINE)) == (node == 0)


async def test_a_numa_node_that_does_not_exist_is_ignored():
    async with open_cache(MODEL, gpu={"numa_node": 1000}) as cache:
        assert tier(cache, "host")["numa_node"] is None


@pytest.mark.parametrize("has_runtime", [True, False], ids=["relaxed", "control"])
async def test_no_call_voids_a_capture_on_another_stream(late_gpu, has_runtime):
    late_gpu.capturing, late_gpu.gpu.runtime = late_gpu.Stream(), late_gpu if has_runtime else None
    async with open_cache(MODEL, **NAMED) as cache:
        late_gpu.current_stream().enqueue(lambda: None)
        await cache.put(TOKENS, KV)
        await (await cache.get(TOKENS, by_layer=True)).copied
    assert (late_gpu.voided_captures == 0) == has_runtime


async def test_a_call_from_a_stream_that_is_being_captured_is_refused(late_gpu):
    async with open_cache(MODEL) as cache:
        request = cache.attach(KV.unsqueeze(2)).request(TOKENS)
        late_gpu.capturing = late_gpu.current_stream()
        for call in lambda: cache.put(TOKENS, KV), lambda: cache.get(TOKENS), lambda: request.load([0]):
            with pytest.raises(kvtier.KVTierError, match="being captured"):
                call()


@pytest.mark.parametrize(
    "limits",
    [
        {"GPU_COPY_BYTES": 3 * CHUNK_BYTES},
        {"GPU_COPY_BYTES": CHUNK_BYTES * 2 // 3},
        {"GPU_COPY_BYTES": 1024},
        {"INDEX_BYTES": 2048},
        {"TABLE_BYTES": 256},
        {"LONG_RUN_BYTES": 512},
        {"runtime": None},
    ],
    ids=["chunks", "layers", "no room for a layer", "row numbers", "table", "long runs", "torch alone"],
)
@pytest.mark.parametrize("name", ["hbm", "host"])
async def test_a_copy_is_right_however_it_is_cut_into_steps(caller, monkeypatch, name, limits):
    kv, before = KV.to(caller.device), random_kv(MODEL, len(TOKENS), 1, caller.device)
    for owner in row_table, lanes, chunks, gpu.gpu_for(kv.device):
        for limit in limits.keys() & vars(owner).keys():
            monkeypatch.setattr(owner, limit, limits[limit])
    extra = {"device": caller.device} if name == "hbm" else {}
    async with open_cache(MODEL, **{name: {"capacity": "1MiB", **extra}}) as cache:
        for form, start in ("dense", 0), ("pages-of-1", 5), ("separate-pools", CHUNK + 8), ("unlike-layers", 3):
            await cache.put(TOKENS, FORMS[form](kv)[0], tenant=form)
            out, read = FORMS[form](before.clone())
            await (await cache.get(TOKENS, out, start=start, tenant=form, by_layer=start == 5)).copied
            assert torch.equal(bits(read()), torch.cat([bits(before)[:, :, :start], bits(kv)[:, :, start:]], 2)), form


async def test_long_runs_need_no_scratch_and_no_kernel(late_gpu):
    model = spec(layers=1, kv_heads=8, head_dim=256)
    kv, tokens = random_kv(model, 512), range(512)
    async with open_cache(model, chunk_tokens=256, host={"capacity": "4MiB"}) as cache:
        await cache.put(tokens, kv)
        assert same((await cache.get(tokens, torch.zeros_like(kv))).kv, kv)
    assert (late_gpu.kernels, [copy.width_bytes for copy in late_gpu.copies]) == ([], [1 << 20] * 8)


async def test_a_calls_copies_are_queued_before_any_is_waited_for_and_each_lane_gets_the_table_once(
    late_gpu, monkeypatch
):
    monkeypatch.setattr("kvtier.engine.calls.pacing.GPU_COPY_BYTES", CHUNK_BYTES)
    monkeypatch.setattr("kvtier.engine.calls.pacing.GPU_BATCH_BYTES", CHUNK_BYTES)
    monkeypatch.setattr("kvtier.tiers.host.HostTier.batch_bytes", CHUNK_BYTES)
    out, read = FORMS["pages-of-1"](torch.zeros_like(KV))
    async with open_cache(MODEL) as cache:
        await cache.put(TOKENS, KV)
        late_gpu.copies.clear(), late_gpu.host_may_wait.clear()
        try:
            getting = asyncio.ensure_future(cache.get(TOKENS, out))
            await until(lambda: late_gpu.kernels.count("index_put_.default") == QUEUED_COPIES)
        finally:
            late_gpu.host_may_wait.set()
        await getting
    assert same(read(), KV) and len(late_gpu.copies) == QUEUED_COPIES + 2


@pytest.mark.parametrize(
    ("tiers", "is_narrowed", "put_chunks", "get_chunks"),
    [
        ({"host": {"capacity": "1MiB"}}, False, 4, 4),
        ({"host": {"capacity": "1MiB"}}, True, 1, 1),
        ({"host": {"capacity": 8 * round_up(CHUNK_BYTES)}}, False, 2, 2),
        ({"host": {"capacity": "1MiB"}, "ssd": {"capacity": "64MiB"}}, False, 1, 4),
    ],
    ids=["alone", "beside short calls", "small tier", "with a drive"],
)
async def test_a_batch_is_several_copies_unless_it_would_hold_others_up(
    late_gpu, monkeypatch, store, tiers, is_narrowed, put_chunks, get_chunks
):
    def noting(copier, name, source, *rest):
        counts.setdefault(name, set()).add(len(source.sizes))
        return copy(copier, name, source, *rest)

    counts, copy = {}, Copier._copy
    monkeypatch.setattr(Copier, "_copy", noting)
    monkeypatch.setattr("kvtier.engine.calls.pacing.GPU_COPY_BYTES", CHUNK_BYTES)
    monkeypatch.setattr("kvtier.engine.calls.pacing.GPU_BATCH_BYTES", 4 * CHUNK_BYTES)
    monkeypatch.setattr("kvtier.tiers.host.HostTier.batch_bytes", CHUNK_BYTES)
    monkeypatch.setattr("kvtier.transfer.window.InFlightWindow.is_narrowed", lambda *_: is_narrowed)
    with_path = {name: own | {"path": store} if name == "ssd" else own for name, own in tiers.items()}
    async with open_cache(MODEL, **with_path) as cache:
        await cache.put(TOKENS, KV)
        await cache.flush()  # a batch also ends where the drive's copies are still on their way
        assert same((await cache.get(TOKENS, torch.zeros_like(KV))).kv, KV)
    assert (counts["hbm_read"], counts["hbm_write"]) == ({put_chunks}, {get_chunks})


async def test_a_prefetch_keeps_its_reads_short_when_the_hbm_tier_has_the_blocks_too(late_gpu, monkeypatch, store):
    def on_the_bus(pacing, settings, roles, copier, buffers, **options):
        make(pacing, settings, roles, copier, buffers or SimpleNamespace(on_gpu=True, sizes=[]), **options)

    def noting(get, batch, sizes, lent):
        counts.append(len(sizes))
        return begin_read(get, batch, sizes, lent)

    counts, make, begin_read = [], Pacing.__init__, Get._begin_read
    monkeypatch.setattr(Pacing, "__init__", on_the_bus)
    monkeypatch.setattr(Get, "_begin_read", noting)
    monkeypatch.setattr("kvtier.tiers.host.HostTier.batch_bytes", CHUNK_BYTES)
    memory = {"hbm": {"capacity": "1MiB", "device": "cpu"}, "host": {"capacity": "1MiB"}}
    async with open_cache(MODEL, **memory, ssd={"path": store, "capacity": "64MiB"}) as cache:
        await cache.put(TOKENS, KV)
        await cache.flush()
        for name, kept in ("host", 0), ("hbm", 7):
            blocks = open_tier(cache, name).blocks
            blocks.drop([slot for slot, is_live in enumerate(blocks.live) if is_live][kept:][::-1])
        request = cache.request(TOKENS)
        await until(lambda: sum(counts) == 8)
        await request.close()
    assert counts == [1] * 8


async def test_kernels_that_cannot_be_loaded_at_open_are_left_to_the_first_copy(late_gpu, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(late_gpu.gpu, "pinned", no_room)
        async with open_cache(MODEL, **NAMED) as cache:
            patch.undo()
            await cache.put(TOKENS, KV)
            assert same((await cache.get(TOKENS)).kv, KV)
    assert "could not be loaded yet" in caplog.text


async def test_a_layer_of_evenly_spaced_blocks_is_one_strided_copy(late_gpu, layer_gate):
    layer_gate.let()
    async with open_cache(MODEL) as cache:
        await cache.put(TOKENS, KV)
        late_gpu.copies.clear()
        await (await cache.get(TOKENS, by_layer=True)).copied
    assert sorted(copy.rows for copy in late_gpu.copies) == [1, 1] + [8] * MODEL.layers


def test_many_threads_share_the_lanes(caller):
    def round_trips(seed):
        kv = random_kv(MODEL, len(TOKENS), seed, caller.device)
        cache.put(TOKENS, FORMS["separate-pools"](kv)[0], tenant=str(seed))
        for by_layer in False, True:
            out, read = FORMS["pages-of-32"](torch.zeros_like(kv))
            cache.get(TOKENS, out, tenant=str(seed), by_layer=by_layer).copied.result()
            results.append(same(read(), kv))

    results = []
    with kvtier.BlockingKVCache(MODEL, kvtier.Settings(chunk_tokens=CHUNK, host={"capacity": "1MiB"})) as cache:
        threads = [threading.Thread(target=round_trips, args=(seed,)) for seed in range(6)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == [True] * 12
