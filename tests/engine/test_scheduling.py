"""The whole engine on a fake clock: who waits for whom, and for how long."""

import asyncio

import pytest

from kvtier import Overloaded
from kvtier.tiers.ssd.log import payloads
from tests.support.blocks import (
    BLOCK,
    KIB,
    MIB,
    chain,
    check,
    empties,
    get,
    open_cache,
    page_aligned,
    prefilled,
    put,
    settled,
    ssd_cache,
    tier,
)
from tests.support.fake_time import on_fake_time

LONG, SHORT = chain("long", 96), chain("short", 4)
PATIENT = {"timeout": "1h"}


async def long_and_short(store):
    await prefilled(store, 256 * MIB, [LONG], MIB)
    await prefilled(store, None, [SHORT])


@on_fake_time
async def test_a_hung_drive_holds_up_no_other_tier_and_its_buffers_are_not_reused(fake, store):
    await prefilled(store, 16 * MIB, [chain("cold", 4)])
    async with ssd_cache(store, hbm={"capacity": 4 * BLOCK, "device": "cpu"}, host={"capacity": 16 * BLOCK}) as cache:
        await put(cache, chain("warm", 8))
        await cache.flush()
        fake.drive.hung = True
        hit, took_s = await fake.timed(get(cache, chain("cold", 4), timeout=2))
        assert (hit.reason, took_s) == ("timeout", pytest.approx(2))
        hit, took_s = await fake.timed(get(cache, chain("warm", 8)))
        assert (hit.by_tier, took_s) == ({"host": 8}, 0)
        # The stuck read keeps 4 of the host's 16 blocks, and writes that wait for the drive keep the rest.
        assert [(await put(cache, chain(name, 4), timeout=1)).blocks for name in "abcd"] == [4, 4, 4, 0]
        fake.drive.release()
        await settled(cache)
        assert [(await get(cache, chain(name, 4))).blocks for name in ("a", "b", "c", "cold")] == [4] * 4


@pytest.mark.parametrize("bulk", ["load", "flood"])
@pytest.mark.parametrize("sliced", [True, False], ids=["sliced", "control"])
@on_fake_time
async def test_a_short_get_waits_for_a_bounded_slice_of_bulk_traffic(fake, store, monkeypatch, bulk, sliced):
    if not sliced:
        monkeypatch.setattr(payloads, "WIDEST_BYTES", 1 << 40)
        monkeypatch.setattr(payloads, "NARROWEST_BYTES", 1 << 40)
    await long_and_short(store)
    async with ssd_cache(store, None, transfer=PATIENT) as cache:
        fake.drive.bytes_per_s = 100 * MIB
        work = get(cache, LONG, MIB) if bulk == "load" else put(cache, chain("new", 96), MIB)
        running, waits_mib = asyncio.ensure_future(fake.timed(work)), []
        while not running.done():
            await asyncio.sleep(0.03)
            hit, took_s = await fake.timed(get(cache, SHORT))
            assert hit.blocks == 4
            waits_mib.append(took_s * 100)
        result, took_s = running.result()
        assert (result.blocks, took_s) == (96, pytest.approx(0.96, rel=0.1))
        assert (waits_mib[0] <= 65 and max(waits_mib[1:]) <= 4.5) == sliced


@on_fake_time
async def test_tenants_share_a_link_equally(fake, store):
    async with ssd_cache(store, 64 * MIB) as cache:
        for name in range(7):
            await put(cache, chain(name, 32), 128 * KIB, tenant="many" if name else "one")
    async with ssd_cache(store, None, transfer=PATIENT | {"ssd_read_rate": "4MiB/s"}) as cache:
        calls = [get(cache, chain(name, 32), 128 * KIB, tenant="many" if name else "one") for name in range(7)]
        (_, one_s), *many = await asyncio.gather(*map(fake.timed, reversed(calls)))
        assert (many[-1][1], one_s) == (pytest.approx(2, abs=0.4), pytest.approx(7, abs=0.5))


