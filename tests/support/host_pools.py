"""Opening a pool of RAM, and checking its tables."""

import numpy as np

from kvtier.index.digests import as_digests
from kvtier.tiers.host_pool.file import NAME
from kvtier.tiers.host_pool.tables import Word
from tests.support.blocks import MIB, open_cache, open_tier, payload


def pool_cache(path, capacity=MIB, namespace="test", host=None, **settings):
    return open_cache(namespace, host={"path": path, "capacity": capacity, **(host or {})}, **settings)


def in_pool(path, keys):
    """Return how many of these blocks have some of their payload in the pool's file."""
    content = (path / NAME).read_bytes()
    return sum(payload(key, 64) in content for key in keys)


def check_pages(tables, firsts):
    """Every page must be in exactly one block or free range, and freed neighbours must have been joined."""
    owners, freed = np.zeros(tables.shape.pages + 1, int), {}
    for first in [*firsts, tables.words[Word.CLEAN], tables.following[0]]:
        page = first
        while page:
            owners[page : page + tables.length[page]] += 1
            assert owners[page] == 1, f"page {page} has two owners"
            if first == tables.following[0]:
                freed[page] = page + tables.length[page]
            page = tables.following[page]
    assert (owners[1:] == 1).all(), "pages are lost or shared"
    assert freed.keys().isdisjoint(freed.values())
    assert {end: start for end, start in enumerate(tables.start_of) if start} == {e: s for s, e in freed.items()}


def audit(cache):
    """With no transfer running in any process: the tables agree with each other, and with this cache's index."""
    tier = open_tier(cache, "host")
    blocks, entries, tables = tier.blocks, tier._entries, tier._file.tables
    assert entries.try_lock()
    with entries.locked():
        blocks.follow()
        blocks.free_dead()
        blocks.announce()
    used = [entry for entry in range(1, tables.words[Word.ENTRIES] + 1) if tables.serial[entry]]
    check_pages(tables, [tables.first_page[entry] for entry in used])
    spare = tables.spare_entries[: tables.words[Word.SPARE_ENTRIES]].tolist()
    assert sorted(used + spare) == list(range(1, tables.words[Word.ENTRIES] + 1))
    assert tables.words[Word.USED_BYTES] == sum(blocks.cost(tables.size[entry]) for entry in used) == blocks.used_bytes
    assert len(blocks.stored(as_digests(entries.read(used, 0).keys).tolist())) == len(used) == blocks.stored_count
