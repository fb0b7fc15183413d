"""`auto` follows whichever of three has lately missed least."""

from random import Random

import numpy as np
import pytest

from kvtier.columns import FIRST_SLOT
from kvtier.eviction import POLICIES, auto
from kvtier.eviction.learned import Learned, hazards
from kvtier.tools.sim import compare
from kvtier.tools.sim.replay import SimCache, SimMemory, replay
from kvtier.tools.traces.generators import generate
from kvtier.tools.traces.trace import TraceBuilder
from tests.eviction.test_learned import returning
from tests.support.index import key, new_index, put


def trace_of(prompts):
    builder = TraceBuilder()
    for at, name in enumerate(prompts):
        builder.add(at, 4, 0, [name] * 4)
    return builder.build("made up", 1)


def recency(requests=1500):
    """Each prompt comes back once, just before LRU would lose it in 200 blocks. ARC keeps those that never will."""
    return [name for at in range(requests // 2) for name in (at + 24, at)]


def scans(requests=1500):
    """Bursts of new prompts, each of which would empty an LRU of 200 blocks, between uses of a few popular ones."""
    choose = Random(0)
    return [choose.randrange(30) if at % 200 < 120 else 1000 + at for at in range(requests)]


def hit_rates(trace, capacity):
    return {name: 100 * compare.simulate(trace, name, capacity).token_hit_rate for name in ("auto", "arc", "lru")}


@pytest.mark.parametrize(("prompts", "loser"), [(recency(), "arc"), (scans(), "lru")])
def test_it_keeps_up_with_the_better_of_lru_and_arc_where_the_other_is_behind(prompts, loser):
    rates = hit_rates(trace_of(prompts), 200)
    assert rates["auto"] > max(rates.values()) - 0.5 > rates[loser] + 1


def test_control_without_a_change_of_leader_it_falls_behind(monkeypatch):
    monkeypatch.setattr(auto.Auto, "_leader", property(lambda _: 0, lambda *_: None), raising=False)
    rates = hit_rates(trace_of(recency()), 200)
    assert rates["auto"] < rates["lru"] - 1.5


def test_it_gains_what_learning_does():
    rates = hit_rates(trace := returning([2, 8], 2), 78)
    assert rates["auto"] > 0.95 * 100 * compare.simulate(trace, "learned", 78).token_hit_rate > 2 * rates["arc"]


def test_it_is_not_led_astray_by_a_learner_that_is_wrong(monkeypatch):
    scores = hazards._scores
    monkeypatch.setattr(hazards, "_scores", lambda table: 1 / scores(table))
    rates = hit_rates(trace := generate("chat", block_tokens=1024, requests=1000), 150)
    assert rates["auto"] > max(rates.values()) - 0.5 > 100 * compare.simulate(trace, "learned", 150).token_hit_rate + 5


def test_the_shadows_miss_as_their_policies_would():
    trace, tier = generate("chat", block_tokens=1024, requests=800), SimMemory(300, POLICIES["auto"])
    replay(trace, SimCache([tier]))
    for name in auto.CANDIDATES:
        alone = len(trace.blocks) - compare.simulate(trace, name, 300).hit_blocks
        assert tier.blocks.policy.stats()[f"{name}_missed_bytes"] == pytest.approx(alone, rel=0.03)


def test_hits_between_two_admissions_reach_the_learner_once(monkeypatch):
    blocks, seen, touch = new_index(50, "auto"), [], Learned.touch
    for name in "ab":
        put(blocks, [key(name)], [1])
    monkeypatch.setattr(Learned, "touch", lambda policy, slots: seen.append(list(slots)) or touch(policy, slots))
    for name in "ab" * 50:
        blocks.touch(blocks.stored([key(name)]))
    put(blocks, [key("c")], [1])
    stats = blocks.policy.stats()
    assert len(seen) == 3 and (stats["uses"], stats["hits_at_1x"]) == (103, 100)


@pytest.mark.parametrize("seed", range(3))
def test_a_slot_is_kept_exactly_while_the_tier_or_a_shadow_remembers_it(seed):
    choose, blocks = Random(seed), new_index(40, "auto")
    for _ in range(500):
        keys = [key((name, at)) for name in [choose.randrange(60)] for at in range(choose.randint(1, 6))]
        blocks.touch(held := blocks.stored(keys))
        if choose.random() < 0.8:
            put(blocks, keys, [1 + at % 2 for at in range(len(keys))])
        elif held:
            blocks.drop(blocks.tree.descendants(held[-1:], lambda slot: blocks.live[slot])[::-1] + held[-1:])
    put(blocks, [key("last")], [1])
    policy = blocks.policy
    columns = [blocks.live, *(shadow.policy.remembered for shadow in policy._shadows)]
    assert np.array_equal(np.any(columns, axis=0)[FIRST_SLOT:], np.array(policy.remembered[FIRST_SLOT:], bool))
    for shadow in policy._shadows:
        live = np.array(shadow._live, bool)
        assert shadow.used_bytes == np.array(shadow._cost)[live].sum() <= 40
        children = np.bincount(np.array(shadow._parents)[live], minlength=len(live))
        assert np.array_equal(children[1:], shadow._refs[1:])
        assert np.array_equal(np.array(shadow.unwanted.where, bool), np.array(blocks.live, bool) & ~live)


@pytest.mark.parametrize("name", ["chat", "document-qa"])
def test_its_estimates_for_other_sizes_are_within_two_points_of_replays(name):
    trace = generate(name, block_tokens=1024, requests=1500)
    tier = SimMemory(capacity := trace.unique_blocks // 20, POLICIES["auto"])
    replay(trace, SimCache([tier]))
    stats = tier.blocks.policy.stats()
    replayed = {scale: compare.simulate(trace, "auto", int(scale * capacity)).hit_blocks for scale in (0.5, 1, 2, 4)}
    assert min(np.diff(list(replayed.values()))) > 0.04 * len(trace.blocks), "the sizes can be told apart"
    for scale, hit_blocks in replayed.items():
        assert stats[f"hits_at_{scale:g}x"] / stats["uses"] == pytest.approx(hit_blocks / len(trace.blocks), abs=0.02)
