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
    chains: list[tuple[int, int]] = []
    for extents, (tips, _) in drives:
        tips = tips[extents.leases_at(tips["offset"]) == tips["lease"]]
        chains += zip(tips["idle_bytes"].tolist(), extents.slots_at(tips["offset"]).tolist(), strict=True)
    seen, work = {0}, 0
    for idle_bytes, slot in sorted(chains, reverse=True):
        chain = []
        while slot not in seen and blocks.state[slot]:
            seen.add(slot)
            chain.append(slot)
            slot = blocks.tree.parent[slot]
        blocks.touch(chain := chain[::-1])
        blocks.renew(having(blocks.live, chain), idle_bytes)
        if (work := work + len(chain) + _BLOCKS_PER_TIP) > _SLICE:
            work = 0
            await asyncio.sleep(0)
    if lessons := next((notes.lessons for _, notes in drives if notes.lessons), None):
        blocks.policy.recall(lessons)
