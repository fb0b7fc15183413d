"""Reading and writing one batch on several drives at once.

Like a single drive's, these calls do not return while any drive uses their buffers, and a cancel takes effect after
they have returned what was done.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

from kvtier.errors import Faults, Reason
from kvtier.keys import Origin
from kvtier.memory.buffers import HostBuffers, zero
from kvtier.policy.striping import Striper
from kvtier.runtime import clock
from kvtier.runtime.waiting import wait_uninterrupted
from kvtier.tiers.ssd.member import Member
from kvtier.transfer.flow import Flow

_Share = tuple[Member, Sequence[int], Callable[[], Awaitable[Faults]]]
"""A drive, its positions in a batch, and the call that moves those blocks."""


async def read(members: Sequence[Member], slots: list[int], dest: HostBuffers, flow: Flow) -> Faults:
    shares: list[_Share] = []
    for member in members:
        if member.store and (own := list(compress(range(len(slots)), member.store.extents.placed(slots)))):
            room = dest if len(own) == len(slots) else dest.pick(own)  # only the whole has an offer of delivery
            shares.append((member, own, partial(member.store.reader.read, [slots[p] for p in own], room, flow)))
    faults = await _side_by_side(shares, dict.fromkeys(range(len(slots)), Reason.MISS))
    for position in faults:
        zero(dest.runs[position])
    return faults


async def write(
    members: Sequence[Member],
    striper: Striper[Member],
    slots: list[int],
    source: HostBuffers,
    origin: Origin,
    flow: Flow,
) -> Faults:
    """A drive that has joined since the put began gets nothing: its rules would not tell if the blocks are purged."""
    epochs = {own: epoch for own in members if own.is_ready and (epoch := own.epoch_at(origin.epoch)) is not None}
    shares: list[_Share] = []
    for member, at in striper.stripes(source.sizes, {own: own.load() for own in epochs}) if epochs else ():
        own = replace(origin, first=origin.first + at.start, epoch=epochs[member])
        move = partial(_write_stripe, member, slots[at], source.cut(at.start, at.stop), own, flow)
        shares.append((member, range(at.start, at.stop), move))
    try:
        return await _side_by_side(shares, dict.fromkeys(range(len(slots)), Reason.IO_ERROR))
    except Exception:
        for member in members:
            if member.store is not None:
                member.store.extents.unplace(slots)
        raise


async def _write_stripe(member: Member, slots: list[int], source: HostBuffers, origin: Origin, flow: Flow) -> Faults:
    if (store := member.store) is None:
        return dict.fromkeys(range(len(slots)), Reason.IO_ERROR)
    if not member.writing_bytes:
        member.wrote_s = clock.now_s()
    member.writing_bytes += (size_bytes := sum(source.sizes))
    try:
        faults = await store.puts.write(slots, source, origin, flow)
        if not store.rule_store.is_behind:
            return faults
        store.extents.unplace(slots)  # no flush would make them durable
        return dict.fromkeys(range(len(slots)), Reason.IO_ERROR)
    finally:
        member.writing_bytes, member.wrote_s = member.writing_bytes - size_bytes, clock.now_s()


async def _side_by_side(shares: Sequence[_Share], faults: Faults) -> Faults:
    """`faults` has every position at first. It keeps those of a share that is cancelled before it has ended."""

    async def move(positions: Sequence[int], call: Callable[[], Awaitable[Faults]]) -> None:
        failed = await call()
        for at, position in enumerate(positions):
            if at in failed:
                faults[position] = failed[at]
            else:
                del faults[position]

    tasks = [member.start(move(positions, call)) for member, positions, call in shares]
    ended = asyncio.gather(*tasks, return_exceptions=True)
    try:
        await asyncio.shield(ended)
    except asyncio.CancelledError:
        for task in tasks:
            task.cancel()
        await wait_uninterrupted(ended, cancelled=True)
    for error in ended.result():
        if isinstance(error, Exception):
            raise error
    return faults
