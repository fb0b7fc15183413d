"""What a log gives up when rewriting costs too much. The simulated log drives it, as the real one does."""

import pytest

from kvtier.eviction import POLICIES
from kvtier.keys import Chain
from kvtier.policy.reclaim import live_capacity_bytes
from kvtier.tools.sim.log import LogTier
from kvtier.tools.sim.replay import SimCache
from tests.support.blocks import KIB, MIB, chain

BLOCK = 4 * KIB


def keys_of(name, count):
    return Chain([key.ljust(16, b".") for key in chain(name, count)], b"", b"")


def churn(cache, numbers, every, busy=None):
    """Some blocks are used twice and never again, which ARC keeps for long."""
    for number in numbers:
        cache.put(keys_of(number, 2))
        if not number % every:
            cache.get(keys_of(number, 2))
        if busy and not number % 40:
            assert cache.get(busy) == [len(busy.keys)]


@pytest.mark.parametrize("bounded", [True, False], ids=["bounded", "control"])
def test_rewrites_stay_under_a_tenth_of_what_is_put_and_a_busy_prefix_stays(monkeypatch, bounded):
    if not bounded:
        monkeypatch.setattr("kvtier.policy.aging._REWRITE_SHARE", 100)
    log, busy = LogTier(4 * MIB, POLICIES["arc"]), keys_of("busy", 10)
    cache = SimCache([log], BLOCK)
    cache.put(busy)
    churn(cache, range(1500), 3, busy)
    written, rewritten = log.written_bytes, log.rewritten_bytes
    churn(cache, range(1500, 3500), 3, busy)
    assert (log.rewritten_bytes - rewritten < 0.1 * (log.written_bytes - written)) == bounded
    assert bool(log.blocks.counters.evictions["reclaim"]) == bounded


def test_idle_blocks_stay_while_rewriting_is_cheap():
    log = LogTier(4 * MIB, POLICIES["arc"])
    churn(cache := SimCache([log], BLOCK), range(3000), 20)
    assert log.rewritten_bytes and not log.blocks.counters.evictions["reclaim"]
    assert all(cache.get(keys_of(number, 2)) == [2] for number in range(0, 3000, 20))


def test_a_pinned_block_and_its_prefix_are_never_given_up():
    log, old = LogTier(4 * MIB, POLICIES["arc"]), keys_of("old", 6)
    cache = SimCache([log], BLOCK)
    cache.put(old)
    cache.get(old)
    log.blocks.pin(log.blocks.stored(old.keys[3:4]))
    churn(cache, range(2500), 3)
    assert log.blocks.held_until(old.keys, 0) == 4


@pytest.mark.parametrize(("segments", "wanted"), [(8, 4), (20, 16), (60, 48), (100, 87), (130, 117), (4000, 3600)])
def test_a_larger_store_needs_a_smaller_share_of_slack(segments, wanted):
    assert live_capacity_bytes(segments, 100) == 100 * wanted
