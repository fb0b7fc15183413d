"""Carrying over a restart which blocks were used again, and what the eviction policy has learned.

The ancestors of a block that was used again were too. So only the last such block of each chain is noted: its *tip*.
"""

import asyncio
from collections.abc import Sequence
from itertools import compress

import numpy as np

from kvtier.columns import FIRST_SLOT, having, pick
from kvtier.policy.aging import LogBlockIndex
from kvtier.tiers.ssd.format.reuse_notes import MAX_TIPS, TIP, ReuseNotes
from kvtier.tiers.ssd.index.extents import ExtentMap

_SLICE = 2048  # blocks between two turns of the event loop
_SEARCH_SLICE = 8192
_BLOCKS_PER_TIP = 200  # a tip takes as long as so many blocks


async def take_notes(blocks: LogBlockIndex, drives: Sequence[ExtentMap]) -> list[ReuseNotes]:
    """Return each drive's notes. The index may change meanwhile, which at worst makes a few of them wrong."""
    count = len(blocks.state)
    is_reused, has_reused_child = np.zeros((2, count + 1), bool)
    for start in range(FIRST_SLOT, count, _SLICE):
        live = having(blocks.live, range(start, min(start + _SLICE, count)))
        is_reused[reused := list(compress(live, blocks.policy.reused(live)))] = True
        has_reused_child[np.minimum(np.array(pick(blocks.tree.parent, reused), int), count)] = True
        await asyncio.sleep(0)
    tips = np.flatnonzero(is_reused & ~has_reused_child)
    if len(tips) > (most := MAX_TIPS * len(drives)):
        tips = tips[np.argpartition(blocks.idle_bytes(tips), most)[:most]]
    tips = tips[np.argsort(blocks.idle_bytes(tips), kind="stable")]
    lessons, notes = blocks.policy.lessons(), []
    for extents in drives:
        own = tips[extents.offsets(tips) > 0]
        rows = np.zeros(len(own), TIP)
        rows["offset"], rows["idle_bytes"] = extents.offsets(own), blocks.idle_bytes(own)
        rows["lease"] = extents.leases_at(rows["offset"])
        notes.append(ReuseNotes(rows, lessons))
    return notes


async def recall(blocks: LogBlockIndex, drives: Sequence[tuple[ExtentMap, ReuseNotes]]) -> None:
    """Count a use of each noted chain that still lies where it did, the oldest first. Then hand on the lessons."""
    tips = [tip for extents, notes in drives for tip in await _find_tips(blocks, extents, notes)]
    seen, chains, pacer = {0}, [], _Pacer()
    for idle_bytes, slot in sorted(tips):  # a shared prefix is as recent as the newest chain on it
        chain = []
        while slot not in seen and blocks.state[slot]:
            seen.add(slot)
            chain.append(slot)
            slot = blocks.tree.parent[slot]
        chains.append((idle_bytes, chain[::-1]))
        await pacer.count(len(chain) + 1)
    for idle_bytes, chain in reversed(chains):
        blocks.touch(live := having(blocks.live, chain))
        blocks.renew(live, idle_bytes)
        await pacer.count(len(chain) + _BLOCKS_PER_TIP)
    if lessons := next((notes.lessons for _, notes in drives if notes.lessons), None):
        blocks.policy.recall(lessons)


async def _find_tips(blocks: LogBlockIndex, extents: ExtentMap, notes: ReuseNotes) -> list[tuple[int, int]]:
    """Return the idle time and the slot of each tip that is still there."""
    tips = notes.tips[(extents.leases_at(notes.tips["offset"]) == notes.tips["lease"]) & (notes.tips["offset"] > 0)]
    tips = tips[np.argsort(tips["offset"])]
    noted, count = tips["offset"].astype(np.int64), len(blocks.state) if len(tips) else 0
    found: list[tuple[int, int]] = []
    for start in range(FIRST_SLOT, count, _SEARCH_SLICE):
        offsets = extents.offsets(slots := np.arange(start, min(start + _SEARCH_SLICE, count)))
        is_tip = noted[nearest := np.minimum(np.searchsorted(noted, offsets), len(noted) - 1)] == offsets
        found += zip(tips["idle_bytes"][nearest[is_tip]].tolist(), slots[is_tip].tolist(), strict=True)
        await asyncio.sleep(0)
    return found


class _Pacer:
    """Gives the event loop a turn after each slice of blocks."""

    def __init__(self) -> None:
        self._blocks = 0

    async def count(self, blocks: int) -> None:
        self._blocks += blocks
        if self._blocks > _SLICE:
            self._blocks = 0
            await asyncio.sleep(0)
