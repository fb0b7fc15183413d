"""What the learned policy finds out, and that it keeps the rules of any policy meanwhile."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from kvtier.eviction import POLICIES
from kvtier.eviction.learned import runs
from kvtier.eviction.learned.hazards import HazardModel, Waits
from kvtier.keys import NO_KEY
from kvtier.tools.sim import compare
from kvtier.tools.sim.replay import SimCache, SimMemory, chains
from kvtier.tools.traces.generators import generate
from kvtier.tools.traces.trace import TraceBuilder
from tests.support.index import key, new_index, put


def returning(sizes, comes_back, requests=1500, after=40):
    """New prompts of these sizes. Those of one size are asked once more, a while later."""
    choose, builder = Random(0), TraceBuilder()
    for at in range(requests):
        ids = [at] * choose.choice(sizes)
        for delay in (0, after + choose.random() * 10)[: 1 + (len(ids) == comes_back)]:
            builder.add(at + delay, len(ids), 0, ids)
    return builder.build("returning", 1)


@pytest.mark.parametrize("comes_back", [2, 8])
def test_it_finds_out_which_size_of_prompt_comes_back(comes_back):
    trace = returning([2, 8], comes_back)
    hits = {name: compare.simulate(trace, name, 24 * comes_back + 30).hit_blocks for name in compare.POLICIES}
    assert hits["learned"] > 0.8 * hits["optimum"] > 2 * max(hits["lru"], hits["arc"])


def test_it_follows_traffic_that_changes():
    cache = SimCache([SimMemory(220, POLICIES["learned"])])
    for number, comes_back in enumerate([2, 8]):
        trace, hits = returning([2, 8], comes_back), 0
        for chain in chains(replace(trace, blocks=trace.blocks + number * 10**6)):
            hits += sum(cache.get(chain))
            cache.put(chain)
    assert hits > 0.7 * trace.reusable().sum() > 2 * compare.simulate(trace, "lru", 220).hit_blocks


def test_a_request_that_comes_a_block_at_a_time_counts_as_one():
    trace, cache, hits = (
        generate("chat", block_tokens=1024, requests=1500),
        SimCache([SimMemory(150, POLICIES["learned"])]),
        0,
    )
    blocks = cache.tiers[0].blocks
    for keys in trace.chains():
        hits += (held := blocks.held_until(keys, 0))
        for at in range(len(keys)):
            blocks.touch(blocks.stored([keys[at]])) if at < held else put(blocks, keys[: at + 1], [1] * (at + 1))
    whole, lru = (compare.simulate(trace, name, 150).hit_blocks for name in ("learned", "lru"))
    assert blocks.policy._runs.now == np.count_nonzero(trace.lengths)
    assert abs(hits - whole) < (whole - lru) / 4


def test_a_score_is_hits_for_the_room_and_time_that_they_take():
    """Half of kind 0 come back at age 100, and the rest are forgotten at 1,000. Kind 1 never comes back."""
    model, zeros = HazardModel([(1,), (1,)]), np.zeros(4000, np.int64)
    kinds, reused = np.arange(4000) % 2, (np.arange(4000) % 4 == 0).astype(int)
    list(model.fit(Waits(kinds, zeros, np.where(reused, 100, 1000), zeros + 1, zeros + 1, reused), 1))
    assert model.score(0, 0) == pytest.approx(0.5 / 100, rel=0.2)
    assert model.score(0, 50) == pytest.approx(0.5 / 50, rel=0.3)
    assert max(model.score(0, 300), model.score(1, 0)) < model.score(0, 0) / 20


def test_memory_stops_growing():
    blocks, sizes = new_index(50, "learned"), []
    for number in range(3000):
        put(blocks, [key((number, at)) for at in range(3)], [1] * 3)
        if number in (1500, 2999):
            policy = blocks.policy
            sizes.append([len(part) for part in (blocks.table, policy._runs, policy._walks, policy._runs.members)])
    assert sizes[0][0] == 5 * 50 and all(late <= 1.1 * early for early, late in zip(*sizes, strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_every_free_block_can_be_found_among_pinned_ones_and_past_one_window(seed, monkeypatch):
    monkeypatch.setattr(runs, "WINDOW", 4)
    choose, blocks, pinned = Random(seed), new_index(40, "learned"), []
    for number in range(300):
        room = 40 - len(set(pinned))
        keys = [key((number, at)) for at in range(choose.choice([1, 3, room]))]
        slots = blocks.allocate(keys, [1] * len(keys), NO_KEY, False)
        assert len(slots) == len(keys)
        blocks.commit(slots)
        blocks.pin(chosen := choose.sample(slots, 1))
        blocks.unpin(slots)
        blocks.touch(choose.sample(slots, len(slots) // 2))
        pinned += chosen
        if len(pinned) > 20:
            blocks.unpin([pinned.pop(choose.randrange(20))])
