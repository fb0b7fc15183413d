"""kvtier's policies under vLLM's real cache managers, with no model."""

import random
from collections import Counter

import pytest
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id, maybe_convert_block_hash
from vllm.v1.kv_offload.base import StoreTrigger
from vllm.v1.request import RequestStatus

from kvtier import KVTierError
from kvtier.integrations.vllm.eviction import bundles
from kvtier.integrations.vllm.eviction.gpu_pool import PoolEviction
from kvtier.tools.sim import compare
from kvtier.tools.traces.generators import generate
from tests.system.vllm import cache_managers as managers
from tests.system.vllm.cache_managers import full, state, window

pytestmark = pytest.mark.vllm
each_policy = pytest.mark.parametrize("policy", ["arc", "learned", "auto"])

MODELS = {
    "full": ([full(4)], {}),
    "only a window": ([window(4, 12)], {}),
    "windows": ([full(4), window(4, 12), window(8, 16)], {}),
    "every window": ([full(4), window(4, 12)], {"retention": None}),
    "states": ([full(4), state(4), state(4)], {}),
    "partial pages": ([full(8), state(8)], {"hash_tokens": 2}),
}


class Traffic:
    """Overlapping requests that share prefixes, with all else that can happen to a pool, from a seed."""

    def __init__(self, policy, model, seed):
        groups, options = MODELS[model]
        self.manager = managers.gpu_manager(policy, 60, groups, enable_kv_cache_events=True, **options)
        self.pool, self.rng = self.manager.block_pool, random.Random(seed)
        self.requests, self.held, self.prompts, self.happened = [], [], [[]], Counter()

    def step(self):
        actions = {self.arrive: 12, self.compute: 60, self.finish: 12, self.preempt: 2, self.pin: 3, self.unpin: 6}
        actions |= {self.invalidate: 1, self.reset: 0.2}
        self.rng.choices(list(actions), actions.values())[0]()
        managers.end_step(self.manager)

    def arrive(self):
        if len(self.requests) < 4:
            earlier = self.rng.choice(self.prompts[-8:])
            tokens = earlier[: self.rng.choice([50, self.rng.randrange(50)])]
            tokens += self.rng.choices(range(3), k=self.rng.randrange(1, 20))
            self.prompts.append(tokens)
            self.requests.append(managers.request_of(len(self.prompts), list(tokens), self.pool.hash_block_size))

    def compute(self):
        for request in self._any_request():
            if request.num_computed_tokens == request.num_tokens:
                request.append_output_token_ids(0)
            if (hit := managers.advance(self.manager, request, self.rng.choice([8, 24, 100]))) is None:
                self._preempt(request)
            self.happened["hit"] += bool(hit)

    def finish(self):
        for request in self._any_request():
            self._finish(request)

    def preempt(self):
        for request in self._any_request():
            self._preempt(request)

    def pin(self):
        """As a connector does while it copies pages."""
        self.pool.touch(pages := self.rng.sample(self.pool.blocks[1:], 4))
        self.held.append(pages)

    def unpin(self):
        if self.held:
            self.pool.free_blocks(self.held.pop(0), evict_first=self.rng.random() < 0.2)

    def invalidate(self):
        self.manager.evict_blocks(
            {page.block_id for page in self.pool.blocks[1:] if not page.ref_cnt and self.rng.random() < 0.1}
        )

    def reset(self):
        self.manager.reset_prefix_cache()  # refused while any page is in use
        for request in self.requests:
            self._preempt(request)
        while self.held:
            self.unpin()
        assert self.manager.reset_prefix_cache()

    def drain(self):
        while self.requests:
            self._finish(self.requests[0])
        while self.held:
            self.unpin()

    def _any_request(self):
        return self.rng.sample(self.requests, min(len(self.requests), 1))

    def _preempt(self, request):
        self.manager.free(request)
        request.status, request.num_computed_tokens = RequestStatus.PREEMPTED, 0

    def _finish(self, request):
        self.requests.remove(request)
        request.status = RequestStatus.FINISHED_STOPPED
        if self.rng.random() < 0.3:  # as when a step in flight still writes to its pages
            self.held.append(self.manager.pop_blocks_for_free(request)[::-1])
        else:
            self.manager.free(request)


