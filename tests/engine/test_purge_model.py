"""Seeded puts, gaps, discards, purges and restarts, checked against a model of what the store's file holds.

A key is the path to its block in a binary tree, so the blocks under a key are those that start with it.
"""

import random

import pytest

from tests.support.blocks import KIB, MIB, on_disk, put, ssd_cache, tier

DEPTH = 5


class Model:
    """The blocks that are in the store's file, and those of them that were put behind a gap."""

    def __init__(self):
        self.written, self.behind_gap = set(), set()

    def under(self, key):
        return {other for other in self.written if other.startswith(key)}

    def loose(self):
        """Return the blocks of which the store may not know every ancestor."""
        return {key for key in self.written if key.startswith(tuple(self.behind_gap))}


async def purge(cache, store, model, keys, rng):
    first, start = rng.choice([0, rng.randrange(DEPTH)]), 0
    if first:  # the chain is found only through those of these keys that are in the store
        covered = model.under(keys[0]) if model.written.intersection(keys[first:]) else set()
    else:
        covered = model.under(keys[start := rng.randrange(DEPTH)])
    await cache.purge(prefix=keys[first:], start=start, chained=not first or rng.random() < 0.5)
    assert on_disk(store, covered) == 0 and not any(await cache.sizes(list(covered)))
    uncertain = {key for key in model.loose() & model.under(keys[0]) if start and len(key) > len(keys[start])}
    model.written -= covered | {key for key in uncertain if not on_disk(store, [key])}
    assert on_disk(store, model.written) == len(model.written)


async def step(cache, store, model, rng):
    path = bytes(rng.choices(b"ab", k=DEPTH))
    keys, at = [path[: depth + 1] for depth in range(DEPTH)], rng.randrange(1, DEPTH)
    match rng.choice(["put", "put", "gap", "discard", "discard", "purge"]):
        case "put":
            assert (await put(cache, keys, 4 * KIB)).blocks == DEPTH
            model.written.update(keys)
        case "gap":
            held = await cache.sizes(keys[:at])
            assert (await put(cache, keys[at:], 4 * KIB, prefix=keys[:at], allow_gap=True)).blocks == DEPTH - at
            model.written.update(keys[at:])
            model.behind_gap.update(keys[depth + 1] for depth in range(at) if not held[depth])
        case "discard":
            await cache.discard([keys[at]])
            assert not any(await cache.sizes([keys[at], *model.under(keys[at]) - model.loose()]))
        case "purge":
            assert await cache.flush()
            await purge(cache, store, model, keys, rng)


@pytest.mark.parametrize("seed", range(8))
async def test_a_purge_covers_the_same_whatever_was_discarded_or_put_behind_a_gap(store, seed):
    rng, model = random.Random(seed), Model()
    for _ in range(3):
        async with ssd_cache(store, 8 * MIB, **({"host": {"capacity": MIB}} if seed % 2 else {})) as cache:
            assert tier(cache, "ssd")["blocks"] == len(model.written)
            for _ in range(40):
                await step(cache, store, model, rng)
            assert await cache.flush() and tier(cache, "ssd")["damaged"] == 0
