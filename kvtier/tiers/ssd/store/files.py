"""Opening a store, in a directory or on a device. Everything here blocks."""

import io
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kvtier.io.block import is_device
from kvtier.settings import DriveSettings
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd.format.superblock import FORMAT, Superblock
from kvtier.tiers.ssd.sharing import locks
from kvtier.tiers.ssd.sharing.board import ChangeBoard
from kvtier.tiers.ssd.sharing.locks import Locks
from kvtier.tiers.ssd.store import access, directory, header, secret
from kvtier.tiers.ssd.store.device import Device


@dataclass(frozen=True, slots=True)
class StoreFiles:
    """The open files of a store, with its superblock and its key."""

    layout: Superblock
    store: io.FileIO
    why_buffered: str | None
    board: ChangeBoard
    key: Secret | None
    device: Device | None = None
    paths: tuple[Path, Path] | None = None
    """The absolute paths of the store and the board. None on a device, which has no files that could be removed."""

    @classmethod
    def open(cls, settings: DriveSettings) -> Self:
        key = Secret.find(settings)
        with header.explaining_errors(settings.path), ExitStack() as undo:
            if is_device(settings.path):
                undo.callback((device := Device(settings.path)).close)
                layout = device.enter(settings)
                secret.check(layout, key, settings.path)
                header.repair(device.node, layout)
                layout = _migrated(device.file, device.node, layout)
                board = ChangeBoard.on_device(device.node, layout.segments, layout.uses_bytes(on_device=True))
                files = cls(layout, device.file, None, board, key, device)
            else:
                with directory.prepared(settings, key) as layout:
                    store, why_buffered = access.open_file(store_path := settings.path / directory.STORE_NAME)
                    locks.join(undo.enter_context(store), settings.path)
                    layout = _migrated(store, store_path, layout)
                    board_path = directory.board_path(settings.path, layout)
                    board = ChangeBoard.in_file(board_path, store, layout.segments, layout.uses_bytes(on_device=False))
                paths = store_path.absolute(), board_path.absolute()
                files = cls(layout, store, why_buffered, board, key, paths=paths)
            undo.pop_all()
            return files

    def locks(self) -> Locks:
        generic = self.device and self.device.generic
        return Locks(self.store, generic) if generic else Locks(self.store)

    def close(self, *, idle: bool, in_use: bool = False) -> None:
        """Close the files. If a stuck thread has the store `in_use`, its file stays open, and so keeps its locks."""
        if not in_use:
            (self.device or self.store).close()
        self.board.close(idle=idle)  # last, because the final close of a device waits for the drive


def _migrated(store: io.FileIO, path: Path, layout: Superblock) -> Superblock:
    """Bring a store to the current format, unless others have it open: they may run the release that made it."""
    if layout.version == FORMAT:
        return layout
    with locks.try_exclusive(store) as exclusive:
        return header.migrate(path, layout) if exclusive else layout
