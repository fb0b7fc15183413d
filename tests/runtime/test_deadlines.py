import asyncio

import pytest

from kvtier.runtime.deadlines import Deadlines
from tests.support.fake_time import on_fake_time


async def limited(deadlines, timeout_s, work_s, stop_s=None):
    try:
        async with asyncio.Timeout(None) as deadline:
            deadlines.start(deadline, timeout_s)
            if stop_s is not None:
                deadline.reschedule(asyncio.get_running_loop().time() + stop_s)
            await asyncio.sleep(work_s)
    except TimeoutError:
        return "late"
    finally:
        deadlines.forget(deadline)
    return "done"


@pytest.mark.parametrize("timeout_s", [0, 0.05, 0.2, 0.21, 30])
@on_fake_time
async def test_a_deadline_is_kept_exactly_however_near_it_is(fake, timeout_s):
    deadlines = Deadlines()
    assert await limited(deadlines, 30, 0.07) == "done"
    assert await fake.timed(limited(deadlines, timeout_s, 60)) == ("late", pytest.approx(timeout_s, abs=1e-6))


@on_fake_time
async def test_a_deadline_that_was_brought_forward_stays_so(fake):
    assert await fake.timed(limited(Deadlines(), 30, 60, stop_s=1)) == ("late", pytest.approx(1))
