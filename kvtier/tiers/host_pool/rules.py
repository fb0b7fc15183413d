"""A pool's record of purges: a ring of rules, and the ids of the other logs whose purges it has been told of.

Many processes hear of one purge, each at its own time. The first records it here, and it covers the blocks that the
pool had by then. The others know it by its target and its stamp, so they spare what has been put since.
"""

import os
import struct
from collections.abc import Collection, Iterable
from hashlib import sha256
from typing import NamedTuple

from kvtier.keys import KEY_BYTES
from kvtier.policy.purge.rules import EVERYTHING, Kind, Target
from kvtier.tiers.host_pool.tables import RULE_BYTES, RULES, SOURCES, PoolTables, Word, fence
from kvtier.tiers.purge_log import PurgeHistory

_RULE = struct.Struct("=I 16s 16s I Q Q")
assert _RULE.size == RULE_BYTES

Stamped = tuple[Target, int]


class PoolRule(NamedTuple):
    """One purge of one target."""

    target: Target
    stamp: int
    last_serial: int
    """It covers the blocks up to this serial number."""


class RuleTable:
    """Reads and extends the ring. Rules are numbered from 0."""

    def __init__(self, tables: PoolTables) -> None:
        self._words, self._rules, self._sources = tables.words, tables.rules, tables.sources
        self._read = 0
        self._known: dict[Stamped, None] = {}
        self.unapplied: dict[int, PoolRule] = {}
        """The rules that have been read, and that this process has yet to apply."""
        self.has_missed = False
        """Whether some were overwritten before they were read."""
        applied = self._words[Word.APPLIED_RULES]
        self.read()
        self.has_missed = False
        self.unapplied = {number: rule for number, rule in self.unapplied.items() if number >= applied}

    @property
    def has_news(self) -> bool:
        return self._words[Word.RULES] != self._read or bool(self.unapplied) or self.has_missed

    @property
    def outstanding(self) -> list[PoolRule]:
        """Those of the `unapplied` rules whose blocks may still be in the pool."""
        return [rule for number, rule in self.unapplied.items() if number >= self._words[Word.APPLIED_RULES]]

    def read(self) -> None:
        count = self._words[Word.RULES]
        fence()
        rows = {
            number: _RULE.unpack_from(self._rules, number % RULES * RULE_BYTES)
            for number in range(max(self._read, count - RULES), count)
        }
        fence()
        intact = self._words[Word.RULES] + 1 - RULES  # the first that no writer can have reached
        if self._read < intact:
            self.has_missed = True
            if self._words[Word.APPLIED_RULES] < intact:
                self.unapplied[intact - 1] = PoolRule(EVERYTHING, 0, self._words[Word.SERIAL])
        for number, (kind, digest, root, depth, stamp, last_serial) in rows.items():
            if number >= intact:
                self.unapplied[number] = PoolRule(target := Target(Kind(kind), digest, root, depth), stamp, last_serial)
                self._known[target, stamp] = None
        if len(self._known) > 2 * RULES:
            self._known = dict.fromkeys(list(self._known)[-RULES:])
        self._read = count

    def note_applied(self, numbers: Collection[int]) -> None:
        if numbers:
            self._words[Word.APPLIED_RULES] = max(self._words[Word.APPLIED_RULES], max(numbers) + 1)
        for number in numbers:
            del self.unapplied[number]

    def lacking(self, rules: Iterable[Stamped]) -> list[Stamped]:
        """A stamp of 0 names no purge, so such a rule is always new."""
        self.read()
        return [(target, stamp) for target, stamp in rules if not stamp or (target, stamp) not in self._known]

    def missed(self, log: str, history: PurgeHistory) -> list[Stamped]:
        """Return the purges in another log's history that the pool has not had, or else one of everything."""
        missed, known = self.lacking(history.stamps.items()), self._known_sources()
        if history.floor and history.floor not in {stamp for _, stamp in self._known}:
            missed.append((EVERYTHING, history.floor))
        # A store or a server that has been replaced took its purges with it.
        if any(own.startswith(_source(log, b"")[:4]) for own in known) and (
            known.isdisjoint(_source(log, source) for source in history.sources)
        ):
            missed.append((EVERYTHING, 0))
        return missed

    def new_sources(self, log: str, history: PurgeHistory) -> set[bytes]:
        return {_source(log, source) for source in history.sources} - self._known_sources()

    def append(self, rules: Iterable[Stamped], sources: Iterable[bytes] = ()) -> None:
        """For the holder of the pool's lock."""
        words = self._words
        for target, stamp in self.lacking(rules):
            row = *target, stamp or int.from_bytes(os.urandom(8)), words[Word.SERIAL]
            _RULE.pack_into(self._rules, words[Word.RULES] % RULES * RULE_BYTES, *row)
            fence()
            words[Word.RULES] += 1
            self.read()
        for source in sources:
            at = words[Word.SOURCES] % SOURCES * KEY_BYTES
            self._sources[at : at + KEY_BYTES] = source
            words[Word.SOURCES] += 1

    def _known_sources(self) -> set[bytes]:
        count = min(self._words[Word.SOURCES], SOURCES)
        return {bytes(self._sources[at * KEY_BYTES : (at + 1) * KEY_BYTES]) for at in range(count)}


def _source(log: str, source: bytes) -> bytes:
    return sha256(log.encode()).digest()[:4] + sha256(source).digest()[: KEY_BYTES - 4]
