"""What every tier and every I/O backend must do, through the public calls."""

import array
import asyncio
import random

import numpy as np
import pytest

import kvtier
from tests.support import guest
from tests.support.blocks import (
    BLOCK,
    KIB,
    MIB,
    Replica,
    chain,
    check,
    empties,
    get,
    page_aligned,
    payload,
    payloads,
    put,
    settled,
    until,
)

CAPACITY = 8 * MIB
SETUPS = ["hbm", "hbm-late", "host", "uring", "threads", "buffered", "all", pytest.param("cuda", marks=pytest.mark.gpu)]
# Each of these is an emulated drive and a way to reach it.
DEVICES = {
    "passthru": ("tiny", "passthru"),
    "block": ("tiny", "uring"),
    "fabrics": ("fabrics", "auto"),
}
SETUPS += [pytest.param(name, marks=pytest.mark.guest) for name in DEVICES]
SETUPS += ["pool", "all+pool"]
SETUPS += ["archive", "all+archive"]  # the example of CONTRIBUTING.md, which the engine has never heard of
of_our_own_capacity = pytest.mark.parametrize("tiers", SETUPS.copy(), indirect=True)
SETUPS += [
    pytest.param(name, marks=pytest.mark.valkey)
    for name in ("shared", "ssd+shared", "all+shared", "all+archive+shared")
]


@pytest.fixture(params=SETUPS)
def tiers(request, store):
    return {key: value for name in request.param.split("+") for key, value in sections(name, request, store).items()}


def sections(name, request, store):
    if name == "shared":
        return {"shared": {"url": request.getfixturevalue("valkey").url}}
    if name == "archive":
        return {"archive": {"path": request.getfixturevalue("tmpfs") / "archive.db", "capacity": CAPACITY}}
    if name == "ssd":
        return {"ssd": {"path": store, "capacity": CAPACITY}}
    if name in ("uring", "threads"):
        request.getfixturevalue("needs_uring")
        return {"ssd": {"path": store, "capacity": CAPACITY, "io": name}}
    if name in DEVICES:
        drive, io = DEVICES[name]
        return {"ssd": {"path": guest.store_on(drive, CAPACITY), "io": io}}
    if name == "buffered":
        return {"ssd": {"path": request.getfixturevalue("tmpfs"), "capacity": CAPACITY}}
    if name == "host":
        return {"host": {"capacity": CAPACITY}}
    if name == "pool":
        capacity = MIB if "all" in request.param else CAPACITY
        return {"host": {"capacity": capacity, "path": request.getfixturevalue("tmpfs") / "pool"}}
    if name == "all":
        return {
            "hbm": {"capacity": 256 * KIB, "device": "cpu"},
            "host": {"capacity": MIB},
            "ssd": {"path": store, "capacity": CAPACITY},
        }
    if name == "hbm-late":
        request.getfixturevalue("late_gpu")
    return {"hbm": {"capacity": CAPACITY, "device": "cuda" if name == "cuda" else "cpu"}}


@pytest.fixture
async def cache(tiers, request):
    kind = request.getfixturevalue("archive").Settings if "archive" in tiers else kvtier.Settings
    async with kvtier.BlockCache("test", kind(**tiers)) as cache:
        yield cache
        await settled(cache)


async def test_what_was_put_comes_back(cache):
    keys = chain("a", 100)
    assert (await get(cache, keys)).reason == "miss"
    stored = await put(cache, keys)
    assert (stored.blocks, stored.reason) == (100, None)
    assert cache.lookup(keys) == await cache.find(keys) == 100
    hit = await get(cache, keys)
    assert (hit.blocks, hit.reason) == (100, None)


async def test_a_get_stops_at_the_first_key_that_is_not_held(cache):
    keys = chain("a", 6)
    await put(cache, keys)
    asked, buffers = [*keys[:3], b"other", *keys[4:]], empties(6)
    hit = await cache.get(asked, buffers)
    assert (hit.blocks, hit.reason) == (3, "miss")
    assert buffers == payloads(keys[:3]) + empties(3)


async def test_sizes_answers_for_each_key(cache):
    keys, loose = chain("a", 3), chain("loose", 2)
    await put(cache, keys)
    await put(cache, loose, 100, chained=False, tenant="acme")
    assert await cache.sizes([b"other", keys[2], loose[0], keys[0], keys[0]]) == [None, BLOCK, None, BLOCK, BLOCK]
    assert (await cache.sizes(loose, tenant="acme"), await cache.sizes([])) == ([100, 100], [])


