"""A restart keeps which prefixes were used again, and what eviction has learned."""

import shutil
from unittest.mock import AsyncMock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier.eviction import POLICIES
from kvtier.tiers.ssd import note_keeper
from kvtier.tiers.ssd.format import reuse_notes
from kvtier.tiers.ssd.format.reuse_notes import TIP, ReuseNotes
from kvtier.tiers.ssd.format.superblock import NOTES_LOCK, Superblock
from kvtier.tiers.ssd.sharing.notes_store import NotesStore
from kvtier.tools.sim.replay import SimCache, SimMemory, replay
from tests.eviction.test_learned import returning
from tests.support.blocks import BLOCK, KIB, MIB, chain, get, open_tier, put, ssd_cache, tier

REUSED = [chain(f"reused {number}", 4) for number in range(20)]
LAYOUT = Superblock.plan(bytes(16), 64 * MIB, 0)


async def use(cache, chains):
    for keys in chains:
        if (await get(cache, keys)).blocks < len(keys):
            await put(cache, keys)


async def survivors(path, **settings):
    async with ssd_cache(path, None, **settings) as cache:
        await use(cache, [chain(f"once {number}", 8) for number in range(150)])
        return sum(cache.lookup(keys) == 4 for keys in REUSED)


@pytest.mark.parametrize(("eviction", "drives"), [("auto", 1), ("arc", 1), ("auto", 2)])
async def test_reused_prefixes_outlast_a_burst_of_new_ones_after_a_restart(tmpfs, eviction, drives):
    path = [tmpfs / str(number) for number in range(drives)]
    async with ssd_cache(path, 10 * MIB, eviction=eviction) as cache:
        await use(cache, REUSED * 2)
    async with ssd_cache(path, None, eviction=eviction) as cache:  # one that only looks leaves the notes alone
        assert cache.lookup(REUSED[0]) == 4
    assert await survivors(path, eviction=eviction) == 20


async def test_a_process_under_lru_leaves_the_notes_of_the_others(tmpfs):
    for eviction in "arc", "lru":
        async with ssd_cache(tmpfs / "store", 10 * MIB, eviction=eviction) as cache:
            await use(cache, REUSED * 2)
    assert await survivors(tmpfs / "store") == 20


async def test_a_shared_prefix_is_as_recent_after_a_restart_as_the_newest_chain_on_it(tmpfs):
    chains = [[*chain("root", 2), *keys] for keys in REUSED]
    async with ssd_cache(tmpfs / "store", 10 * MIB) as cache:
        for keys in chains:
            await use(cache, [keys, keys])
    async with ssd_cache(tmpfs / "store", None) as cache:
        blocks = open_tier(cache, "ssd").blocks
        idle = blocks.idle_bytes(np.flatnonzero(np.array(blocks.live)))
        assert np.count_nonzero(idle == 0) == len(chains[-1])


async def test_notes_that_could_not_be_written_are_written_at_close(tmpfs, monkeypatch):
    async with ssd_cache(tmpfs / "store", 10 * MIB) as cache:
        await use(cache, REUSED * 2)
        with monkeypatch.context() as patch:
            patch.setattr(note_keeper, "SAVE_EVERY_S", 0)
            patch.setattr(NotesStore, "write", AsyncMock(return_value=False))
            (ssd := open_tier(cache, "ssd")).tick()
            await ssd._notes._saving
    assert await survivors(tmpfs / "store") == 20


async def test_control_with_damaged_notes_the_store_opens_and_the_burst_takes_them(tmpfs):
    async with ssd_cache(tmpfs / "store", 10 * MIB) as cache:
        await use(cache, REUSED * 2)
        offset, _ = open_tier(cache, "ssd").store.layout.notes_extent(on_device=False)
    with (tmpfs / "store/kvtier.store").open("r+b") as file:
        file.seek(offset + 20)
        file.write(b"damage")
    assert await survivors(tmpfs / "store") == 0


async def test_notes_are_written_while_the_cache_runs_so_a_kill_keeps_them(tmpfs, monkeypatch):
    async with ssd_cache(tmpfs / "store", 10 * MIB) as cache:
        await use(cache, REUSED * 2)
        await cache.flush()
        monkeypatch.setattr(note_keeper, "SAVE_EVERY_S", 0)
        (ssd := open_tier(cache, "ssd")).tick()
        await ssd._notes._saving
        shutil.copytree(tmpfs / "store", tmpfs / "as after a kill")
    assert await survivors(tmpfs / "as after a kill") == 20


