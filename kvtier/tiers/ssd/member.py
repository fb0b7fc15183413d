"""One entry of `ssd.path`, as a cache that is open sees it.

A member is *absent* while its store cannot be opened. Once open, it is *behind* until it has all the purge rules that
the other drives have, and then *in step*. It falls behind again if it fails or hangs while another drive works. Only a
member that is in step has blocks in the index, and only one that is *ready* is written to.
"""

import asyncio
from collections import deque
from collections.abc import Coroutine
from typing import Any

from kvtier.errors import KVTierError, StoreUnavailable
from kvtier.policy.striping import DriveLoad
from kvtier.runtime import clock
from kvtier.runtime.libc import file_identity
from kvtier.runtime.shutdown import start_task
from kvtier.settings import DriveSettings, TransferSettings
from kvtier.tiers.ssd.log.payloads import drive_links
from kvtier.tiers.ssd.open_store import OpenStore
from kvtier.tiers.ssd.sharing.path_watch import CHECK_EVERY_S
from kvtier.tiers.ssd.store.directory import STORE_NAME

_STALLED_S = 1.0
_REMEMBERED_EPOCHS = 4096


class Member:
    """A drive's settings and queues, which last as long as the cache, and its store while that is open."""

    def __init__(self, settings: DriveSettings, transfer: TransferSettings) -> None:
        self.links = drive_links(transfer)
        self.path = settings.path.absolute()
        self.settings = settings.model_copy(update={"path": self.path})
        self.store: OpenStore | None = None
        self.leaving: list[OpenStore] = []
        """Its earlier stores that stay open until the drive has ended their commands."""
        self.store_id: bytes | None = None
        self.problem: KVTierError | None = None
        """Why it is absent."""
        self.may_create = True
        """False once it has had a store. If that goes, its drive may be gone too, so no new one is made."""
        self.may_join = False
        """Whether it is behind, and has just caught up."""
        self.busy: asyncio.Task[None] | None = None
        """Reads its blocks into the index, or takes them out."""
        self.epoch = self.missed = 0
        """Its latest rule that has been applied, and its rule store's `missed` at that time."""
        self.transfers: dict[asyncio.Task[None], asyncio.Task[Any] | None] = {}
        """Its parts of batches, each with the task of the whole batch."""
        self.writing_bytes, self.wrote_s = 0, 0.0
        self.earlier: dict[str, int] = {"outages": 0, "losses": 0}
        """Counts from the stores that it has had before."""
        self._epochs: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_EPOCHS)  # the tier's, and its own at that time
        self._tried: bytes | None = None
        self._found: bytes | None = None
        self._checked_s = 0.0

    @property
    def is_in_step(self) -> bool:
        return self.store is not None and not self.store.rule_store.is_behind

    @property
    def is_loaded(self) -> bool:
        return self.is_in_step and (self.busy is None or self.busy.done())

    @property
    def is_ready(self) -> bool:
        return self.store is not None and self.store.in_service and self.is_loaded

    @property
    def has_appeared(self) -> bool:
        """Whether its directory has another store than when opening that was last tried. Any thread may ask."""
        if clock.now_s() - self._checked_s >= CHECK_EVERY_S:
            self._checked_s, self._found = clock.now_s(), file_identity(bytes(self.path / STORE_NAME), self._tried)
        return self._found not in (None, self._tried)

    @property
    def may_be_in_use(self) -> bool:
        """Whether its directory has a store that others may be able to open, as with a new key."""
        return self._tried is not None and not isinstance(self.problem, StoreUnavailable | None)

    def note_attempt(self) -> None:
        self._tried = self._found = file_identity(bytes(self.path / STORE_NAME))

    def note_removed(self) -> None:
        self.store = self.store_id = self._tried = None
        self.may_join, self._checked_s = False, 0.0

    def note_applied(self, tier_epoch: int, *, has_joined: bool = False) -> None:
        """Learn that its rules, as last read, have been applied. The tier's puts begin at `tier_epoch` from now on."""
        assert self.store is not None
        if has_joined:
            self._epochs.clear()
        self._epochs.append((tier_epoch, self.epoch))
        self.store.rule_store.note_applied(self.epoch)

    def epoch_at(self, tier_epoch: int) -> int | None:
        """Return its latest rule when a put began, or None if it has joined since."""
        for since, epoch in reversed(self._epochs):
            if since <= tier_epoch:
                return epoch
        return 0 if len(self._epochs) == _REMEMBERED_EPOCHS else None

    def load(self) -> DriveLoad:
        assert self.store is not None
        is_stalled = self.writing_bytes > 0 and clock.now_s() - self.wrote_s > _STALLED_S
        return DriveLoad(
            self.store.extents.capacity_bytes, self.store.extents.live_bytes + self.writing_bytes, is_stalled
        )

    def start(self, transfer: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run its part of a batch. That is cancelled if it falls behind, which frees what waits in its queue."""
        self.transfers[task := start_task(transfer)] = asyncio.current_task()
        task.add_done_callback(self.transfers.pop)
        return task
