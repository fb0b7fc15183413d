"""The C version and the Python of each pass agree, and hand over only what they have verified."""

import itertools
import random
import threading
import time

import numpy as np
import pytest

from kvtier.memory.buffers import MEMORY, leading_runs
from kvtier.memory.relay import CHECKING, UNKNOWN, WHOLE, Gate
from kvtier.stored_sizes import stored_sizes
from kvtier.tiers.codec.passes import DELIVERED, FAILED, IN_ROOM, Onward, Secrets, decode_blocks, encode_blocks
from tests.support.bfloat16 import kv_like

KEY = bytes(range(32))
SIZES = [16384, 70001, 1, 200_000, 16384]
BLOCKS = [kv_like(b"%d" % at, size) for at, size in enumerate(SIZES[:-1])] + [random.Random(0).randbytes(SIZES[-1])]
SEEDS = [0, 1, 2**64 - 1, 3, 4]


def versions(function):
    return list(dict.fromkeys([function, getattr(function, "__wrapped__", function)]))


class Scattered:
    """Blocks in runs of any length, with gaps between them that nothing may touch."""

    def __init__(self, blocks, seed=0):
        choose, self.runs = random.Random(seed), []
        self._memory = np.full(sum(map(len, blocks)) + 40 * len(blocks), 0xEE, np.uint8)
        at = self._memory.ctypes.data
        for block in blocks:
            cuts = sorted({0, len(block), *(choose.randrange(len(block)) for _ in range(choose.randrange(4)))})
            self.runs.append([])
            for start, stop in itertools.pairwise(cuts):
                MEMORY[at : at + stop - start] = block[start:stop]
                self.runs[-1].append((at, stop - start))
                at += stop - start + 7
        self._gaps = [start + length for runs in self.runs for start, length in runs]

    def read(self, sizes=None):
        assert all(MEMORY[at : at + 7] == b"\xee" * 7 for at in self._gaps)
        parts = self.runs if sizes is None else map(leading_runs, self.runs, sizes)
        return [b"".join(MEMORY[at : at + length] for at, length in runs) for runs in parts]


def empty(seed=1):
    return Scattered([bytes(size) for size in SIZES], seed)


def secrets(encrypts):
    return Secrets(KEY, bytes(range(16 * len(SIZES))), bytearray(range(28 * len(SIZES)))) if encrypts else None


def encoded(packs, encrypts, encode=encode_blocks, in_place=False):
    source, sealed = Scattered(BLOCKS), secrets(encrypts)
    room = source if in_place else empty()
    *found, _ = encode(None if in_place else source.runs, room.runs, SIZES, SEEDS, 4096 if packs else None, sealed)
    checksums, savings = found[: len(SIZES)], found[len(SIZES) :]
    assert in_place or source.read() == BLOCKS
    return room.read(stored_sizes(SIZES, savings)), checksums, savings, sealed


def decoded(decode, stored, checksums, savings, sealed, before=None, keeps=False, is_outside=False):
    room = (
        empty()
        if is_outside
        else Scattered([own.ljust(size, b"\0") for own, size in zip(stored, SIZES, strict=True)], 2)
    )
    source, dest, own = Scattered(stored), empty(3), Gate([CHECKING])
    onward = None if before is None else Onward(dest.runs, keeps, before, own)
    *results, _ = decode(
        source.runs if is_outside else None, room.runs, SIZES, SEEDS, checksums, savings, sealed, onward
    )
    return results, room.read(), dest.read(), own[0]


both_ways = pytest.mark.parametrize(("packs", "encrypts"), list(itertools.product([False, True], repeat=2)))
each_version = pytest.mark.parametrize("decode", versions(decode_blocks))


@both_ways
def test_every_way_to_encode_gives_the_same_bytes(packs, encrypts):
    stored, _, savings, _ = first = encoded(packs, encrypts)
    for encode, in_place in itertools.product(versions(encode_blocks), [False, True]):
        assert encoded(packs, encrypts, encode, in_place) == first
    assert list(map(bool, savings)) == [False, packs, False, packs, False]
    assert [own[:4096] == block[:4096] for own, block in zip(stored, BLOCKS, strict=True)] == [not encrypts] * len(
        SIZES
    )


