"""Whatever a drive answers, a namespace gives usable facts or an OSError. The drive is a stand-in for `ioctl`."""

import ctypes
import errno
import struct
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier.io import namespace, nvme
from kvtier.io.namespace import Namespace
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.policy.reclaim import MIN_SEGMENTS
from kvtier.tiers.ssd.format.superblock import Superblock
from tests.support.blocks import MIB
from tests.trust.fuzzing import examples, outcome, unsigned

NO_FD = -1


def page(fields):
    data = bytearray(256)
    for at, (value, size_bytes) in fields.items():
        data[at : at + size_bytes] = value.to_bytes(size_bytes, "little")
    return bytes(data)


def handles(count, listed):
    return bytes(14) + count.to_bytes(2, "little") + b"".join(nvme._HANDLE_STATUS.pack(*status) for status in listed)


def configurations(count, size_bytes, listed):
    header = page({0: (count, 2), 4: (size_bytes, 4)})[:16]
    return header + b"".join(nvme._CONFIGURATION.pack(*configuration) for configuration in listed)


SOUND = {
    "namespace": page({130: (12, 1)}),
    "controller": page({96: (1 << 19, 4)}),
    "handles": handles(3, [(n, n, 0, 4096) for n in range(3)]),
    "directives": b"",
    "configurations": configurations(0, 44, [(28, 16 * MIB, 0)]),
    "statistics": b"",
    "feature": b"",
    "update": b"",
}
ABSURD = {
    "namespace": st.builds(
        lambda in_use, shift, group: page({26: (in_use, 1), 130: (shift, 1), 102: (group, 2)}),
        st.just(0) | unsigned(8),
        unsigned(8),
        unsigned(16),
    ),
    "handles": st.builds(handles, unsigned(16), st.lists(st.tuples(*map(unsigned, (16, 16, 32, 64))), max_size=4)),
    "configurations": st.builds(
        configurations, unsigned(16), unsigned(32), st.lists(st.tuples(*map(unsigned, (16, 64, 32))), max_size=3)
    ),
}
GARBLED = st.one_of(
    st.binary(max_size=200), st.just(b"\xff" * PAGE_BYTES), st.sampled_from([-errno.EACCES, nvme.FDP_DISABLED, 0x7FFF])
)
ANSWERS = st.builds(
    lambda absurd, garbled: SOUND | absurd | garbled,
    st.fixed_dictionaries({}, optional=ABSURD),
    st.dictionaries(st.sampled_from(list(SOUND)), GARBLED, max_size=2),
)


def pretend(monkeypatch, answers):
    """An answer is data, a status, or an errno below zero."""

    def ioctl(fd, queue, command=None):
        if command is None:
            return 1
        opcode, _, address, length, dword, *_ = nvme._COMMAND.unpack(command)
        assert length <= 3 * MIB
        answer = answers[
            {
                nvme.IDENTIFY: "controller" if dword else "namespace",
                nvme.GET_LOG_PAGE: "statistics" if dword & 0xFF == namespace._STATISTICS else "configurations",
                nvme.MANAGEMENT_RECEIVE: "handles",
                nvme.MANAGEMENT_SEND: "update",
                nvme.DIRECTIVE_RECEIVE: "directives",
                nvme.GET_FEATURES: "feature",
            }[opcode]
        ]
        if isinstance(answer, int):
            if answer < 0:
                raise OSError(-answer, "refused")
            return answer
        ctypes.memmove(address, answer, min(len(answer), length))
        command[-4:] = answer[:4].ljust(4, b"\0")
        return 0

    monkeypatch.setattr(namespace, "fcntl", SimpleNamespace(ioctl=ioctl))


def ask(question):
    return outcome(OSError, question, NO_FD, max_bytes=24 * MIB)  # a list may have 65,535 handles


def test_the_answers_that_are_garbled_start_out_sound(monkeypatch):
    pretend(monkeypatch, SOUND)
    found = Namespace.identify(NO_FD)
    assert (found.format.lba_bytes, found.hints, found.unit_bytes(NO_FD)) == (4096, ((1,), (2,), (3,)), 16 * MIB)


def check(monkeypatch, first, later):
    pretend(monkeypatch, first)
    if (found := ask(Namespace.identify)) is None:
        return
    assert found.format.lba_bytes in (512, 1024, 2048, 4096)
    assert bool(found.hints) != bool(found.why_no_fdp)
    if found.hints:
        pretend(monkeypatch, later)
        hints = sorted(hint for handle in found.hints for hint in handle)
        assert hints == list(range(1, len(found.placement_ids) + 1)) == list(ask(found.room_bytes) or hints)
        assert min(ask(found.wear) or [0]) >= 0 and (ask(found.unit_bytes) or 0) >= 0


@examples(25)
@given(ANSWERS, ANSWERS)
def test_any_answers_give_a_usable_namespace_or_an_os_error(monkeypatch, first, later):
    check(monkeypatch, first, later)


def test_control_a_parser_that_trusts_the_count_of_configurations_is_found(monkeypatch):
    absurd = SOUND | {"configurations": configurations(9, 16, []), "feature": b"\0\1"}
    check(monkeypatch, SOUND, absurd)
    monkeypatch.setattr(
        nvme,
        "parse_configuration",
        lambda log, number: nvme.Configuration(*nvme._CONFIGURATION.unpack_from(log, 16)[1:]),
    )
    with pytest.raises(struct.error):
        check(monkeypatch, SOUND, absurd)


@pytest.mark.parametrize("shift", [0, 8, 13, 255])
def test_a_block_size_that_commands_cannot_be_counted_in_is_refused(monkeypatch, shift):
    pretend(monkeypatch, SOUND | {"namespace": page({130: (shift, 1)})})
    with pytest.raises(OSError, match="block size"):
        Namespace.identify(NO_FD)


@examples(50)
@given(st.integers(20, 50).flatmap(lambda bits: st.integers(1 << bits, 2 << bits)), unsigned(64))
def test_any_unit_size_gives_too_few_segments_or_a_store_that_opens(capacity_bytes, unit_bytes):
    on_device = Superblock.plan_device(bytes(16), capacity_bytes, 0, unit_bytes // PAGE_BYTES * PAGE_BYTES)
    for layout in [Superblock.plan(bytes(16), capacity_bytes, 0), on_device]:
        assert layout.segments < MIN_SEGMENTS or Superblock.decode([layout.encode()], "store") == layout
