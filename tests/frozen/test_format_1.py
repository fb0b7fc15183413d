"""Stores that kvtier 0.1.0 wrote, which every later release must open. If one of these fails, mend the code."""

import asyncio
import json
import os
import struct
import tarfile
import time
from hashlib import sha256

import pytest
from click.testing import CliRunner

import kvtier
from kvtier.cli import main
from kvtier.runtime import clock
from tests.frozen import contents
from tests.frozen.calls import get, get_prompt, open_blocks, put, put_prompt, settings_for
from tests.frozen.contents import ARCHIVES, DEAD, LIVE, NOTHING, PROMPTS, VOID, Blocks, tenant_digest
from tests.frozen.reader import TOMBSTONE, Store
from tests.support.blocks import until

CHECKSUMS = {
    "plain": "affe7a2257de1fe0d2cf347de2eff4509dd6e662bcd4e90bef35613ca261324d",
    "encrypted": "d48794fd558bc660c6ee0b72b7b8c8c184a625f21beb9ec649110e9bc9df258b",
}
MADE_NS, YEAR_NS = 1798350106 * 10**9, 365 * 86400 * 10**9

plain_only = pytest.mark.parametrize("kind", ["plain"])


@pytest.fixture(params=ARCHIVES)
def kind(request):
    return request.param


@pytest.fixture
def frozen(store, kind):
    return unpack(kind, store)


def unpack(kind, store):
    store.mkdir(0o700)
    with tarfile.open(ARCHIVES[kind]) as tar:
        for member in tar:
            (store / member.name).write_bytes(tar.extractfile(member).read())
    return store


def read(store, kind):
    return Store(store, contents.KEY if kind == "encrypted" else None)


@pytest.fixture(autouse=True)
def set_clock(monkeypatch):
    """Each test runs after a reboot, a year after the stores were made, whatever the date is here."""

    def set_to(years):
        offset_ns = MADE_NS + years * YEAR_NS - time.time_ns()
        monkeypatch.setattr(clock, "wall_ns", lambda: time.time_ns() + offset_ns)

    boot = os.urandom(16)
    monkeypatch.setattr(clock, "boot_id", lambda: boot)
    set_to(1)
    return set_to


async def differences(settings, live=LIVE, dead=DEAD):
    """Return the blocks and prompts that kvtier does not serve as it should."""
    async with open_blocks(settings) as cache:
        wrong = [blocks for blocks in live if await get(cache, blocks) != blocks.payloads()]
        wrong += [blocks for blocks in dead if await get(cache, blocks)]
    return wrong + [prompt for prompt in PROMPTS if await get_prompt(settings, prompt) != prompt.dense()]


def check_records(reader, puts):
    for each in puts:
        keys = each.store_keys()
        assert [reader.payload(key) for key in keys] == each.payloads(), each
        for depth, key in enumerate(keys):
            record, phase = reader.extents(key)[0], ["prefill", "decode"].index(each.phase)
            place = (keys[depth - 1] if depth else NOTHING, keys[0], depth) if each.chained else (NOTHING, key, 0)
            assert (record.parent, record.root, record.depth) == place, each
            owners = each.namespace_digest(), tenant_digest(each.tenant)
            assert (record.namespace, record.tenant, record.phase) == (*owners, phase), each


def test_the_archives_are_the_released_ones(kind):
    assert sha256(ARCHIVES[kind].read_bytes()).hexdigest() == CHECKSUMS[kind]


def test_the_stores_are_as_documented_and_hold_every_hard_case(frozen, kind):
    reader = read(frozen, kind)
    check_records(reader, [*LIVE, *PROMPTS, *VOID, contents.EXPIRED])
    assert len({record.segment for record in reader.extents(*contents.SPANNING.store_keys())}) == 2
    assert all(reader.extents(key)[0].moves for key in contents.MOVED.store_keys())
    assert reader.extents(contents.EXPIRED.store_keys()[0])[0].ttl == 6000
    tombstones = [record for record in reader.records if record.kind == TOMBSTONE]
    assert tombstones and not any(any(reader.pages(record)) for record in tombstones)
    assert reader.payload(contents.ERASED.store_keys()[0]) is None
    assert reader.rules() == (
        1,
        [
            (2, tenant_digest("erased")[:4], 1),
            (2, tenant_digest("void")[:4], 2),
            (1, contents.VOID_NAMESPACE.namespace_digest()[:4], 3),
            (3, contents.VOID_PREFIX.store_keys()[0][:4], 4),
        ],
    )


