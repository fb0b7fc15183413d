"""Keys, payloads and checks that many tests share. A payload follows from its key, so any hit can be checked."""

import asyncio
import hashlib
import mmap

import kvtier

KIB, MIB = 1 << 10, 1 << 20
BLOCK = 16 * KIB


def chain(name, count):
    return [f"{name}/{position}".encode() for position in range(count)]


def payload(key, size=BLOCK):
    seed = hashlib.shake_128(key).digest(min(size, 4099))
    return (seed * (size // len(seed) + 1))[:size]


def payloads(keys, size=BLOCK):
    return [payload(key, size) for key in keys]


def empties(count, size=BLOCK):
    return [bytearray(size) for _ in range(count)]


def page_aligned(contents):
    buffers = [mmap.mmap(-1, len(content)) for content in contents]
    for buffer, content in zip(buffers, contents, strict=True):
        buffer[:] = content
    return buffers


def open_cache(namespace="test", **settings):
    return kvtier.BlockCache(namespace, kvtier.Settings(**settings))


def ssd_cache(path, capacity=16 * MIB, io="auto", ssd=None, **settings):
    return open_cache(ssd={"path": path, "capacity": capacity, "io": io, **(ssd or {})}, **settings)


async def put(cache, keys, size=BLOCK, **options):
    return await cache.put(keys, payloads(keys, size), **options)


async def prefilled(path, capacity, chains, size=BLOCK):
    """Leave a store in which these chains are on the SSD alone."""
    async with ssd_cache(path, capacity) as cache:
        for keys in chains:
            assert (await put(cache, keys, size)).blocks == len(keys)


async def get(cache, keys, size=BLOCK, **options):
    """Get, and check that each buffer has exactly its block if that is reported, and no wrong byte if not."""
    buffers = empties(len(keys), size)
    hit = await cache.get(keys, buffers, **options)
    check(keys, buffers, hit)
    return hit


def check(keys, buffers, hit):
    assert hit.blocks == sum(hit.each) == sum(hit.by_tier.values())
    for key, buffer, filled in zip(keys, buffers, hit.each, strict=True):
        allowed = [payload(key, len(buffer))] + ([] if filled else [bytes(len(buffer))])
        assert any(bytes(buffer) == content for content in allowed), f"wrong bytes for {key}"


def on_disk(store, keys):
    """Return how many of these blocks have some of their payload in the store's file."""
    with (store / "kvtier.store").open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as raw:
        return sum(raw.find(payload(key, 64)) >= 0 for key in keys)


def tier(cache, name):
    return cache.stats()["tiers"][name]


def open_tier(cache, name):
    """Return the tier itself, or None, for a test that has to reach inside."""
    return next((each for each in cache._engine.tiers if each.name == name), None)


class Replica:
    """A subscriber that keeps what each tier holds, as a router would."""

    def __init__(self):
        self.blocks, self.parents = {}, {}
        self.errors = []
        """Events that stored a block twice or removed one that was not stored. Raising would only be logged."""

    def __call__(self, event):
        for parent, key, size in zip([event.parent, *event.keys], event.keys, event.sizes, strict=False):
            if self.blocks.pop(block := (event.tier, event.tenant, key), None) != (
                size if event.kind == "removed" else None
            ):
                self.errors.append(event)
            if event.kind == "stored":
                self.blocks[block], self.parents[event.tenant, key] = size, parent

    def keys(self, tier):
        assert not self.errors
        return {key for own, _, key in self.blocks if own == tier}


def held_resources(cache):
    stats = cache.stats()
    held = {f"{name} pins": found["pins"] for name, found in stats["tiers"].items()}
    held |= {f"{name} pending": found["pending_bytes"] for name, found in stats["tiers"].items()}
    held |= {f"staging {what}": count for what, count in stats["staging"].items()}
    for name, link in stats["links"].items():
        held |= {f"{name} {what}": link[what] for what in ("in_flight_bytes", "queued_bytes")}
    requests = stats["requests"]
    held |= {f"{name} slots": slots["in_use"] + slots["queued"] for name, slots in requests["slots"].items()}
    held |= requests["states"] | {"prefetch": requests["prefetch"]["used_bytes"]}
    held["long loads"] = requests["long_loads"]["running"] + requests["long_loads"]["queued"]
    return {name: count for name, count in held.items() if count}


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


async def settled(cache):
    """Wait until no pin, buffer or share of a link is held. A leak fails the test."""
    try:
        await until(lambda: not held_resources(cache))
    except TimeoutError:
        raise AssertionError(f"still held: {held_resources(cache)}") from None
