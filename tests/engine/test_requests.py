"""A request's states, pins and prefetch, on a fake clock."""

import asyncio

import pytest

from kvtier import KVTierError
from tests.support.blocks import (
    BLOCK,
    MIB,
    chain,
    empties,
    get,
    held_resources,
    open_cache,
    payloads,
    prefilled,
    put,
    settled,
    ssd_cache,
    tier,
)
from tests.support.fake_time import on_fake_time

A, B, C = (chain(name, 4) for name in "abc")


def hbm(blocks):
    return {"capacity": blocks * BLOCK, "device": "cpu"}


def host(blocks):
    return {"capacity": blocks * BLOCK}


async def flood(cache, name="flood", chains=10):
    for number in range(chains):
        await put(cache, chain((name, number), 4))
        await get(cache, chain((name, number), 4))


@on_fake_time
async def test_a_request_goes_through_its_states(fake):
    async with open_cache(host=host(16)) as cache:
        request = cache.request(A[:2])
        states = [request.state]
        for step in (
            lambda: request.get(empties(2)),
            lambda: request.extend(A[2:]),
            request.preempt,
            lambda: request.put(payloads(A)),
            request.close,
            lambda: request.close(done=True),
        ):
            await step()
            states.append(request.state)
        assert states == ["waiting", "prefill", "decode", "waiting", "prefill", "idle", "finished"]
        assert (tier(cache, "host")["writes"], tier(cache, "host")["decode_writes"]) == (4, 2)
        assert not held_resources(cache)
        with pytest.raises(KVTierError, match="request is closed"):
            request.get(empties(4))


@pytest.mark.parametrize("running", [True, False], ids=["running", "control"])
@on_fake_time
async def test_a_running_requests_blocks_stay_in_hbm_whoever_put_them(fake, running):
    async with open_cache(hbm=hbm(8), host=host(64)) as cache:
        await put(cache, A[:2])
        async with cache.request(A[:3] if running else B) as request:
            await put(cache, A)
            request.extend(A[3:] if running else C)
            await flood(cache)
            assert (await get(cache, A)).by_tier == {"hbm" if running else "host": 4}


@on_fake_time
async def test_hbm_that_is_full_of_pins_makes_nobody_wait(fake):
    async with open_cache(hbm=hbm(4), host=host(64)) as cache, cache.request(A) as request:
        await request.put(payloads(A))
        stored, took_s = await fake.timed(put(cache, B))
        assert (stored.blocks, took_s, (await get(cache, B)).by_tier) == (4, 0, {"host": 4})
        async with cache.request(B) as other:
            assert await fake.timed(other.pages()) == ([], 0)
        assert (await cache.explain(B)).cause == "full"


@on_fake_time
async def test_pages_bring_a_prefix_up_from_every_tier_and_show_it_in_place(fake, store):
    keys = chain("a", 12)
    await prefilled(store, 16 * MIB, [keys])
    async with ssd_cache(store, hbm=hbm(16), host=host(16)) as cache:
        await get(cache, keys[:8])
        await put(cache, chain("pushes the tail out of hbm", 8), BLOCK + 256)
        async with cache.request([*keys, b"absent"]) as request:
            pages = await request.pages()
            moved = cache.stats()["links"]["hbm_read"]["moved_bytes"]
            again = await request.pages()
            assert cache.stats()["links"]["hbm_read"]["moved_bytes"] == moved
            assert [block[0].data_ptr() for block in again] == [block[0].data_ptr() for block in pages]
            await flood(cache)
            assert [b"".join(piece.numpy().tobytes() for piece in block) for block in pages] == payloads(keys)
        await settled(cache)


@on_fake_time
async def test_an_idle_requests_blocks_go_to_host_ram(fake):
    async with open_cache(hbm=hbm(8), host=host(4)) as cache:
        async with cache.request(A) as request:
            await request.put(payloads(A))
            await put(cache, B)
            await cache.flush()
            assert tier(cache, "host")["evictions"]["capacity"] == 4
        await request.close()
        await settled(cache)
        await put(cache, [b"too large for the host"], 8 * BLOCK)
        assert (await get(cache, A)).by_tier == {"host": 4}


@pytest.mark.parametrize("eviction", ["arc", "lru"])
@on_fake_time
async def test_victims_go_by_state_first_and_then_by_the_policy(fake, eviction):
    names = ["running", "waiting first", "waiting second", "idle old", "idle new", "finished"]
    chains, order = {name: chain(name, 2) for name in names}, []
    async with open_cache(host=host(12), eviction=eviction) as cache:
        for keys in chains.values():
            await put(cache, keys)
        async with cache.request(chains["running"]):
            waiting = [cache.request(chains[name]) for name in names[1:3]]
            await get(cache, chains["finished"])
            cache.done(chains["finished"])
            for count in range(2, 13, 2):
                assert (await put(cache, chain("grows", count))).blocks == count
                order += [name for name in names if name not in order and not cache.lookup(chains[name])]
                assert len(order) == count // 2
        assert order == ["finished", "idle old", "idle new", "waiting second", "waiting first", "running"]
        assert tier(cache, "host")["evictions"] == {
            "capacity": 10,
            "finished": 2,
            "reclaim": 0,
            "discarded": 0,
            "spare": 0,
            "quota": 0,
            "expired": 0,
        }
        for request in waiting:
            request.close()
        await settled(cache)


