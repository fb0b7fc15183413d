"""The backend under SGLang's real controller, and called as that calls it, on its real pools."""

import errno
import itertools
import os
import threading
from contextlib import contextmanager, nullcontext

import pytest
import torch

from tests.system.sglang.pools import as_a_server, contents, kv_pools, rank_config, scattered, scramble

# isort: split
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.device_pool_info import IndexKeyBufferInfo, IndexKeyLayout, MambaStateBufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo as Info
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.utils import get_hash_str

from kvtier import KVTierError
from kvtier.integrations import weights
from kvtier.integrations.sglang import KVTierStorage
from kvtier.integrations.sglang.identity import ServerIdentity
from kvtier.integrations.sglang.plugin import HOOK_STATE
from tests.support.drives import Faults

pytestmark = pytest.mark.sglang

PAGE, PAGES = 16, 200
TOKENS = list(range(PAGE * PAGES))
KEYS = get_hash_str(TOKENS, None, page_size=PAGE)
LAYOUTS = [("mha", "page_head")]
LAYOUTS += [(kind, layout) for kind in ("mha", "mla") for layout in ("layer_first", "page_first", "page_first_direct")]


@pytest.fixture(scope="module", autouse=True)
def _process_group(tmp_path_factory):
    meeting = tmp_path_factory.mktemp("gloo") / "meeting"
    torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def extra_config(store, ssd=None, **settings):
    settings["ssd"] = {"path": str(store), "capacity": "128MiB"} | (ssd or {})
    names = {"backend_name": "kvtier", "module_path": "kvtier.integrations.sglang", "class_name": "KVTierStorage"}
    return names | {"interface_v1": 1, "kvtier": settings}


@contextmanager
def backend(extra, pool=None, *, server=None, **rank):
    with as_a_server(**server or {}):
        storage = KVTierStorage(rank_config(extra, **rank), {})
        storage.register_mem_pool_host(kv_pools(**pool or {})[1])
        try:
            yield storage
        finally:
            storage.close()