@pytest.mark.parametrize("kind", ["read", "write"])
@pytest.mark.parametrize(("rate", "size"), [(256 * KIB, 4 * KIB), (4 * MIB, 192 * KIB), (4 * MIB, 16 * MIB)])
@on_fake_time
async def test_the_drive_sees_at_most_the_rate_and_at_least_nine_tenths_of_it(fake, store, kind, rate, size):
    keys = chain("a", 8 * rate // size)
    if kind == "read":
        await prefilled(store, 128 * MIB, [keys], size)
    async with ssd_cache(store, 128 * MIB, transfer=PATIENT | {f"ssd_{kind}_rate": rate}) as cache:
        await asyncio.sleep(60)
        began_s = fake.now_s
        assert (await (get if kind == "read" else put)(cache, keys, size)).blocks == len(keys)
    starts_s = [began_s + tenth / 10 for tenth in range(-5, 55)]
    shares = [fake.drive.moved_bytes(kind, start_s, start_s + 2) / (2 * rate) for start_s in starts_s]
    assert max(shares) <= 1.1 and min(shares[5:]) >= 0.9


@on_fake_time
async def test_the_hbm_rates_hold_each_way(fake):
    rates = {"hbm_write_rate": "1MiB/s", "hbm_read_rate": "2MiB/s"}
    async with open_cache(hbm={"capacity": 8 * MIB, "device": "cpu"}, transfer=rates) as cache:
        took_s = [(await fake.timed(call(cache, chain("a", 256))))[1] for call in (put, get)]
    assert took_s == [pytest.approx(4, rel=0.05), pytest.approx(2, rel=0.06)]


@on_fake_time
async def test_a_zero_copy_get_that_only_waits_for_its_rate_keeps_its_deadline(fake, store):
    await prefilled(store, 16 * MIB, [chain("a", 256)])
    async with ssd_cache(store, None, transfer={"ssd_read_rate": "1MiB/s"}) as cache:
        buffers = page_aligned(empties(256))
        hit, took_s = await fake.timed(cache.get(chain("a", 256), buffers, zero_copy=True, timeout=1.1))
        assert (hit.reason, hit.blocks, took_s) == ("timeout", 64, pytest.approx(1.1, abs=0.01))
        assert not any(any(buffer[:]) for buffer in buffers[64:])
        await settled(cache)


@pytest.mark.parametrize("when_busy", ["wait", "drop"])
@on_fake_time
async def test_under_a_flood_of_writes_queues_stay_bounded_reads_go_first_and_drops_are_counted(fake, store, when_busy):
    await prefilled(store, 512 * MIB, [SHORT])
    transfer = {"when_busy": when_busy, "timeout": "10s"}
    async with ssd_cache(store, None, host={"capacity": 128 * MIB}, transfer=transfer) as cache:
        fake.drive.bytes_per_s = 50 * MIB
        taken, backlog = 0, 0
        for number in range(25):
            stored = await put(cache, chain(number, 8), MIB)
            taken += stored.blocks
            backlog = max(backlog, tier(cache, "ssd")["pending_bytes"])
            if number % 5 == 0:
                hit, took_s = await fake.timed(cache.get(SHORT, page_aligned(empties(4)), zero_copy=True))
                assert hit.by_tier == {"ssd": 4} and took_s * 50 <= 33
        durable, ssd = await cache.flush(), tier(cache, "ssd")
    assert taken == 200 == ssd["writes"] + ssd["dropped_writes"]["busy"]
    assert (durable, backlog) == ((True, 128 * MIB) if when_busy == "wait" else (False, 64 * MIB))


@pytest.mark.parametrize("upper", [{}, {"host": {"capacity": 128 * MIB}}], ids=["ssd", "host"])
@pytest.mark.parametrize("zero_copy", [False, True])
@on_fake_time
async def test_concurrent_gets_of_one_block_cause_one_read(fake, store, upper, zero_copy):
    await long_and_short(store)
    async with ssd_cache(store, None, **upper) as cache:
        began_s, spans = fake.now_s + 1e-9, [slice(0, 96), slice(0, 96), slice(0, 13), slice(5, 40)]
        outputs = [page_aligned(empties(span.stop - span.start, MIB)) for span in spans]
        hits = await asyncio.gather(
            *(cache.get(LONG[s], o, zero_copy=zero_copy) for s, o in zip(spans, outputs, strict=True))
        )
        for span, output, hit in zip(spans, outputs, hits, strict=True):
            check(LONG[span], output, hit)
            assert hit.reason is None
        assert fake.drive.moved_bytes("read", began_s) == 96 * MIB
        await settled(cache)


@pytest.mark.parametrize("zero_copy", [False, True])
@on_fake_time
async def test_a_shared_read_outlives_the_get_that_began_it(fake, store, zero_copy):
    await prefilled(store, 16 * MIB, [chain("a", 64)])
    async with ssd_cache(store, None, transfer={"ssd_read_rate": "1MiB/s"}) as cache:
        first = cache.get(chain("a", 64), page_aligned(empties(64)), zero_copy=zero_copy, timeout=0.1)
        hits = await asyncio.gather(first, get(cache, chain("a", 64)))
        assert [hit.reason for hit in hits] == ["timeout", None]
        assert tier(cache, "ssd")["joined_reads"] == 64


@on_fake_time
async def test_promotions_that_are_never_used_are_damped_and_resume(fake, store):
    chains = [chain(name, 4) for name in "abc"]
    await prefilled(store, 16 * MIB, chains)
    async with ssd_cache(store, None, host={"capacity": 4 * BLOCK}, eviction="lru") as cache:
        for keys in chains * 100:
            assert (await get(cache, keys)).blocks == 4
            await asyncio.sleep(0.03)
        assert tier(cache, "host")["writes"] <= 4 * 3 * 6 < tier(cache, "ssd")["damped_promotions"]
        await asyncio.sleep(32)
        for keys in chains * 5:
            await get(cache, keys)
            assert (await get(cache, keys)).by_tier == {"host": 4}


@on_fake_time
async def test_a_saturated_link_raises_the_overload_level_and_recovery_lowers_it(fake, store, caplog):
    await prefilled(store, 64 * MIB, [chain("a", 1024)])
    settings = {
        "host": {"capacity": MIB},
        "transfer": PATIENT | {"ssd_read_rate": "1MiB/s"},
        "long_context": {"slots": 4},
        "overload": {"enter_after": "4s", "recover_after": "8s"},
    }

    def limits():
        stats = cache.stats()
        slots, prefetch = stats["requests"]["slots"], stats["requests"]["prefetch"]
        return (
            stats["overload"]["level"],
            prefetch["capacity_bytes"] // KIB,
            slots["long"]["limit"],
            slots["short"]["limit"],
        )

    async with ssd_cache(store, None, **settings) as cache:
        running, seen = [cache.request(chain(number, 1)) for number in range(12)], [limits()]
        load = asyncio.ensure_future(get(cache, chain("a", 1024)))
        await asyncio.sleep(1.5)
        for _ in range(3):
            await asyncio.sleep(4)
            seen.append(limits())
        assert seen == [(0, 256, 4, None), (1, 64, 4, None), (2, 64, 2, None), (3, 64, 2, 6)]
        with pytest.raises(Overloaded, match="a link is saturated"):
            async with cache.request(SHORT, timeout=0.1):
                pass
        held_back = cache.request(SHORT)
        assert not held_back.ready and all(request.ready for request in running)
        await load
        await asyncio.sleep(2)
        for expected in reversed(seen):
            assert limits() == expected
            await asyncio.sleep(8)
        assert held_back.ready
        assert cache.stats()["overload"]["steps"] == {"worse": 3, "better": 3}
    assert (caplog.text.count("ssd_read stays saturated"), caplog.text.count("have recovered")) == (3, 3)


@pytest.mark.parametrize(("host_mib", "level"), [(16, 0), (1, 1)], ids=["absorbed", "callers-wait"])
@on_fake_time
async def test_background_writes_saturate_a_link_only_when_callers_wait_for_them(fake, store, host_mib, level):
    settings = {"transfer": {"ssd_write_rate": "1MiB/s"}, "host": {"capacity": host_mib * MIB}}
    async with ssd_cache(store, 64 * MIB, **settings) as cache:
        for number in range(56):
            await put(cache, chain(number, 16))
        assert await cache.flush()
        assert cache.stats()["overload"]["level"] == level


@on_fake_time
async def test_with_drop_a_small_host_tier_goes_on_caching_and_never_waits(fake, store):
    transfer = {"when_busy": "drop", "ssd_write_rate": "64KiB/s"}
    async with ssd_cache(store, host={"capacity": 16 * BLOCK}, transfer=transfer) as cache:
        results = [await fake.timed(put(cache, chain(number, 4))) for number in range(20)]
        assert {(stored.blocks, took_s) for stored, took_s in results} == {(4, 0)}
        assert tier(cache, "ssd")["dropped_writes"]["busy"] == 72


@on_fake_time
async def test_an_outer_timeout_during_a_zero_copy_get_is_raised_there_and_not_later(fake, store):
    await prefilled(store, 16 * MIB, [SHORT])
    async with ssd_cache(store, None) as cache:
        fake.drive.hung = True
        asyncio.get_running_loop().call_later(3, fake.drive.release)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(2):
                await cache.get(SHORT, page_aligned(empties(4)), zero_copy=True, timeout=1)
        await settled(cache)
