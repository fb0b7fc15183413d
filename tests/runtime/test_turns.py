import asyncio
from collections import Counter

import pytest

from kvtier.runtime.turns import Budgeted, TurnBudget
from tests.support.fake_time import on_fake_time


async def steps_by_turn(fake, wrap, step_s, others_s=0.0):
    """Run six tasks of three steps beside a task that takes `others_s` in each turn. Return the steps of each turn."""
    turn, steps = 0, Counter()

    async def work(number):
        for _ in range(3):
            fake.now_s += step_s
            steps[turn] += 1
            await asyncio.sleep(0)
        return number

    tasks = [asyncio.create_task(wrap(work(number))) for number in range(6)]
    while not all(task.done() for task in tasks):
        await asyncio.sleep(0)
        turn += 1
        fake.now_s += others_s
    assert [task.result() for task in tasks] == list(range(6))
    return list(steps.values())


@pytest.mark.parametrize(("step_s", "most"), [(0.001, 1), (0.0002, 2), (0.00001, 6)])
@on_fake_time
async def test_a_turn_has_only_the_steps_that_fit_in_its_budget(fake, step_s, most):
    budget = TurnBudget()
    assert max(await steps_by_turn(fake, lambda work: Budgeted(work, budget), step_s)) == most
    assert max(await steps_by_turn(fake, lambda work: work, step_s)) == 6, "the control"


@on_fake_time
async def test_where_turns_are_long_anyway_each_has_more_steps(fake):
    budget = TurnBudget()
    assert max(await steps_by_turn(fake, lambda work: Budgeted(work, budget), 0.001, others_s=0.005)) == 3


@on_fake_time
async def test_work_that_waits_for_a_turn_can_be_cancelled_and_cleans_up(fake):
    budget, ends = TurnBudget(), []

    async def work():
        try:
            while True:
                fake.now_s += 0.001
                await asyncio.sleep(0)
        finally:
            ends.append(None)

    async def awaiting():
        await Budgeted(work(), budget)

    tasks = [asyncio.create_task(Budgeted(work(), budget)), asyncio.create_task(awaiting())]
    for _ in range(5):
        await asyncio.sleep(0)
    assert all(task.cancel() for task in tasks)
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks) and len(ends) == 2