def write(storage, start=0, stop=8):
    pool = storage.mem_pool_host
    slots = torch.arange(start * pool.page_size, stop * pool.page_size)
    return storage.batch_set_v1(KEYS[start:stop], slots, Info(prefix_keys=KEYS[:start]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_only_bfloat16_pages_are_packed(store, dtype):
    with backend(extra_config(store), {"dtype": dtype, "heads": 4}) as storage:
        pool = storage.mem_pool_host
        pool.kv_buffer.view(torch.bfloat16).normal_()
        source, dest = torch.arange(16 * PAGE).reshape(2, -1)
        assert all(write(storage)) and all(storage.batch_get_v1(KEYS[:8], dest, Info(prefix_keys=[])))
        assert contents(pool, dest) == contents(pool, source)
        assert (storage._cache().stats()["tiers"]["ssd"]["saved_bytes"] > 0) == (dtype is torch.bfloat16)


@pytest.mark.parametrize("zero_copy", [1, 0], ids=["zero-copy", "copying"])
@pytest.mark.parametrize(("kind", "layout"), LAYOUTS)
def test_every_layout_comes_back_through_the_controller_in_a_few_large_commands(store, kind, layout, zero_copy):
    with as_a_server(layout):
        device, host = kv_pools(kind)
        allocator = PagedTokenToKVPoolAllocator(len(TOKENS), PAGE, torch.bfloat16, "cpu", device, False)
        group, config = torch.distributed.group.WORLD, extra_config(store) | {"interface_v1": zero_copy}
        options = {"storage_backend": "dynamic", "model_name": "m", "storage_backend_extra_config": config}
        controller = HiCacheController(allocator, host, PAGE, group, threading.Event(), io_backend="direct", **options)
        source, dest = scattered(host, PAGES)
        assert contents(host, source) != contents(host, dest)
        controller.write_storage(source, TOKENS, hash_value=KEYS, prefix_keys=[])
        assert controller.ack_backup_queue.get(timeout=60).completed_tokens == len(TOKENS)
        controller.prefetch("request", TOKENS, None)
        found = controller.prefetch_hit_queue.get(timeout=60)
        assert found.hash_value == KEYS
        found.host_indices = dest
        controller.prefetch_buffer.put(found)
        while not controller.ack_prefetch_queue.get(timeout=60).completed_req:
            pass
        assert contents(host, source) == contents(host, dest)
        assert controller.storage_backend._cache().stats()["tiers"]["ssd"]["commands"] < PAGES / 4
        controller.detach_storage_backend()


def mamba_pool(with_side_state):
    state = {"temporal": torch.zeros(2, 20, 4, 8), "conv": (torch.zeros(2, 20, 6, 3, dtype=torch.bfloat16),)}
    side = (torch.zeros(20, 4),) if with_side_state else ()
    info = MambaStateBufferInfo(**state, extra_checkpoint_buffers=side)
    pool = MambaPoolHost(info, 2, 0, device_capacity=20, pin_memory=False, layout="page_first")
    for tensor in (pool.temporal_buffer, *pool.conv_buffer, *pool.slot_state_buffers):
        tensor.normal_()
    return pool


def indexer_pool():
    layout = next(iter(IndexKeyLayout))
    buffers = tuple(torch.zeros(20, layout.page_bytes(PAGE), dtype=torch.uint8) for _ in range(2))
    info = IndexKeyBufferInfo(page_size=PAGE, buffers=buffers, compress_ratio=1, key_layout=layout)
    shape = {"layer_mapping": {0: 0, 1: 1}, "target_device_layer_num": 2, "num_host_pages": 40}
    place = {"layout": "page_first", "buffer_device": "cpu", "pin_memory": False, "io_backend": "direct"}
    pool = DSAIndexerPoolHost(info, **shape, **place, transfer_page_size=PAGE, dtype=torch.bfloat16)
    scramble(pool.index_k_with_scale_buffer)
    return pool


@pytest.mark.parametrize("with_side_state", [False, True], ids=["in place", "through copies"])
def test_a_prefix_is_restorable_only_where_every_pool_has_its_part(store, with_side_state):
    with backend(extra_config(store), {"kind": "mla"}, is_mla_model=True) as storage:
        pools = {PoolName.MAMBA: mamba_pool(with_side_state), PoolName.INDEXER: indexer_pool()}
        policies = {PoolName.MAMBA: PoolHitPolicy.TRAILING_PAGES, PoolName.INDEXER: PoolHitPolicy.ALL_PAGES}
        keys = {PoolName.MAMBA: [KEYS[2], KEYS[4], KEYS[7]], PoolName.INDEXER: KEYS[:6]}
        slots = {name: scattered(pool, len(keys[name])) for name, pool in pools.items()}
        for name, pool in pools.items():
            storage.register_mem_host_pool_v2(pool, name)

        def transfers(side):
            return [PoolTransfer(name, slots[name][side], keys=keys[name], hit_policy=policies[name]) for name in pools]

        write(storage)
        done = {name: [True] * len(keys[name]) for name in pools}
        assert storage.batch_set_v2(transfers(0), Info(prefix_keys=[])) == done
        found = storage.batch_exists_v2(KEYS, [PoolTransfer(n, keys=["?"], hit_policy=policies[n]) for n in pools])
        assert (found.kv_hit_pages, found.restorable_prefix_pages) == (5, [3, 5])
        assert found.extra_pool_hit_pages == {"kv": 8, "mamba": 8, "indexer": 6}
        assert storage._cache().stats()["get"]["asked_blocks"] == PAGES - 5
        assert all(contents(pool, slots[name][0]) != contents(pool, slots[name][1]) for name, pool in pools.items())
        assert storage.batch_get_v2(transfers(1)) == done
        assert all(contents(pool, slots[name][0]) == contents(pool, slots[name][1]) for name, pool in pools.items())


E4M3 = {"pool": {"dtype": torch.float8_e4m3fn}, "server": {"kv_cache_dtype": "fp8_e4m3"}}
E5M2 = {"pool": {"dtype": torch.float8_e5m2}, "server": {"kv_cache_dtype": "fp8_e5m2"}}
REPLICATED = {"pool": {"kind": "mla"}, "is_mla_model": True, "tp_size": 2}


@pytest.mark.parametrize(
    ("writer", "reader", "hits"),
    [
        ({}, {}, 8),
        ({}, {"dp_rank": 1}, 8),
        (REPLICATED, REPLICATED | {"tp_rank": 1}, 8),
        ({}, {"model_name": "other"}, 0),
        ({}, {"pool": {"dtype": torch.float16}}, 0),
        (E4M3, E5M2, 0),
        ({}, {"pool": {"layers": 4}}, 0),
        ({}, {"pool": {"page_tokens": 32}, "server": {"page_tokens": 32}}, 0),
        ({}, {"server": {"layout": "page_first_direct"}}, 0),
        ({}, {"server": {"revision": "v2"}}, 0),
        ({}, {"server": {"quantization": "fp8"}}, 0),
        ({}, {"server": {"weight_version": "2"}}, 0),
        ({}, {"server": {"enable_fp4_indexer": True}}, 0),
        ({}, {"tp_size": 2}, 0),
        ({"tp_size": 2}, {"tp_size": 2, "tp_rank": 1}, 0),
        ({"pp_size": 2}, {"pp_size": 2, "pp_rank": 1}, 0),
        ({"attn_cp_size": 2}, {"attn_cp_size": 2, "attn_cp_rank": 1}, 0),
    ],
    ids=str,
)
def test_servers_on_one_store_hit_only_what_means_the_same_to_them(store, writer, reader, hits):
    with backend(extra_config(store), **writer) as first:
        write(first)
        first._cache().flush()
        with backend(extra_config(store), **reader) as second:
            assert second.batch_exists(KEYS) == hits


@pytest.mark.parametrize(("named", "hits"), [({}, 0), ({"kvtier_weights": "v1"}, 8)], ids=["checksummed", "named"])
def test_other_weights_under_the_same_path_miss_after_a_restart(store, tmp_path, monkeypatch, named, hits):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(weights, "changed_since_start", lambda *_: False)
    (model := tmp_path / "model").mkdir()
    (file := model / "model.safetensors").write_bytes(b"first")
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    extra = extra_config(store) | named

    @contextmanager
    def restarted():
        with monkeypatch.context() as patch:
            patch.setattr("kvtier.integrations.sglang.identity._NO_MODEL", ())
            patch.setattr(weights, "folder_of", lambda *_: model)
            with backend(extra) as storage:
                yield storage

    with restarted() as storage:
        write(storage)
    with restarted() as storage:
        assert storage.batch_exists(KEYS) == 8
    file.write_bytes(b"other")
    os.utime(file, ns=times)
    with restarted() as storage:
        assert storage.batch_exists(KEYS) == hits


@pytest.mark.parametrize("option", ["quantization_param_path", "rl_quant_profile", "decrypted_config_file"])
def test_a_file_that_changes_the_kv_counts_by_its_contents(store, tmp_path, monkeypatch, option):
    def started(name, text):
        (file := tmp_path / name).write_text(text)
        return backend(extra_config(store) | {"kvtier_weights": "v1"}, server={option: str(file)})

    with started("scales.json", "1.0") as storage:
        assert storage._identity.is_private  # the file is newer than this process, which may have loaded another
    monkeypatch.setattr(weights, "changed_since_start", lambda *_: False)
    with started("scales.json", "1.0") as storage:
        write(storage)
    for name, text, hits in (("scales.json", "2.0", 0), ("copy.json", "1.0", 8)):
        with started(name, text) as storage:
            assert storage.batch_exists(KEYS) == hits


def test_the_hit_rate_counts_the_pages_that_a_lookup_missed(store):
    with backend(extra_config(store)) as storage:
        write(storage)
        found = storage.batch_exists(KEYS[:20])
        storage.batch_get_v1(KEYS[:found], torch.arange(found * PAGE))
        gets = storage._cache().stats()["get"]
    assert (gets["blocks"], gets["asked_blocks"]) == (8, 20)


def test_a_page_that_may_be_any_tenants_is_not_stored(store, monkeypatch, caplog):
    monkeypatch.setattr(HOOK_STATE, "has_tenants", True)
    with backend(extra_config(store)) as storage:
        assert not any(write(storage)) and storage.batch_exists(KEYS) == 0
    assert "their tenant is not known" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("replicated", [False, True], ids=["mha", "mla"])
def test_under_dp_attention_each_writer_has_a_placement_group_of_its_own(replicated):
    shape = {"tp_size": 2, "attn_cp_size": 2, "is_mla_model": replicated}
    with as_a_server(tp_size=8, attn_dp_size=2, attn_cp_size=2):
        workers = [
            KVTierStorage(rank_config({"kvtier": {}}, dp_rank=dp, attn_cp_rank=cp, tp_rank=tp, **shape))
            ._settings()
            .worker
            for dp, cp, tp in itertools.product((0, 1), (0, 1), (0,) if replicated else (0, 1))
        ]
    assert [(worker.rank, worker.count) for worker in workers] == [(n, len(workers)) for n in range(len(workers))]


@pytest.mark.parametrize("looked_up", [True, False], ids=["a long prompt", "one that grows"])
def test_a_long_prefix_keeps_its_head_and_a_short_one_stays_off_flash(store, looked_up):
    extra = extra_config(store, {"min_prefix_tokens": 20 * PAGE})
    with backend(extra) as storage:
        if looked_up:
            storage.batch_exists(KEYS[:24])
        write(storage, 0, 8)
        storage._cache().flush()
        assert storage._cache().stats()["tiers"]["ssd"]["blocks"] == (8 if looked_up else 0)
        write(storage, 8, 16)
        write(storage, 16, 24)
    with backend(extra) as storage:
        assert storage.batch_exists(KEYS) == 24


def test_after_a_clear_pages_whose_head_sglang_keeps_are_still_stored(store):
    with backend(extra_config(store)) as storage:
        write(storage, 0, 8)
        storage.clear()
        assert write(storage, 8, 12) + write(storage, 12, 16) == [True] * 8
        assert (storage.batch_exists(KEYS), storage.batch_exists(KEYS[8:], Info(prefix_keys=KEYS[:8]))) == (0, 8)


def test_the_write_budget_holds_and_each_rank_has_its_placement_group(store):
    extra = extra_config(store, {"write_budget_per_day": "2MiB", "write_burst": "512KiB"})
    with backend(extra, tp_size=4, tp_rank=3) as storage:
        assert 0 < sum(write(storage, 0, 128)) < 512 / 12
        assert tuple(storage._cache().settings.worker.model_dump().values()) == (3, 4)


@pytest.mark.parametrize("are_grouped", [True, False], ids=["ranks", "control"])
def test_ranks_spend_the_write_budget_on_the_same_pages(store, monkeypatch, are_grouped):
    if not are_grouped:
        monkeypatch.setattr(ServerIdentity, "shard_of", lambda *_: None)
    extra = extra_config(store, {"write_budget_per_day": "2MiB", "write_burst": "512KiB"})
    with backend(extra, tp_size=2) as first, backend(extra, tp_size=2, tp_rank=1) as second:
        counts = [sum(write(storage, 0, 128)) for storage in (first, second)]
        assert counts[0] > 0 and (counts[0] == counts[1]) == are_grouped


@pytest.mark.parametrize("fault", ["errno", "hung", "closed", "misuse"])
def test_a_failure_is_a_miss_by_the_deadline_and_only_clear_raises(store, monkeypatch, caplog, fault):
    faults, slots = Faults(monkeypatch), torch.arange(8 * PAGE + (fault == "misuse"))
    with backend(extra_config(store, transfer={"timeout": 0.2})) as storage:
        write(storage)
        storage._cache().flush()
        faults.errno = dict.fromkeys(["read", "write"] * (fault == "errno"), errno.EIO)
        faults.hung = {"read", "write"} if fault == "hung" else set()
        if fault == "closed":
            storage.close()
        assert storage.batch_get_v1(KEYS[:8], slots) == storage.batch_set_v1(KEYS[8:16], slots) == [False] * 8
        transfers = [PoolTransfer(PoolName.SWA, slots, keys=KEYS[:8])]
        assert storage.batch_get_v2(transfers) == storage.batch_set_v2(transfers) == {"swa": [False] * 8}
        with nullcontext() if fault == "misuse" else pytest.raises(KVTierError):
            storage.clear()
        assert storage.batch_exists(KEYS) == storage.batch_exists_v2(KEYS, transfers).kv_hit_pages == 0
    caplog.clear()  # the errors that were logged are meant


def test_a_store_that_cannot_open_fails_the_start(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(KVTierError, match="not a kvtier store"), backend(extra_config(tmp_path)):
        pass
