"""NVMe's bytes where the emulated drive cannot vary them."""

import struct

from hypothesis import given
from hypothesis import strategies as st

from kvtier.io import nvme
from kvtier.io.drive import Command


def test_statuses_have_names_whatever_their_flag_bits():
    names = [nvme.status_name(status) for status in (0x4080, 0x6281, 0x280, 0x47FF)]
    assert names == ["lba_out_of_range", "unrecovered_read_error", "write_fault", "status_0x7ff"]
    assert [nvme.will_pass(status) for status in (0x370, 0x4370, 0x281, 0)] == [True, False, False, False]


def test_a_block_beyond_32_bits_keeps_its_address():
    encoded = nvme.command(nvme.WRITE, 1, 0, 1, *nvme.transfer_dwords(5 << 32 | 7, 1 << 16, 0x4003))
    assert (len(encoded), struct.unpack_from("<QII", encoded, 40)) == (72, (5 << 32 | 7, 0x20FFFF, 0x40030000))


def test_the_block_format_in_use_may_be_past_the_sixteenth():
    page = bytearray(4096)
    page[26] = 0b0011_0010  # format 18, with metadata in line
    struct.pack_into("<HB", page, 128 + 4 * 18, 64, 12)
    assert nvme.Format.parse(bytes(page))[:2] == (4096, 64)


def test_the_unit_size_and_time_limit_are_those_of_the_configuration_in_use():
    log = struct.pack("<H14x", 1) + struct.pack("<H14xQ72x", 96, 1 << 20) + struct.pack("<H14xQI36x", 64, 16 << 30, 90)
    assert [nvme.parse_configuration(log, number) for number in range(3)] == [(1 << 20, 0), (16 << 30, 90), (0, 0)]


@given(st.binary(max_size=300), st.integers(0, 255))
def test_a_garbled_list_gives_no_more_than_it_holds(data, number):
    assert len(nvme.parse_handle_status(data)) <= len(data) // 32
    assert nvme.parse_configuration(data, number) == (0, 0) or len(data) >= 40


@given(st.lists(st.integers(1, 9), min_size=1), st.integers(1, 20))
def test_the_parts_of_a_command_cover_its_memory_once_and_in_order(lengths, most):
    command = Command(0, [(100 * position, length) for position, length in enumerate(lengths)], sum(lengths))
    covered = []
    while not command.complete:
        part = [address + at for address, length in command.remainder(most) for at in range(length)]
        assert len(part) == min(most, command.size_bytes - command.done_bytes)
        covered += part
        command.done_bytes += len(part)
    assert covered == [address + at for address, length in command.runs for at in range(length)]


def test_placement_is_ignored_only_where_its_directive_is_supported_and_off():
    pages = [bytes([supported]) + bytes(31) + bytes([enabled]) for supported, enabled in ((5, 1), (5, 5), (1, 1))]
    assert [nvme.ignores_placement(page) for page in pages] == [True, False, False]
