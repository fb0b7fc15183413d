"""The part of a fleet's purge log that a process keeps in memory. No I/O."""

from array import array
from collections.abc import Sequence

from kvtier.policy.purge.rules import LogPosition, TargetIndex
from kvtier.tiers.shared.purge.entries import PurgeEntry, checksum_of

ENTRIES = 1 << 14
"""A process keeps between this many entries and twice as many. What older rules covered has long been deleted."""


class LogWindow:
    """The latest entries of one log. Entries are numbered from the log's header, which is 0."""

    def __init__(self, salt: bytes, first: int) -> None:
        self.salt, self.first = salt, first
        self.entries: list[bytes] = []
        self.rules = TargetIndex({})
        """Each target with the number of its latest rule."""
        self._checksums = array("I")

    @property
    def end(self) -> int:
        return self.first + len(self.entries)

    @property
    def position(self) -> LogPosition:
        return LogPosition(self.salt, self.end - 1, self._checksums[-1])

    def has(self, number: int, entry_checksum: int, salt_prefix: bytes) -> bool:
        """Whether the entry that a block's head names belongs to this log. Heads of format 1 have no part of a salt."""
        if number < self.first:
            return self.salt.startswith(salt_prefix)
        return number < self.end and self._checksums[number - self.first] == entry_checksum

    def add(self, entries: Sequence[bytes]) -> list[PurgeEntry]:
        """Append entries, and return the rules among them."""
        if len(self.entries) > 2 * ENTRIES:
            kept = self.entries[-ENTRIES:]
            self.first, self.entries, self.rules, self._checksums = self.end - ENTRIES, [], TargetIndex({}), array("I")
            self.add(kept)
        rules = []
        for raw in entries:
            if rule := PurgeEntry.decode(raw):
                self.rules.add(rule.target, self.end)
                rules.append(rule._replace(position=LogPosition(self.salt, self.end, checksum_of(raw))))
            self.entries.append(raw)
            self._checksums.append(checksum_of(raw))
        return rules