async def test_a_note_is_not_taken_for_the_block_that_has_since_come_to_lie_there(tmpfs, monkeypatch):
    async with ssd_cache(tmpfs / "store", 10 * MIB, eviction="arc") as cache:
        await use(cache, REUSED * 2)
    monkeypatch.setattr(note_keeper.NoteKeeper, "_start_saving", lambda *_: None)
    assert await survivors(tmpfs / "store", eviction="lru") == 0
    async with ssd_cache(tmpfs / "store", None, eviction="arc") as cache:
        assert tier(cache, "ssd")["eviction"]["t2_bytes"] == 0


async def test_a_store_with_room_for_them_keeps_the_policys_lessons(tmpfs):
    async with ssd_cache(tmpfs / "store", 64 * MIB, eviction="auto") as cache:
        await use(cache, REUSED * 4)
        policy = open_tier(cache, "ssd").blocks.policy
    async with ssd_cache(tmpfs / "store", None, eviction="auto") as cache:
        assert open_tier(cache, "ssd").blocks.policy.lessons() == policy.lessons() and any(policy.lessons()[100:])


@pytest.mark.parametrize("eviction", ["auto", "learned"])
def test_a_policy_that_recalls_its_lessons_hits_at_once_what_it_would_have_to_learn_again(eviction):
    def hits(lessons, requests):
        own = SimMemory(78, POLICIES[eviction])
        own.blocks.policy.recall(lessons)
        return replay(returning([2, 8], 2, requests), SimCache([own])).sum(), own.blocks.policy.lessons()

    assert hits(hits(b"", 1000)[1], 120)[0] > 1.5 * hits(b"", 120)[0]


@pytest.mark.parametrize("room_bytes", [4 * KIB, 192 * KIB])
def test_notes_keep_to_their_room_and_the_newest_tips(room_bytes):
    random = np.random.default_rng(0)
    tips = np.frombuffer(random.bytes(20_000 * TIP.itemsize), TIP)
    pages = ReuseNotes(tips, lessons := random.bytes(10_000)).encode(LAYOUT, room_bytes)
    found = reuse_notes.decode(LAYOUT, pages.ljust(room_bytes, b"\xff"))
    assert room_bytes / 2 < found.tips.nbytes < len(pages) <= room_bytes
    assert np.array_equal(found.tips, tips[: len(found.tips)]) and found.lessons == lessons * (room_bytes > 4 * KIB)


@given(st.integers(0, 2**32 - 1) | st.integers(0, 50), st.integers(0, 50), st.binary(max_size=100))
def test_sealed_nonsense_is_no_notes_or_harmless_ones(tips_bytes, lessons_bytes, body):
    head = tips_bytes.to_bytes(4, "little") + lessons_bytes.to_bytes(4, "little")
    notes = reuse_notes.decode(LAYOUT, LAYOUT.seal(head + body, 4 * KIB, NOTES_LOCK))
    assert notes is None or not len(notes.tips)


@pytest.mark.parametrize("eviction", POLICIES)
def test_lessons_of_any_bytes_leave_a_policy_working(eviction):
    own = SimMemory(78, POLICIES[eviction])
    for lessons in (
        b"\xff" * len(own.blocks.policy.lessons()),
        np.random.default_rng(0).bytes(len(own.blocks.policy.lessons())),
        b"other",
    ):
        own.blocks.policy.recall(lessons)
        replay(returning([2, 8], 2, 60), SimCache([own]))
        assert 70 <= own.blocks.used_bytes <= 78


async def test_notes_stay_within_the_write_budget(tmpfs):
    budget = {"write_budget_per_day": "1MiB", "write_burst": 8 * BLOCK}
    async with ssd_cache(tmpfs / "store", 64 * MIB, ssd=budget, eviction="auto") as cache:
        for size in BLOCK, 1:
            number = 0
            while (await put(cache, chain(f"{size} {number}", 1), size)).blocks:
                await get(cache, chain(f"{size} {number}", 1), size)
                number += 1
        await cache.flush()
        store, before = open_tier(cache, "ssd").store, tier(cache, "ssd")["flash_bytes"]
        await store.notes.write(ReuseNotes(np.zeros(0, TIP), np.random.default_rng(0).bytes(4 * BLOCK)))
        assert tier(cache, "ssd")["flash_bytes"] == before and await store.notes.read() is None
