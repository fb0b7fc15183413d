"""The batches that are in flight, across all calls."""

import asyncio
from collections.abc import Callable
from typing import Any

from kvtier.memory.copier import Copier
from kvtier.runtime.deadlines import Deadlines
from kvtier.runtime.turns import TurnBudget
from kvtier.runtime.waiting import Signal, Tasks, Turnstile
from kvtier.tiers.base import Tier


class Transfers:
    """What the batches of all calls run on, and which of them are writing."""

    def __init__(self, tasks: Tasks, copier: Copier) -> None:
        self.tasks, self.copier = tasks, copier
        self.deadlines = Deadlines()
        self.released = Signal()
        """Pulses when a batch or a request releases its pins."""
        self.turnstile = Turnstile()
        """Long calls pass it before they plan a batch, so that many of them stall the loop no longer than one."""
        self.budget = TurnBudget()
        """Batches of many blocks keep to it, so that those which are ready together do not all run in one turn."""
        self.writes: set[asyncio.Task[None]] = set()
        """The tasks that a flush waits for."""
        self.write_backs: dict[asyncio.Task[Any], Tier] = {}
        """The writes that no caller waits for and that have one tier behind I/O left to write to, with that tier."""
        self.on_stuck: dict[asyncio.Task[Any], Callable[[], None]] = {}
        """For the task of each batch, what lets other calls go on without it."""
        self.refused_blocks = 0
        """Blocks that a persistent tier admitted and then had no room for, while their put was still running."""
        self.lost_puts = 0
        """Puts that reported blocks as stored which a persistent tier then went without. A flush fails for these."""

    def note_write(self, task: asyncio.Task[None]) -> None:
        self.writes.add(task)
        task.add_done_callback(self.writes.discard)

    def give_up_on(self, task: asyncio.Task[Any]) -> None:
        """Let no call or flush wait for a batch that a hung device holds. It keeps its memory until it ends."""
        if on_stuck := self.on_stuck.pop(task, None):
            on_stuck()
            self.lost_puts += task in self.writes
            self.writes.discard(task)
            self.released.pulse()

    def cancel_stranded_write_backs(self) -> None:
        """Free the RAM that blocks keep pinned while they queue for a tier that has gone out of service."""
        for task, tier in self.write_backs.items():
            if not tier.in_service:
                task.cancel()
