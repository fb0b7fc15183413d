"""What may go to flash, and how much of it in a day."""

import asyncio
import os

import pytest

from kvtier.tiers.ssd.format.superblock import LEDGER_OFFSETS
from tests.support import processes
from tests.support.blocks import BLOCK, KIB, MIB, chain, get, payloads, put, settled, ssd_cache, tier
from tests.support.fake_time import on_fake_time

DAY_S = 86400
BUDGET = {"write_budget_per_day": "20MiB"}
HOST = {"host": {"capacity": MIB}}


async def on_flash(store, keys):
    async with ssd_cache(store, None) as cache:
        return (await get(cache, keys)).blocks


async def write_until_refused(cache, name):
    for number in range(10_000):
        if (stored := await put(cache, chain((name, number), 4))).reason:
            assert stored.reason == "write_budget"
            return (4 * number + stored.blocks) * BLOCK
    raise AssertionError("nothing was refused")


@pytest.mark.parametrize("budgeted", [True, False], ids=["budgeted", "control"])
@on_fake_time
@pytest.mark.slow
async def test_no_day_holds_more_than_the_budget_through_restarts(fake, store, budgeted):
    began_s = fake.now_s
    for hour in range(0, 72 if budgeted else 24, 2):
        async with ssd_cache(store, 4 * MIB, ssd=BUDGET if budgeted else {}) as cache:
            for number in range(20):
                await put(cache, chain((hour, number), 8))
        fake.now_s += 7200
    days = [fake.drive.moved_bytes("write", at_s, at_s + DAY_S) for at_s in range(int(began_s), int(fake.now_s), 3600)]
    assert (17 * MIB <= max(days) <= 20 * MIB) == budgeted


