"""On requests of one block, LRU and ARC hit exactly where an independent simulator's do."""

from random import Random

import pytest

from kvtier.eviction import POLICIES
from kvtier.tools.sim.replay import SimCache, SimMemory, replay
from kvtier.tools.traces.trace import TraceBuilder

pytestmark = pytest.mark.slow


def theirs(name, capacity, ids):
    import libcachesim

    cache, request = getattr(libcachesim, name.upper())(capacity, hashpower=16), libcachesim.Request()
    for request.obj_id in ids:
        request.obj_size = 1
        yield int(cache.get(request))


@pytest.mark.parametrize("capacity", [7, 100, 600])
def test_every_hit_and_miss_agrees(capacity):
    choose, builder = Random(capacity), TraceBuilder()
    # A hot set that drifts, a warm one and a scan, so that ARC's target moves both ways.
    ids = [choose.choice([at // 50 + choose.randrange(40), choose.randrange(900), 1000 + at]) for at in range(8000)]
    for at, block in enumerate(ids):
        builder.add(at, 1, 0, [block])
    trace = builder.build("single blocks", 1)
    ours = {
        name: replay(trace, SimCache([SimMemory(capacity, POLICIES[name])])).ravel().tolist() for name in ("lru", "arc")
    }
    assert ours == {name: list(theirs(name, capacity, ids)) for name in ours}
    assert ours["lru"] != ours["arc"]
