"""Asking an NVMe namespace about itself, and steering its reclaim units. Everything here blocks.

These are rare commands, so they go by ioctl: a namespace takes no admin command through io_uring.
"""

import fcntl
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from kvtier.io import nvme
from kvtier.memory.buffers import PAGE_BYTES, address_of, aligned

_NAMESPACE_ID, _ADMIN, _IO = 0x4E40, 0xC0484E41, 0xC0484E43
_IDENTIFY_NAMESPACE, _IDENTIFY_CONTROLLER = 0, 1
_CONFIGURATIONS, _STATISTICS, _FDP_FEATURE = 0x20, 0x22, 0x1D
_HANDLE_STATUS = _HANDLE_UPDATE = 1
_MIN_LBA_BYTES = 512
_DIRECTIVES = PAGE_BYTES // 4 - 1, 1


@dataclass(frozen=True, slots=True)
class Namespace:
    """An NVMe namespace. Its methods take the descriptor of its block or character node, and raise OSError."""

    nsid: int
    format: nvme.Format
    placement_ids: tuple[int, ...] = ()
    """The drive's placement ids. A write's hint is a position in them, from 1, as the kernel's write streams are."""
    hints: tuple[tuple[int, ...], ...] = ()
    """For each handle, its hint in each reclaim group."""
    why_no_fdp: str | None = None

    @classmethod
    def identify(cls, fd: int) -> Self:
        nsid = fcntl.ioctl(fd, _NAMESPACE_ID)
        found = nvme.Format.parse(_receive(fd, _ADMIN, nvme.IDENTIFY, nsid, PAGE_BYTES, _IDENTIFY_NAMESPACE))
        if not _MIN_LBA_BYTES <= found.lba_bytes <= PAGE_BYTES:
            raise OSError(f"it reports a block size of {found.lba_bytes} bytes, and passthru needs 512 to {PAGE_BYTES}")
        if not nvme.supports_fdp(_receive(fd, _ADMIN, nvme.IDENTIFY, 0, PAGE_BYTES, _IDENTIFY_CONTROLLER)):
            return cls(nsid, found, why_no_fdp="the drive does not offer FDP")
        # Only this tells whether FDP is on: a drive may take placed writes without it.
        try:
            listed = _handle_status(fd, nsid)
        except OSError as error:
            off = isinstance(error, nvme.NvmeError) and error.code == nvme.FDP_DISABLED
            return cls(nsid, found, why_no_fdp="FDP is turned off" if off else f"FDP cannot be queried ({error})")
        hints: dict[int, list[int]] = {}
        for hint, status in enumerate(listed, 1):
            hints.setdefault(status.handle_id, []).append(hint)
        if len(hints) < 2:
            return cls(nsid, found, why_no_fdp="the namespace has only one placement handle")
        with suppress(OSError):  # only an administrator may ask
            if nvme.ignores_placement(_receive(fd, _ADMIN, nvme.DIRECTIVE_RECEIVE, nsid, PAGE_BYTES, *_DIRECTIVES)):
                return cls(nsid, found, why_no_fdp="its data placement directive is off (see `nvme dir-send`)")
        return cls(nsid, found, tuple(status.placement_id for status in listed), tuple(map(tuple, hints.values())))

    def room_bytes(self, fd: int) -> dict[int, int]:
        """Return, by hint, what the present reclaim unit still takes."""
        room = {status.placement_id: status.room_blocks for status in _handle_status(fd, self.nsid)}
        return {hint: room.get(pid, 0) * self.format.lba_bytes for hint, pid in enumerate(self.placement_ids, 1)}

    def start_unit(self, fd: int, hint: int) -> None:
        """Leave the rest of the present reclaim unit unwritten, and go on in an empty one."""
        data = aligned(PAGE_BYTES)
        data[:2] = self.placement_ids[hint - 1].to_bytes(2, "little")
        _send(fd, _IO, nvme.command(nvme.MANAGEMENT_SEND, self.nsid, address_of(data), 4, _HANDLE_UPDATE))

    def unit_bytes(self, fd: int) -> int:
        """Return a reclaim unit's size. Without CAP_SYS_ADMIN, that takes starting an empty one and measuring it."""
        if unit_bytes := self._configuration(fd).unit_bytes:
            return unit_bytes
        self.start_unit(fd, self.hints[-1][0])
        return max(self.room_bytes(fd).values())

    def unit_time_limit_s(self, fd: int) -> int:
        """Return how long a handle may take to fill a reclaim unit, or 0 if the drive reports no limit.

        Without CAP_SYS_ADMIN it is the most that any handle has left, which may be less.
        """
        limit_s = self._configuration(fd).unit_time_limit_s
        return limit_s or max((status.time_left_s for status in _handle_status(fd, self.nsid)), default=0)

    def may_read(self, fd: int) -> bool:
        """Whether reads pass. Without CAP_SYS_ADMIN the kernel passes only commands that the effects log lists."""
        try:
            _receive(fd, _IO, nvme.READ, self.nsid, self.format.lba_bytes, *nvme.transfer_dwords(0, 1, None))
        except OSError as error:
            return not isinstance(error, PermissionError)
        return True

    def wear(self, fd: int) -> nvme.WearCounters:
        """Return the drive's counters of bytes written. This needs CAP_SYS_ADMIN."""
        return nvme.WearCounters.parse(self._log(fd, _STATISTICS, 64))

    def _configuration(self, fd: int) -> nvme.Configuration:
        """Return the FDP configuration in use. Without CAP_SYS_ADMIN it is an empty one."""
        with suppress(OSError):
            group = self.format.endurance_group
            in_use = _send(fd, _ADMIN, nvme.command(nvme.GET_FEATURES, 0, 0, 0, _FDP_FEATURE, group)) >> 8 & 0xFF
            size_bytes = int.from_bytes(self._log(fd, _CONFIGURATIONS, 16)[4:8], "little")
            log = self._log(fd, _CONFIGURATIONS, min(max(size_bytes, 16), 16 * PAGE_BYTES))
            return nvme.parse_configuration(log, in_use)
        return nvme.Configuration()

    def _log(self, fd: int, log: int, size_bytes: int) -> bytes:
        dwords = -(-size_bytes // 4)
        group = self.format.endurance_group
        return _receive(fd, _ADMIN, nvme.GET_LOG_PAGE, 0, 4 * dwords, log | dwords - 1 << 16, group << 16)


def _handle_status(fd: int, nsid: int) -> list[nvme.HandleStatus]:
    def ask(size_bytes: int) -> bytes:
        return _receive(fd, _IO, nvme.MANAGEMENT_RECEIVE, nsid, size_bytes, _HANDLE_STATUS, size_bytes // 4 - 1)

    data = ask(PAGE_BYTES)
    if (size_bytes := nvme.handle_status_bytes(data)) > len(data):
        data = ask(size_bytes)
    return nvme.parse_handle_status(data)


def _receive(fd: int, queue: int, opcode: int, nsid: int, size_bytes: int, *dwords: int) -> bytes:
    data = aligned(size_bytes)
    _send(fd, queue, nvme.command(opcode, nsid, address_of(data), size_bytes, *dwords))
    return bytes(data)


def _send(fd: int, queue: int, command: bytes) -> int:
    """Return the command's result. The ioctl's own return value is the drive's status."""
    exchanged = bytearray(command)
    if status := fcntl.ioctl(fd, queue, exchanged):
        raise nvme.NvmeError(status)
    return int.from_bytes(exchanged[-4:], "little")
