"""Discarding blocks: an eviction that the caller chooses. It does no I/O, and touches only this process's indexes.

A block goes together with all that hang under it, deepest first, so no tier is left with a block behind a missing one.
"""

import asyncio
from collections.abc import Sequence

from kvtier.index.history import MissCause
from kvtier.keys import Key
from kvtier.policy.purge.coverage import only_present
from kvtier.tiers.base import Tier
from kvtier.tiers.stack import TierStack

_SLICE = 512  # blocks between two turns of the event loop


async def discard(tiers: TierStack, keys: Sequence[Key]) -> None:
    left = _with_descendants(tiers.roles.local, keys)
    _remove(tiers.roles.local, left[-_SLICE:])
    for stop in range(len(left) - _SLICE, 0, -_SLICE):
        await asyncio.sleep(0)
        # A put may have added blocks under these during that turn.
        _remove(tiers.roles.local, _with_descendants(tiers.roles.local, left[max(stop - _SLICE, 0) : stop]))


def _with_descendants(tiers: Sequence[Tier], keys: Sequence[Key]) -> list[Key]:
    """Return these keys, followed by all that hang under them in any tier.

    A tier may have the tail of a chain whose middle is only in another. So what one tier adds is looked up in them all.
    """
    found, fresh = dict.fromkeys(keys), list(keys)
    while fresh:
        under: list[Key] = []
        for blocks in (tier.blocks for tier in tiers):
            slots = blocks.tree.descendants(filter(None, blocks.table.find_all(fresh)), bool)
            under += map(blocks.table.key, slots)
        fresh = [key for key in dict.fromkeys(under) if key not in found]
        found.update(dict.fromkeys(fresh))
    return list(found)


def _remove(tiers: Sequence[Tier], keys: Sequence[Key]) -> None:
    for tier in tiers:
        slots = only_present(tier.blocks, tier.blocks.table.find_all(keys))
        tier.blocks.counters.evictions["discarded"] += len(slots)
        tier.remove(slots, MissCause.DISCARDED)
