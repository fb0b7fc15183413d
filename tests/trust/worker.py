"""The processes of a kill run: those that are killed, and those that look at what they left."""

import asyncio
import errno
import itertools
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

import kvtier
from kvtier.io import health
from tests.support import host_pools
from tests.support.blocks import MIB, empties, open_cache, open_tier, payload, put, settled, tier, until
from tests.support.drives import Faults
from tests.trust.children import require
from tests.trust.journal import Event, Journal, own_tenant

_LASTING_SHARE, _SEAT_SHARE = 0.3, 0.04  # of the capacity


@dataclass
class Scene:
    home: Path
    """The directory with all its files."""
    ssd: dict
    journal: Journal
    keeps: bool
    """Whether what has not been purged always fits in half of the store, so that flushed entries have to hit."""
    pool: dict
    """The settings of a pool of RAM, which half of the workers share."""

    @property
    def paths(self):
        return self.ssd["path"]

    @property
    def weak(self):
        return self.paths[0] if self.paths[1:] else None


async def read(cache, keys, size_bytes, tenant):
    """Return the hit, having checked every byte of its buffers."""
    buffers = empties(len(keys), size_bytes)
    hit = await cache.get(keys, buffers, tenant=tenant)
    check_bytes(keys, buffers, hit.each)
    return hit


def check_bytes(keys, buffers, each):
    for key, buffer, filled in zip(keys, buffers, each, strict=True):
        untouched = not filled and buffer == bytes(len(buffer))
        require(untouched or buffer == payload(key, len(buffer)), f"wrong bytes: {key}, of {len(buffer)}")


def _drives_in_use(cache):
    """Return a value that changes if a drive goes or comes, or None while one is missing."""
    members = open_tier(cache, "ssd").members
    return [own.earlier["losses"] for own in members] if all(own.is_ready for own in members) else None


async def check(cache, scene, entry, *, has_faults=False):
    """Hold a get to what had been promised when it began. Return how many blocks hit."""
    journal = scene.journal
    journal.follow()
    flushed, purged = entry in journal.flushed, entry in journal.purged
    drives = _drives_in_use(cache)
    hit = await read(cache, *entry)
    flushed &= scene.weak is None or (not has_faults and drives is not None and drives == _drives_in_use(cache))
    journal.follow()
    require(not (purged and hit.blocks), f"purged but served: {entry}, {hit}")
    if scene.keeps and flushed and entry in journal.flushed and hit.blocks < len(entry.keys):
        journal.note(Event.MISSED, 0, 0, journal.entries.index(entry))
        journal.follow()
        require(len(journal.missed) <= journal.counts[Event.EVICTED], f"flushed but lost: {entry}, {hit}")
    return hit.blocks


async def check_pool(scene):
    """Read the pool as the dead have left it, and check that none of its room is lost. Return how many blocks hit."""
    async with open_cache(ssd=scene.ssd, host=scene.pool) as cache:
        hits = sum([await check(cache, scene, entry) for entry in scene.journal.entries[-200:]])
        await until(lambda: tier(cache, "host")["processes"] == 1)
        await settled(cache)
        host_pools.audit(cache)
        return min(hits, tier(cache, "host")["hits"])


async def check_all(scene, first):
    """Check the entries from `first` on, and a sample of the earlier ones. Return how many blocks hit."""
    entries = scene.journal.entries
    chosen = entries[first:] + random.Random(first).sample(entries[:first], min(first, 200))
    async with open_cache(ssd=scene.ssd) as cache:
        require(_drives_in_use(cache), f"a drive does not open: {tier(cache, 'ssd')['drives']}")
        return sum([await check(cache, scene, entry) for entry in chosen])


class _Evictions(dict):
    """Tells of each eviction as it is counted. A look at `stats` could come after the kill."""

    def __init__(self, counts, tell=None):
        super().__init__(counts)
        self._tell = tell

    def __setitem__(self, reason, count):
        if reason in ("capacity", "reclaim") and count > self[reason]:
            self._tell(count - self[reason])
        super().__setitem__(reason, count)


