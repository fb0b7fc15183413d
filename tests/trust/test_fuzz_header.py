"""A superblock that passes its checksum and says anything gives a store or a clear error."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier import KVTierError
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.settings.units import GIB
from kvtier.tiers.ssd.admin import survey
from kvtier.tiers.ssd.format.superblock import FORMAT, SUPERBLOCK_OFFSETS, Superblock
from tests.support.blocks import MIB, ssd_cache
from tests.trust.fuzzing import UNTIL_IT_FAILS, examples, mutated, outcome, served, sound_image, unsigned, use

PLANNED = Superblock.plan(bytes(16), MIB, 0)
PAGES = st.integers(0, 40).map(lambda pages: pages * PAGE_BYTES)
FIELDS = {
    **dict.fromkeys(["capacity_bytes", "header_bytes", "segment_bytes", "unit_bytes"], unsigned(64) | PAGES),
    **dict.fromkeys(["segments", "index_pages"], unsigned(32)),
    **dict.fromkeys(["created_ns", "features"], unsigned(64)),
    **dict.fromkeys(["store_id", "key_check"], st.binary(min_size=16, max_size=16)),
}
CHANGES = st.builds(
    lambda changed, roomy: ({"capacity_bytes": 1 << 60} if roomy else {}) | dict(changed),
    st.lists(st.one_of(st.tuples(st.just(name), values) for name, values in FIELDS.items()), min_size=1, max_size=2),
    st.booleans(),
)
"""With the capacity raised as well, most geometries fit in it."""


def decode(*pages):
    return outcome(KVTierError, Superblock.decode, list(pages), "the store")


def check_layout(changes, version=FORMAT):
    if (layout := decode(replace(PLANNED, **changes, version=version).encode())) is not None:
        assert version == FORMAT and layout.file_bytes <= layout.capacity_bytes < 1 << 63
        assert layout.segments <= max(4096, layout.file_bytes // GIB)
        assert PAGE_BYTES <= layout.cost_bytes(0) <= layout.segment_bytes
        assert layout.records_per_segment <= 24 + layout.segment_bytes // PAGE_BYTES


def with_superblocks(offsets, **changes):
    image = sound_image()
    for offset in offsets:
        image.write(offset, replace(image.layout, **changes).encode())
    return image


@examples(60)
@given(CHANGES, st.just(FORMAT) | unsigned(32))
def test_any_superblock_is_refused_or_asks_for_work_in_proportion_to_its_store(changes, version):
    check_layout(changes, version)


@examples(30)
@given(mutated(st.just(PLANNED.encode())), st.booleans())
def test_a_garbled_superblock_never_outvotes_a_sound_one(page, first):
    assert decode(page) in (None, PLANNED)
    assert decode(*[page, PLANNED.encode()][:: 1 if first else -1]) == PLANNED


def test_control_a_superblock_that_is_believed_is_found(monkeypatch):
    monkeypatch.setattr(Superblock, "_plausible", lambda layout: layout.file_bytes <= layout.capacity_bytes)
    with pytest.raises((AssertionError, ZeroDivisionError)):
        UNTIL_IT_FAILS(given(CHANGES)(lambda changes: check_layout(changes)))()


@examples(10)
@given(CHANGES)
def test_a_store_with_any_superblock_gives_right_bytes_misses_or_a_clear_error(tmpfs, changes):
    image = with_superblocks(SUPERBLOCK_OFFSETS, **changes)
    if (layout := decode(bytes(image.raw[:PAGE_BYTES]))) and layout.file_bytes > 32 * MIB:
        return  # it passes for a truncated store, which opening would allocate in full
    path = image.save(tmpfs)
    outcome(KVTierError, survey.survey, path)
    with suppress(KVTierError):
        asyncio.run(use(path))


@pytest.mark.parametrize("changes", [{"segments": 0}, {"segments": 1 << 31, "capacity_bytes": 1 << 60}], ids=str)
async def test_a_superblock_that_makes_no_sense_is_mended_from_the_other(tmpfs, changes):
    async def opened(offsets):
        async with ssd_cache(with_superblocks(offsets, **changes).save(tmpfs), None) as cache:
            return await served(cache)

    assert await opened(SUPERBLOCK_OFFSETS[:1]) == [4, 3, 3]
    with pytest.raises(KVTierError, match="Both superblocks"):
        await opened(SUPERBLOCK_OFFSETS)