@on_fake_time
async def test_done_spares_a_shared_prefix_and_a_hit_takes_it_back(fake):
    async with open_cache(host=host(16)) as cache:
        for keys in (C, A + B, A + chain("other", 4)):
            await put(cache, keys)
        cache.done(A + B)
        cache.done(C)
        await get(cache, C)
        await put(cache, chain("new", 8))
        assert [cache.lookup(keys) for keys in (A + B, C)] == [4, 4]


@on_fake_time
async def test_a_finished_conversation_frees_its_flash_and_stays_readable_until_it_is_overwritten(fake, store):
    async with ssd_cache(store) as cache:
        await put(cache, A)
        cache.done(A)
        assert tier(cache, "ssd")["used_bytes"] == 0
        assert (await get(cache, A)).blocks == 4


@on_fake_time
async def test_a_request_counts_once_for_each_block_and_leaves_them_recent(fake):
    async with open_cache(host=host(12)) as cache:
        async with cache.request(A) as request:
            await request.put(payloads(A))
            await request.preempt()
            await request.get(empties(4))
            await put(cache, B)
            await put(cache, C)
        assert tier(cache, "host")["eviction"]["t2_bytes"] == 0
        await put(cache, chain("d", 4))
        assert [cache.lookup(keys) for keys in (A, B)] == [4, 0]
        async with cache.request(A) as request:
            await request.get(empties(4))
        assert tier(cache, "host")["eviction"]["t2_bytes"] == 4 * BLOCK


@on_fake_time
async def test_prefetch_stays_within_its_share_and_moves_on_as_requests_start(fake, store):
    chains = [chain(number, 4) for number in range(12)]
    await prefilled(store, 32 * MIB, [*chains, chain("long", 60)])
    async with ssd_cache(store, None, host=host(64)) as cache:
        long, *requests = (cache.request(keys) for keys in (chain("long", 60), *chains))
        await asyncio.sleep(1)
        assert tier(cache, "host")["blocks"] == 16
        for request in requests:
            await flood(cache, request, 20)
            assert cache.stats()["requests"]["prefetch"]["used_bytes"] <= 16 * BLOCK
            async with request:
                assert (await request.get(empties(4))).by_tier == {"host": 4}
            await asyncio.sleep(1)
        assert (await long.get(empties(60))).by_tier == {"host": 8, "ssd": 52}
        await long.close()
        await settled(cache)


@on_fake_time
async def test_prefetch_yields_to_waited_reads_until_somebody_waits_for_it(fake, store):
    await prefilled(store, 64 * MIB, [chain(name, 128) for name in "ab"] + [chain("bulk", 1024)])
    async with ssd_cache(store, None, host=host(1024), transfer={"ssd_read_rate": "2MiB/s"}) as cache:
        began_s, request = fake.now_s + 1e-9, cache.request(chain("a", 128))
        await asyncio.sleep(0.01)
        assert (await fake.timed(get(cache, chain("b", 128))))[1] == pytest.approx(1.1, abs=0.1)
        bulk = asyncio.ensure_future(get(cache, chain("bulk", 1024), timeout=60))
        hit, took_s = await fake.timed(request.get(empties(128)))
        assert (hit.blocks, took_s) == (128, pytest.approx(1.6, abs=0.3))
        await bulk
        assert fake.drive.moved_bytes("read", began_s) == 1280 * BLOCK


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c, r: c.request([b"k", b"k"]), "twice"),
        (lambda c, r: c.request(A, kind="x" * 65), "kind must be"),
        (lambda c, r: c.request(A, kind=3), "kind must be"),
        (lambda c, r: c.request(A, timeout=-1), "timeout must be"),
        (lambda c, r: c.request(A, prompt_id=-1), "prompt_id must be"),
        (lambda c, r: r.extend(A[:1]), "twice"),
        (lambda c, r: r.get(empties(5)), "4 keys but 5 buffers"),
        (lambda c, r: r.put(payloads(A), start=5), "start is 5"),
        (lambda c, r: r.pages(), "there is none"),
        (lambda c, r: r.report_prefill(10, 0), "seconds must be"),
        (lambda c, r: r.report_prefill(10**400, 1), "tokens must be"),
        (lambda c, r: r.report_prefill(0.5, 1), "tokens must be"),
    ],
)
async def test_bad_input_names_its_cause_and_leaves_the_request_as_it_was(call, cause):
    async with open_cache(host=host(8)) as cache:
        async with cache.request(A) as request:
            with pytest.raises(KVTierError, match=cause):
                call(cache, request)
            assert (await request.put(payloads(A))).blocks == 4
        assert not held_resources(cache)


@on_fake_time
async def test_a_put_that_cannot_fit_takes_nobodys_reservation(fake):
    async with open_cache(hbm=hbm(4)) as cache, cache.request(A) as running:
        await running.put(payloads(A))
        waiting = cache.request(A[:2] + B)
        pins = tier(cache, "hbm")["pins"]
        assert (await put(cache, chain("many", 1000), chained=False)).blocks == 0
        assert tier(cache, "hbm")["pins"] == pins
        waiting.close()
