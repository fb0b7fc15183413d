"""One event loop that stands for a machine: its processes, their threads, its clocks and its randomness."""

import asyncio
import contextvars
import itertools
import os
import sys
import types
from collections import Counter
from pathlib import Path
from random import Random

from kvtier import machine
from kvtier.runtime import clock, shutdown, workers
from tests.support.fake_time import FakeTime

PROCESS = contextvars.ContextVar("process", default=None)

_MAX_STEPS_AT_ONCE = 20_000


class Process:
    """Whatever is spawned in it, and all that this starts, stops where it stands when it is killed."""

    def __init__(self, name):
        self.name, self.dead, self.cache, self.drives = name, False, None, []
        self.context = contextvars.Context()
        self.context.run(PROCESS.set, self)

    def spawn(self, work):
        return asyncio.get_running_loop().create_task(work, context=self.context.copy())


class Machine(FakeTime):
    def __init__(self, monkeypatch, random):
        super().__init__(monkeypatch)
        self.boot = random.randbytes(16)
        self.cancelled_at = Counter()
        self._random, self._frozen, self.monkeypatch = random, [], monkeypatch
        self._steps, self._steps_at_s = 0, self.now_s
        run_handle = asyncio.Handle._run

        def run_unless_dead(handle):
            process = handle._context.get(PROCESS)
            if isinstance(handle, asyncio.TimerHandle):  # a busy loop runs one a rounding error early, time and again
                self.now_s = max(self.now_s, handle.when())
            self._count_step()
            return self._frozen.append(handle) if process and process.dead else run_handle(handle)

        monkeypatch.setattr(asyncio.Handle, "_run", run_unless_dead)
        monkeypatch.setattr(workers.Workers, "_enqueue", lambda pool, job: self._on_a_thread(pool, job))
        monkeypatch.setattr(os, "urandom", Random(self.boot).randbytes)
        monkeypatch.setattr(clock, "boot_id", lambda: self.boot)
        monkeypatch.setattr(machine, "memory_readings", dict)
        if random.random() < 0.5:  # small blocks then take the path of large ones
            monkeypatch.setattr(workers, "_CHEAPER_THAN_A_HOP_BYTES", 0)
            monkeypatch.setattr(workers, "_SHORT_CALL_BYTES", 0)

    def start(self, on_error):
        """Number the tasks, since a set of them is otherwise ordered by their addresses."""
        loop, numbers, self._on_error = asyncio.get_running_loop(), itertools.count(), on_error

        class Task(asyncio.Task):
            def __init__(self, work, **options):
                self._number = next(numbers)
                super().__init__(work, **options)

            def __hash__(self):
                return self._number

        self.monkeypatch.setattr(shutdown, "Task", Task)
        loop.set_task_factory(lambda loop, work, **options: Task(work, loop=loop, **options))
        loop.set_exception_handler(lambda _, about: on_error(f"{about['message']}: {about.get('exception')!r}"))

    def reboot(self):
        self.boot = self._random.randbytes(16)

    def thaw(self, processes):
        """Let the dead run again, so that they can be closed."""
        for process in processes:
            process.dead = False
        asyncio.get_running_loop()._ready.extend(self._frozen)
        self._frozen.clear()

    @types.coroutine
    def cancel_at(self, work, wait):
        """Await a coroutine, and cancel the task during its wait of this number."""
        task, loop, resume, value = asyncio.current_task(), asyncio.get_running_loop(), work.send, None
        for number in itertools.count():
            try:
                awaited = resume(value)
            except StopIteration as stop:
                return stop.value
            if number == wait:
                self.cancelled_at[_innermost_wait(work)] += 1
                loop.call_later(self._random.choice([0, 0, 1e-4, 1e-3]), task.cancel)
            try:
                resume, value = work.send, (yield awaited)
            except (asyncio.CancelledError, Exception) as error:
                resume, value = work.throw, error
        return None

    def _count_step(self):
        """A task that spins stops this clock, so no timeout would end the run."""
        self._steps, self._steps_at_s = self._steps * (self._steps_at_s == self.now_s) + 1, self.now_s
        if self._steps > _MAX_STEPS_AT_ONCE:
            hidden = [task for state in shutdown._loops.values() for task in state.hidden_tasks if not task.done()]
            waits = Counter(_innermost_wait(task.get_coro()) for task in [*asyncio.all_tasks(), *hidden])
            self._on_error(f"the loop spins, and its tasks wait at {dict(waits)}")
            self.now_s += 100

    def _on_a_thread(self, pool, job):
        loop = asyncio.get_running_loop()
        due_s = loop.time() + self._random.choice([1e-5, 1e-4, 2e-3])
        if pool.count == 1:
            due_s = pool.due_s = max(due_s, getattr(pool, "due_s", 0) + 1e-6)
        loop.call_at(due_s, job)


def _innermost_wait(work):
    frames = []
    while frame := getattr(work, "cr_frame", None):
        frames.append(frame)
        work = work.cr_await
    root = Path(sys.modules["kvtier"].__file__).parent
    ours = [frame for frame in frames if Path(frame.f_code.co_filename).is_relative_to(root)]
    return tuple(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in ours[-2:])
