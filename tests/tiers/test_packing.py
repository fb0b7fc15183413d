"""Every kernel that this CPU has gives the bytes of the numpy reference. `make kernels` emulates other CPUs."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

from kvtier import native
from kvtier.stored_sizes import PAGE_BYTES, stored_bytes
from kvtier.tiers.packing import VECTORS, pack, unpack
from tests.support.packing import KERNELS, Scattered, like_kv, noise

KIB = 1024
KV = like_kv(1024 * KIB)


def every_pattern():
    """Each 16-bit pattern, among enough usual values that its tile is packed."""
    values = np.frombuffer(KV, np.uint16).copy()
    values[::8] = np.arange(1 << 16)
    return values.tobytes()


def with_patches(first, others):
    """Tiles with so many patches in their first group and in the others, after tiles that save pages."""
    tile = np.full(2048, 0x3F80, np.uint16)
    tile[:first] = 0
    for group in range(3):
        tile[512 * (group + 1) :][: (others + group) // 3] = 0
    return bytes(16 * KIB) + tile.tobytes()


def as_float16():
    return (
        (np.frombuffer(KV, np.uint16, 32 * KIB).astype(np.uint32) << 16).view(np.float32).astype(np.float16).tobytes()
    )


PACKED = {
    "smallest": KV[: 16 * KIB],
    "odd": KV[: 70 * KIB + 1],
    "a byte over a page": KV[: 8 * KIB + 1],
    "zeros": bytes(64 * KIB),
    "infinities and NaNs": b"\x80\x7f\xff\xff" * 8 * KIB,
    "every pattern": every_pattern(),
    "patterns in order": np.arange(1 << 16, dtype=np.uint16).tobytes(),
    "mixed": noise(9 * KIB) + KV[: 50 * KIB] + noise(20 * KIB) + bytes(7 * KIB) + KV[: 30 * KIB],
    **{f"{a} and {b} patches": with_patches(a, b) for a, b in [(256, 0), (257, 0), (0, 635), (0, 636)]},
}
RAW = {
    "empty": b"",
    "under a tile": KV[:1001],
    "saves no page": KV[: 12 * KIB],
    "saves no 128th": KV[: 16 * KIB] + noise(1024 * KIB),
    "noise": noise(64 * KIB),
    "float16": as_float16(),
}
BLOCKS = PACKED | RAW


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_comes_back_and_is_packed_only_if_that_saves_room(name):
    plain = BLOCKS[name]
    stored, saving = pack(plain, 0)
    assert bool(saving) == (name in PACKED)
    assert len(stored) == stored_bytes(len(plain), saving) <= len(plain)
    assert unpack(stored, len(plain)) == plain


@pytest.mark.parametrize("name", BLOCKS)
def test_every_kernel_gives_the_bytes_of_the_reference(name):
    plain = BLOCKS[name]
    for raw_bytes, run_bytes, in_place in (0, 1 << 30, False), (0, 9000, True), (PAGE_BYTES, 700, False):
        stored, saving = pack(plain, raw_bytes)
        assert stored[:raw_bytes] == plain[:raw_bytes]
        for kernel in KERNELS:
            source = Scattered(plain, run_bytes)
            dest = source if in_place else Scattered(b"\xee" * len(plain), run_bytes + 1)
            rest = dest.read()[len(stored) :]
            assert native.MODULE.pack_runs(kernel, source.runs, dest.runs, len(plain), raw_bytes) == saving
            assert dest.read() == stored + rest
            back = dest if in_place else Scattered(bytes(len(plain)), run_bytes + 2)
            assert native.MODULE.unpack_runs(kernel, dest.runs, back.runs, len(plain), saving, bool(raw_bytes))
            assert back.read() == plain


@pytest.mark.parametrize(
    ("first", "others", "length"), [(256, 0, 3336), (257, 0, 4096), (0, 635, 4094), (0, 636, 4096)]
)
def test_a_tile_with_too_many_patches_is_raw(first, others, length):
    stored, _ = pack(with_patches(first, others), 0)
    assert int.from_bytes(stored[-2:], "little") == length


@pytest.mark.parametrize(("size_bytes", "ratio"), [(16 * KIB, 4 / 3), (192 * KIB, 1.37), (1024 * KIB, 1.39)])
def test_bell_shaped_values_shrink(size_bytes, ratio):
    assert size_bytes / len(pack(KV[:size_bytes], 0)[0]) >= ratio


@pytest.mark.parametrize(
    ("channels", "factor", "ratio"), [(0, 1, 1.4), (16, 0, 1.2), (32, 0, 1.05), (8, 100, 1.3), (32, 100, 1.0)]
)
def test_values_of_unlike_magnitude_shrink_less(channels, factor, ratio):
    heads = np.random.default_rng(0).standard_normal((4096, 128), np.float32)
    heads[:, :channels] *= factor
    raw = (heads.view(np.uint32) >> 16).astype("<u2").tobytes()
    assert len(raw) / len(pack(raw, 0)[0]) == pytest.approx(ratio, abs=0.04)


def test_rows_of_padding_pack_too():
    slabs = np.frombuffer(KV, np.uint16).reshape(-1, 16, 1024).copy()
    slabs[:, 5:] = 0
    assert len(pack(slabs.tobytes(), 0)[0]) < len(pack(KV, 0)[0])


@pytest.mark.parametrize("length", [0, 2822, 2901, 4096, 4098, 65535])
def test_a_wrong_directory_is_refused_before_a_byte_is_written(length):
    stored, saving = pack(KV[: 16 * KIB], 0)
    stored = stored[:-2] + length.to_bytes(2, "little")
    assert unpack(stored, 16 * KIB) is None
    for kernel in KERNELS:
        source, dest = Scattered(stored, 5000), Scattered(bytes(16 * KIB), 5000)
        assert not native.MODULE.unpack_runs(kernel, source.runs, dest.runs, 16 * KIB, saving, False)
        assert not any(dest.read())


@pytest.mark.parametrize("length", [0, 1, 7, 8, 4096, 16 * KIB + 1, 20 * KIB])
def test_stored_bytes_of_a_wrong_size_are_refused(length):
    stored, _ = pack(KV[: 16 * KIB], 0)
    assert unpack((bytes(length) + stored)[len(stored) :], 16 * KIB) is None


def test_all_agree_on_what_arbitrary_tiles_mean():
    """Their patches are out of order, and some have the same place."""
    stored = noise(24 * KIB - 16) + np.array([2824, 4094, 2826, 2900, 2824, 3000, 2824, 2824], np.uint16).tobytes()
    plain = unpack(stored, 32 * KIB)
    assert len(plain) == 32 * KIB
    for kernel in KERNELS:
        source, dest = Scattered(stored, 5000), Scattered(bytes(32 * KIB), 5000)
        assert native.MODULE.unpack_runs(kernel, source.runs, dest.runs, 32 * KIB, 32, False)
        assert dest.read() == plain


def test_the_format_is_frozen():
    """Stores hold these bytes. A new digest means that old blocks may be misread."""
    stored, saving = pack(PACKED["mixed"] + PACKED["every pattern"] + b"odd", PAGE_BYTES)
    assert (saving, hashlib.sha256(stored).hexdigest()[:32]) == (6, "726dbf9bd5334c88816f0d55aa1d99b7")


def test_the_widest_vectors_of_the_cpu_are_chosen():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    offered = [
        name for name, flag in [("avx512", "avx512_vbmi2"), ("avx2", "avx2"), ("neon", "asimd")] if flag in flags
    ]
    assert ([*offered, "plain"] if native.MODULE else []) == KERNELS
    assert (offered[0] if offered and native.MODULE else None) == VECTORS
