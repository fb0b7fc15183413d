"""Writing a batch once when several processes put it at the same time, as the ranks of an MLA model do.

The first to *claim* the batch writes it, and marks it as done once its records are announced. The others wait for that,
and take its copy for their own pending blocks. So to the engine, each of them has written the batch: it keeps the
bytes pinned until the copy is on the drive, and its flush syncs that drive.

A claim is only advice. A writer that fails or is killed loses it at once. If it makes no progress for `_PATIENCE_S`,
one of the others claims the batch under a second name. If that one is stuck too, each writes its own copy.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from kvtier.errors import Faults, Reason
from kvtier.keys import Origin, fold_keys
from kvtier.memory.buffers import HostBuffers
from kvtier.runtime import clock
from kvtier.tiers.ssd.index.copies import Copy
from kvtier.tiers.ssd.open_store import OpenStore
from kvtier.tiers.ssd.sharing.marks import Mark, MarkKind, Marks
from kvtier.transfer.flow import Flow

_WRITING, _DONE = MarkKind.EXCLUSIVE, MarkKind.SHARED
_NAMES = 2
_PATIENCE_S = 1.0
_FIRST_POLL_S, _LONGEST_POLL_S = 0.001, 0.01

Write = Callable[[list[int], HostBuffers, Origin, Flow], Awaitable[Faults]]


class _Claim(NamedTuple):
    """This process's claim on some positions of a chain."""

    marks: Marks
    name: int
    mark: Mark

    def take(self) -> bool:
        if is_taken := self.marks.set(self.name, self.mark):
            self.marks.keep(self.name, 1)
        return is_taken

    @property
    def is_being_written(self) -> bool:
        return self.marks.in_the_way(self.name, self.mark._replace(kind=_DONE)) is not None

    def end(self, *, is_done: bool) -> None:
        if not (is_done and self.marks.set(self.name, self.mark._replace(kind=_DONE))):
            self.marks.clear(self.name, self.mark.start, self.mark.stop)
        self.marks.keep(self.name, -1)


class WriteOnce:
    """Decides for each batch whether this process writes it. The claims are on one drive, and the copies on any."""

    def __init__(
        self, write: Write, refresh: Callable[[], Awaitable[bool]], stores: Callable[[], Sequence[OpenStore]]
    ) -> None:
        self._write, self._refresh, self._stores = write, refresh, stores
        self._line = asyncio.Lock()  # batches wait in the order in which they are written, so only the first polls
        self._progress_s = 0.0  # when a wait last ended in time

    async def write(
        self, store: OpenStore, slots: list[int], source: HostBuffers, origin: Origin, flow: Flow
    ) -> Faults:
        """A put is named by its last key, so puts that only begin alike do not wait for each other."""
        (name,), first, count = fold_keys([origin.chain.keys[-1]]), origin.first, len(slots)
        wanted = _Claim(store.claims, name, Mark(_WRITING, first, first + count))
        claim = wanted if wanted.take() else None
        theirs, is_done = 0, False  # how many of the leading blocks another process has written
        try:
            while claim is None and theirs < count:
                rest_wanted = wanted._replace(mark=Mark(_WRITING, first + theirs, first + count))
                claim = await self._wait(rest_wanted, min(_PATIENCE_S, store.timeout_s / 4))
                await self._refresh()
                before, theirs = theirs, len(self._leading_copies(slots))
                if theirs <= before:
                    break
            if not theirs:
                faults = await self._write(slots, source, origin, flow)
            else:
                faults, rest = {}, replace(origin, first=first + theirs)
                if theirs < count:
                    failed = await self._write(slots[theirs:], source.cut(theirs, count), rest, flow)
                    faults = {theirs + position: reason for position, reason in failed.items()}
                faults |= self._take_copies(store, slots[:theirs])
            is_done = not faults
            return faults
        finally:
            if claim is not None:
                self._end(claim, store, is_done=is_done)

    async def _wait(self, wanted: _Claim, patience_s: float) -> _Claim | None:
        """Wait while another process writes these blocks. Return a claim, or None if they are done or stuck."""
        for claim in (wanted._replace(name=wanted.name + later) for later in range(_NAMES)):
            began_s, poll_s = clock.now_s(), _FIRST_POLL_S
            async with self._line if claim.is_being_written else nullcontext():
                while not (is_taken := claim.take()) and claim.is_being_written:
                    if clock.now_s() >= max(began_s, self._progress_s) + patience_s:
                        break
                    await asyncio.sleep(poll_s)
                    poll_s = min(2 * poll_s, _LONGEST_POLL_S)
                else:
                    if poll_s > _FIRST_POLL_S:
                        self._progress_s = clock.now_s()
                    return claim if is_taken else None
        return None

    def _leading_copies(self, slots: list[int]) -> list[tuple[OpenStore, Copy]]:
        found = {slot: (own, copy) for own in self._stores() for slot, copy in own.indexer.copies(slots).items()}
        return [found[slot] for slot in slots[: next((at for at, slot in enumerate(slots) if slot not in found), None)]]

    def _take_copies(self, store: OpenStore, slots: list[int]) -> Faults:
        """The engine commits the blocks before the loop's next turn. Until now, a copy may have been written over."""
        copies, tags = self._leading_copies(slots), store.extents.blocks.tags
        for own in self._stores():
            own.indexer.take({slot: copy for slot, (at, copy) in zip(slots, copies, strict=False) if at is own})
        return {at: Reason.FULL if tags.scope[slots[at]] else Reason.PURGED for at in range(len(copies), len(slots))}

    def _end(self, claim: _Claim, store: OpenStore, *, is_done: bool) -> None:
        async def announced() -> None:
            for own in self._stores():
                await own.committer.drain()

        if is_done and not store.is_closed:
            store.spawn(announced()).add_done_callback(lambda task: claim.end(is_done=not task.cancelled()))
        else:
            claim.end(is_done=False)
