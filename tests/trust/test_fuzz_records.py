"""Index records that pass their checksum and say anything give right bytes or misses, and the store goes on working."""

import asyncio
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier import KVTierError
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.tiers.checksums import intact_rows
from kvtier.tiers.ssd.admin import survey
from kvtier.tiers.ssd.format import records
from kvtier.tiers.ssd.format.records import LEASE, RECORD_BYTES, RECORDS_PER_PAGE, Record, Records, index_image
from tests.support.verification import with_every_checksum
from tests.trust.fuzzing import LARGE, examples, memory_within, mutated, sound_image, unsigned, use

SEED = 7


def values(field):
    kind = records._ROW[field]
    if kind.kind == "V":
        return st.sampled_from([bytes(kind.itemsize), b"\xff" * kind.itemsize])
    return unsigned(8 * kind.itemsize)


ANY_RECORD = st.binary(min_size=records._RECORD.size, max_size=records._RECORD.size)
INDEXES = st.lists(ANY_RECORD, max_size=3).map(
    lambda rows: index_image([records._with_checksum(row, SEED) for row in rows])
)


@st.composite
def forged(draw):
    """A store in which a few records have absurd fields or those of another, in their own place or a free one."""
    image = sound_image()
    sound = image.records()
    places = st.sampled_from(list(sound))
    free = st.tuples(st.integers(0, image.layout.segments - 1), st.integers(0, image.layout.records_per_segment - 1))
    for place in draw(st.lists(places, min_size=1, max_size=3)):
        record = sound[place]
        for field in draw(st.lists(st.sampled_from(Record._fields), min_size=1, max_size=3)):
            source = "key" if field in ("parent", "root") else field
            borrowed = places.map(lambda other, source=source: getattr(sound[other], source))
            record = record._replace(**{field: draw(values(field) | borrowed)})
        image.forge(*draw(st.just(place) | free), record)
    return image


def check(image, directory):
    path = image.save(directory)
    with memory_within():
        survey.survey(path)
    try:
        return asyncio.run(use(path))
    except KVTierError as error:  # a record with another size is like a put with another size
        assert "Pass a buffer of the size that was put" in str(error)
        return None


@examples(30)
@given(mutated(INDEXES))
def test_any_index_page_decodes_to_its_intact_records_in_python_and_in_c(pages):
    pages = pages[:PAGE_BYTES].ljust(PAGE_BYTES, b"\0")
    with memory_within():
        found = Records.decode(pages, 0, SEED)
    rows = [pages[at * RECORD_BYTES : (at + 1) * RECORD_BYTES] for at in range(RECORDS_PER_PAGE)]
    intact = [at for at, row in enumerate(rows) if row == records._with_checksum(row[: records._RECORD.size], SEED)]
    in_python = getattr(intact_rows, "__wrapped__", intact_rows)
    assert found.positions.tolist() == intact == in_python(pages, RECORD_BYTES, SEED)
    assert found.each() == [records._RECORD.unpack_from(rows[at]) for at in intact]


@pytest.mark.slow
@examples(40)
@given(forged())
def test_a_store_with_any_records_gives_right_bytes_or_misses(tmpfs, image):
    check(image, tmpfs)


@pytest.mark.slow
@pytest.mark.parametrize("field", Record._fields)
def test_a_store_goes_on_working_with_any_field_of_a_record_at_its_extremes(tmpfs, field):
    sound, kind = sound_image().records(), records._ROW[field]
    lease, whole, part = (0, 0), (0, 3), (1, 2)
    assert sound[lease].kind == LEASE and sound[whole].pages == 1 and sound[part].pages * PAGE_BYTES < LARGE
    most = (1 << 8 * kind.itemsize) - 1
    extremes = (
        [bytes(kind.itemsize), sound[0, 4].key[: kind.itemsize]] if kind.kind == "V" else [0, most // 4 + 1, most]
    )
    for place, value in itertools.product((lease, whole, part), extremes):
        image = sound_image()
        image.forge(*place, sound[place]._replace(**{field: value}))
        assert check(image, tmpfs)[2] == 3


def test_the_last_lease_number_does_not_stop_the_log(tmpfs):
    image = sound_image()
    image.forge(0, 0, image.records()[0, 0]._replace(lease=2**64 - 1))
    assert check(image, tmpfs)[2] == 3


def test_control_a_store_that_believes_its_records_is_found(tmpfs, monkeypatch):
    image = sound_image()
    first, second = image.records()[0, 3], image.records()[0, 4]
    image.forge(0, 3, first._replace(segment_page=second.segment_page))
    assert check(image, tmpfs) == [0, 3, 3]
    with_every_checksum(monkeypatch, first.checksum)
    with pytest.raises(AssertionError, match="wrong bytes"):
        check(image, tmpfs)
