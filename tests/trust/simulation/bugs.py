"""Bugs to plant in the engine. A simulation that passes with one of them proves nothing."""

import asyncio

from kvtier.columns import pick
from kvtier.engine.expiry import Expiry
from kvtier.io.slices import Slices
from kvtier.memory.buffers import zero
from kvtier.policy.purge.rules import Rules
from kvtier.tiers.host_pool.entries import PoolEntries
from kvtier.tiers.ssd.erase.wiper import Wiper
from kvtier.tiers.ssd.sharing import retention
from kvtier.tiers.ssd.sharing.clean import CleanTracker
from kvtier.tiers.ssd.tier import SsdTier
from tests.support.verification import with_every_checksum


def no_checksum(monkeypatch):
    with_every_checksum(monkeypatch)


def no_flush(monkeypatch):
    monkeypatch.setattr(SsdTier, "flush", lambda tier: asyncio.sleep(0, True))


def buffer_released_early(monkeypatch):
    async def leave_on_cancel(slices):
        await asyncio.shield(slices._ended)

    monkeypatch.setattr(Slices, "wait", leave_on_cancel)


def purge_rules_ignored(monkeypatch):
    monkeypatch.setattr(retention, "purged_by_digest", lambda found, rules: found["purge_epoch"] < 0)


def no_erasure(monkeypatch):
    monkeypatch.setattr(Wiper, "_zero", lambda *_: asyncio.sleep(0, True))


def no_expiry(monkeypatch):
    monkeypatch.setattr(Expiry, "due_ns", lambda expiry: 0)
    monkeypatch.setattr(Expiry, "tick", lambda expiry: None)


def free_room_taken_for_clean(monkeypatch):
    monkeypatch.setattr(CleanTracker, "is_clean", lambda *_: True)


def rules_not_copied_between_drives(monkeypatch):
    monkeypatch.setattr(Rules, "lacking", lambda *_: {})


def pool_reuses_held_blocks(monkeypatch):
    """Their pages are overwritten and not really freed. A page that was freed twice could make the allocator spin."""
    real_claims, real_free = PoolEntries.claims_of_others, PoolEntries.free

    def free(pool, entries):
        with monkeypatch.context() as patch:
            patch.setattr(PoolEntries, "claims_of_others", real_claims)
            freed, held = real_free(pool, entries)
        for runs in pool.runs(list(held), pick(pool.tables.size, list(held))) if held else ():
            zero(runs)
        return freed, held

    monkeypatch.setattr(PoolEntries, "claims_of_others", lambda *_: {})
    monkeypatch.setattr(PoolEntries, "free", free)


SYMPTOMS = {
    no_checksum: "wrong bytes",
    no_flush: "flushed block",
    buffer_released_early: "after its call had returned",
    purge_rules_ignored: "purged version",
    no_erasure: "still in the store",
    no_expiry: "was served",
    free_room_taken_for_clean: "still in the store",
    rules_not_copied_between_drives: "purged version",
    pool_reuses_held_blocks: "wrong bytes",
}
