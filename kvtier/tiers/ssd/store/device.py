"""A store on a raw device: making it, recognising it and opening its nodes. Everything here blocks."""

import io
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kvtier.errors import KVTierError, StoreUnavailable
from kvtier.io import block, occupancy
from kvtier.io.block import BlockDevice
from kvtier.io.drive import Command
from kvtier.io.namespace import Namespace
from kvtier.memory.buffers import PAGE_BYTES, round_up
from kvtier.policy.reclaim import MIN_SEGMENTS
from kvtier.runtime.forks import open_private
from kvtier.settings import DriveSettings
from kvtier.settings.units import GIB, MIB, exact_size, format_size
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd.format.superblock import DEVICE_BOARD_OFFSET, MAGIC, Superblock, board_size_bytes
from kvtier.tiers.ssd.sharing import locks
from kvtier.tiers.ssd.store import header, secret
from kvtier.tiers.ssd.store.device_lock import DeviceLock, open_exclusively

_UNTOUCHED = "It was left as it is."

log = logging.getLogger("kvtier")


class Device:
    """An open block device, with what its NVMe namespace reports about itself."""

    def __init__(self, path: Path, mode: int = os.O_RDWR) -> None:
        self.path, self.block = path, BlockDevice.named(path)
        self.node = self.block.node(path)
        if mode == os.O_RDWR and (unfit := self.block.why_unfit()):
            raise KVTierError(f"{path} {unfit}.")
        try:
            self.file = open_private(self.node, mode | os.O_DIRECT)
        except PermissionError as error:
            raise KVTierError(f"{error}. Give this user's group access to it, with a udev rule.") from None
        self.lock = DeviceLock(self.node, self.file, self._verify)
        self._layout: Superblock | None = None
        self.namespace: Namespace | None = None
        self.generic: io.FileIO | None = None
        """The NVMe character device, which is open only if `enter` has found that passthru is possible."""
        self.why_no_passthru = f"{path} is " + ("a partition" if self.block.is_partition else "not an NVMe namespace")
        if self.block.is_nvme and not self.block.is_partition:
            try:
                self.namespace = Namespace.identify(self.file.fileno())
            except OSError as error:
                self.why_no_passthru = f"{path} does not answer NVMe commands ({error})"
                if isinstance(error, PermissionError):
                    self.why_no_passthru = f"{path} takes NVMe commands from this user only on Linux 6.2 or later"

    @property
    def why_no_fdp(self) -> str | None:
        return self.namespace.why_no_fdp if self.namespace else self.why_no_passthru

    def recognise(self) -> Superblock:
        """Return the device's superblock. Raise unless the device holds a store and nothing else."""
        pages = header.read(self.node)
        if not any(page.startswith(MAGIC) for page in pages):
            found = occupancy.uses(self.block) + self._foreign_contents()
            advice = f"`kvtier store init {self.path} --erase` makes one."
            raise StoreUnavailable(
                f"{self.path} is not a kvtier store. {f'It {_listed(found)}.' if found else advice} {_UNTOUCHED}"
            )
        layout = Superblock.decode(pages, self.path)
        # A partition table or a RAID header may have been written without hitting the superblocks.
        if found := occupancy.uses(self.block) + self._foreign_contents():
            raise KVTierError(f"{self.path} was a kvtier store, but now it {_listed(found)}. {_UNTOUCHED}")
        if layout.header_bytes < DEVICE_BOARD_OFFSET + board_size_bytes(layout.segments):
            raise KVTierError(f"{self.path} holds a copy of a store's file, which only opens in a directory.")
        if layout.file_bytes > self.block.size_bytes:
            size = format_size(self.block.size_bytes)
            raise KVTierError(f"{self.path} has shrunk to {size}, which is less than its store. {_UNTOUCHED}")
        return layout

    def enter(self, settings: DriveSettings) -> Superblock:
        """Become one of the store's users. Nothing is written."""
        locks.join(self.file, self.path)
        layout = self._layout = self.recognise()
        self.lock.take()
        if settings.io == "passthru" or (settings.io == "auto" and self.prefers_passthru):
            self._open_generic()
        return layout

    @property
    def prefers_passthru(self) -> bool:
        """Whether `auto` means passthru: the drive has FDP, or `ssd.path` names its character device."""
        return not self.why_no_fdp or self.path.is_char_device()

    def close(self) -> None:
        self.lock.close()
        for file in (self.generic, self.file):
            if file is not None:
                file.close()

    def make_store(self, capacity_bytes: int | None, *, erase: bool, key: Secret | None = None) -> Superblock:
        """Erase the device and make a store. All checks come before the first write."""
        with self.exclusive() as fd:
            capacity_bytes = self.checked_capacity(capacity_bytes)
            if not erase:
                was_a_store = any(page.startswith(MAGIC) for page in header.read(self.node))
                loss = "the kvtier store" if was_a_store else "whatever is"
                raise KVTierError(f"This would erase {loss} on {self.path}, all of it. Add --erase to go ahead.")
            layout = secret.with_key(self.plan(capacity_bytes), key)
            self._erase(fd, layout)
            header.begin(fd, layout)
            return layout

    @contextmanager
    def exclusive(self) -> Iterator[int]:
        """Open the device exclusively, if nothing else uses it or lies on it. Yield a buffered descriptor."""
        with ExitStack() as stack:
            locks.lock_exclusive(self.file, self.path)
            found = occupancy.uses(self.block)
            # The device is held before its contents are checked, so that nothing can be put there in between.
            if not found and (held := open_exclusively(self.node)):
                stack.enter_context(held)
            elif not found:
                found = ["is held by another program"]
            if foreign := self._foreign_contents():
                found += foreign
            if found:
                advice = f" To give that up, stop using it and run `wipefs --all {self.node}`." if foreign else ""
                raise KVTierError(f"{self.path} {_listed(found)}. {_UNTOUCHED}{advice}")
            assert held is not None
            yield held.fileno()

    def _verify(self) -> None:
        if self._layout is None or replace(self.recognise(), version=self._layout.version) != self._layout:
            raise KVTierError(f"{self.path} holds another store now.")

    def _foreign_contents(self) -> list[str]:
        found = occupancy.signatures(self.node)
        if found is None and not (header.read(self.node)[0].startswith(MAGIC) or occupancy.is_blank(self.node)):
            found = ["unknown: install util-linux, whose wipefs would name it"]
        return [f"carries another signature ({', '.join(found)})"] if found else []

    def checked_capacity(self, capacity_bytes: int | None) -> int:
        size_bytes = self.block.size_bytes // PAGE_BYTES * PAGE_BYTES
        if max(capacity_bytes or 0, MIB) > size_bytes:
            asked = format_size(capacity_bytes or MIB)
            raise KVTierError(f"A store of {asked} does not fit on {self.path}, which has {exact_size(size_bytes)}.")
        return capacity_bytes or size_bytes

    def plan(self, capacity_bytes: int) -> Superblock:
        unit_bytes = 0
        if self.namespace is None and self.block.is_nvme and not self.block.is_partition:
            log.warning("The store will never use FDP, if the drive has it: %s.", self.why_no_passthru)
        if self.namespace is not None and self.namespace.hints:
            unit_bytes = self.namespace.unit_bytes(self.file.fileno()) // PAGE_BYTES * PAGE_BYTES
        layout = Superblock.plan_device(os.urandom(16), capacity_bytes, time.time_ns(), unit_bytes)
        if layout.segments < MIN_SEGMENTS:
            min_bytes = layout.index_offset(MIN_SEGMENTS)
            needed = exact_size(round_up(min_bytes, GIB if unit_bytes >= GIB else MIB))
            raise KVTierError(
                f"{self.path} has reclaim units of {format_size(unit_bytes)}, and a store needs {MIN_SEGMENTS} of "
                f"them with their index: a capacity of {needed} or more, not {format_size(capacity_bytes)}. "
                f"{_UNTOUCHED}"
            )
        return layout

    def _erase(self, fd: int, layout: Superblock) -> None:
        """Discard the device. The old superblocks are cleared first, so a kill leaves a whole store or none."""

        def clear_header() -> None:
            os.pwrite(fd, bytes(layout.header_bytes), 0)
            os.fsync(fd)

        clear_header()
        # Discard the whole device, if the drive can, so that the part beyond the store becomes spare flash.
        block.discard(fd, [Command(0, [], self.block.size_bytes)])
        clear_header()  # again, since not every drive reads zeros after a discard
        header.uncache(fd, layout.header_bytes)

    def _open_generic(self) -> None:
        if self.namespace is None:
            return
        if self.namespace.format.metadata_bytes:
            self.why_no_passthru = f"{self.path} is formatted with metadata, which only the block layer supplies"
        elif (node := self.block.generic_node(self.path)) is None:
            self.why_no_passthru = f"the character device of {self.path} (/dev/ng...) is not there"
        else:
            self.why_no_passthru = f"this user may not write to {node}"
            with suppress(PermissionError):
                self.generic = open_private(node, os.O_RDWR)
            if self.generic and not self.namespace.may_read(self.generic.fileno()):
                self.generic.close()
                self.generic = None
                self.why_no_passthru = f"the kernel passes a read to {node} only with CAP_SYS_ADMIN"


def _listed(facts: list[str]) -> str:
    return ", and ".join(facts)