def check_pool(traffic):
    """vLLM's own invariants: the counts are those of the holders, and exactly the pages without one are free."""
    pool, queue = traffic.pool, traffic.pool.free_block_queue
    tables = [table for request in traffic.requests for table in traffic.manager.get_blocks(request.request_id).blocks]
    holders = Counter(page.block_id for pages in (*tables, *traffic.held) for page in pages)
    assert [page.ref_cnt for page in pool.blocks[1:]] == [holders[page.block_id] for page in pool.blocks[1:]]
    free = [page.block_id for page in queue.get_all_free_blocks()]
    assert sorted(free) == [page.block_id for page in pool.blocks[1:] if not page.ref_cnt]
    assert len(free) == queue.num_free_blocks
    for page in pool.blocks:
        assert page.block_hash is None or pool.cached_block_hash_to_block.contain(page.block_hash, page.block_id)


def check_nothing_is_left(traffic):
    """With no request running, the policy can name every cached page that is not already first in line."""
    eviction, queue = traffic.manager.eviction, traffic.pool.free_block_queue
    assert not eviction.requests and not eviction._unfinished_keys
    eviction._check_freed()
    eviction._evict(10**6)
    assert queue._cached_head is None
    assert not eviction.bundles.keys and not eviction.bundles._overlaps and not eviction.bundles._bundles


@pytest.fixture
def short_bundles(monkeypatch):
    monkeypatch.setattr(bundles, "BUNDLE_TOKENS", 16)


@each_policy
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.usefixtures("short_bundles")
def test_any_traffic_keeps_the_pools_invariants_and_leaks_nothing(policy, model):
    hits = 0
    for seed in range(4):
        traffic = Traffic(policy, model, seed)
        for _ in range(3):
            for _ in range(400):
                traffic.step()
                check_pool(traffic)
            traffic.drain()
            check_nothing_is_left(traffic)
        hits += traffic.happened["hit"]
    assert hits > 20


@pytest.mark.usefixtures("short_bundles")
def test_control_pages_that_no_bundle_has_would_stay_for_ever(monkeypatch):
    monkeypatch.setattr(PoolEviction, "_check_freed", lambda self: None)
    with pytest.raises(AssertionError):
        test_any_traffic_keeps_the_pools_invariants_and_leaks_nothing("arc", "full")


@each_policy
@pytest.mark.usefixtures("short_bundles")
def test_events_still_say_what_the_pool_holds(policy):
    traffic, announced = Traffic(policy, "full", 0), Counter()
    for _ in range(1000):
        traffic.step()
        for event in traffic.manager.take_events():
            if isinstance(event, AllBlocksCleared):
                announced.clear()
            else:
                change = announced.update if isinstance(event, BlockStored) else announced.subtract
                change((event.group_idx, each) for each in event.block_hashes)
    keys = [page.block_hash for page in traffic.pool.blocks if page.block_hash]
    assert announced == Counter((get_group_id(key), maybe_convert_block_hash(get_block_hash(key))) for key in keys)
    assert keys


def prompt_of(name, document):
    return managers.request_of_pages(name, range(100 * document, 100 * document + 20), 16)


def hit_after_a_scan(manager):
    for document in range(1, 20):
        managers.serve(manager, prompt_of(f"scan {document}", document))
    return managers.serve(manager, prompt_of("again", 0))


@pytest.mark.parametrize("others", [[], [window(16, 32)], [state(16)]], ids=["full", "window", "state"])
@pytest.mark.parametrize(("policy", "hit"), [("arc", 320), ("lru", 0)])
def test_a_prompt_that_two_requests_used_outlasts_a_scan(policy, hit, others):
    manager = managers.gpu_manager(policy, 100, [full(16), *others])
    for name in "first", "second":
        managers.serve(manager, prompt_of(name, 0))
    assert hit_after_a_scan(manager) == hit


def test_neither_a_connectors_pins_nor_a_preemption_count_as_a_second_use():
    manager, request = managers.gpu_manager("arc", 100, [full(16)]), prompt_of("only", 0)
    managers.advance(manager, request, 1000)
    pages = list(manager.get_blocks("only").blocks[0])
    managers.end_step(manager)
    manager.free(request)
    assert managers.serve(manager, request) == 320
    for _ in range(3):
        manager.block_pool.touch(pages)
        manager.block_pool.free_blocks(reversed(pages))
    assert hit_after_a_scan(manager) == 0


def test_a_shared_prefix_that_ends_within_a_bundle_outlasts_the_prompts_that_follow_it():
    manager = managers.gpu_manager("arc", 100, [full(16)])
    prompts = [[*range(5), *range(100 * number, 100 * number + 20)] for number in range(1, 30)]
    hits = [managers.serve(manager, managers.request_of_pages(at, pages, 16)) for at, pages in enumerate(prompts)]
    assert hits == [0] + [80] * 28


