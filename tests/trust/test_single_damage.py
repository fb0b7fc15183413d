"""One damaged superblock, index record, rule page or ledger page loses only what it describes, and revives nothing."""

import random

import pytest

from kvtier import KVTierError
from kvtier.keys import NO_KEY, block_keys, digest, tenant_digest
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.policy.purge.rules import Kind, Rules, Target
from kvtier.tiers.ssd.format.records import LEASE, RECORD_BYTES, RECORDS_PER_PAGE, TOMBSTONE
from kvtier.tiers.ssd.format.rule_pages import RulePages, encode_rules
from kvtier.tiers.ssd.format.superblock import LEDGER_OFFSETS, RULES_BYTES, RULES_OFFSETS, SUPERBLOCK_OFFSETS
from tests.support.blocks import MIB, chain, get, on_disk, put, ssd_cache
from tests.trust.fuzzing import BUDGET, CHAINS, PURGED, SMALL, Image

SIZES = {name: size for names, size in CHAINS for name in names}
NAMES = dict(zip(block_keys(digest({"namespace": "test"}), NO_KEY, SIZES), SIZES, strict=True))
HEADER = {
    **{f"superblock {copy}": (offset, PAGE_BYTES) for copy, offset in enumerate(SUPERBLOCK_OFFSETS)},
    **{f"rules {copy}": (offset, RULES_BYTES) for copy, offset in enumerate(RULES_OFFSETS)},
    **{f"ledger {copy}": (offset, PAGE_BYTES) for copy, offset in enumerate(LEDGER_OFFSETS)},
}


def flip_a_bit(raw, choose):
    at = choose.randrange(len(raw))
    return raw[:at] + bytes([raw[at] ^ 1 << choose.randrange(8)]) + raw[at + 1 :]


def zero(raw, _):
    return bytes(len(raw))


def garble(raw, choose):
    return choose.randbytes(len(raw))


DAMAGES = [flip_a_bit, *(pytest.param(damage, marks=pytest.mark.slow) for damage in (zero, garble))]


def damaged(sound, damage, offset, size):
    image = Image(sound.raw)
    image.write(offset, damage(bytes(image.raw[offset : offset + size]), random.Random(offset)))
    return image


def read(path):
    return Image((path / "kvtier.store").read_bytes())


def with_the_rule(image):
    """Return the store as a purge leaves it that is killed before it erases: only its rule hides the blocks."""
    rules = Rules().with_rules([Target(Kind.TENANT, tenant_digest("gone"))], 1)
    image = Image(image.raw)
    for offset in RULES_OFFSETS:
        image.write(offset, encode_rules(image.layout, RulePages(1, rules)))
    return image


@pytest.fixture
async def unpurged(tmpfs):
    async with ssd_cache(path := tmpfs / "sound", MIB, ssd=BUDGET) as cache:
        await put(cache, PURGED, SMALL, tenant="gone")
        for names, size in CHAINS:
            await put(cache, names, size)
    return read(path)


@pytest.fixture(params=["cut short", pytest.param("complete", marks=pytest.mark.slow)])
async def purged(request, unpurged, tmpfs):
    if request.param == "cut short":
        return with_the_rule(unpurged)
    async with ssd_cache(path := unpurged.save(tmpfs), None) as cache:
        await cache.purge(tenant="gone")
    assert TOMBSTONE in {record.kind for record in read(path).records().values()}
    return read(path)


async def lost_and_revived(path):
    """Ask for each block on its own, so that one which lies behind a lost one counts too."""
    async with ssd_cache(path, None, ssd=BUDGET) as cache:
        lost = {name for name, size in SIZES.items() if not (await get(cache, [name], size)).blocks}
        revived = (await get(cache, PURGED, SMALL, tenant="gone", chained=False)).blocks
        for names, size in CHAINS:  # what was lost can be put again
            await put(cache, names, size)
            assert (await get(cache, names, size)).blocks == len(names)
    return lost, revived


@pytest.mark.parametrize("damage", DAMAGES)
async def test_one_damaged_superblock_rule_page_or_ledger_page_loses_and_revives_nothing(purged, tmpfs, damage):
    for part, place in HEADER.items():
        assert await lost_and_revived(damaged(purged, damage, *place).save(tmpfs)) == (set(), 0), part


@pytest.mark.parametrize("damage", DAMAGES)
async def test_one_damaged_record_loses_its_own_block_and_a_lease_record_none(purged, tmpfs, damage):
    found = purged.records()
    assert sum(record.kind == LEASE for record in found.values()) > 1
    assert sum(record.key in NAMES for record in found.values()) > len(NAMES)  # some block has two
    for place, record in found.items():
        path = damaged(purged, damage, purged.record_offset(*place), RECORD_BYTES).save(tmpfs)
        assert await lost_and_revived(path) == ({NAMES[record.key]} if record.key in NAMES else set(), 0), place


async def test_control_without_its_rule_a_purged_block_is_served(unpurged, tmpfs):
    assert await lost_and_revived(unpurged.save(tmpfs)) == (set(), len(PURGED))


@pytest.mark.parametrize("damage", [flip_a_bit, zero])
async def test_with_both_rule_pages_damaged_the_store_is_refused(unpurged, tmpfs, damage):
    image = with_the_rule(unpurged)
    for offset in RULES_OFFSETS:
        image = damaged(image, damage, offset, RULES_BYTES)
    with pytest.raises(KVTierError, match="Both copies of the purge rules"):
        await lost_and_revived(image.save(tmpfs))


async def test_a_purge_erases_a_block_whose_record_is_damaged(unpurged, tmpfs):
    path = damaged(unpurged, flip_a_bit, unpurged.record_offset(0, 1), RECORD_BYTES).save(tmpfs)
    assert on_disk(path, PURGED) == 2
    async with ssd_cache(path, None) as cache:
        await cache.purge(tenant="gone")
    assert on_disk(path, PURGED) == 0


@pytest.mark.parametrize("purge", [True, False], ids=["purged", "control"])
async def test_a_damaged_lease_record_that_uncovers_a_segments_last_life_revives_nothing_purged(tmpfs, purge):
    """A new lease writes only the first index page, so the second still has the old records."""
    names = chain("old", RECORDS_PER_PAGE + 4)
    async with ssd_cache(path := tmpfs / "store", 8 * MIB) as cache:
        await put(cache, names, SMALL, tenant="gone")
    image = read(path)
    lease = image.records()[0, 0]
    image.write(image.record_offset(0, 0), bytes(PAGE_BYTES))
    image.forge(0, 0, lease._replace(lease=lease.lease + 1))
    async with ssd_cache(image.save(tmpfs), None) as cache:
        assert (await get(cache, names, SMALL, tenant="gone", chained=False)).blocks == 0
        if purge:
            await cache.purge(tenant="gone")
    async with ssd_cache(damaged(read(path), zero, image.record_offset(0, 0), RECORD_BYTES).save(tmpfs), None) as cache:
        assert (await get(cache, names, SMALL, tenant="gone", chained=False)).blocks == (0 if purge else 5)