@both_ways
@each_version
@pytest.mark.parametrize("is_outside", [False, True])
def test_blocks_come_back_in_their_room_or_beyond_it_or_in_both(packs, encrypts, decode, is_outside):
    stored, nothing = encoded(packs, encrypts), empty().read()
    assert decoded(decode, *stored, is_outside=is_outside)[:3] == ([IN_ROOM] * 5, BLOCKS, nothing)
    assert decoded(decode, *stored, Gate([UNKNOWN]), False, is_outside) == ([IN_ROOM] * 5, BLOCKS, nothing, UNKNOWN)
    assert decoded(decode, *stored, Gate([WHOLE]), True, is_outside) == ([DELIVERED] * 5, BLOCKS, BLOCKS, WHOLE)
    results, _, delivered, gate = decoded(decode, *stored, Gate([WHOLE]), False, is_outside)
    assert (results, delivered, gate) == ([DELIVERED] * 5, BLOCKS, WHOLE)


@both_ways
@each_version
@pytest.mark.parametrize("damaged", [0, 1, 4])
def test_no_byte_of_a_damaged_block_or_of_a_later_one_is_delivered(packs, encrypts, decode, damaged):
    stored, *rest = encoded(packs, encrypts)
    stored[damaged] = stored[damaged][:-1] + bytes([stored[damaged][-1] ^ 1])
    results, room, delivered, gate = decoded(decode, stored, *rest, Gate([WHOLE]))
    assert (results, gate) == ([DELIVERED] * damaged + [FAILED] + [IN_ROOM] * (4 - damaged), UNKNOWN)
    assert delivered == BLOCKS[:damaged] + empty().read()[damaged:] and room[damaged + 1 :] == BLOCKS[damaged + 1 :]


@each_version
def test_a_block_that_is_malformed_under_a_right_checksum_fails(decode):
    stored, _, savings, _ = encoded(True, False)
    stored[1] = b"\xff" * len(stored[1])
    forged = Scattered(stored)
    checksums = encode_blocks(None, forged.runs, list(map(len, stored)), SEEDS, None, None)[:5]
    results, _, delivered, _ = decoded(decode, stored, checksums, savings, None, Gate([WHOLE]))
    assert results == [DELIVERED, FAILED, IN_ROOM, IN_ROOM, IN_ROOM] and delivered[1:] == empty().read()[1:]


@pytest.mark.native
@pytest.mark.parametrize("verdict", [WHOLE, UNKNOWN, CHECKING])
def test_a_job_waits_a_while_for_the_thread_that_checks_the_batch_before(verdict):
    block = kv_like(b"", 2 << 20)
    room, dest, before, own = Scattered([block]), Scattered([bytes(len(block))]), Gate([CHECKING]), Gate([CHECKING])
    checksum, saving, _ = encode_blocks(None, room.runs, [len(block)], [0], 0, None)
    arguments = None, room.runs, [len(block)], [0], [checksum], [saving], None, Onward(dest.runs, False, before, own)
    (thread := threading.Thread(target=decode_blocks, args=arguments)).start()
    time.sleep(0.005)
    assert dest.read() != [block]
    before[0], was_waiting = verdict, own[0] == CHECKING
    thread.join()
    assert (dest if own[0] == WHOLE else room).read() == [block]
    assert own[0] == (WHOLE if verdict == WHOLE else UNKNOWN) or not was_waiting


@pytest.mark.native
def test_the_c_versions_refuse_what_would_take_them_outside_their_memory():
    room, short = empty(), Scattered([bytes(10)])
    zeros, gate = [0] * 5, Gate([WHOLE])
    for call in (
        lambda: encode_blocks(short.runs, room.runs, SIZES, SEEDS, None, None),
        lambda: encode_blocks(None, short.runs, SIZES, SEEDS, None, None),
        lambda: encode_blocks(None, room.runs, SIZES, SEEDS[1:], None, None),
        lambda: encode_blocks(None, room.runs, SIZES, SEEDS, None, secrets(True)._replace(seals=bytearray(28))),
        lambda: decode_blocks(None, room.runs, SIZES, SEEDS, zeros[1:], zeros, None, None),
        lambda: decode_blocks(None, room.runs, SIZES, SEEDS, zeros, [1] * 5, None, None),
        lambda: decode_blocks(short.runs, room.runs, SIZES, SEEDS, zeros, zeros, None, None),
        lambda: decode_blocks(None, room.runs, SIZES, SEEDS, zeros, zeros, None, Onward(short.runs, False, gate, gate)),
    ):
        with pytest.raises(ValueError, match=r"missing|fit|smaller"):
            call()
