"""Purging, verifying, resizing and encrypting a store on a namespace, judged by what the drive itself then gives."""

import asyncio
import json
import os

import pytest

from kvtier import KVTierError
from tests.cli.commands import OTHER_KEY, key_file, store_command, store_json
from tests.support import guest
from tests.support.blocks import KIB, MIB, chain, get, open_cache, payload, put

pytestmark = pytest.mark.guest

CAPACITY, BLOCK_BYTES = 10 * MIB, 100 * KIB
CHAINS = {"gone": chain("gone", 12), "kept": chain("kept", 2)}  # more than a reclaim unit, and neighbours in the next


def cache_on(path, **ssd):
    return open_cache(ssd={"path": path, **ssd}, host={"capacity": 2 * MIB}, transfer={"timeout": 60})


async def fill(cache):
    for tenant, keys in CHAINS.items():
        await put(cache, keys, BLOCK_BYTES, tenant=tenant)
    assert await cache.flush()


async def hits(cache):
    return [(await get(cache, keys, BLOCK_BYTES, tenant=tenant)).blocks for tenant, keys in CHAINS.items()]


def on_the_drive(path):
    """Return how many of each tenant's pages the namespace gives."""
    raw = guest.read_raw(path, 0, CAPACITY)

    def heads(content):
        return {content[start : start + 32] for start in range(0, len(content), 4 * KIB)}

    return [len(heads(raw) & heads(b"".join(payload(key, BLOCK_BYTES) for key in keys))) for keys in CHAINS.values()]


@pytest.mark.parametrize(("drive", "erase"), [("fdp", "deallocate"), ("fdp", "overwrite"), ("few", "deallocate")])
async def test_a_purge_erases_the_payload_from_the_namespace_in_the_way_that_was_asked(drive, erase):
    path = guest.store_on(drive, CAPACITY)
    async with cache_on(path, io="passthru" if drive == "fdp" else "uring") as cache:
        await fill(cache)
        assert on_the_drive(path) == [300, 50]
        before = guest.host_written_bytes(drive)
        assert (await store_json("purge", path, "--tenant=gone", f"--erase={erase}"))["purged_blocks"] == 12
        assert on_the_drive(path) == [0, 50] and await hits(cache) == [0, 2]
        assert (guest.host_written_bytes(drive) - before >= 12 * BLOCK_BYTES) == (erase == "overwrite")
        await cache.purge(tenant="kept")
        assert on_the_drive(path) == [0, 0]


async def test_verify_passes_a_namespace_in_use_and_finds_a_spoilt_payload():
    async with cache_on(path := guest.store_on("fdp", CAPACITY)) as cache:
        await fill(cache)
        assert (await store_json("verify", guest.generic_node("fdp")))["checked_blocks"] == 14
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"spoilt", guest.read_raw(path, 0, CAPACITY).index(payload(b"kept/1", 32)))
        os.fsync(file.fileno())
    found = await store_command("verify", path, "--json")
    assert found.exit_code == 1 and [damage["kind"] for damage in json.loads(found.stdout)["damage"]] == ["payloads"]


async def test_a_namespaces_store_grows_and_shrinks_with_the_blocks_that_fit():
    async with cache_on(path := guest.store_on("fdp", CAPACITY)) as cache:
        await fill(cache)
        assert "in use" in (await store_command("resize", path, "--capacity=20MiB")).stderr
    assert (await store_json("resize", path, "--capacity=20MiB"))["segments"] == 18
    chains = [chain(number, 10) for number in range(12)]
    async with cache_on(path, capacity=20 * MIB) as cache:
        assert await hits(cache) == [12, 2]
        for keys in chains:
            await put(cache, keys, BLOCK_BYTES)
    assert not (await store_json("resize", path, "--capacity=10MiB"))["emptied"]
    assert not any(guest.read_raw(path, CAPACITY, CAPACITY))
    async with cache_on(path, capacity=CAPACITY) as cache:
        assert [(await get(cache, keys, BLOCK_BYTES)).blocks for keys in chains[-3:]] == [10] * 3
        await fill(cache)
    assert (await store_json("verify", path))["ok"]


async def test_one_store_on_two_namespaces_places_on_both_and_a_purge_reaches_the_one_that_was_away():
    handles = {"fdp": {1, 3, 4}, "few": {0, 2}}  # for index pages, and for the streams that each drive can afford
    paths, keys = [guest.store_on(name, 20 * MIB) for name in handles], chain("long", 40)
    async with open_cache(ssd={"path": paths}, transfer={"timeout": 60}) as cache:
        for tenant, phase in zip(CHAINS, ("prefill", "decode"), strict=True):
            await put(cache, keys, BLOCK_BYTES, tenant=tenant, phase=phase)
        assert await cache.flush()
        for (name, own), drive in zip(handles.items(), cache.stats()["tiers"]["ssd"]["drives"], strict=True):
            assert set(map(int, drive["handle_bytes"])) == own == set(guest.filled(name)) - ({0} - own), drive
            assert drive["drive"]["host_written_bytes"] <= guest.host_written_bytes(name)
            assert drive["used_bytes"] == pytest.approx(40 * BLOCK_BYTES, rel=0.2)
    async with cache_on(paths[0]) as cache:
        await cache.purge(tenant="gone")
    async with cache_on(paths[::-1]) as cache:
        held = [sum(map(bool, await cache.sizes(keys, tenant=tenant))) for tenant in CHAINS]
        assert held == [0, 40] and (await get(cache, keys, BLOCK_BYTES, tenant="kept")).blocks == 40


async def test_an_encrypted_namespace_shows_no_payload_and_opens_only_with_its_key(tmp_path):
    path, right, wrong = guest.node("fdp"), key_file(tmp_path), key_file(tmp_path, OTHER_KEY)
    await store_json("init", path, "--capacity=10MiB", "--erase", "--key-file", right)
    async with cache_on(path, key_file=right) as cache:
        await fill(cache)
    assert on_the_drive(path) == [0, 0] and (await store_json("verify", path))["checked_blocks"] == 14
    with pytest.raises(KVTierError, match="wrong key"):
        await cache_on(path, key_file=wrong).open()
    assert "is encrypted" in (await asyncio.to_thread(guest.doctor, path=path))["key"]["found"]
    await store_json("purge", path, "--tenant=gone", "--key-file", right)
    async with cache_on(path, key_file=right) as cache:
        assert await hits(cache) == [0, 2]
