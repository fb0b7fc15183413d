"""The simulator says what the real cache does with windows and states."""

from operator import ne

import pytest

from kvtier import Part
from kvtier.eviction import POLICIES
from kvtier.keys import Chain
from kvtier.tensors.layout import BlockLayout
from kvtier.tools.sim.log import LogTier
from kvtier.tools.sim.replay import SimCache, SimMemory, chains, replay
from kvtier.tools.traces.generators import generate
from tests.support.blocks import MIB, tier
from tests.support.hybrids import blank, hybrid
from tests.support.tensors import CHUNK, open_cache

PAGE = 4096
ROWS = Part("rows", 1, (PAGE // CHUNK,), "uint8")
WINDOW = Part("window", 1, (PAGE // CHUNK,), "uint8", window=2 * CHUNK + 1)
STATE = Part("state", 3, (PAGE,), "uint8", state=True)
MODELS = {"state": (ROWS, STATE), "window": (ROWS, WINDOW), "no rows": (WINDOW, STATE)}
TRACE = generate("chat", block_tokens=512, requests=100)


async def hits_of_the_cache(parts, **settings):
    """Return each request's hit in blocks, and the bytes that the host tier served and took."""
    hits = []
    async with open_cache(hybrid(*parts), **settings) as cache:
        for numbers in TRACE.requests():
            tokens = numbers.repeat(CHUNK)
            hit = await cache.get(tokens, kv := blank(cache.spec, len(tokens)))
            if hit.tokens < hit.matched < len(tokens):
                await cache.put(tokens, kv, stop=hit.matched)
            await cache.put(tokens, kv)
            hits.append(hit.tokens // CHUNK)
        return hits, tier(cache, "host")["read_bytes"], tier(cache, "host")["written_bytes"]


@pytest.mark.parametrize("eviction", POLICIES)
@pytest.mark.parametrize("model", ["state", "window"])
async def test_the_simulator_gets_the_real_caches_hits(model, eviction):
    real = await hits_of_the_cache(MODELS[model], eviction=eviction, host={"capacity": 90 * PAGE})

    def simulated(pages):
        memory = SimMemory(pages * PAGE, POLICIES[eviction])
        hits = replay(TRACE, SimCache([memory], BlockLayout(MODELS[model], CHUNK)))
        return hits.ravel().tolist(), memory.blocks.counters.read_bytes, memory.blocks.counters.written_bytes

    # The engine cuts a put into batches, so a spare block more or less may find room.
    if eviction in ("arc", "lru"):
        assert simulated(90) == (*real[:2], pytest.approx(real[2], rel=0.01))
    else:  # a policy that learns then goes a slightly different way
        assert sum(map(ne, simulated(90)[0], real[0])) <= 0.04 * len(TRACE)
    assert 0 < sum(simulated(45)[0]) < sum(real[0]) < TRACE.reusable().sum()


@pytest.mark.parametrize("model", MODELS)
def test_a_log_counts_each_block_at_its_own_size_for_every_process(model):
    log, layout = LogTier(MIB, POLICIES["arc"], workers=2), BlockLayout(MODELS[model], CHUNK)
    caches, hits = [SimCache([log.worker(rank)], layout) for rank in range(2)], 0
    for number, chain in enumerate(chains(TRACE)):
        hits += caches[number % 2].get(chain)[0]
        caches[number % 2].put(chain)
    assert hits and log.written_bytes > MIB
    for view in log.log.views:
        live = [slot for slot, is_live in enumerate(view.blocks.live) if is_live]
        assert set(view.blocks.sizes(live)) == {layout.chunk_bytes, *(side.size_bytes for side in layout.sides)}
        in_segments = {number: sum(view.blocks.costs(own)) for number, own in view.by_segment(live).items()}
        assert {own.number: own.live_bytes for own in view.segments if own.live_bytes} == in_segments


def test_a_branch_hits_from_its_second_use_on():
    cache = SimCache([SimMemory(MIB, POLICIES["arc"])], BlockLayout(MODELS["state"], CHUNK))
    hits = []
    for names in ("abc", "abd", "abe"):
        chain = Chain([name.encode() * 16 for name in names], b"", b"")
        hits += cache.get(chain)
        cache.put(chain)
    assert hits == [0, 0, 2]
