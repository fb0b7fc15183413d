"""Processes that are killed or stopped while they use a pool of RAM."""

import asyncio
import os
import random
import signal
from contextlib import ExitStack

import pytest

from kvtier import KVTierError
from kvtier.io.ring import Ring
from kvtier.tiers.host_pool import entries, locks, seat
from tests.support import processes
from tests.support.blocks import BLOCK, MIB, chain, get, open_tier, put, settled, tier, until
from tests.support.host_pools import audit, in_pool, pool_cache

A, WHOLE = chain("a", 8), chain("whole", MIB // BLOCK)

# It puts A, and halts after the function that argv names, in its second put.
HALTING = """
    import signal
    from kvtier.index.block_index import BlockIndex
    from kvtier.tiers.host_pool import heap, tier
    from tests.support.host_pools import pool_cache

    async def main():
        async with pool_cache(sys.argv[1]) as cache:
            await put(cache, chain("a", 8))
            owner, name = {
                "lock": (heap.Heap, "take"), "write": (tier.HostPoolTier, "memory"), "commit": (BlockIndex, "commit")
            }[sys.argv[2]]
            function = getattr(owner, name)

            def halt(*arguments):
                found = function(*arguments)
                setattr(owner, name, function)
                if os.fork() == 0:  # a child must not keep the locks
                    sys.stdin.read()
                    os._exit(0)
                print(flush=True)
                os.kill(os.getpid(), signal.SIGSTOP)
                return found

            setattr(owner, name, halt)
            print((await put(cache, chain("b", 8))).blocks, flush=True)

    asyncio.run(main())
"""


@pytest.mark.parametrize("where", ["lock", "write"])
async def test_a_kill_frees_the_lock_the_pins_and_the_room(tmpfs, where, monkeypatch):
    monkeypatch.setattr(seat, "GRACE_NS", 2 * 10**8)
    async with pool_cache(tmpfs) as cache:
        with processes.started(HALTING, tmpfs, where) as process:
            await asyncio.to_thread(process.stdout.readline)
            process.kill(), process.wait()
            assert [(await get(cache, keys)).blocks for keys in (A, chain("b", 8))] == [8, 0]
            assert (await put(cache, chain("b", 8))).blocks == 8
            assert (await put(cache, WHOLE)).blocks == len(WHOLE) == (await get(cache, WHOLE)).blocks
            await until(lambda: tier(cache, "host")["processes"] == 1)
            audit(cache)


async def test_a_purge_straight_after_a_kill_erases_what_the_process_was_writing(tmpfs, monkeypatch):
    monkeypatch.setattr(seat, "GRACE_NS", 2 * 10**8)
    with processes.started(HALTING, tmpfs, "commit") as process:
        await asyncio.to_thread(process.stdout.readline)
        process.kill(), process.wait()
        assert in_pool(tmpfs, chain("b", 8)) == 8
        async with pool_cache(tmpfs) as cache:
            await cache.purge(prefix=chain("b", 8))
        assert (in_pool(tmpfs, A), in_pool(tmpfs, chain("b", 8))) == (8, 0)


async def test_erasing_goes_on_once_a_process_that_was_stuck_with_the_lock_has_died(tmpfs, monkeypatch):
    monkeypatch.setattr(entries, "_STUCK_S", 0.01)
    async with pool_cache(tmpfs) as cache:
        await put(cache, keys := chain("c", 64)), await cache.discard(keys)
        with processes.started(HALTING, tmpfs, "lock") as process:
            await asyncio.to_thread(process.stdout.readline)
            host = open_tier(cache, "host")
            assert not await host.scrub() and in_pool(tmpfs, keys)
            process.kill(), process.wait()
            await host.scrub()
            assert not in_pool(tmpfs, keys)


async def test_a_process_that_is_stopped_with_the_lock_holds_up_no_get_and_no_put_to_flash(tmpfs, store, monkeypatch):
    monkeypatch.setattr(entries, "_STUCK_S", 0.05)
    async with pool_cache(tmpfs, ssd={"path": store, "capacity": 16 * MIB}) as cache:
        await cache.find(A)
        with processes.started(HALTING, tmpfs, "lock") as process:
            await asyncio.to_thread(process.stdout.readline)
            assert (await get(cache, A)).by_tier == {"host": 8}
            assert (await put(cache, keys := chain("c", 8))).blocks == 8
            assert (await get(cache, keys)).by_tier == {"ssd": 8}
            with pytest.raises(KVTierError, match="stopped or stuck"):
                await cache.purge(prefix=A)
            assert (await get(cache, A)).blocks == 0
            process.send_signal(signal.SIGCONT)
            assert await asyncio.to_thread(process.stdout.readline) == "8\n"
            await cache.purge(prefix=A)
            assert (await get(cache, chain("b", 8))).by_tier == {"host": 8}


async def test_a_write_that_a_stopped_process_never_ends_is_taken_over(tmpfs):
    async with pool_cache(tmpfs, transfer={"timeout": 0.2}) as cache:
        with processes.started(HALTING, tmpfs, "write") as process:
            await asyncio.to_thread(process.stdout.readline)
            assert (await put(cache, keys := chain("b", 8), timeout=20)).blocks == 8
            process.send_signal(signal.SIGCONT)
            await asyncio.to_thread(process.stdout.readline)
            assert (await get(cache, keys)).blocks == 8


async def test_a_dead_processes_seat_lasts_until_the_kernel_has_freed_its_ring(tmpfs, needs_uring):
    async with pool_cache(tmpfs) as cache:
        file = open_tier(cache, "host")._file
        ring, seat_file = Ring(8), file.seat_file
        file.seat_file = file.lock_file  # for the close
        seat_file.close()
        assert not locks.try_lock(file.lock_file, locks.FIRST_SEAT)
        ring.close()
        await until(lambda: locks.try_lock(file.lock_file, locks.FIRST_SEAT))


BUSY = """
    import random
    from tests.support.host_pools import pool_cache

    async def main(rng):
        async with pool_cache(sys.argv[1]) as cache:
            print(flush=True)
            while True:
                keys, size = chain(name := rng.randrange(40), rng.randint(1, 8)), 3000 + 1000 * name
                await (put if rng.random() < 0.4 else get)(cache, keys, size)
                if rng.random() < 0.01:
                    await cache.purge(prefix=keys)

    while line := sys.stdin.readline():
        if (pid := os.fork()) == 0:
            asyncio.run(main(random.Random(line)))
        time.sleep(float(line))
        os.kill(pid, 9)
        print(os.waitpid(pid, 0)[1], flush=True)
"""


@pytest.mark.slow
async def test_kills_at_any_moment_leave_right_bytes_and_lose_no_room(tmpfs):
    rng, kills = random.Random(0), int(os.environ.get("POOL_KILLS", 60))

    def kill_many(process):
        statuses = []
        for _ in range(kills // 3):
            print(rng.uniform(0.02, 0.25), file=process.stdin, flush=True)
            statuses.append(next(line for line in process.stdout if line.strip()))
        return statuses

    async with pool_cache(tmpfs) as cache:
        with ExitStack() as stack:
            parents = [stack.enter_context(processes.started(BUSY, tmpfs)) for _ in range(3)]
            killing, hits = asyncio.gather(*(asyncio.to_thread(kill_many, parent) for parent in parents)), 0
            while not killing.done():
                hits += (await get(cache, chain(name := rng.randrange(40), 8), 3000 + 1000 * name)).blocks
                await asyncio.sleep(0.001)
        assert {status for own in await killing for status in own} == {"9\n"} and hits
        await until(lambda: tier(cache, "host")["processes"] == 1)
        assert (await put(cache, WHOLE)).blocks == len(WHOLE)
        await settled(cache)
        audit(cache)
