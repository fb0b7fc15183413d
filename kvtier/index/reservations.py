"""Requests' claims on a RAM tier's blocks, which put the victims in order of state before the policy has its say.

Blocks of finished conversations go first, then those that nobody claims. Only when none of those is left does
a claim give way: the newest waiting request's first, and running requests' last. A pin never does.

A claim is on keys, so it covers a block that arrives later, by whatever call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from kvtier.columns import having
from kvtier.index.block_index import Residency
from kvtier.keys import Key


class Grip(IntEnum):
    QUEUED = 0
    RUNNING = 1
    PINNED = 2


@dataclass(eq=False, slots=True)
class Claim:
    slots: list[int]
    grip: Grip


class Claims:
    def __init__(self, blocks: Residency) -> None:
        self._blocks = blocks
        self._by_grip: list[dict[Claim, None]] = [{} for _ in Grip]
        blocks.relent = self._relent

    def take(self, keys: Sequence[Key], grip: Grip) -> Claim:
        claim = Claim(self._blocks.table.intern(keys), grip)
        self._blocks.pin(claim.slots)
        self._blocks.finished.difference_update(claim.slots)
        self._by_grip[grip][claim] = None
        self._count(claim, 1)
        return claim

    def release(self, claim: Claim) -> None:
        """The blocks were in use until now, so they count as recent, though not as used again."""
        if claim in self._by_grip[claim.grip]:
            try:
                self._blocks.policy.renew(having(self._blocks.wanted, claim.slots))
            finally:
                self._end(claim)

    def _relent(self) -> bool:
        wanted = self._blocks.wanted
        for claims in self._by_grip[: Grip.PINNED]:
            for claim in reversed(claims):
                if wanted[claim.slots[0]] or having(wanted, claim.slots):
                    self._end(claim)
                    return True
        return False

    def _end(self, claim: Claim) -> None:
        del self._by_grip[claim.grip][claim]
        self._count(claim, -1)
        self._blocks.unpin(claim.slots)

    def _count(self, claim: Claim, change: int) -> None:
        blocks = self._blocks
        if blocks.quotas is not None:
            blocks.quotas.claim(claim.slots, change)
        for slot in claim.slots if claim.grip is Grip.PINNED else ():
            before = blocks.firm.pop(slot, 0)
            if before + change:
                blocks.firm[slot] = before + change
            if blocks.wanted[slot] and not (before and before + change):
                blocks.firm_bytes += change * blocks.cost(blocks.size[slot])