class Worker:
    def __init__(self, scene, seat, life, seed):
        self._scene, self._journal, self._seat, self._life = scene, scene.journal, seat, life
        self._choose, self._numbers = random.Random(f"{seed}/{life}"), itertools.count()
        self._has_faults = scene.weak is not None and self._choose.random() < 0.3

    async def run(self):
        pick = self._choose.choice
        ssd = {"io": pick(["auto", "threads"]), "placement": pick(["phase", "phase", "none", "lifetime"])}
        cache = open_cache(ssd=ssd | self._scene.ssd, host=pick([None, {"capacity": 4 * MIB}, *[self._scene.pool] * 2]))
        strikes = [self._strike(cache, Faults(pytest.MonkeyPatch()))] if self._has_faults else []
        self._note(Event.OPENING)
        await cache.open()
        counters = open_tier(cache, "ssd").blocks.counters
        counters.evictions = _Evictions(counters.evictions, partial(self._note, Event.EVICTED))
        self._note(Event.OPENED)
        await asyncio.gather(self._write(cache), self._read(cache), *strikes)

    async def _strike(self, cache, faults):
        """Have the weak drive fail or hang for a while, time and again. It is given up on and probed early."""
        choose, faults.at, health._FIRST_PROBE_S = self._choose, self._scene.weak, 0.05
        while True:
            await asyncio.sleep(choose.uniform(0, 0.3))
            if store := open_tier(cache, "ssd").members[0].store:
                store.drive._timeout_s = 0.1
            kinds = choose.sample(["read", "write", "sync"], choose.choice([1, 3]))
            faults.hung, faults.errno = choose.choice([(set(kinds), {}), (set(), dict.fromkeys(kinds, errno.EIO))])
            self._note(Event.STRUCK)
            await asyncio.sleep(choose.uniform(0, 0.4))
            faults.errno.clear()
            faults.release()

    def _note(self, event, number=0):
        self._journal.note(event, self._seat, self._life, number)

    def _exceeds(self, size_bytes, share):
        return self._scene.keeps and size_bytes > share * self._scene.ssd["capacity"]

    async def _write(self, cache):
        choose, rewritten_bytes = self._choose, 0
        while True:
            self._journal.follow()
            if self._exceeds(self._journal.own_bytes[self._seat], _SEAT_SHARE) or choose.random() < 0.03:
                await self._purge(cache)
            await asyncio.gather(*(self._put(cache) for _ in range(choose.randint(1, 4))))
            if choose.random() < 0.5:
                self._note(Event.FLUSHED if await cache.flush() else Event.NOT_FLUSHED)
            if more_bytes := tier(cache, "ssd")["rewritten_bytes"] - rewritten_bytes:
                self._note(Event.REWROTE, more_bytes)
                rewritten_bytes += more_bytes

    async def _purge(self, cache):
        """The other drives record a purge that misses the weak one, and then it holds all the same."""
        self._note(Event.PURGING)
        try:
            await cache.purge(tenant=own_tenant(self._seat), timeout=60)
        except kvtier.KVTierError as error:
            require("is recorded" in str(error) and f"at {self._scene.weak}." in str(error), f"purge: {error}")
            self._note(Event.UNERASED)
        self._note(Event.PURGED)

    async def _put(self, cache):
        entry = self._journal.entry(self._seat, self._life, number := next(self._numbers))
        if entry.tenant != own_tenant(self._seat) and self._exceeds(self._journal.lasting_bytes, _LASTING_SHARE):
            return
        self._note(Event.PUTTING, number)
        phase = self._choose.choice(["prefill", "decode"])
        stored = await put(cache, entry.keys, entry.size_bytes, tenant=entry.tenant, phase=phase)
        if stored.blocks == len(entry.keys):
            self._note(Event.TAKEN, number)

    async def _read(self, cache):
        while True:
            await asyncio.sleep(0.015)
            if recent := self._journal.entries[-self._choose.choice([10, 100, 1000]) :]:
                entry = self._choose.choice(recent)
                self._note(Event.CHECKED, await check(cache, self._scene, entry, has_faults=self._has_faults))