def test_bundles_do_not_pile_up_when_a_connector_has_every_page_reused_first():
    manager = managers.gpu_manager("arc", 100, [full(16)])
    for document in range(50):
        managers.advance(manager, request := prompt_of(document, document), 1000)
        request.status = RequestStatus.FINISHED_STOPPED
        manager.block_pool.free_blocks(manager.pop_blocks_for_free(request), evict_first=True)
    assert len(manager.eviction.bundles.keys) <= 200


@each_policy
@pytest.mark.parametrize("cache", ["pool", "ram"])
def test_the_hit_rate_is_near_the_simulators_and_above_vllms(policy, cache):
    trace, blocks = generate("document-qa", requests=600), 300

    def rate(policy):
        pool, ram, hit = managers.gpu_manager(policy, 4 * blocks, [full(64)]), managers.ram_manager(policy, blocks), 0
        for number, own in enumerate(trace.requests()):
            if cache == "ram":
                hit += 256 * managers.serve_from_ram(ram, *managers.ram_request(number, own.tolist()))
            else:
                pages = [4 * block + part for block in own.tolist() for part in range(4)]
                hit += managers.serve(pool, managers.request_of_pages(number, pages, 64))
        return hit / trace.input_tokens.sum()

    assert (own := rate(policy)) == pytest.approx(compare.simulate(trace, policy, blocks).token_hit_rate, abs=0.015)
    assert own > rate("lru") + 0.03


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda patch: patch.delattr(BlockPool, "deprioritize_blocks"), "has no BlockPool.deprioritize_blocks"),
        (lambda patch: patch.setattr(BlockPool, "get_new_blocks", lambda self, group, count: []), r"\(group, count\)"),
    ],
)
def test_a_pool_with_other_internals_is_refused_by_name(change, message, monkeypatch):
    change(monkeypatch)
    with pytest.raises(KVTierError, match=message):
        managers.gpu_manager("arc", 10, [full(16)])


@each_policy
@pytest.mark.parametrize("seed", range(3))
def test_the_ram_tier_evicts_only_idle_chunks_and_whenever_there_are_enough(policy, seed):
    rng, manager = random.Random(seed), managers.ram_manager(policy, 24)
    ours, running, transfers, evictions = manager._policy, [], [], 0
    trigger = StoreTrigger.ON_COMPUTE
    for number in range(2500):
        action = rng.randrange(8)
        if not running or (action == 0 and len(running) < 4):
            first = 100 * rng.randrange(12)
            running.append(managers.ram_request(number, range(first, first + rng.randrange(1, 12))))
            manager.on_new_request(running[-1][0])
        context, keys = rng.choice(running)
        if action in (1, 2):
            idle = {key for key, chunk in ours._chunks.items() if not chunk.ref_cnt} - set(keys)
            stored = manager.prepare_store(keys, context, trigger=trigger)
            assert stored is not None and idle.issuperset(stored.evicted_keys)
            evictions += len(stored.evicted_keys)
            transfers.append((context, stored.keys_to_store, True))
        elif action == 3:
            manager.prepare_load(ready := [key for key in keys if (c := ours.get(key)) and c.is_ready], context)
            transfers.append((context, ready, False))
        elif action == 4:
            running.remove((context, keys))
            manager.on_request_finished(context)
        elif transfers:
            context, keys, is_store = transfers.pop(rng.randrange(len(transfers)))
            if is_store:
                manager.complete_store(keys, context, trigger=trigger, success=rng.random() < 0.9)
            else:
                manager.complete_load(keys, context)
        if number == 1000:
            manager.reset_cache()
            transfers.clear()
        assert len({chunk.chunk_id for chunk in ours._chunks.values()}) == 24 - manager._get_num_free_chunks()
    for context, _ in running:
        manager.on_request_finished(context)
    assert sorted(ours._order.evict(100)) == sorted(ours._chunks)
    assert evictions > 100


@each_policy
def test_a_leased_chunk_of_the_ram_tier_goes_last(policy):
    manager = managers.ram_manager(policy, 4)
    managers.serve_from_ram(manager, *(leased := managers.ram_request("leased", [0, 1])))
    for key in leased[1]:
        manager._policy.on_retention_changed(key, True)
    for number in range(1, 9):
        managers.serve_from_ram(manager, *managers.ram_request(number, [10 * number, 10 * number + 1]))
    assert [manager.is_evictable(key) for key in leased[1]] == [True, True]
    managers.serve_from_ram(manager, *managers.ram_request("long", range(100, 103)))
    assert [manager.is_evictable(key) for key in leased[1]] == [True, None]
