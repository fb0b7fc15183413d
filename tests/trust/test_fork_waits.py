"""A fork while the parent is opening a cache, or waiting for it."""

import asyncio

import pytest

from tests.support.blocks import chain
from tests.trust import audit
from tests.trust.test_fork import REFUSAL, found, run, started


@pytest.mark.slow
def test_a_child_is_refused_a_cache_that_was_not_open_yet_and_a_slot_that_was_not_granted_yet(store):
    code = """
        unopened = kvtier.BlockCache("test", settings)
        with kvtier.BlockingBlockCache("test", settings) as cache, cache.request(chain("first", 1)):
            ready = cache.request(KEYS).ready
            if not (child := fork()):
                for call in (lambda: asyncio.run(unopened.open()), ready.result, ready.exception, lambda: bool(ready)):
                    print(refusal(call))
                sys.exit()
            print(exit_code(child))
    """
    assert run(code, store) == [REFUSAL] * 4 + ["0"]


def test_a_fork_just_as_the_store_is_opened_shares_no_lock(store):
    code = """
        from pathlib import Path
        from tests.trust import audit

        def open_and_fork(path, *arguments, open=os.open):
            fd = open(path, *arguments)
            if str(path).endswith(".store") and not children:
                children.append(fork())
                if not children[0]:
                    signal.pause()
            return fd

        children, os.open = [], open_and_fork
        kvtier.BlockingBlockCache("test", settings).close()
        print(audit.is_locked(Path(sys.argv[1])))
        os.kill(children[0], signal.SIGKILL)
    """
    assert run(code, store) == ["False"]


@pytest.mark.slow
async def test_a_child_keeps_no_lock_of_a_parent_that_was_killed_while_it_opened_the_store(store):
    code = """
        from kvtier.tiers.ssd.sharing.board import ChangeBoard

        def fork_and_stall(*_):
            if not os.fork():
                print("forked", flush=True)
                sys.stdin.read()
                os._exit(0)
            time.sleep(60)

        ChangeBoard.in_file = fork_and_stall
        kvtier.BlockingBlockCache("test", settings)
    """
    with started(code, store) as parent:
        assert parent.stdout.readline() == "forked\n"
        assert audit.is_locked(store)
        parent.kill()
        parent.wait()
        assert await asyncio.to_thread(audit.comes_free, store, 20)


@pytest.mark.slow
@pytest.mark.parametrize("io", ["auto", "threads"])
async def test_a_child_that_unwinds_through_the_inherited_loop_ends_and_touches_nothing(store, io):
    code = """
        async def tick():  # a child that closes the loop takes its parent's wake-ups from threads with it
            while True:
                await asyncio.sleep(0.001)

        async def main():
            ticking = asyncio.ensure_future(tick())
            async with kvtier.BlockCache("test", settings) as cache:
                for number in range(8):
                    putting = asyncio.ensure_future(put(cache, chain(number, 128)))
                    for _ in range(1 << number):
                        await asyncio.sleep(0)
                    if not (child := fork()):
                        sys.exit()
                    code = exit_code(child)
                    print((await putting).blocks, await cache.flush(), code, flush=True)
        asyncio.run(main())
    """
    assert run(code, store, io) == ["128 True 0"] * 8
    assert await found(store, [chain(number, 128) for number in range(8)]) == [128] * 8


@pytest.mark.parametrize("io", ["auto", "threads"])
def test_a_command_that_a_child_starts_on_its_parents_drive_is_never_issued(store, io):
    """A task that was cancelled in the child still runs up to its next wait, and may get as far as a write."""
    code = """
        from kvtier.io.drive import Command
        from kvtier.runtime.forks import open_private
        from kvtier.memory.buffers import address_of
        from kvtier.io.threads import ThreadDrive
        from kvtier.io.uring import UringDrive

        async def main():
            file, data = open_private(sys.argv[1], os.O_RDWR | os.O_CREAT), bytearray(4096)
            drive = (UringDrive if sys.argv[2] == "auto" else ThreadDrive)(file)
            write = lambda: drive.write([Command(0, [(address_of(data), len(data))], len(data))], data)
            loop = asyncio.get_running_loop()
            if not (child := fork()):
                try:
                    asyncio._set_running_loop(loop)  # as `asyncio.run` does to wind up
                    inherited = asyncio.all_tasks()  # none, from Python 3.14
                    print(write().done(), len(asyncio.all_tasks() - inherited), flush=True)
                finally:
                    os._exit(0)
            print(exit_code(child), os.path.getsize(sys.argv[1]))
            await write()
            print(os.path.getsize(sys.argv[1]))
            drive.close()
        asyncio.run(main())
    """
    assert run(code, store, io) == ["False 0", "0 0", "4096"]
