"""The reasons for which a flushed block may go, which no caller is told of. They are read off the engine."""

from collections import defaultdict

from kvtier.index.block_index import STORED
from kvtier.policy.aging import LogBlockIndex
from kvtier.policy.purge.rules import Rules
from kvtier.tiers.ssd.format.superblock import RECLAIM_STREAM
from kvtier.tiers.ssd.index.extents import ExtentMap
from kvtier.tiers.ssd.log.pool import SegmentPool
from kvtier.tiers.ssd.log.writer import LogWriter
from kvtier.tiers.ssd.sharing.ledger import BudgetLedger
from tests.trust.simulation.machine import PROCESS


class Excuses:
    def __init__(self, monkeypatch, model, names):
        self.written_to = defaultdict(set)
        """By drive, the names of the blocks that were ever written there."""
        self._model, self._written = model, []
        mark_evicted, drop, lock_victim, append, dropping = (
            ExtentMap.mark_evicted,
            ExtentMap.drop,
            SegmentPool.lock_victim,
            LogWriter.append,
            [],
        )
        admit, secure, caught_up = LogBlockIndex._admit, BudgetLedger.secure, Rules.caught_up

        def evicted(blocks, slots):
            model.excuse(names.get(blocks.table.key(slot)) for slot in slots if blocks.state[slot] == STORED)

        def watched_evicted(index, slots, sizes):
            """A stored block that stops being live, and was not dropped, has been evicted."""
            evicted(index.blocks, () if dropping else slots)
            mark_evicted(index, slots, sizes)

        def watched_drop(index, slots, cause, **options):
            dropping.append(cause)
            drop(index, slots, cause, **options)
            dropping.pop()

        def watched_victim(pool):
            if victim := lock_victim(pool):
                evicted(pool._extents.blocks, pool._extents.residents(victim, victim.members))
            return victim

        def watched_admit(blocks, slots, *others):
            """So has another process's, for which this one finds no room."""
            evicted(blocks, slots[(count := admit(blocks, slots, *others)) :])
            return count

        async def watched_secure(ledger, *sizes, **options):
            """A ledger that was torn counts as spent, and then flash admits nothing."""
            if not (granted := await secure(ledger, *sizes, **options)) and not ledger.failing:
                model.excuse_all()
            return granted

        async def watched_append(log, stream, batch, *others):
            if stream == RECLAIM_STREAM:
                return await append(log, stream, batch, *others)
            drive, written = _drive_of(log), [names[key] for key in batch.keys]
            self.written_to[drive].update(written)
            faults = await append(log, stream, batch, *others)
            self._written.append((drive, drive.landed, written, PROCESS.get()))
            return faults

        def watched_caught_up(rules, others, max_rules):
            """A drive is emptied if it has missed more purges than the rules hold. No purge that ends misses one."""
            if rules.must_be_emptied(others, max_rules) and model.has_unfinished_purge:
                model.checked["emptied_drives"] += 1
                model.excuse_all()
            return caught_up(rules, others, max_rules)

        monkeypatch.setattr(ExtentMap, "mark_evicted", watched_evicted)
        monkeypatch.setattr(ExtentMap, "drop", watched_drop)
        monkeypatch.setattr(SegmentPool, "lock_victim", watched_victim)
        monkeypatch.setattr(LogBlockIndex, "_admit", watched_admit)
        monkeypatch.setattr(BudgetLedger, "secure", watched_secure)
        monkeypatch.setattr(LogWriter, "append", watched_append)
        monkeypatch.setattr(Rules, "caught_up", watched_caught_up)

    def before_power_cut(self):
        for drive, landed, names, writer in self._written:
            if landed > drive.flushed:
                self._model.excuse_torn(names, writer)
        self._written.clear()


def _drive_of(log):
    drive = log._payloads.drive
    while hasattr(drive, "_drive"):
        drive = drive._drive
    return drive
