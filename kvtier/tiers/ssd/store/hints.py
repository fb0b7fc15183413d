"""Which kind of placement hint reaches a store's drive, and write-life hints for a file."""

import asyncio
import fcntl
import io
import struct
from contextlib import suppress
from typing import Literal, NamedTuple

from kvtier.io.block import BlockDevice
from kvtier.io.drive import Command, Drive
from kvtier.machine import kernel_version
from kvtier.settings import DriveSettings
from kvtier.tiers.ssd.format.superblock import Superblock
from kvtier.tiers.ssd.store.device import Device

SHORT_LIFE, MEDIUM_LIFE, LONG_LIFE, EXTREME_LIFE = range(2, 6)

_SET_WRITE_LIFE = 1036


class HintSupport(NamedTuple):
    """The kind of placement hint that reaches a drive, or why none does."""

    kind: Literal["fdp", "write_streams", "write_life", "none"]
    why_none: str | None = None

    @property
    def names_handles(self) -> bool:
        return self.kind in ("fdp", "write_streams")


_NOT_ASKED = HintSupport("none", "ssd.placement is 'none'")


def on_file(settings: DriveSettings) -> HintSupport:
    if settings.placement == "none":
        return _NOT_ASKED
    under = BlockDevice.under(settings.path)
    if under and under.takes_write_life and kernel_version() >= (6, 9):
        return HintSupport("write_life")
    why = "the NVMe driver drops them" if under and under.is_nvme else "only some SCSI drives take them"
    return HintSupport("none", f"the store's file has write-life hints, but {why}")


def on_device(settings: DriveSettings, how: str, layout: Superblock, device: Device) -> HintSupport:
    if settings.placement == "none":
        return _NOT_ASKED
    if device.why_no_fdp:
        return HintSupport("none", device.why_no_fdp)
    assert device.namespace is not None
    if not layout.unit_bytes:
        return HintSupport("none", "the store was made without FDP, so its segments are not reclaim units")
    if how == "passthru":
        return HintSupport("fdp")
    if how != "uring":
        return HintSupport("none", "only io_uring can carry them")
    if device.block.write_streams < len(device.namespace.placement_ids):
        return HintSupport("none", "the kernel has no write streams for this drive, so they need passthru")
    return HintSupport("write_streams")


class LifeHinted:
    """A file's drive, on which a write's hint says how long its bytes are expected to live.

    The kernel keeps one such hint for a whole file. So a write that runs at the same time as one of another stream or
    process may go out with the other's hint.
    """

    def __init__(self, drive: Drive, file: io.FileIO) -> None:
        self.read, self.discard, self.sync, self.close = drive.read, drive.discard, drive.sync, drive.close
        self._drive, self._file = drive, file

    def write(self, commands: list[Command], keep: object) -> asyncio.Future[None]:
        if commands and commands[0].hint:
            # Only the file's owner may set a hint, and the file may have been closed.
            with suppress(OSError, ValueError):
                fcntl.fcntl(self._file, _SET_WRITE_LIFE, struct.pack("=Q", commands[0].hint))
            for command in commands:
                command.hint = 0
        return self._drive.write(commands, keep)