@on_fake_time
async def test_reclaim_and_index_pages_are_paid_for_too(fake, store):
    async with ssd_cache(store, 4 * MIB, ssd={"write_budget_per_day": "1GiB"}) as cache:
        for number in range(600):
            await put(cache, chain(number, 1))
            await get(cache, chain(number // 16 * 8, 1))
    ssd = tier(cache, "ssd")
    assert ssd["rewritten_bytes"] and ssd["flash_bytes"] > ssd["written_bytes"] + ssd["rewritten_bytes"]
    assert ssd["write_budget"]["spent_bytes"] == fake.drive.moved_bytes("write")


@on_fake_time
async def test_the_burst_comes_at_once_and_the_rest_over_the_day(fake, store):
    async with ssd_cache(store, ssd=BUDGET | {"write_burst": "4MiB"}) as cache:
        assert 3 * MIB < await write_until_refused(cache, "burst") < 4 * MIB
        budget = tier(cache, "ssd")["write_budget"]
        assert budget["available_bytes"] < 2 * BLOCK
        assert budget["spent_bytes"] == pytest.approx(fake.drive.moved_bytes("write"), abs=2 * BLOCK)
        issued = len(fake.drive.log)
        assert await write_until_refused(cache, "again") == 0
        await cache.flush()
        assert len(fake.drive.log) - issued <= 2
        fake.wall_offset_s += DAY_S / 16
        assert 0.7 * MIB < await write_until_refused(cache, "later") < MIB


@on_fake_time
async def test_a_clock_step_earns_at_most_a_burst(fake, store):
    async with ssd_cache(store, ssd=BUDGET) as cache:
        burst = await write_until_refused(cache, "burst")
        for step_s, earned in ((-1000 * DAY_S, 0), (2000 * DAY_S, burst)):
            fake.wall_offset_s += step_s
            await asyncio.sleep(2)
            assert await write_until_refused(cache, step_s) == pytest.approx(earned, abs=6 * BLOCK)


@pytest.mark.parametrize(("damaged", "has_room"), [(1, True), (2, False)])
@on_fake_time
async def test_a_ledger_survives_one_bad_page_and_a_lost_one_counts_as_spent(fake, store, damaged, has_room):
    async with ssd_cache(store, ssd=BUDGET) as cache:
        await put(cache, chain("a", 4))
    with (store / "kvtier.store").open("r+b") as file:
        for offset in LEDGER_OFFSETS[:damaged]:
            os.pwrite(file.fileno(), b"damage", offset + 9)
    async with ssd_cache(store, ssd=BUDGET) as cache:
        assert bool(await write_until_refused(cache, "b")) == has_room
        fake.wall_offset_s += DAY_S
        await asyncio.sleep(2)
        assert await write_until_refused(cache, "c") > MIB


async def test_processes_share_the_budget_and_a_kill_does_not_give_it_back(store):
    code = """
        async def main():
            async with ssd_cache(sys.argv[1], ssd={"write_budget_per_day": "40MiB"}) as cache:
                input("ready\\n")
                taken = [(await put(cache, chain((os.getpid(), n), 4))).blocks for n in range(100)]
                print(sum(taken) * BLOCK, flush=True)
                time.sleep(60)
        asyncio.run(main())
    """
    with processes.started(code, store) as one, processes.started(code, store) as other:
        for answer in ("ready\n", None):
            lines = [writer.stdout.readline() for writer in (one, other)]
            for writer in (one, other) if answer else ():
                writer.stdin.write("\n")
    assert 2.8 * MIB < sum(map(int, lines)) < 4 * MIB
    async with ssd_cache(store, ssd={"write_budget_per_day": "40MiB"}) as cache:
        assert await write_until_refused(cache, "after") <= 2 * BLOCK


@on_fake_time
async def test_without_budget_ram_still_takes_a_put_and_flash_takes_no_head_below_the_least_prefix(fake, store):
    ssd = {"write_budget_per_day": "4MiB", "write_burst": 400 * KIB, "min_prefix_tokens": 16}
    async with ssd_cache(store, ssd=ssd, chunk_tokens=1, **HOST) as cache:
        assert [(await put(cache, chain(name, 16))).blocks for name in "ab"] == [16, 16]
        assert await cache.flush()
        assert tier(cache, "ssd")["declined_writes"]["write_budget"] == 16
    assert [await on_flash(store, chain(name, 16)) for name in "ab"] == [16, 0]


async def test_decode_blocks_can_be_kept_off_flash_until_a_prompt_reuses_them(store):
    keys = chain("a", 8)
    async with ssd_cache(store, ssd={"admit_decode": False}, **HOST) as cache:
        async with cache.request(keys[:3]) as request:
            request.extend(keys[3:5])
            await request.put(payloads(keys[:5]))
        await put(cache, keys[5:6], prefix=keys[:5], phase="decode")
        await cache.flush()
        assert tier(cache, "ssd")["declined_writes"]["decode"] == 3
        assert await on_flash(store, keys) == 5
        await put(cache, keys[6:], prefix=keys[:6])
    assert await on_flash(store, keys) == 8


async def test_a_request_that_puts_its_prompt_in_parts_keeps_its_head_on_flash(store):
    keys = chain("a", 8)
    async with ssd_cache(store, ssd={"min_prefix_tokens": 8}, chunk_tokens=1) as cache:
        async with cache.request(keys) as request:
            for start in range(0, 8, 2):
                assert (await request.put(payloads(keys[start : start + 2]), start=start)).blocks == 2
        async with cache.request(chain("b", 7)) as request:
            assert (await request.put(payloads(chain("b", 7)))).reason == "not_admitted"
    assert await on_flash(store, keys) == 8


@on_fake_time
async def test_puts_that_time_out_pay_only_for_what_they_wrote(fake, store):
    async with ssd_cache(store, ssd=BUDGET, transfer={"ssd_write_rate": "256KiB/s"}) as cache:
        for number in range(10):
            assert (await put(cache, chain(number, 64), timeout=0.1)).reason == "timeout"
        await settled(cache)
        assert tier(cache, "ssd")["write_budget"]["spent_bytes"] == fake.drive.moved_bytes("write") < MIB


@on_fake_time
async def test_an_idle_process_hands_back_its_grant_and_learns_what_others_spent(fake, store):
    async with ssd_cache(store, ssd=BUDGET) as idle, ssd_cache(store, ssd=BUDGET) as busy:
        await put(idle, chain("a", 1))
        await write_until_refused(busy, "b")
        await asyncio.sleep(200)
        budgets = [tier(cache, "ssd")["write_budget"] for cache in (idle, busy)]
        assert budgets[0] == budgets[1] and budgets[0]["spent_bytes"] == fake.drive.moved_bytes("write")


@pytest.mark.parametrize("when_busy", ["wait", "drop"])
@on_fake_time
async def test_a_budget_on_a_hung_drive_does_not_keep_a_put_from_ram(fake, store, when_busy):
    async with ssd_cache(store, ssd=BUDGET, transfer={"when_busy": when_busy}, **HOST) as cache:
        fake.drive.hung = True
        assert (await put(cache, chain("a", 2))).blocks == tier(cache, "ssd")["dropped_writes"]["busy"] == 2
        fake.drive.release()


async def test_a_block_larger_than_the_burst_names_the_setting(store, caplog):
    async with ssd_cache(store, ssd=BUDGET) as cache:
        assert (await put(cache, [b"k"], 3 * MIB)).reason == "write_budget"
        assert "ssd.write_burst" in (await cache.explain([b"k"])).detail and "Raise ssd.write_burst" in caplog.text
