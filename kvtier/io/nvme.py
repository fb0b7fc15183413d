"""NVMe's bytes: the commands that kvtier sends, and what a drive answers. No I/O."""

import struct
from typing import NamedTuple, Self

FLUSH, WRITE, READ, DATASET_MANAGEMENT = 0x00, 0x01, 0x02, 0x09
MANAGEMENT_RECEIVE, MANAGEMENT_SEND = 0x12, 0x1D
GET_LOG_PAGE, IDENTIFY, GET_FEATURES, DIRECTIVE_RECEIVE = 0x02, 0x06, 0x0A, 0x1A  # admin commands

MAX_COMMAND_BLOCKS = 1 << 16
FDP_DISABLED = 0x029

# opcode, namespace, address, length, dwords 10 to 13. An ioctl's result comes back in the last 4 bytes.
_COMMAND = struct.Struct("<B3xI16xQ4xI4I16x")
_RANGE, _MAX_RANGES = struct.Struct("<4xIQ"), 256
_HANDLE_STATUS = struct.Struct("<HHIQ16x")
_CONFIGURATION = struct.Struct("<H14xQI")  # its own size, then a reclaim unit's size and time limit
_LIST_HEADER_BYTES = 16
_PLACED = 2 << 20

_CODE, _RETRY_DELAY, _DO_NOT_RETRY = 0x7FF, 0x1800, 0x4000
_CODE_TYPE, _PATH_RELATED = 0x700, 0x300
_STATUS_NAMES = {
    0x001: "invalid_opcode",
    0x002: "invalid_field",
    0x004: "data_transfer_error",
    0x005: "power_loss",
    0x006: "internal_error",
    0x007: "abort_requested",
    0x008: "queue_deleted",
    0x00B: "invalid_namespace",
    0x015: "operation_denied",
    0x01D: "sanitize_in_progress",
    0x020: "write_protected",
    0x021: "command_interrupted",
    0x022: "transient_transport_error",
    FDP_DISABLED: "fdp_disabled",
    0x02A: "invalid_placement_handle_list",
    0x080: "lba_out_of_range",
    0x081: "capacity_exceeded",
    0x082: "namespace_not_ready",
    0x083: "reservation_conflict",
    0x084: "format_in_progress",
    0x109: "invalid_log_page",
    0x182: "read_only_range",
    0x280: "write_fault",
    0x281: "unrecovered_read_error",
    0x282: "guard_check_error",
    0x283: "application_tag_error",
    0x284: "reference_tag_error",
    0x286: "access_denied",
    0x287: "unwritten_block",
    0x300: "internal_path_error",
    0x301: "path_lost",
    0x302: "path_inaccessible",
    0x303: "path_in_transition",
    0x360: "controller_path_error",
    0x370: "host_path_error",
    0x371: "aborted_by_host",
}
_PASSING = {0x007, 0x008, 0x021, 0x022, 0x082}


class NvmeError(OSError):
    """A drive refused a command."""

    def __init__(self, status: int) -> None:
        super().__init__(f"NVMe status {status_name(status)}")
        self.code = status & _CODE


def status_name(status: int) -> str:
    return _STATUS_NAMES.get(status & _CODE) or f"status_{status & _CODE:#05x}"


def will_pass(status: int) -> bool:
    """Whether the command never reached the media, and may well work a little later."""
    return may_retry(status) and (status & _CODE in _PASSING or status & _CODE_TYPE == _PATH_RELATED)


def may_retry(status: int) -> bool:
    return bool(status) and not status & _DO_NOT_RETRY


def asks_for_delay(status: int) -> bool:
    return bool(status & _RETRY_DELAY)


def command(opcode: int, nsid: int, address: int = 0, length: int = 0, *dwords: int) -> bytes:
    """Return the kernel's form of a command, which is the same for an ioctl and for io_uring."""
    return _COMMAND.pack(opcode, nsid, address, length, *dwords, *[0] * (4 - len(dwords)))


def transfer_dwords(lba: int, blocks: int, placement_id: int | None) -> tuple[int, ...]:
    placed = (0, 0) if placement_id is None else (_PLACED, placement_id << 16)
    return lba & 0xFFFFFFFF, lba >> 32, blocks - 1 | placed[0], placed[1]


def deallocation(lba: int, blocks: int) -> tuple[bytes, tuple[int, ...]]:
    """Return the data and the dwords of a dataset management command.

    The data has room for every range that a command could have, since some drives fetch them all whatever the count.
    """
    return _RANGE.pack(blocks, lba).ljust(_RANGE.size * _MAX_RANGES, b"\0"), (0, 1 << 2)


class Format(NamedTuple):
    """What identify says of a namespace."""

    lba_bytes: int
    metadata_bytes: int
    endurance_group: int

    @classmethod
    def parse(cls, page: bytes) -> Self:
        in_use = page[26] & 0x0F | page[26] >> 1 & 0x30
        metadata_bytes, shift = struct.unpack_from("<HB", page, 128 + 4 * in_use)
        return cls(1 << shift, metadata_bytes, int.from_bytes(page[102:104], "little"))


def supports_fdp(controller: bytes) -> bool:
    return bool(int.from_bytes(controller[96:100], "little") >> 19 & 1)


def ignores_placement(directives: bytes) -> bool:
    """Whether the directive that carries a placement id is one that the drive supports, and has not enabled."""
    return bool(directives[0] & ~directives[32] & 1 << 2)


class HandleStatus(NamedTuple):
    """One handle in one reclaim group."""

    placement_id: int
    handle_id: int
    time_left_s: int
    """The time until the drive may leave the handle's reclaim unit unfilled, or 0 if there is no such limit."""
    room_blocks: int
    """The room left in the handle's present reclaim unit."""


def handle_status_bytes(header: bytes) -> int:
    """Return the size of the whole list, of which this is the start."""
    return _LIST_HEADER_BYTES + _HANDLE_STATUS.size * int.from_bytes(header[14:16], "little")


def parse_handle_status(data: bytes) -> list[HandleStatus]:
    listed = data[_LIST_HEADER_BYTES : handle_status_bytes(data)]
    whole = listed[: len(listed) - len(listed) % _HANDLE_STATUS.size]
    return list(map(HandleStatus._make, _HANDLE_STATUS.iter_unpack(whole)))


class Configuration(NamedTuple):
    """What an FDP configuration says of its reclaim units. 0 is for what it does not report."""

    unit_bytes: int = 0
    unit_time_limit_s: int = 0


def parse_configuration(log: bytes, number: int) -> Configuration:
    """Return one of the configurations that this log lists."""
    at = _LIST_HEADER_BYTES
    for position in range(int.from_bytes(log[:2], "little") + 1):
        if at + _CONFIGURATION.size > len(log):
            break
        size_bytes, *fields = _CONFIGURATION.unpack_from(log, at)
        if position == number:
            return Configuration(*fields)
        at += size_bytes
    return Configuration()


class WearCounters(NamedTuple):
    """The drive's own counters, for its whole endurance group."""

    host_written_bytes: int
    media_written_bytes: int
    media_erased_bytes: int

    @classmethod
    def parse(cls, log: bytes) -> Self:
        return cls(*(int.from_bytes(log[at : at + 16], "little") for at in (0, 16, 32)))
