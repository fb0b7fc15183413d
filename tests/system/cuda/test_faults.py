"""What torch's own host code does with kvtier's calls: contexts, allocations, waits and copies."""

import subprocess
import sys

import pytest
import torch

import kvtier
from kvtier.memory import gpu, pinning
from tests.api.test_real_gpu import capture_beside_calls
from tests.api.test_tensors import separate_pools
from tests.support.blocks import tier
from tests.support.tensors import random_kv, same, spec

pytestmark = pytest.mark.stand_in

MODEL = spec(layers=8, kv_heads=8, head_dim=128)  # 8 MiB a chunk
TOKENS = list(range(24 * 256))


@pytest.fixture(scope="module")
def stand_in():
    from tests.system.cuda import stand_in  # which needs the runtime

    return stand_in


@pytest.fixture(scope="module")
def kv():
    return random_kv(MODEL, len(TOKENS), device="cuda")


def open_cache(**settings):
    return kvtier.BlockingKVCache(MODEL, kvtier.Settings(**{"host": {"capacity": "256MiB"}} | settings))


def test_calls_work_on_a_full_gpu_and_a_get_without_out_is_a_miss(stand_in, kv):
    (source, _), (out, read) = separate_pools(kv), separate_pools(torch.zeros_like(kv))
    with open_cache() as cache, stand_in.full():
        assert cache.put(TOKENS, source).reason is None
        assert cache.get(TOKENS, out, stop=4096).reason is None
        cache.get(TOKENS, out, start=4096 - 8, by_layer=True).copied.result()
        with open_cache(hbm={"capacity": "4KiB", "device": "cpu"}, gpu={"device": "cuda"}) as other:
            assert other.put(TOKENS, source).reason is None
    assert same(read(), kv)
    with open_cache(hbm={"capacity": "8MiB"}) as cache:
        cache.put(TOKENS, kv)
        with stand_in.full():
            hit = cache.get(TOKENS)
        assert (hit.tokens, hit.reason, hit.kv.shape[2]) == (0, "full", 0)


def test_a_gpu_that_is_full_at_open_is_an_error_if_it_was_named(stand_in, kv):
    with stand_in.full():
        with pytest.raises(kvtier.KVTierError, match="no room"):
            open_cache(gpu={"device": "cuda"})
        with open_cache() as cache:
            assert cache.put(TOKENS, kv).reason == "full"


def test_a_call_uploads_its_table_once_for_each_lane_and_waits_only_for_events(stand_in, kv):
    paged, _ = separate_pools(kv)
    with stand_in.logged() as at_open:
        cache = open_cache(hbm={"capacity": "4KiB"})
    with cache:
        for call in cache.put, cache.get, lambda *given: cache.get(*given, by_layer=True).copied.result():
            with stand_in.logged() as calls:
                call(TOKENS, paged)
            tables = [own.detail for own in calls if own.name == "copy" and own.size_bytes < 1 << 20]
            assert tables == ["pinned to device"] * 2
            assert not [own for own in calls if "pageable" in own.detail or own[:2] == ("allocation", "device")]
            assert {own.detail for own in calls + at_open if own.name == "wait"} <= {"for an event"}


def test_a_refusal_to_pin_is_tried_again_and_leaves_no_error_behind(stand_in, kv, monkeypatch):
    monkeypatch.setattr(pinning, "REGISTRATION_BYTES", 32 << 20)
    stand_in.refuse_registrations(2)
    with open_cache() as cache:
        assert tier(cache, "host")["pinned_bytes"] == 256 << 20
        cache.put(TOKENS, kv)
        hit = cache.get(TOKENS, torch.zeros_like(kv), by_layer=True)
        hit.copied.result()
        assert same(hit.kv, kv)


def test_the_lanes_are_not_torchs_streams(kv):
    with open_cache():
        lanes = {lane.stream.cuda_stream for lane in gpu.gpu_for(kv.device)._lanes.values()}
    assert len(lanes) >= 4 and lanes.isdisjoint(torch.cuda.Stream(priority=-1).cuda_stream for _ in range(64))


def test_control_without_the_relaxed_mode_a_capture_is_voided(kv, monkeypatch):
    monkeypatch.setattr(gpu.gpu_for(kv.device), "runtime", None)
    with pytest.raises(RuntimeError, match="CUDA error"):
        capture_beside_calls(kv)


def test_two_settings_that_name_different_gpus_are_refused():
    with pytest.raises(kvtier.KVTierError, match=r"gpu\.device is cuda:0, but hbm\.device is cuda:1"):
        open_cache(hbm={"capacity": "4KiB", "device": "cuda:1"}, gpu={"device": "cuda"})


@pytest.mark.parametrize("told", ["set_device", "nothing", "hbm"])
def test_a_process_on_gpu_1_makes_no_context_on_gpu_0(told):
    subprocess.run([sys.executable, "-c", f"from {__name__} import on_gpu_1; on_gpu_1({told!r})"], check=True)


def on_gpu_1(told):
    from tests.system.cuda import stand_in

    if told == "set_device":
        torch.cuda.set_device(1)
    kv = random_kv(MODEL, 512, device="cuda:1")
    with open_cache(**{"hbm": {"capacity": "8MiB"}, "gpu": {"device": "cuda:1"}} if told == "hbm" else {}) as cache:
        cache.put(TOKENS, kv)
        cache.get(TOKENS, start=3)
        hit = cache.get(TOKENS, torch.zeros_like(kv), by_layer=True)
        hit.wait_layer(0)
        pool = cache.attach(kv.unsqueeze(2))
        pool.request(TOKENS[:513]).load([0])
        assert pool.poll(timeout=10).loaded
        cache.purge(everything=True)
    assert (stand_in.has_context(0), stand_in.has_context(1)) == (0, 1)
    torch.empty(1, device="cuda:0")
    assert stand_in.has_context(0), "the control"
