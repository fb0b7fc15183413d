"""The simulator says what the real cache does."""

from functools import cache as memoised
from itertools import combinations
from random import Random

import numpy as np
import pytest

import kvtier
from kvtier.eviction import POLICIES
from kvtier.tools.sim import compare
from kvtier.tools.sim.log import LogTier
from kvtier.tools.sim.replay import SimCache, SimMemory, replay
from kvtier.tools.traces.generators import GENERATORS, generate
from kvtier.tools.traces.trace import TraceBuilder

BLOCK_BYTES = 4096


def trace_of(requests):
    builder = TraceBuilder()
    for at, ids in enumerate(requests):
        builder.add(at, len(ids), 0, ids)
    return builder.build("test", 1)


async def served_by_the_cache(trace, settings):
    """Return each tier's share of the input tokens, in points."""
    memory = np.zeros((int(trace.lengths.max()), BLOCK_BYTES), np.uint8)
    served = dict.fromkeys([name for name in ("hbm", "host", "ssd") if getattr(settings, name)], 0)
    async with kvtier.BlockCache("replay", settings) as cache:
        for keys in filter(None, trace.chains()):
            buffers = list(memory[: len(keys)])
            async with cache.request(keys) as request:
                hit = await request.get(buffers)
                await request.put(buffers)
            await cache.flush()
            for name, blocks in hit.by_tier.items():
                served[name] += blocks
    return [100 * trace.token_share(np.array(blocks)) for blocks in served.values()]


def served_in_simulation(trace, tiers):
    return [100 * trace.token_share(column) for column in replay(trace, SimCache(tiers, BLOCK_BYTES)).T]


@pytest.mark.parametrize("eviction", POLICIES)
async def test_each_tiers_hit_rate_is_within_a_point_of_the_real_caches(store, eviction):
    trace, policy = generate("document-qa", block_tokens=1024, requests=500), POLICIES[eviction]
    settings = kvtier.Settings(
        eviction=eviction,
        hbm={"capacity": 30 * BLOCK_BYTES, "device": "cpu"},
        host={"capacity": 100 * BLOCK_BYTES},
        ssd={"path": store, "capacity": "2MiB"},
        transfer={"prefetch_share": 0},
    )
    real = await served_by_the_cache(trace, settings)

    def tiers(host_blocks):
        ram = [SimMemory(blocks, policy, BLOCK_BYTES) for blocks in (30, host_blocks)]
        return [*ram, LogTier(settings.ssd.capacity, policy)]

    assert min(real) > 5
    assert served_in_simulation(trace, tiers(100)) == pytest.approx(real, abs=1)
    assert served_in_simulation(trace, tiers(70)) != pytest.approx(real, abs=1)


def max_hits(requests, capacity):
    """By trying every choice of what to keep."""

    @memoised
    def best(at, held):
        if at == len(requests):
            return 0
        path = [tuple(requests[at][: depth + 1]) for depth in range(len(requests[at]))]
        hits = next((depth for depth, block in enumerate(path) if block not in held), len(path))
        blocks = sorted(held.union(path))
        return hits + max(best(at + 1, frozenset(kept)) for kept in combinations(blocks, min(len(blocks), capacity)))

    return best(0, frozenset())


@pytest.mark.parametrize("seed", range(12))
def test_the_optimum_is_the_best_of_all_choices_and_no_policy_beats_it(seed):
    choose, capacity = Random(seed), 2 + seed % 4
    requests = [[choose.randrange(2) for _ in range(choose.randint(1, 3))] for _ in range(24)]
    hits = {name: compare.simulate(trace_of(requests), name, capacity).hit_blocks for name in compare.POLICIES}
    assert hits["optimum"] == max_hits(requests, capacity) == max(hits.values())


def test_a_block_hits_only_behind_its_whole_prefix_and_without_a_limit_all_reuse_hits():
    trace = trace_of(["abc", "xbc", "abd", "abc"])
    assert trace.reusable().tolist() == [0, 0, 2, 3]
    assert {compare.simulate(trace, name, 100).hit_blocks for name in compare.POLICIES} == {5}
    assert compare.simulate(trace, "lru", 4).hit_blocks == 1 + 2  # tails go first, so "a" is left


def test_a_request_cannot_hit_what_its_own_batch_computes():
    trace = trace_of(["ab", "ab", "ab", "ab"])
    assert [compare.simulate(trace, "lru", 9, batch=batch).hit_blocks for batch in (1, 2, 4)] == [6, 4, 0]


def test_dbl_keeps_reused_blocks_through_a_scan():
    trace = trace_of(["ab", "ab", *"cdefgh", "ab"])
    assert [compare.simulate(trace, name, 4).hit_blocks for name in ("lru", "dbl")] == [2, 4]


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_follows_its_seed_and_numbers_whole_blocks(name):
    first, again, other = (generate(name, block_tokens=128, requests=150, seed=seed) for seed in (1, 1, 2))
    assert first.blocks.tolist() == again.blocks.tolist() != other.blocks.tolist()
    assert len(first) == 150 and np.all(np.diff(first.arrival_s) >= 0)
    assert first.lengths.tolist() == (first.input_tokens // 128).tolist()
    assert 0 < first.reusable().sum() == len(first.blocks) - first.unique_blocks
