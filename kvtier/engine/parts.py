"""The tiers of an open cache, and the means of moving blocks between them."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kvtier.columns import having, pick
from kvtier.engine.calls.prefixes import PrefixNotes
from kvtier.engine.expiry import Expiry
from kvtier.engine.purges import Purges
from kvtier.engine.scrubber import Scrubber
from kvtier.index.block_index import ABSENT, STORED
from kvtier.keys import Key
from kvtier.memory.copier import Copier
from kvtier.memory.staging import Staging
from kvtier.metrics import CallCounters
from kvtier.runtime.clock import AgeClock
from kvtier.runtime.waiting import Signal, Tasks, Turnstile
from kvtier.settings import Settings
from kvtier.tiers.base import Tier, life_cs
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from kvtier.tiers.ssd.tier import SsdTier

if TYPE_CHECKING:
    from kvtier.engine.calls.read import Read
    from kvtier.tiers.shared.tier import SharedTier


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
        self.queues = dict(self.copier.queues)
        """Every link, by name."""
        self.ssd: SsdTier | None = None
        self.ledger: BudgetLedger | None = None
        self.shared: SharedTier | None = None
        self.stagings: dict[str, Staging] = {}
        """By the durable tier's name."""
        self.tasks = Tasks()
        self.ages = AgeClock()
        self.ttl_cs = life_cs(settings)
        scrubber = Scrubber(self.tiers, self.stagings, self.tasks)
        self.purges = Purges(self.tiers, self.tasks, scrubber, settings.transfer.timeout)
        self.expiry = Expiry(self.tiers, self.tasks, self.ages)
        self.chores: list[Callable[[], object]] = [self.purges.tick, self.expiry.tick, scrubber.tick]
        """Each starts whatever is due, and is called every second."""
        self.released = Signal()
        """Pulses when a transfer lets go of what it held."""
        self.turnstile = Turnstile()
        """For bookkeeping on many blocks at once."""
        self.writing: set[asyncio.Task[None]] = set()
        self.leaving: dict[asyncio.Task[Any], Tier] = {}
        """Those of them whose caller's part is done, and that have only this durable tier left to write to."""
        self.reading: dict[str, dict[int, Read]] = defaultdict(dict)
        """By the durable tier's name, and its slot."""
        self.refused_blocks = 0
        """Those of the durable tiers' losses that puts saw at once. They matter to a flush only as `lost_puts`."""
        self.lost_puts = 0
        """Grows when a block that a put reported as stored is left out of a durable tier, or its write-back raises."""
        self.prefixes = PrefixNotes()
        self.puts, self.gets = CallCounters(), CallCounters()

    def tier(self, name: str) -> Tier | None:
        return next((tier for tier in self.tiers if tier.name == name), None)

    @property
    def lowest_ram(self) -> Tier | None:
        return next((tier for tier in reversed(self.tiers) if not tier.durable), None)

    def may_preempt(self, tier: Tier) -> bool:
        """Whether requests' claims on a tier should give way, or room will come as blocks on their way down arrive."""
        below = self.tiers[self.tiers.index(tier) + 1 :]
        return not below or below[0].blocks.pending_bytes < tier.blocks.capacity_bytes // 4

    def held_until(self, keys: Sequence[Key], position: int = 0) -> int:
        """Return the position of the first key, from `position` on, that no tier has. Any thread may ask."""
        tiers, passed, turn, now_ns = self.tiers, 0, 0, self.expiry.due_ns()
        while passed < len(tiers) and position < len(keys):
            tier = tiers[turn % len(tiers)]
            reached = tier.blocks.held_until(keys, position, now_ns) if tier.in_service else position
            passed = 1 if reached > position else passed + 1
            position, turn = reached, turn + 1
        return position

    def holds_any(self, keys: Sequence[Key]) -> bool:
        """Whether some tier has, or is getting, one of these blocks. Any thread may ask."""
        for tier in self.tiers:
            with tier.blocks.table.lock:
                if having(tier.blocks.state, tier.blocks.table.find_all(keys)):
                    return True
        return False

    def not_local(self, keys: Sequence[Key]) -> Sequence[Key]:
        """Return the keys that no tier but the shared one has."""
        for tier in self.tiers:
            if tier is not self.shared and tier.in_service and (keys := keys[tier.blocks.held_until(keys, 0) :]):
                states = pick(tier.blocks.state, tier.blocks.table.find_all(keys))
                keys = [key for key, state in zip(keys, states, strict=True) if state != STORED]
        return keys

    def sizes(self, keys: Sequence[Key], position: int, tiers: Sequence[Tier]) -> list[int]:
        """Return those of the blocks from `position` on, up to the first that none of these tiers has."""
        sizes: list[int] = []
        for blocks in (tier.blocks for tier in tiers if tier.in_service):
            start = position + len(sizes)
            sizes += blocks.sizes(blocks.stored(keys[start : blocks.held_until(keys, start)]))
        return sizes

    def survey(self, keys: Sequence[Key]) -> list[Found]:
        """Describe, tier by tier, as many leading keys as fare alike in all of them."""
        runs = []
        for tier in self.tiers:
            state, slots = tier.blocks.run(keys) if tier.in_service else (ABSENT, [0] * len(keys))
            keys = keys[: len(slots)]
            runs.append((tier, state, slots))
        return [Found(tier, state, slots[: len(keys)]) for tier, state, slots in runs]

    def note_writing(self, task: asyncio.Task[None]) -> None:
        self.writing.add(task)
        task.add_done_callback(self.writing.discard)

    def stop_leaving(self) -> None:
        """Free the room that blocks keep while they queue for a tier that has gone out of service."""
        for task, tier in self.leaving.items():
            if not tier.in_service:
                task.cancel()

    async def refresh(self) -> bool:
        """Learn what other processes on this machine have stored. Return whether there was news."""
        news = [await tier.refresh() for tier in self.tiers]
        return any(news)