async def test_a_scoped_view_moves_regions_behind_a_prefix(cache):
    view, keys = cache.scoped(kvtier.digest({"pool": "kv"})), chain("a", 6)
    source = np.frombuffer(b"".join(payloads(keys)), np.uint8).reshape(6, 4, -1).transpose(1, 0, 2).copy()
    dest = np.zeros_like(source)

    def regions(pool, start):
        offsets = np.add.outer(np.arange(start, 6) * pool.strides[1], np.arange(4) * pool.strides[0])
        return kvtier.Regions(pool.ctypes.data + offsets, BLOCK // 4, keep=pool)

    assert (await view.put(keys, regions(source, 0), tenant="acme")).blocks == (await get(view, keys)).blocks == 6
    assert (await view.get(keys[2:], regions(dest, 2), prefix=keys[:2])).blocks == 4
    assert np.array_equal(dest[:, 2:], source[:, 2:]) and not dest[:, :2].any()


async def test_a_discard_takes_all_under_a_block_from_the_local_tiers_only(cache, tiers):
    keys = chain("a", 6)
    await put(cache, keys)
    await cache.flush()
    await cache.discard(keys[2:3])
    local = [found for name, found in cache.stats()["tiers"].items() if name != "shared"]
    assert [(found["blocks"], found["evictions"]["discarded"]) for found in local] == [(2, 4)] * len(local)
    assert (await get(cache, keys)).blocks == (6 if "shared" in tiers else 2)
    assert (await put(cache, keys)).blocks == (await get(cache, keys)).blocks == 6


async def test_a_subscriber_knows_what_each_local_tier_holds(cache):
    def agrees():
        local = {name: found["blocks"] for name, found in cache.stats()["tiers"].items() if name != "shared"}
        return not replica.keys("shared") and local == {name: len(replica.keys(name)) for name in local}

    cache.subscribe(replica := Replica())
    for number in range(12):  # more than fits
        await put(cache, keys := chain(number, 4), 256 * KIB)
    await settled(cache)
    await cache.discard(keys[2:])
    await until(agrees)
    await cache.purge(everything=True)
    await until(lambda: not replica.blocks)


async def test_nothing_is_asked_and_nothing_is_done(cache):
    stored, hit = await cache.put([], []), await cache.get([], [])
    assert (stored.blocks, stored.reason, hit.blocks, hit.reason, cache.lookup([])) == (0, None, 0, None, 0)


@pytest.mark.parametrize("zero_copy", [False, True])
async def test_any_size_and_alignment_round_trips(cache, zero_copy):
    sizes = [1, 511, 512, 4095, 4096, 4097, 23040, 200_001, MIB + 3]
    for offset in (0, 1, 512):
        keys = chain(f"offset {offset}", len(sizes))
        contents = [payload(key, size) for key, size in zip(keys, sizes, strict=True)]
        sources = [memoryview(m)[offset:] for m in page_aligned([bytes(offset) + c for c in contents])]
        assert (await cache.put(keys, sources, zero_copy=zero_copy)).blocks == len(sizes)
        guarded = page_aligned([b"\xee" * (offset + size + 4096) for size in sizes])
        outputs = [memoryview(m)[offset : offset + size] for m, size in zip(guarded, sizes, strict=True)]
        assert (await cache.get(keys, outputs, zero_copy=zero_copy)).blocks == len(sizes)
        assert [m[:] for m in guarded] == [b"\xee" * offset + content + b"\xee" * 4096 for content in contents]


async def test_whole_pages_round_trip_in_place(cache):
    keys = chain("a", 80)
    assert (await cache.put(keys, page_aligned(payloads(keys)), zero_copy=True)).blocks == 80
    outputs = page_aligned(empties(80))
    hit = await cache.get(keys, outputs, zero_copy=True)
    check(keys, outputs, hit)
    assert hit.blocks == 80
    assert cache.stats()["put"]["zero_copy_fallbacks"] == cache.stats()["get"]["zero_copy_fallbacks"] == 0


async def test_a_block_may_be_cut_differently_on_the_way_in_and_out(cache):
    content = payload(b"k", 10_000)
    await cache.put([b"k"], [[content[:7], b"", np.frombuffer(content[7:4007], np.float32), content[4007:]]])
    pieces = (bytearray(5000), array.array("H", bytes(2000)), np.zeros((30, 100), np.uint8))
    assert (await cache.get([b"k"], [pieces])).blocks == 1
    assert b"".join(map(bytes, pieces)) == content


async def test_buffers_can_be_reused_as_soon_as_a_put_returns(cache):
    keys = chain("a", 100)
    buffers = [bytearray(content) for content in payloads(keys)]
    await cache.put(keys, buffers)
    for buffer in buffers:
        buffer[:] = b"\xff" * BLOCK
    await put(cache, chain("other", 70))
    assert (await get(cache, keys)).blocks == 100


async def test_the_first_writer_wins(cache):
    keys = chain("a", 4)
    await put(cache, keys[:2])
    assert (await cache.put(keys, empties(2) + payloads(keys[2:]))).blocks == 4
    assert (await get(cache, keys)).blocks == 4


async def test_a_chain_can_be_put_in_batches(cache):
    keys = chain("a", 9)
    orphans = await put(cache, keys[6:], prefix=keys[:6])
    assert (orphans.blocks, orphans.reason) == (0, "missing_prefix")
    for first in (0, 3, 6):
        assert (await put(cache, keys[first : first + 3], prefix=keys[:first], more=first < 6)).blocks == 3
    assert (await get(cache, keys)).blocks == 9
    assert (await get(cache, keys[4:])).blocks == 5


async def test_independent_keys_are_answered_one_by_one(cache):
    keys = chain("a", 6)
    assert (await put(cache, [*keys[1::2], keys[1]], chained=False)).each == [True] * 4
    hit = await get(cache, keys, chained=False)
    assert (hit.each, hit.blocks, hit.reason) == ([False, True] * 3, 3, "miss")


async def test_tenants_and_namespaces_are_apart(cache):
    keys, view = chain("a", 2), cache.namespace("../other\n")
    await put(cache, keys, tenant="acme")
    assert [cache.lookup(keys, tenant=name) for name in ("acme", "Acme", "", None)] == [2, 0, 0, 0]
    assert view.lookup(keys, tenant="acme") == 0
    await put(view, keys)
    await view.close()
    assert (cache.lookup(keys), view.lookup(keys), view.namespace("test").lookup(keys, tenant="acme")) == (0, 2, 2)


@of_our_own_capacity
async def test_a_full_tier_evicts(cache):
    chains = [chain(number, 16) for number in range(40)]
    for keys in chains:
        assert (await put(cache, keys, 64 * KIB)).blocks == 16
    await cache.flush()
    found = [(await get(cache, keys, 64 * KIB)).blocks for keys in reversed(chains)]
    assert found[:4] == [16] * 4
    assert sum(found) <= CAPACITY // (64 * KIB) + 20
    assert all(tier["used_bytes"] <= tier["capacity_bytes"] for tier in cache.stats()["tiers"].values())


@of_our_own_capacity
async def test_a_put_says_how_much_of_a_long_chain_it_took(cache):
    keys = chain("a", 200)
    stored = await put(cache, keys, 64 * KIB)
    assert stored.reason == "full"
    assert 0.6 * CAPACITY <= stored.blocks * 64 * KIB <= CAPACITY
    assert (await get(cache, keys, 64 * KIB)).blocks == stored.blocks


@of_our_own_capacity
async def test_a_block_larger_than_the_cache_evicts_nothing(cache):
    keys = chain("a", 5)
    await put(cache, keys)
    stored = await put(cache, [b"huge"], CAPACITY + 1)
    assert (stored.blocks, stored.reason) == (0, "full")
    assert (await get(cache, keys)).blocks == 5


async def test_a_get_that_races_puts_returns_one_whole_block_or_a_miss(cache, tiers):
    size, versions, seen = 300 * KIB, [bytes([n]) * 300 * KIB for n in (1, 2, 3)], set()

    async def look(key, turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        buffer = bytearray(size)
        hit = await cache.get([key], [buffer])
        assert buffer in versions if hit.blocks else buffer == bytes(size)
        seen.add(hit.blocks)

    for key in chain("raced", 12):
        puts = [cache.put([key], [version]) for version in versions]
        results = await asyncio.gather(*puts, *(look(key, turns) for turns in (0, 2, 5, 20, 100)))
        assert [stored.blocks for stored in results[:3]] == [1, 1, 1]
        await look(key, 0)
    # A get asks the shared tier before it gives up, and the puts may all land in that time.
    assert seen == {0, 1} or (seen == {1} and "shared" in tiers)


async def test_concurrent_calls_with_cancels_never_give_a_wrong_byte(cache):
    hits = []

    async def client(choose):
        for _ in range(50):
            family = choose.randrange(24)
            size = (5000, 64 * KIB, 130_001)[family % 3]
            keys = chain(family, choose.randint(1, 8)) + chain((family, choose.randrange(3)), choose.randrange(3))
            timeout = choose.choice([None, None, None, 0, 0.0005])
            call = asyncio.ensure_future(choose.choice([put, get])(cache, keys, size, timeout=timeout))
            if choose.random() < 0.2:
                asyncio.get_running_loop().call_later(choose.random() / 2000, call.cancel)
            await asyncio.wait([call])
            if not call.cancelled():
                hits.append(sum(getattr(call.result(), "by_tier", {}).values()))

    await asyncio.gather(*(client(random.Random(seed)) for seed in range(8)))
    assert sum(hits) > 50
    assert not any(tier["damaged"] or tier["io_errors"] for tier in cache.stats()["tiers"].values())
