import asyncio
import gc
import os
import sys
import threading
import weakref

import numpy as np
import pytest
import uvloop

from kvtier.memory.buffers import copy_runs
from kvtier.runtime.native_pool import NativePool

SIZE = 4 << 20


def start_copy(threads, fill):
    source, dest = np.full(SIZE, fill, np.uint8), np.zeros(SIZE, np.uint8)
    runs = ([[(array.ctypes.data, SIZE)]] for array in (source, dest))
    return threads.run_uninterrupted(copy_runs, *runs, keep=(source, dest)), dest, weakref.ref(source)


def crew_threads():
    return [thread for thread in threading.enumerate() if thread.name == "kvtier-pool"]


@pytest.fixture
async def threads():
    descriptors = len(os.listdir("/proc/self/fd"))
    yield (threads := NativePool("pool", 2))
    threads.shutdown()
    assert not crew_threads()
    assert len(os.listdir("/proc/self/fd")) <= descriptors


async def test_memory_is_kept_until_its_job_is_done_and_no_longer(threads):
    copies = [start_copy(threads, fill) for fill in range(1, 9)]
    await asyncio.gather(*(wait for wait, _, _ in copies))
    assert [set(np.unique(dest)) for _, dest, _ in copies] == [{fill} for fill in range(1, 9)]
    threads.shutdown()
    assert not any(source() for _, _, source in copies)


async def test_a_cancel_waits_for_the_job(threads):
    wait, dest, _ = start_copy(threads, 7)
    task = asyncio.ensure_future(wait)
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert dest.all()


@pytest.mark.native
async def test_a_job_ends_while_another_thread_keeps_the_gil(threads):
    await start_copy(threads, 1)[0]
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        wait, dest, _ = start_copy(threads, 7)
        last = memoryview(dest)[-1:]
        assert any(last[0] for _ in range(10**8))
    finally:
        sys.setswitchinterval(interval_s)
    await wait


async def test_jobs_are_done_in_place_where_no_thread_can_start(threads, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    wait, dest, _ = start_copy(threads, 7)
    await wait
    assert dest.all()


async def test_jobs_under_way_at_a_shutdown_still_end():
    threads = NativePool("pool", 1)
    copies = [start_copy(threads, 7) for _ in range(4)]
    threads.shutdown(wait=False)
    await asyncio.gather(*(wait for wait, _, _ in copies))
    assert all(dest.all() for _, dest, _ in copies)
    with pytest.raises(RuntimeError, match="shut down"):
        start_copy(threads, 7)
    for thread in crew_threads():
        thread.join()


async def test_the_threads_of_a_forgotten_pool_end():
    await start_copy(NativePool("pool", 2), 7)[0]
    gc.collect()
    for thread in crew_threads():
        thread.join(10)
    assert not crew_threads()


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def test_a_loop_that_closes_on_a_job_leaves_no_thread_descriptor_or_buffer(new_loop):
    async def leave_a_job():
        threads = NativePool("pool", 2)
        wait, _, source = start_copy(threads, 7)
        wait.send(None).add_done_callback(lambda _: threads)  # as a task does, whose frames lead to the crew
        asyncio.get_running_loop().stop()
        sources.append(source)

    new_loop().close()
    descriptors, sources, loop = len(os.listdir("/proc/self/fd")), [], new_loop()
    loop.create_task(leave_a_job())
    loop.run_forever()
    loop.close()
    del loop
    for _ in range(20):
        gc.collect()
        if not (left := crew_threads()):
            break
        left[0].join(0.5)
    gc.collect()
    assert (left, sources[0]()) == ([], None)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
