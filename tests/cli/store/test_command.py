"""`kvtier store` on directories. Devices are in tests/system/guest."""

import json
from pathlib import Path

import pytest

from kvtier import KVTierError
from tests.cli.commands import KEY, OTHER_KEY, key_file, snapshot, store_command, store_json
from tests.support.blocks import BLOCK, MIB, chain, get, prefilled, ssd_cache


async def test_init_makes_a_store_and_inspect_tells_what_it_holds(store):
    made = json.loads((await store_command("init", store, "--capacity", "16 MiB", "--json")).stdout)
    await prefilled(store, None, [chain("a", 5)])
    before = (store / "kvtier.store").stat().st_mtime_ns
    found = json.loads((await store_command("inspect", store, "--json")).stdout)
    assert made.items() <= found.items()
    assert (found["capacity_bytes"], found["blocks"], found["in_use"], found["fdp"]) == (16 * MIB, 5, False, False)
    assert found["handles"] == [{"handle": 0, "role": "default", "segments": 1, "stored_bytes": 5 * BLOCK + 4096}]
    assert "5 blocks" in (await store_command("inspect", store)).stdout
    assert (store / "kvtier.store").stat().st_mtime_ns == before


async def test_a_store_is_replaced_only_with_erase_and_when_nobody_has_it_open(store):
    await prefilled(store, 8 * MIB, [chain("a", 5)])
    assert "Add --erase" in (await store_command("init", store, "--capacity=4MiB")).stderr
    assert "is free" in (await store_command("init", store, "--capacity=200TiB", "--erase")).stderr
    async with ssd_cache(store, None) as cache:
        assert "in use" in (await store_command("init", store, "--capacity=4MiB", "--erase")).stderr
        assert (await get(cache, chain("a", 5))).blocks == 5
    assert (await store_command("init", store, "--capacity=4MiB", "--erase")).exit_code == 0
    async with ssd_cache(store, 4 * MIB) as cache:
        assert cache.lookup(chain("a", 5)) == 0 and len(list(store.iterdir())) == 2


async def test_erase_replaces_a_store_whose_superblocks_are_gone(store):
    await prefilled(store, 4 * MIB, [])
    with (store / "kvtier.store").open("r+b") as file:
        file.write(bytes(MIB))
    assert (await store_command("init", store, "--capacity=4MiB", "--erase")).exit_code == 0


@pytest.mark.parametrize("name", ["notes.txt", "kvtier.store"])
async def test_erase_never_touches_the_files_of_others(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for path in (tmp_path, tmp_path / name):
        assert "not a kvtier store" in (await store_command("init", path, "--capacity=4MiB", "--erase")).stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


async def test_misuse_is_named_and_makes_nothing(store):
    for arguments, cause in [
        (("init", store), "needs --capacity"),
        (("init", store, "--capacity=64"), "has no unit"),
        (("init", "", "--capacity=4MiB"), "must name a directory or a device"),
        (("inspect", store), "There is no store"),
        (("inspect", "/dev/kvtier-no-such-drive"), "no such device"),
        (("inspect", "/dev/null"), "not a directory, a block device or an NVMe namespace"),
    ]:
        refused = await store_command(*arguments)
        assert refused.exit_code and cause in refused.stderr
    assert not store.exists() and not Path("/dev/kvtier-no-such-drive").exists()


async def test_init_with_a_key_file_makes_a_store_that_opens_only_with_that_key(store, tmp_path):
    pytest.importorskip("cryptography")
    assert not (await store_json("init", store, "--capacity=4MiB"))["encrypted"]
    made = await store_command("init", store, "--capacity=4MiB", "--erase", "--key-file", key_file(tmp_path))
    assert "Encrypted   yes" in made.stdout and KEY not in made.output
    assert (await store_json("inspect", store))["encrypted"]
    async with ssd_cache(store, None, ssd={"key_file": key_file(tmp_path)}):
        pass
    for given, cause in [(None, "is encrypted"), (key_file(tmp_path, OTHER_KEY), "wrong key")]:
        with pytest.raises(KVTierError, match=cause):
            await ssd_cache(store, None, ssd={"key_file": given}).open()


async def test_a_bad_key_file_is_named_but_never_quoted_and_erases_nothing(store, tmp_path):
    await prefilled(store, 4 * MIB, [chain("a", 5)])
    before = snapshot(store)
    for given, cause in [(key_file(tmp_path, KEY[:-2]), "does not hold a key"), (KEY, "cannot be read")]:
        refused = await store_command("init", store, "--capacity=4MiB", "--erase", "--key-file", given)
        assert f"--key-file {cause}" in refused.stderr and KEY[:16] not in refused.output
    assert snapshot(store) == before
