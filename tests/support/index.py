"""A tier's bookkeeping with no bytes behind it."""

from hashlib import sha256

from kvtier.eviction import POLICIES
from kvtier.keys import NO_KEY
from kvtier.tools.sim.replay import SimMemory


def key(name):
    return sha256(repr(name).encode()).digest()[:16]


def new_index(capacity, eviction):
    return SimMemory(capacity, POLICIES[eviction]).blocks


def put(blocks, keys, sizes):
    held = blocks.held_until(keys, 0)
    if held == len(keys):
        return held
    slots = blocks.allocate(keys[held:], sizes[held:], keys[held - 1] if held else NO_KEY, True)
    blocks.commit(slots)
    blocks.unpin(slots)
    return held + len(slots)
