"""Whatever happens to a store's files, a get gives the right bytes or a counted miss."""

import os
import random
import shutil

import pytest

from kvtier import KVTierError
from kvtier.tiers.ssd.format.superblock import SUPERBLOCK_OFFSETS
from tests.support.blocks import BLOCK, MIB, chain, check, empties, get, page_aligned, payload, put, ssd_cache, tier
from tests.support.verification import with_every_checksum

KEYS = chain("a", 6)


def overwrite(store, offset, content):
    with (store / "kvtier.store").open("r+b") as file:
        file.seek(offset)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def offset_of(store, key):
    return (store / "kvtier.store").read_bytes().index(payload(key))


def flip_a_bit(store):
    overwrite(store, offset_of(store, KEYS[3]) + 777, bytes([payload(KEYS[3])[777] ^ 1]))


def swap_two_blocks(store):
    first, second = offset_of(store, KEYS[3]), offset_of(store, KEYS[4])
    overwrite(store, first, payload(KEYS[4]))
    overwrite(store, second, payload(KEYS[3]))


def truncate(store):
    os.truncate(store / "kvtier.store", offset_of(store, KEYS[3]) + 4096)


@pytest.fixture(params=["auto", "threads"])
def io(request):
    return request.param


@pytest.fixture
async def filled(store):
    async with ssd_cache(store, 8 * MIB) as cache:
        await put(cache, KEYS)
    return store


@pytest.mark.parametrize("mode", ["staged", "promoted", "zero_copy"])
@pytest.mark.parametrize("when", ["open", "closed"])
@pytest.mark.parametrize("damage", [flip_a_bit, swap_two_blocks, truncate])
async def test_damage_is_a_counted_miss_and_a_put_mends_it(filled, io, damage, when, mode):
    if when == "closed":
        damage(filled)
    async with ssd_cache(filled, None, io, **({"host": {"capacity": MIB}} if mode == "promoted" else {})) as cache:
        if when == "open":
            damage(filled)
        buffers = page_aligned(empties(6))
        hit = await cache.get(KEYS, buffers, zero_copy=mode == "zero_copy")
        check(KEYS, buffers, hit)
        assert (hit.blocks, hit.reason) == (3, "damaged")
        assert tier(cache, "ssd")["damaged"] >= 1
        assert not any(buffers[3][:]) and (mode == "zero_copy" or not any(buffers[5][:]))
        assert cache.lookup(KEYS) == 3
        assert (await put(cache, KEYS)).blocks == 6
    async with ssd_cache(filled, None, io) as cache:
        assert (await get(cache, KEYS)).blocks == 6


async def test_control_without_checksums_a_flipped_bit_gets_through(store, monkeypatch):
    with_every_checksum(monkeypatch)
    async with ssd_cache(store) as cache:
        await put(cache, KEYS)
        flip_a_bit(store)
        with pytest.raises(AssertionError, match="wrong bytes"):
            await get(cache, KEYS)


async def test_nothing_behind_a_damaged_block_reaches_the_caller(store):
    keys = chain("a", 200)
    async with ssd_cache(store) as cache:
        await put(cache, keys)
        flip_a_bit(store)
        buffers = empties(200)
        assert (await cache.get(keys, buffers)).blocks == 3
        assert buffers[3:] == empties(197)


async def test_independent_keys_fail_one_by_one(store):
    async with ssd_cache(store) as cache:
        await put(cache, KEYS, chained=False)
    flip_a_bit(store)
    async with ssd_cache(store, hbm={"capacity": MIB, "device": "cpu"}, host={"capacity": MIB}) as cache:
        for source in ("ssd", "hbm"):
            hit = await get(cache, KEYS, chained=False)
            assert (hit.each, hit.by_tier) == ([True] * 3 + [False] + [True] * 2, {source: 5})


@pytest.mark.parametrize(
    "lose",
    [shutil.rmtree, lambda store: (store / "kvtier.store").unlink(), lambda s: os.truncate(s / "kvtier.store", 0)],
    ids=["directory", "file", "contents"],
)
async def test_a_deleted_file_is_a_counted_miss(filled, lose):
    async with ssd_cache(filled, 8 * MIB) as cache:
        lose(filled)
        await get(cache, KEYS)
    async with ssd_cache(filled, 8 * MIB) as cache:
        assert (await get(cache, KEYS)).blocks == 0
        assert cache.stats()["get"]["stopped"]["miss"] == 1
        assert (await put(cache, KEYS)).blocks == 6
    assert len(list(filled.iterdir())) == 2


async def test_the_board_holds_nothing_that_is_needed(filled):
    next(filled.glob("*.board")).unlink()
    async with ssd_cache(filled, None) as cache:
        assert (await get(cache, KEYS)).blocks == 6


async def test_one_superblock_mends_the_other(filled):
    for offset in SUPERBLOCK_OFFSETS:
        overwrite(filled, offset + 40, b"damage")
        async with ssd_cache(filled, None) as cache:
            assert (await get(cache, KEYS)).blocks == 6
    for offset in SUPERBLOCK_OFFSETS:
        overwrite(filled, offset + 40, b"damage")
    with pytest.raises(KVTierError, match="Both superblocks"):
        await ssd_cache(filled, None).open()


@pytest.mark.parametrize("seed", range(5))
async def test_damage_anywhere_never_gives_a_wrong_byte(store, seed):
    choose, chains = random.Random(seed), [chain(number, 3) for number in range(40)]
    async with ssd_cache(store, 2 * MIB) as cache:
        for keys in chains:
            await put(cache, keys, BLOCK + 1)
    content = (store / "kvtier.store").read_bytes()
    for _ in range(12):
        to, of = (4096 * choose.randrange(16, len(content) // 4096) for _ in range(2))
        overwrite(store, to, choose.choice([content[of : of + 4096], choose.randbytes(300), bytes(4096)]))
    async with ssd_cache(store, None) as cache:
        assert 0 < sum([(await get(cache, keys, BLOCK + 1)).blocks for keys in chains]) < 120
        for keys in chains:
            assert (await put(cache, keys, BLOCK + 1)).blocks == 3
            await get(cache, keys, BLOCK + 1)