@pytest.mark.parametrize(("kind", "years"), [("plain", -10), ("plain", 50), ("encrypted", 1)])
async def test_every_byte_is_served_and_nothing_that_was_purged_or_has_expired(frozen, kind, set_clock, years):
    set_clock(years)
    assert await differences(settings_for(frozen, kind)) == []


async def test_a_copy_opens_on_another_filesystem_without_its_board(tmpfs, kind):
    next(unpack(kind, store := tmpfs / "store").glob("*.board")).unlink()
    assert await differences(settings_for(store, kind, io="threads", capacity=contents.CAPACITY_BYTES)) == []


async def test_the_purges_are_finished_and_the_write_budget_goes_on(frozen, kind):
    before = read(frozen, kind)
    records = [before.extents(key)[0] for blocks in (*VOID, contents.EXPIRED) for key in blocks.store_keys()]
    async with open_blocks(settings_for(frozen, kind)) as cache:
        spent_bytes = cache.stats()["tiers"]["ssd"]["write_budget"]["spent_bytes"]
        assert contents.CAPACITY_BYTES / 2 < before.granted_bytes() <= spent_bytes < 2 * before.granted_bytes()
        await until(lambda: not any(any(read(frozen, kind).pages(record)) for record in records))


async def test_old_and_new_records_are_read_alike(frozen, kind):
    settings = settings_for(frozen, kind)
    longer = Blocks("chain", (2, 101, 5000), tenant="acme")
    new = [longer, Blocks("new", (70_000,), namespace="engine/new"), *DEAD]
    prompt = contents.Prompt(PROMPTS[0].spec, [5] * 12, PROMPTS[0].bytes_per_token, tenant="new")
    async with open_blocks(settings) as cache:
        for blocks in new:
            await put(cache, blocks)
    await put_prompt(settings, prompt)
    assert await differences(settings, LIVE + new, []) == []
    check_records(read(frozen, kind), [*LIVE, *PROMPTS, *new, prompt])


@plain_only
async def test_the_log_wraps_and_a_purge_finds_old_blocks(frozen, kind):
    settings = settings_for(frozen, kind)
    async with open_blocks(settings) as cache:
        await cache.purge(tenant="acme")
        for number in range(40):
            assert await get(cache, contents.SPANNING) == contents.SPANNING.payloads()
            await put(cache, last := Blocks(f"filler {number}", (32768,)))
            if not number:
                assert [blocks.tenant for blocks in LIVE if not await get(cache, blocks)] == ["acme"]
    check_records(read(frozen, kind), [contents.SPANNING, last])
    async with open_blocks(settings) as cache:
        assert [blocks for blocks in DEAD if await get(cache, blocks)] == []


async def test_the_store_commands_verify_and_grow_it(frozen, kind):
    def run(*arguments):
        result = CliRunner().invoke(main, ["store", *arguments, str(frozen), "--json"])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    assert (await asyncio.to_thread(run, "verify"))["ok"]
    assert not (await asyncio.to_thread(run, "resize", "--capacity", "2MiB"))["emptied"]
    assert await differences(settings_for(frozen, kind, capacity="2MiB")) == []


async def test_the_encrypted_store_takes_no_other_key(store, monkeypatch):
    monkeypatch.setenv("KVTIER_SSD_KEY", contents.KEY[::-1].hex())
    with pytest.raises(kvtier.KVTierError, match="wrong key"):
        await open_blocks(settings_for(unpack("encrypted", store), "plain")).open()


@plain_only
async def test_control_a_flipped_bit_is_noticed(frozen, kind):
    reader = read(frozen, kind)
    last = reader.extents(*contents.SPANNING.store_keys())[1]
    with (frozen / "kvtier.store").open("r+b") as file:
        os.pwrite(file.fileno(), bytes([reader.pages(last)[0] ^ 1]), reader.offset(last))
    assert await differences(settings_for(frozen, kind)) == [contents.SPANNING]


@plain_only
async def test_control_another_key_recipe_is_noticed(frozen, kind, monkeypatch):
    monkeypatch.setattr("kvtier.keys._LENGTH", struct.Struct("<I"))
    assert await differences(settings_for(frozen, kind)) == LIVE + PROMPTS


@plain_only
async def test_control_rules_that_are_overlooked_are_noticed(frozen, kind, monkeypatch):
    monkeypatch.setattr(
        "kvtier.tiers.ssd.sharing.retention.purged_by_digest", lambda found, rules: found["purge_epoch"] < 0
    )
    assert await differences(settings_for(frozen, kind)) == VOID
