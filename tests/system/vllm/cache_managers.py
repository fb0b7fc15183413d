"""vLLM's real cache managers with no model behind them, for the tests and the benchmark of eviction."""

import torch
from vllm import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as kinds
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_offload.base import ReqContext, StoreTrigger, make_offload_key
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager
from vllm.v1.request import Request, RequestStatus

from kvtier.integrations.vllm.eviction.gpu_pool import PoolEviction

init_none_hash(sha256)
_SAMPLING = SamplingParams(max_tokens=1 << 20)
RAM_POLICIES = {
    "auto": "AutoCachePolicy",
    "arc": "ArcCachePolicy",
    "learned": "LearnedCachePolicy",
    "lru": "lru",
    "vllm-arc": "arc",
}


def full(page):
    return _attention(page, kinds.FullAttentionManager)


def window(page, tokens):
    return _attention(page, kinds.SlidingWindowManager, sliding_window=tokens)


def state(page):
    spec = interface.MambaSpec(block_size=page, shapes=((8,),), dtypes=(torch.float16,))
    return _group(spec, kinds.MambaManager, enable_prefix_caching=True)


def _attention(page, kind, **params):
    spec = interface.AttentionSpec(block_size=page, num_kv_heads=1, head_size=8, dtype=torch.float16)
    return _group(spec, kind, **params)


def _group(spec, kind, **params):
    return interface.KVCacheGroup(
        {"layer": spec}, interface.ManagerConfig(kind, kind.Params(**params)), spec.block_size
    )


def gpu_manager(policy, pages, groups, *, hash_tokens=None, retention=0, **options):
    """Return a manager of so many usable pages. The policy `lru` is vLLM's own, untouched."""
    sizes = [group.block_size for group in groups]
    config = interface.KVCacheConfig(pages + 1, [], groups, prefix_cache_retention_interval=retention)
    manager = KVCacheManager(config, 1 << 20, max(sizes), hash_tokens or min(sizes), **options)
    manager.eviction = None if policy == "lru" else PoolEviction(manager, policy)
    return manager


def request_of(name, tokens, hash_tokens):
    hasher = hash_tokens and get_request_block_hasher(hash_tokens, sha256)
    return Request(str(name), tokens, _SAMPLING, None, block_hasher=hasher)


def request_of_pages(name, pages, page_tokens):
    """Return a request whose full pages are known by these numbers, without hashing. One more token ends it."""
    request = request_of(name, [0] * (len(pages) * page_tokens + 1), None)
    request.block_hashes = [page.to_bytes(32, "little") for page in pages]
    return request


def scheduler_option(policy):
    return {} if policy == "lru" else {"scheduler_cls": f"kvtier.integrations.vllm.{policy.title()}Scheduler"}


def advance(manager, request, budget):
    """Schedule up to `budget` tokens, as vLLM's scheduler does. Return how many were hit, or None if it is full."""
    hit, blocks = 0, None
    if not request.num_computed_tokens:
        blocks, hit, request.shared_prefix_boundary = manager.get_computed_blocks(request)
    start = request.num_computed_tokens + hit
    end = min(start + budget, request.num_tokens)
    if manager.state_checkpoint_alignment:  # a state is kept only where a step ends
        page, last = manager.coordinator.scheduler_block_size, request.num_prompt_tokens - 1
        stops = request.shared_prefix_boundary, last // page * page, manager.get_state_checkpoint_tokens(last + 1)
        if end < request.num_tokens and end // page * page > start:
            end = end // page * page
        end = min(stop for stop in (*stops, end) if stop > start)
    if manager.allocate_slots(request, end - start, hit, blocks) is None:
        return None
    request.num_computed_tokens, request.status = end, RequestStatus.RUNNING
    return hit


def end_step(manager):
    manager.take_new_block_ids()
    manager.take_boundary_state_offloads()
    if retained := manager.take_kv_cache_block_copies()[1]:
        manager.block_pool.free_blocks(retained)
    manager.new_step_starts()


def serve(manager, request, *, budget=8192, answer=()):
    """Run a request alone, to its end. Return how many tokens it hit, or 0 if it does not fit."""
    request.num_computed_tokens, request.status = 0, RequestStatus.WAITING
    hit, answer = None, iter(answer)
    while (more := advance(manager, request, budget)) is not None:
        hit = (hit or 0) + more
        end_step(manager)
        if request.num_computed_tokens == request.num_tokens:
            if (token := next(answer, None)) is None:
                break
            request.append_output_token_ids(token)
    request.status = RequestStatus.FINISHED_STOPPED
    manager.free(request)
    return hit or 0


def ram_manager(policy, chunks, **options):
    return CPUOffloadingManager(chunks, RAM_POLICIES[policy], "kvtier.integrations.vllm", **options)


def ram_request(name, blocks, **fields):
    """Return the context and the keys of a request for these numbered blocks."""
    keys = [make_offload_key(block.to_bytes(8, "little"), 0) for block in blocks]
    return ReqContext(str(name), _offload_key_positions={key: at for at, key in enumerate(keys)}, **fields), keys


def serve_from_ram(manager, context, keys):
    """Load the longest prefix that the tier has, and store the rest. Return how many blocks were hit."""
    manager.on_new_request(context)
    hit = next((at for at, key in enumerate(keys) if manager.is_evictable(key) is None), len(keys))
    manager.prepare_load(keys[:hit], context)
    manager.complete_load(keys[:hit], context)
    if stored := manager.prepare_store(keys, context, trigger=StoreTrigger.ON_COMPUTE):
        manager.complete_store(stored.keys_to_store, context, trigger=StoreTrigger.ON_COMPUTE)
    manager.on_request_finished(context)
    manager.get_stats()  # or it keeps every observation
    return hit
