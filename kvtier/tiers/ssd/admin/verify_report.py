"""What `kvtier store verify` can find, and what each kind of damage costs."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from kvtier.tiers.ssd.format.superblock import RESET_ADVICE

_CHAINS = "as do the blocks after them in their chains, until they are put again."


class Damage(StrEnum):
    """A kind of damage. The values appear in the command's JSON."""

    SUPERBLOCK = "superblock"
    LEDGER_COPY = "ledger_copy"
    LEDGER = "ledger"
    RULES_COPY = "rules_copy"
    RULES = "rules"
    CATALOG = "catalog"
    TRUNCATED = "truncated"
    RECORDS = "records"
    UNREADABLE_INDEX = "unreadable_index"
    PAYLOADS = "payloads"
    UNREADABLE_PAYLOADS = "unreadable_payloads"


_WORDS = {  # what was found, and what it costs
    Damage.SUPERBLOCK: ("One of the two superblocks is damaged.", "Nothing is lost. The next open mends it."),
    Damage.LEDGER_COPY: (
        "One of the write budget's two ledger pages is damaged.",
        "The budget may forget its latest grant. A writer with a budget mends it.",
    ),
    Damage.LEDGER: ("The write budget's ledger is damaged.", "The budget counts as spent, and refills at its rate."),
    Damage.RULES_COPY: (
        "One of the two copies of the purge rules is damaged.",
        "Nothing is lost, but without the other the store would not open. The next purge mends it.",
    ),
    Damage.RULES: (
        "Both copies of the purge rules are damaged.",
        f"The store does not open, since it might serve what was purged. Its segments were not checked. {RESET_ADVICE}",
    ),
    Damage.CATALOG: (
        "A copy of the catalog of names is damaged.",
        "No block is lost. If both are, a model shows by its id until it is served again. The next cache mends it.",
    ),
    Damage.TRUNCATED: (
        "The store's file is short by {count} bytes.",
        "The blocks that lay there are lost. The next open gives the file its size back.",
    ),
    Damage.RECORDS: ("Records that are damaged or cut off by damage: {count}.", f"Their blocks miss, {_CHAINS}"),
    Damage.UNREADABLE_INDEX: (
        "Index pages that the drive cannot read: {count}.",
        "Any blocks that they list miss. Check the drive's health.",
    ),
    Damage.PAYLOADS: ("Blocks that fail their checksum: {count}.", f"They miss, {_CHAINS}"),
    Damage.UNREADABLE_PAYLOADS: (
        "Blocks that cannot be read: {count}.",
        f"They miss, {_CHAINS} Check the drive's health.",
    ),
}
_OF_BLOCKS = Damage.RECORDS, Damage.PAYLOADS, Damage.UNREADABLE_PAYLOADS


@dataclass(slots=True)
class DamageReport:
    """What a check has found. Damage is counted by kind and segment, so memory stays bounded however much there is."""

    checked_blocks: int = 0
    checked_bytes: int = 0
    _counts: Counter[tuple[Damage, int | None]] = field(default_factory=Counter)

    def add(self, kind: Damage, segment: int | None = None, count: int = 1) -> None:
        if count:
            self._counts[kind, segment] += count

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": not self._counts,
            "checked_blocks": self.checked_blocks,
            "checked_bytes": self.checked_bytes,
            "lost_blocks": sum(count for (kind, _), count in self._counts.items() if kind in _OF_BLOCKS),
            "damage": [
                {"kind": kind, "segment": segment, "count": count}
                | {"found": _WORDS[kind][0].format(count=count), "cost": _WORDS[kind][1]}
                for (kind, segment), count in self._counts.items()
            ],
        }
