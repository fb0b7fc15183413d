"""When a store's notes on reuse are read and written: at open, every few minutes while there are hits, and at close."""

import asyncio
from collections.abc import Sequence

from kvtier.policy.aging import LogBlockIndex
from kvtier.runtime import clock
from kvtier.runtime.waiting import log_task_failure
from kvtier.tiers.ssd.index import reuse
from kvtier.tiers.ssd.open_store import OpenStore

SAVE_EVERY_S = 300.0
_LAST_SAVE_S = 1.0


class NoteKeeper:
    """Keeps the notes of one index. Each call is given the drives that are loaded and in service."""

    def __init__(self, blocks: LogBlockIndex) -> None:
        self._blocks = blocks
        self._saved_touches, self._saved_s = 0, clock.now_s()
        self._saving: asyncio.Task[None] | None = None

    async def recall(self, stores: Sequence[OpenStore]) -> None:
        found = [(store.extents, await store.unless_hung(store.notes.read())) for store in stores]
        await reuse.recall(self._blocks, [(extents, notes) for extents, notes in found if notes])
        self._saved_touches = self._blocks.touches

    def tick(self, stores: Sequence[OpenStore]) -> None:
        if clock.now_s() - self._saved_s >= SAVE_EVERY_S:
            self._start_saving(stores)

    async def close(self, stores: Sequence[OpenStore]) -> None:
        for _ in range(1 + self._is_saving):  # a save that is under way may lack the latest hits
            self._start_saving(stores)
            if self._saving is not None and self._is_saving:
                await asyncio.wait([self._saving], timeout=_LAST_SAVE_S)

    @property
    def _is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def _start_saving(self, stores: Sequence[OpenStore]) -> None:
        if stores and self._blocks.touches != self._saved_touches and not self._is_saving:
            self._saved_s = clock.now_s()
            self._saving = stores[0].spawn(self._save(stores))
            self._saving.add_done_callback(log_task_failure)

    async def _save(self, stores: Sequence[OpenStore]) -> None:
        touches = self._blocks.touches
        each = await reuse.take_notes(self._blocks, [store.extents for store in stores])
        pairs = [(store, notes) for store, notes in zip(stores, each, strict=True) if not store.is_closed]
        if all(await asyncio.gather(*(store.unless_hung(store.notes.write(notes)) for store, notes in pairs))):
            self._saved_touches = touches
