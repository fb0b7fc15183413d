"""`kvtier store verify` on directories. Devices are in tests/system/guest."""

import asyncio
import errno
import io
import json
import os
import time
import tracemalloc

import pytest

from kvtier.runtime import clock
from kvtier.tiers.ssd.admin import verify_payloads
from kvtier.tiers.ssd.admin.verify import verify_store
from kvtier.tiers.ssd.format.records import (
    RECORD_BYTES,
    RECORDS_PER_PAGE,
    Lease,
    Records,
    RecordWriter,
    index_image,
    next_move,
)
from kvtier.tiers.ssd.format.superblock import LEDGER_OFFSETS, RULES_OFFSETS, SUPERBLOCK_OFFSETS
from kvtier.tiers.ssd.sharing import locks
from kvtier.tiers.ssd.sharing.erase_lock import erasing_lock
from tests.cli.commands import key_file, layout_of, snapshot, store_command, store_json
from tests.support import processes
from tests.support.blocks import BLOCK, KIB, MIB, chain, get, payload, prefilled, put, ssd_cache

PAGE = 4096
KEYS = chain("a", 4 * RECORDS_PER_PAGE + 5)  # in one segment, whose index has five pages


async def fill(store):
    async with ssd_cache(store, 32 * MIB, ssd={"write_budget_per_day": "1GiB"}) as cache:
        await put(cache, KEYS, PAGE, chained=False)
    return layout_of(store)


def write(store, offset, content=b"spoilt"):
    with (store / "kvtier.store").open("r+b") as file:
        os.pwrite(file.fileno(), content, offset)


def places(store, key):
    raw, found = (store / "kvtier.store").read_bytes(), []
    while (at := raw.find(payload(key)[:64], found[-1] + BLOCK if found else 0)) >= 0:
        found.append(at)
    return found


