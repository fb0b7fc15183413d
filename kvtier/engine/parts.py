"""The tiers of an open cache, and the means of moving blocks between them."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kvtier.devices.copier import Copier
from kvtier.devices.staging import Staging
from kvtier.devices.waiting import Signal, Tasks, Turnstile
from kvtier.engine.purges import Purges
from kvtier.keys import Key
from kvtier.metrics import CallCounters
from kvtier.settings import Settings
from kvtier.tiers.base import Tier
from kvtier.tiers.ssd.ledger import Ledger

if TYPE_CHECKING:
    from kvtier.engine.read import Read


class Found(NamedTuple):
    """Some neighbouring keys, all in one state in one tier."""

    tier: Tier
    state: int
    slots: list[int]


class Parts:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tiers: list[Tier] = []
        """The fastest first."""
        self.copier = Copier(settings.transfer)
        self.gates = dict(self.copier.gates)
        """Every link, by name."""
        self.ledger: Ledger | None = None
        self.staging = Staging()
        self.tasks = Tasks()
        self.purges = Purges(self.tiers, self.tasks)
        self.released = Signal()
        """Pulses when a transfer lets go of what it held."""
        self.turnstile = Turnstile()
        """For bookkeeping on many blocks at once."""
        self.writing: set[asyncio.Task[None]] = set()
        self.reading: dict[int, Read] = {}
        """By the drive's slot."""
        self.puts, self.gets = CallCounters(), CallCounters()

    def tier(self, name: str) -> Tier | None:
        return next((tier for tier in self.tiers if tier.name == name), None)

    def may_insist(self, tier: Tier) -> bool:
        """Whether requests' claims on a tier should give way, or room will come as blocks on their way down arrive."""
        below = self.tiers[self.tiers.index(tier) + 1 :]
        return not below or below[0].blocks.pending_bytes < tier.blocks.capacity_bytes // 4

    def held_until(self, keys: Sequence[Key], position: int = 0) -> int:
        """Return the position of the first key, from `position` on, that no tier has. Any thread may ask."""
        tiers, passed, turn = self.tiers, 0, 0
        while passed < len(tiers) and position < len(keys):
            reached = tiers[turn % len(tiers)].blocks.held_until(keys, position)
            passed = 1 if reached > position else passed + 1
            position, turn = reached, turn + 1
        return position

    def survey(self, keys: Sequence[Key]) -> list[Found]:
        """Describe, tier by tier, as many leading keys as fare alike in all of them."""
        runs = []
        for tier in self.tiers:
            state, slots = tier.blocks.run(keys)
            keys = keys[: len(slots)]
            runs.append((tier, state, slots))
        return [Found(tier, state, slots[: len(keys)]) for tier, state, slots in runs]

    async def refresh(self) -> bool:
        """Learn what other processes have stored. Return whether there was news."""
        news = [await tier.refresh() for tier in self.tiers]
        return any(news)
