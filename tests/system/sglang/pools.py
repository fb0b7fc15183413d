"""SGLang's own pools, without a model or a server."""

from contextlib import contextmanager

import torch

from tests.system.sglang import cpu  # noqa: F401

# isort: split
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.runtime_context import get_context, get_parallel


@contextmanager
def as_a_server(layout="page_first", page_tokens=16, **arguments):
    hicache = {"hicache_mem_layout": layout, "hicache_ratio": 2.0, "hicache_io_backend": "direct"}
    with (
        get_context().override_server_args(page_size=page_tokens, **hicache, **arguments),
        get_parallel().override(tp_rank=0, pp_rank=0, attn_dcp_rank=0),
    ):
        yield


def kv_pools(kind="mha", *, pages=200, page_tokens=16, layers=3, heads=1, dtype=torch.bfloat16):
    """Return a device pool, and a host pool of twice its size that is full of random bytes."""
    shape = {"size": pages * page_tokens, "page_size": page_tokens, "dtype": dtype, "layer_num": layers}
    shape |= {"device": "cpu", "enable_memory_saver": False}
    if kind == "mha":
        device = MHATokenToKVPool(head_num=heads, head_dim=64, **shape)
    else:
        device = MLATokenToKVPool(kv_lora_rank=512, qk_rope_head_dim=64, **shape)
    host = build_kv_host_pool(kv_pool=device, page_size=page_tokens)
    scramble(host.kv_buffer)
    return device, host


def scramble(tensor):
    tensor.view(-1).view(torch.uint8).view(torch.int32).random_()


def scattered(pool, pages, seed=0):
    """Return the slots of two sets of so many pages, in no order."""
    chosen = torch.randperm(2 * pages, generator=torch.Generator().manual_seed(seed))
    return (chosen[:, None] * pool.page_size + torch.arange(pool.page_size)).reshape(2, -1)


def contents(pool, slots):
    return [pool.get_data_page(slot).view(torch.uint8).numpy().tobytes() for slot in slots[:: pool.page_size].tolist()]


def rank_config(extra, **changes):
    alone = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1, "attn_cp_rank": 0, "attn_cp_size": 1}
    facts = {"is_mla_model": False, "enable_storage_metrics": False, "is_page_first_layout": True, "model_name": "m"}
    return HiCacheStorageConfig(**alone | facts | changes, extra_config=extra)
