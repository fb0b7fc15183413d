"""The simulated log, beside the real one."""

from contextlib import AsyncExitStack
from typing import NamedTuple

import pytest

from kvtier import KVTierError, Part
from kvtier.eviction import POLICIES
from kvtier.keys import Chain
from kvtier.tiers.ssd.log.leases import Leases
from kvtier.tiers.ssd.log.reclaim import Reclaimer
from kvtier.tools.sim.log import LogTier
from kvtier.tools.sim.replay import SimCache, replay
from kvtier.tools.sizing.blocks import PACKING_RATIO, ReplicaLayout
from kvtier.tools.sizing.model import ModelSize
from kvtier.tools.traces.generators import generate
from kvtier.tools.traces.trace import TraceBuilder
from tests.support.bfloat16 import kv_like
from tests.support.blocks import KIB, MIB, open_cache, tier


class Outcome(NamedTuple):
    hit_rate: float
    written_bytes: int
    rewritten_bytes: int
    given_up: int


def simulated(trace, store_bytes, block_bytes, workers=1, packing=1):
    layout = ReplicaLayout(ModelSize("", (Part("kv", 1, (block_bytes // 2,), "bfloat16"),)), 1)
    log = LogTier(store_bytes, POLICIES["arc"], workers=workers, savings=layout.packed(packing).savings)
    caches, hits = [SimCache([log.worker(rank)], block_bytes) for rank in range(workers)], 0
    for number, keys in enumerate(trace.chains()):
        hits += caches[number % workers].get(Chain(keys, b"", b""))[0]
        caches[number % workers].put(Chain(keys, b"", b""))
    given_up = sum(cache.tiers[0].blocks.counters.evictions["reclaim"] for cache in caches)
    return Outcome(hits / len(trace.blocks), log.written_bytes, log.rewritten_bytes, given_up)


async def real(store, trace, store_bytes, block_bytes, workers=1, compression="off"):
    block = kv_like(b"", block_bytes)
    async with AsyncExitStack() as stack:
        caches, hits = [], 0
        for rank in range(workers):
            settings = {"ssd": {"path": store, "capacity": store_bytes}, "worker": {"rank": rank, "count": workers}}
            caches.append(await stack.enter_async_context(open_cache(compression=compression, **settings)))
        for number, keys in enumerate(trace.chains()):
            cache, buffers = caches[number % workers], [bytearray(block) for _ in keys]
            hits += (await cache.get(keys, buffers)).blocks
            await cache.put(keys, buffers)
            await cache.flush()  # as in the model, others see each put
        stats = [tier(cache, "ssd") for cache in caches]
        written_bytes = sum(each["written_bytes"] - each["saved_bytes"] for each in stats)
        totals = written_bytes, sum(each["rewritten_bytes"] for each in stats)
        return Outcome(hits / len(trace.blocks), *totals, sum(each["evictions"]["reclaim"] for each in stats))


def assert_alike(model, found):
    assert found.rewritten_bytes > 0.03 * found.written_bytes
    assert model.hit_rate == pytest.approx(found.hit_rate, abs=0.01)
    assert model.written_bytes == pytest.approx(found.written_bytes, rel=0.03)
    assert model.rewritten_bytes == pytest.approx(found.rewritten_bytes, abs=0.015 * found.written_bytes)


@pytest.fixture(autouse=True)
def _streams_keep_their_segments(monkeypatch):
    monkeypatch.setattr("kvtier.tiers.ssd.log.streams.IDLE_S", 3600)


@pytest.fixture(autouse=True)
def _reclaim_ends_before_the_put_goes_on(monkeypatch):
    """As in the model. When the two race, which blocks are given up differs from run to run, and so does the rest."""
    start, acquire, running = Reclaimer.reclaim, Leases.acquire, []

    def noted(reclaimer):
        running.append(start(reclaimer))
        return running[-1]

    async def in_step(leases, stream, reclaim):
        segment = await acquire(leases, stream, reclaim)
        while running:
            await running.pop()
        return segment

    monkeypatch.setattr(Reclaimer, "reclaim", noted)
    monkeypatch.setattr(Leases, "acquire", in_step)


@pytest.mark.parametrize(
    ("name", "store_bytes", "block_bytes", "workers"),
    [
        ("document-qa", 4 * MIB, 4 * KIB, 1),
        pytest.param("chat", 4 * MIB, 4 * KIB, 1, marks=pytest.mark.slow),
        pytest.param("document-qa", 12 * MIB, 11 * KIB, 1, marks=pytest.mark.slow, id="blocks that span segments"),
        pytest.param("document-qa", 4 * MIB, 4 * KIB, 2, marks=pytest.mark.slow),
    ],
)
async def test_the_model_hits_and_rewrites_as_a_real_store_does(tmpfs, name, store_bytes, block_bytes, workers):
    trace = generate(name, requests=700)
    found = await real(tmpfs / "store", trace, store_bytes, block_bytes, workers)
    assert found.written_bytes > 3 * store_bytes
    assert_alike(simulated(trace, store_bytes, block_bytes, workers), found)
    with pytest.raises(AssertionError):
        assert_alike(simulated(trace, store_bytes * 3 // 4, block_bytes, workers), found)


@pytest.mark.slow
async def test_the_model_agrees_with_a_real_store_of_packed_blocks(tmpfs):
    trace, sizes = generate("document-qa", requests=500), (12 * MIB, 16 * KIB, 1)
    found = await real(tmpfs / "store", trace, *sizes, compression="on")
    assert_alike(simulated(trace, *sizes, PACKING_RATIO), found)
    with pytest.raises(AssertionError):
        assert_alike(simulated(trace, *sizes), found)


def test_a_worker_counts_anothers_packed_blocks_at_their_stored_size():
    log = LogTier(4 * MIB, POLICIES["arc"], workers=2, savings={(False, 16 * KIB): 32})
    SimCache([log], 16 * KIB).put(Chain([b"a" * 16, b"b" * 16], b"", b""))
    assert [(view.blocks.used_bytes, view.live_bytes) for view in log.log.views] == [(24 * KIB, 24 * KIB)] * 2


@pytest.mark.slow
async def test_the_model_gives_up_idle_blocks_as_a_real_store_does(tmpfs):
    builder = TraceBuilder()
    for number in range(1200):
        for _ in range(1 if number % 3 else 2):
            builder.add(number, 4, 0, [number] * 4)
    trace = builder.build("some twice", 1)
    found, model = await real(tmpfs / "store", trace, 4 * MIB, 4 * KIB), simulated(trace, 4 * MIB, 4 * KIB)
    assert_alike(model, found)
    assert found.given_up > 200 and model.given_up == pytest.approx(found.given_up, rel=0.2)


@pytest.mark.parametrize("block_bytes", [700, 50 * KIB + 1, 300 * KIB])
@pytest.mark.parametrize("policy", sorted(POLICIES))
def test_prefixes_stay_whole_and_the_log_holds_no_more_than_fits(block_bytes, policy):
    trace, log = generate("chat", requests=200), LogTier(2 * MIB, POLICIES[policy])
    assert replay(trace, SimCache([log], block_bytes)).any()
    assert log.blocks.counters.writes > 2 * log.blocks.stored_count
    assert log.blocks.stored_count * max(block_bytes, 4 * KIB) <= 2 * MIB
    assert all(len(log.blocks.stored(keys)) == log.blocks.held_until(keys, 0) for keys in trace.chains())


def test_a_store_of_too_few_segments_is_refused():
    with pytest.raises(KVTierError, match="needs 8 segments"):
        LogTier(100 * KIB, POLICIES["arc"])
