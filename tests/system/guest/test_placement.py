"""Writes land on the handles that a strategy chose. The drive is the witness, through nvme-cli."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from kvtier.integrations.prometheus import Collector
from tests.support import guest
from tests.support.blocks import BLOCK, KIB, MIB, chain, get, open_cache, put, tier, until

pytestmark = pytest.mark.guest

INDEX, RECLAIM, FIRST = 1, 2, 3


def placing(path, placement, rank=0, workers=1, io="auto"):
    return open_cache(ssd={"path": path, "placement": placement, "io": io}, worker={"rank": rank, "count": workers})


def blocks_by_stream(drive="fdp", first=FIRST):
    return {pid - first: size / BLOCK for pid, size in guest.filled(drive).items() if pid >= first}


async def by_prompt(path, placement, io):
    async with placing(path, placement, io=io) as cache:
        for prompt_id, count in [(0, 1), (1, 2), (4, 3), (7, 4), (11, 5)]:
            await put(cache, chain(prompt_id, count), prompt_id=prompt_id)
    return {0: 1, 1: 2 + 5, 2: 4, 4: 3}


async def by_phase(path, placement, io):
    async with placing(path, placement, io=io) as cache:
        await put(cache, chain("a", 5))
        await put(cache, chain("a", 7), phase="decode")
    return {0: 2, 1: 5}


async def by_worker(path, placement, io):
    for rank in range(2):
        async with placing(path, placement, rank, 2, io) as cache:
            await put(cache, chain(rank, 3 + rank))
    return {0: 3, 2: 4}


async def by_lifetime(path, placement, io):
    async with placing(path, placement, io=io) as cache:
        await put(cache, chain("hot", 3))
        await get(cache, chain("hot", 3))
        number = 0
        while cache.lookup(chain("hot", 3)):  # until the policy only remembers them
            await put(cache, keys := chain(number := number + 1, 1), 64 * BLOCK)
            await get(cache, keys, 64 * BLOCK)
        await cache.flush()
        before = blocks_by_stream()
        await put(cache, chain("hot", 7))
        await put(cache, chain("answer", 2), phase="decode")
    return {0: 2, 1: (before.get(1, 0) + 4) % 64, 2: 3}


SCENES = {"prompt": by_prompt, "phase": by_phase, "worker": by_worker, "lifetime": by_lifetime}


@pytest.mark.parametrize("strategy", SCENES)
@pytest.mark.parametrize("control", [False, True], ids=["chosen", "none"])
async def test_writes_land_on_the_strategys_handles(strategy, control):
    path = guest.store_on("fdp", 26 * MIB if strategy == "lifetime" else None)
    expected = await SCENES[strategy](path, "none" if control else strategy, "passthru")
    assert (blocks_by_stream() == expected) != control, blocks_by_stream()
    assert (INDEX in guest.filled("fdp")) != control


async def test_write_streams_are_used_only_where_the_kernel_has_them():
    path = guest.store_on("fdp")
    expected = await by_prompt(path, "prompt", "uring")
    assert blocks_by_stream() == (expected if guest.HAS_WRITE_STREAMS else {})
    found = (await asyncio.to_thread(guest.doctor, path=path, io="uring"))["hints"]
    assert ("by write streams" if guest.HAS_WRITE_STREAMS else "kernel has no write streams") in found["found"]
    assert found["status"] == ("ok" if guest.HAS_WRITE_STREAMS else "warn")


async def test_worker_groups_combine_with_a_strategy():
    path = guest.store_on("fdp")
    async with placing(path, "phase", 0, 2) as first, placing(path, "phase", 1, 2) as second:
        for count, (cache, phase) in enumerate([(c, p) for c in (first, second) for p in ("decode", "prefill")], 1):
            await put(cache, chain(count, count), phase=phase)
    assert blocks_by_stream() == {0: 1, 1: 2, 2: 3, 3: 4}


async def test_without_an_id_a_prompt_stays_on_the_handle_of_its_root():
    async with placing(guest.store_on("fdp"), "prompt") as cache:
        for count in (2, 4, 6):
            await put(cache, chain("a", count))
        await cache.flush()
        assert list(blocks_by_stream().values()) == [6]
        for number in range(20):
            await put(cache, chain(number, 1))
    assert len(blocks_by_stream()) == 5


async def test_with_three_handles_the_index_and_the_streams_give_way():
    await by_phase(guest.store_on("few"), "phase", "passthru")
    filled = guest.filled("few")
    assert (filled.keys(), filled[2]) == ({0, 2}, 7 * BLOCK)


async def test_a_handle_is_leased_to_one_process_at_a_time(monkeypatch):
    monkeypatch.setattr("kvtier.tiers.ssd.log.streams.IDLE_S", 3600)
    path = guest.store_on("fdp")

    async def hold_four(say):
        async with placing(path, "prompt") as cache:
            for prompt_id in range(4):
                await put(cache, chain(prompt_id, 1), prompt_id=prompt_id)
            say(await cache.flush())
            await asyncio.sleep(600)

    with guest.Child(hold_four) as other:
        assert other.hear()
        async with placing(path, "prompt") as second, placing(path, "prompt") as third:
            await put(second, chain("borrows the free handle", 2), prompt_id=0)
            await put(second, chain("shares it", 3), prompt_id=1)
            await put(third, chain("finds none", 4), prompt_id=0)
            assert await second.flush() and await third.flush()
            assert blocks_by_stream() == {0: 1, 1: 1, 2: 1, 3: 1, 4: 5}
            assert tier(third, "ssd")["handle_bytes"]["0"] == 4 * BLOCK
    async with placing(path, "prompt") as cache:  # the kill gave its handles back
        await put(cache, chain("carries on", 6), prompt_id=0)
    assert blocks_by_stream()[0] == 7


async def test_what_reclaim_rewrites_has_a_handle_of_its_own():
    async with placing(guest.store_on("fdp", 17 * MIB), "worker") as cache:
        for number in range(240):
            await put(cache, chain(number, 1), 128 * KIB)
            if number % 8 == 0:
                await get(cache, chain(number, 1), 128 * KIB)
        for number in range(0, 240, 8):
            assert (await get(cache, chain(number, 1), 128 * KIB)).blocks == 1
    rewritten = tier(cache, "ssd")["rewritten_bytes"]
    assert rewritten and guest.filled("fdp").get(RECLAIM, 0) == rewritten % MIB
    assert tier(cache, "ssd")["handle_bytes"][str(RECLAIM)] == rewritten


async def test_inspect_and_the_metrics_agree_with_the_drive(monkeypatch):
    monkeypatch.setattr("kvtier.tiers.ssd.store.meter.WEAR_EVERY_S", 0.2)
    path = guest.store_on("fdp")
    async with placing(path, "phase") as cache:
        await put(cache, chain("a", 5))
        await put(cache, chain("b", 2), phase="decode")
        await cache.flush()
        filled, written = guest.filled("fdp"), guest.host_written_bytes("fdp")
        await until(lambda: (tier(cache, "ssd")["drive"] or {}).get("host_written_bytes", 0) >= written)
        samples = {(s.name, *s.labels.values()): s.value for f in Collector(cache).collect() for s in f.samples}
        found = await asyncio.to_thread(guest.kvtier_json, "store", "inspect", path)
    for handle in (INDEX, FIRST, FIRST + 1):
        assert samples["kvtier_flash_handle_bytes_total", str(handle)] == filled[handle]
    for reported in (samples["kvtier_drive_host_written_bytes_total",], found["drive"]["host_written_bytes"]):
        assert written <= reported <= guest.host_written_bytes("fdp")
    assert samples["kvtier_drive_media_written_bytes_total",] >= written
    assert [(row["role"], row["stored_bytes"]) for row in found["handles"]] == [
        ("index", 2 * 4096),
        ("stream", filled[FIRST]),
        ("stream", filled[FIRST + 1]),
    ]
    assert (found["blocks"], found["in_use"], found["unit_bytes"]) == (7, True, MIB)


async def test_more_writers_than_handles_and_segments_take_turns(monkeypatch):
    monkeypatch.setattr("kvtier.tiers.ssd.log.leases._TIMEOUT_S", 30.0)  # ten caches share one emulated core
    path = guest.store_on("fdp", 9 * MIB)

    async def write(rank, cache):
        for number in range(3):
            assert (await put(cache, chain((rank, number), 1), timeout=60)).blocks == 1
        assert await cache.flush()

    async with AsyncExitStack() as stack:
        caches = [await stack.enter_async_context(placing(path, "worker", rank, 10)) for rank in range(10)]
        await asyncio.gather(*(write(rank, cache) for rank, cache in enumerate(caches)))
        assert [(await get(caches[0], chain((rank, 0), 1))).blocks for rank in range(10)] == [1] * 10