async def damage(store):
    result = await store_command("verify", store, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == bool(report["damage"]) == (not report["ok"])
    assert all(found["found"] and found["cost"] for found in report["damage"])
    return [(found["kind"], found["count"]) for found in report["damage"]]


async def test_a_sound_store_passes_and_a_damaged_one_is_described_and_neither_is_changed(store):
    await fill(store)
    report = await store_json("verify", store)
    assert (report["checked_blocks"], report["checked_bytes"], report["damage"]) == (len(KEYS), len(KEYS) * PAGE, [])
    assert "has no damage" in (await store_command("verify", store)).stdout
    write(store, SUPERBLOCK_OFFSETS[0])
    write(store, places(store, KEYS[3])[0])
    before, said = snapshot(store), await store_command("verify", store)
    assert said.exit_code == 1 and snapshot(store) == before
    assert all(words in said.stdout for words in ("Segment 0", "Cost: They miss", "next open mends", "lost about 1 "))


@pytest.mark.parametrize(
    ("offsets", "kinds"),
    [
        (SUPERBLOCK_OFFSETS, ("superblock", None)),
        (LEDGER_OFFSETS, ("ledger_copy", "ledger")),
        (RULES_OFFSETS, ("rules_copy", "rules")),
    ],
    ids=["superblock", "ledger", "rules"],
)
async def test_damage_to_each_copy_in_the_header_is_found(store, offsets, kinds):
    await fill(store)
    async with ssd_cache(store, None, ssd={"write_budget_per_day": "1GiB"}) as cache:  # so that no copy is blank
        await put(cache, [b"more"])
        await cache.purge(tenant="nobody")
    with (store / "kvtier.store").open("rb") as file:
        sound = file.read(64 * KIB)
    for offset in offsets:
        for content in (b"spoilt", bytes(PAGE)):
            write(store, offset, content)
            assert await damage(store) == [(kinds[0], 1)]
            write(store, 0, sound)
    for offset in offsets:
        write(store, offset + 100)
    if kinds[1]:
        assert await damage(store) == [(kinds[1], 1)]
    else:
        refused = await store_command("verify", store)
        assert refused.exit_code == 1 and "Both superblocks" in refused.stderr


@pytest.mark.parametrize(
    ("at", "content", "lease_too"),
    [
        (3 * RECORD_BYTES, b"spoilt", False),
        (4 * PAGE + 5 * RECORD_BYTES, b"spoilt", False),
        (PAGE, bytes(PAGE), False),
        (PAGE, bytes(3 * PAGE), False),
        (0, bytes(2 * PAGE), True),
    ],
    ids=["a record", "the last record", "a page", "pages that cut off the rest", "the lease"],
)
async def test_damaged_records_are_counted_as_the_blocks_that_a_cache_then_misses(store, at, content, lease_too):
    write(store, (await fill(store)).index_offset(0) + at, content)
    found = await damage(store)
    async with ssd_cache(store, None) as cache:
        misses = len(KEYS) - (await get(cache, KEYS, PAGE, chained=False)).blocks
    assert misses and found == [("records", misses + lease_too)]


async def test_damage_to_any_extent_of_a_payload_is_found_but_not_to_padding(store, monkeypatch):
    monkeypatch.setattr(verify_payloads, "_MAX_SUSPECTS", 1)
    await prefilled(store, 4 * MIB, [chain("a", 2)], size := 150 * KIB + 1)
    layout = layout_of(store)

    def offset(at):
        return layout.data_offset(at // layout.segment_bytes) + at % layout.segment_bytes

    write(store, offset(size))
    assert await damage(store) == []
    write(store, offset(size - 1))
    write(store, offset(size + 80 * KIB))
    assert await damage(store) == [("payloads", 1)] * 2


async def test_a_truncated_file_is_found(store):
    layout = await fill(store)
    os.truncate(store / "kvtier.store", size := layout.data_offset(0) + (len(KEYS) - 2) * PAGE)
    assert await damage(store) == [("truncated", layout.file_bytes - size), ("unreadable_payloads", 2)]


async def test_a_bad_sector_is_blamed_on_what_lies_in_it_alone(store, monkeypatch):
    layout, read = await fill(store), os.preadv
    bad = layout.data_offset(0) + 7 * PAGE, layout.index_offset(9) + PAGE

    def fail(fd, buffers, offset):
        if any(offset <= at < offset + sum(map(len, buffers)) for at in bad):
            raise OSError(errno.EIO, "Input/output error")
        return read(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", fail)
    assert await damage(store) == [("unreadable_index", 1), ("unreadable_payloads", 1)]


async def test_only_payloads_that_would_be_served_count(store):
    async with ssd_cache(store, 4 * MIB) as cache:
        await put(cache, [b"purged"], tenant="gone")
        await put(cache, [b"twice"])
        await cache.flush()
        purged, first = places(store, b"purged")[0], places(store, b"twice")[0]
        await cache.purge(tenant="gone")
    write(store, purged)
    assert await damage(store) == []
    write(store, first + 100)
    assert await damage(store) == [("payloads", 1)]
    async with ssd_cache(store, None) as cache:
        assert (await get(cache, [b"twice"])).blocks == 0
        await put(cache, [b"twice"])
    assert await damage(store) == []


@pytest.mark.parametrize("spoilt", ["old", "moved"])
async def test_of_a_moved_block_the_copy_counts_that_a_cache_reads_even_under_an_earlier_lease(store, spoilt):
    await prefilled(store, 4 * MIB, [[b"moved"]])
    layout = layout_of(store)
    page = (store / "kvtier.store").read_bytes()[layout.index_offset(0) :][:PAGE]
    (old,) = Records.decode(page, 0, layout.record_seed(0)).extents().each()
    writer = RecordWriter(layout.record_seed(1), 0, Lease(old.lease - 1))
    moved = writer.extents([(old.description(), old.checksum, (0, BLOCK), 0, next_move(old.copy))])
    write(store, layout.index_offset(1), index_image(writer.lease() + moved))
    write(store, layout.data_offset(1), payload(b"moved"))
    write(store, layout.data_offset(int(spoilt == "moved")))
    assert await damage(store) == [("payloads", 1)] * (spoilt == "moved")
    async with ssd_cache(store, None) as cache:
        assert (await get(cache, [b"moved"])).blocks == 1  # from the old copy, if it finds the moved one damaged
        assert cache.stats()["tiers"]["ssd"]["damaged"] == (spoilt == "moved")


async def test_a_payload_that_has_expired_or_is_being_erased_is_no_damage(store, monkeypatch):
    async with ssd_cache(store, 4 * MIB, ssd={"ttl": "1h"}) as cache:
        await put(cache, [b"brief"])
    write(store, places(store, b"brief")[0])
    assert await damage(store) == [("payloads", 1)]
    with io.FileIO(store / "kvtier.store", "r+") as eraser:
        assert locks.try_lock(eraser, erasing_lock(0))
        assert await damage(store) == []
    monkeypatch.setattr(clock, "wall_ns", lambda: time.time_ns() + 3601 * 10**9)
    assert await damage(store) == []


async def test_an_encrypted_store_is_verified_without_its_key(store, tmp_path):
    pytest.importorskip("cryptography")
    async with ssd_cache(store, 4 * MIB, ssd={"key_file": key_file(tmp_path)}) as cache:
        await put(cache, chain("a", 3), 5000)
    assert (await store_json("verify", store))["checked_blocks"] == 3
    write(store, layout_of(store).data_offset(0))
    assert await damage(store) == [("payloads", 1)]


async def test_blocks_that_are_replaced_between_their_record_and_their_payload_are_no_damage(store, monkeypatch):
    await prefilled(store, 2 * MIB, [chain("a", 20)])
    fault, faults = verify_payloads._fault, []

    def after_a_lap(*arguments, **options):
        if not faults:
            asyncio.run_coroutine_threadsafe(prefilled(store, None, [chain(n, 8) for n in range(40)]), loop).result()
        faults.append(fault(*arguments, **options))
        return faults[-1]

    loop = asyncio.get_running_loop()
    monkeypatch.setattr(verify_payloads, "_fault", after_a_lap)
    assert await damage(store) == [] and "payloads" in faults


_WRITER = """
    async def main():
        async with ssd_cache(sys.argv[1], 2 * MIB, ssd={"write_budget_per_day": "100TiB"}) as cache:
            for number in range(10**9):
                await put(cache, chain((os.getpid(), number), 4), 4096 * (1 + number % 11), tenant=str(number % 3))
                await get(cache, chain((os.getpid(), number // 8 * 8), 4), 4096 * (1 + number // 8 * 8 % 11))
                if number % 25 == 24:
                    await cache.purge(tenant="0")
                if number == 50:
                    print("lapped", flush=True)
    asyncio.run(main())
"""


@pytest.mark.slow
def test_a_store_that_is_being_written_or_whose_writer_was_killed_has_no_damage(store):
    for _ in range(4):
        with processes.started(_WRITER, store) as writer:
            assert writer.stdout.readline() == "lapped\n"
            busy = [verify_store(store) for _ in range(3)]
        assert [(found["in_use"], found["damage"]) for found in busy] == [(True, [])] * 3
        after = verify_store(store)
        assert after["checked_blocks"] and after["damage"] == []


async def test_memory_does_not_grow_with_the_size_of_blocks(store):
    await prefilled(store, 64 * MIB, [chain("a", 1)], 12 * MIB)
    tracemalloc.start()
    try:
        assert (await store_json("verify", store))["checked_bytes"] == 12 * MIB
        assert tracemalloc.get_traced_memory()[1] < 6 * MIB
    finally:
        tracemalloc.stop()
