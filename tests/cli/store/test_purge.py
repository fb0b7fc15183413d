"""`kvtier store purge` on directories. Devices are in tests/system/guest."""

import asyncio

import pytest

from kvtier.tiers.ssd.erase.eraser import SegmentEraser
from kvtier.tiers.ssd.store import directory
from tests.cli.commands import KEY, OTHER_KEY, key_file, layout_of, snapshot, store_command, store_json
from tests.support import processes
from tests.support.blocks import BLOCK, MIB, chain, get, on_disk, put, ssd_cache, tier, until

TEXT = "-Zoë's 007"
OWNERS = {  # each chain's namespace and tenant
    "a": ("test", TEXT),
    "b": ("test", TEXT),
    "c": ("test", "other"),
    "d": ("test", None),
    "e": ("second", TEXT),
    "f": ("second", "third"),
}
CHAINS = {name: chain(name, 3) for name in OWNERS}


async def put_all(cache):
    for name, (namespace, tenant) in OWNERS.items():
        await put(cache.namespace(namespace), CHAINS[name], tenant=tenant)
    assert await cache.flush()


async def fill(store, **ssd):
    async with ssd_cache(store, 4 * MIB, ssd=ssd) as cache:
        await put_all(cache)


async def served_by(cache):
    hits = {n: await get(cache.namespace(space), CHAINS[n], tenant=tenant) for n, (space, tenant) in OWNERS.items()}
    assert {hit.blocks for hit in hits.values()} <= {0, 3}
    return "".join(name for name, hit in hits.items() if hit.blocks)


async def served(store, **ssd):
    async with ssd_cache(store, None, ssd=ssd) as cache:
        return await served_by(cache)


def in_the_file(store):
    return "".join(name for name, keys in CHAINS.items() if on_disk(store, keys))


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ([f"--tenant={TEXT}"], "cdf"),
        (["--tenant=other", "--tenant=third", "--erase=overwrite"], "abde"),
        (["--namespace=second"], "abcd"),
        (["--namespace=test", f"--prefix={b'a/0'.hex()}", f"--prefix-tenant={TEXT}"], "bcdef"),
        (["--namespace=test", f"--prefix={b'd/0'.hex()}"], "abcef"),
        (["--everything"], ""),
        (["--tenant=nobody"], "abcdef"),
    ],
    ids=["a tenant", "two tenants", "a namespace", "a tenant's prefix", "a prefix", "everything", "nobody"],
)
async def test_what_is_purged_is_gone_from_the_file_and_the_rest_is_served(store, options, left):
    await fill(store)
    assert (await store_json("purge", store, *options))["purged_blocks"] == 3 * (len(OWNERS) - len(left))
    assert in_the_file(store) == left == await served(store)
    assert (await store_json("verify", store))["checked_blocks"] == 3 * len(left)


async def test_a_purge_by_a_settings_file_that_matches_nothing_suggests_a_typo(store, tmp_path):
    await fill(store)
    (file := tmp_path / "kv.toml").write_text(f'[ssd]\npath = "{store}"\n')
    assert "check the spelling" in (await store_command("purge", "--settings", file, "--tenant", "typo")).stdout
    assert "check the spelling" not in (await store_command("purge", "--settings", file, "--everything")).stdout


async def test_a_namespace_is_purged_by_the_id_that_inspect_lists(store):
    await fill(store)
    larger, smaller = (await store_json("inspect", store))["namespaces"]
    assert (larger["blocks"], smaller["blocks"]) == (12, 6)
    assert f"{larger['id']} (12 blocks)" in (await store_command("inspect", store)).stdout
    purge = "purge", store, "--namespace-id", larger["id"]
    assert "erased 12 of the blocks" in (await store_command(*purge)).stdout
    assert in_the_file(store) == "ef" and (await store_json("inspect", store))["namespaces"] == [smaller]
    assert "check the spelling" in (await store_command(*purge)).stdout


async def test_an_open_cache_serves_nothing_purged_from_its_ram_and_drops_it_unasked(store):
    async with ssd_cache(store, 4 * MIB, host={"capacity": MIB}) as cache:
        await put_all(cache)
        assert tier(cache, "host")["blocks"] == 18
        await store_json("purge", store, "--tenant", "other")
        assert await served_by(cache) == "abdef" == in_the_file(store)
        await store_json("purge", store, "--everything")
        await until(lambda: tier(cache, "host")["blocks"] == 0)
        await put_all(cache)
        assert await served_by(cache) == "abcdef"


_SERVER = """
    async def main():
        ssd = {"min_prefix_tokens": 512}
        async with ssd_cache(sys.argv[1], 4 * MIB, ssd=ssd, host={"capacity": MIB}) as cache:
            chains = {"gone": chain("gone", 3), "kept": chain("kept", 3)}
            for tenant, keys in [*chains.items(), ("gone", [b"only in RAM"])]:
                await put(cache, keys, tenant=tenant)
            await cache.flush()
            while True:
                hits = [await get(cache, keys, tenant=tenant) for tenant, keys in chains.items()]
                hits.append(await get(cache, [b"only in RAM"], tenant="gone"))
                print(*(hit.by_tier.get("host", hit.blocks) for hit in hits), flush=True)
                sys.stdin.readline()  # which stops its event loop, so the purge cannot count on its help
    asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_purge_covers_the_ram_of_another_process_that_is_not_answering(store):
    with processes.started(_SERVER, store) as server:
        assert await asyncio.to_thread(server.stdout.readline) == "3 3 1\n"
        assert (await store_json("purge", store, "--tenant=gone"))["purged_blocks"] == 3
        assert (on_disk(store, chain("gone", 3)), on_disk(store, chain("kept", 3))) == (0, 3)
        print(file=server.stdin)
        assert await asyncio.to_thread(server.stdout.readline) == "0 3 0\n"


async def test_an_encrypted_store_is_purged_with_its_key_and_with_no_other(store, tmp_path):
    pytest.importorskip("cryptography")
    await fill(store, key_file=key_file(tmp_path))
    layout, before = layout_of(store), snapshot(store)
    for options, cause in [
        ([], "Give its key in --key-file"),
        (["--key-file", key_file(tmp_path, OTHER_KEY)], "--key-file holds the wrong key"),
        (["--key-file", KEY], "--key-file cannot be read"),
    ]:
        refused = await store_command("purge", store, "--everything", *options)
        assert refused.exit_code == 1 and cause in refused.stderr
        assert KEY[:16] not in refused.output and OTHER_KEY[:16] not in refused.output
    assert snapshot(store) == before

    await store_json("purge", store, "--namespace=second", "--key-file", key_file(tmp_path))
    assert await served(store, key_file=key_file(tmp_path)) == "abcd"
    assert (await store_command("purge", store, "--everything", env={"KVTIER_SSD_KEY": KEY})).exit_code == 0
    for content, stored_bytes in [(before, 18 * BLOCK), (snapshot(store), 0)]:
        raw = content["kvtier.store"]
        payloads = [raw[layout.data_offset(number) :][: layout.segment_bytes] for number in range(layout.segments)]
        assert sum(len(payload) - payload.count(0) for payload in payloads) == pytest.approx(stored_bytes, rel=0.01)


async def test_a_servers_variables_give_the_way_to_erase_and_nothing_else(store, tmp_path):
    await fill(store)
    theirs = {"HOST__CAPACITY": "200TiB", "SSD__CAPACITY": "1GiB", "SSD__TTL": "10ms", "SSD__ERASE": "overwrite"}
    variables = {f"KVTIER_{name}": value for name, value in theirs.items()}
    done = await store_command("purge", store, "--tenant=other", "--json", env=variables)
    assert '"erase": "overwrite"' in done.stdout and await served(store) == "abdef"


async def test_a_purge_that_cannot_erase_fails_and_the_next_one_finishes_it(store, monkeypatch):
    async def fail(*_):
        return False

    await fill(store)
    with monkeypatch.context() as patch:
        patch.setattr(SegmentEraser, "_apply", fail)
        failed = await store_command("purge", store, "--tenant=other")
        assert failed.exit_code == 1 and "bytes may still be in the store" in failed.stderr
        assert await served(store) == "abdef" and "c" in in_the_file(store)
    await store_json("purge", store, "--tenant=other")
    assert in_the_file(store) == "abdef"


async def test_a_purge_leaves_no_copy_in_the_draft_of_a_resize_that_was_cut_short(store):
    await fill(store)
    (draft := directory.draft_path(store, layout_of(store))).write_bytes((store / "kvtier.store").read_bytes())
    await store_json("purge", store, "--tenant=other")
    assert not draft.exists()


async def test_misuse_is_named_and_purges_nothing(store, tmp_path):
    await fill(store)
    before = snapshot(store)
    for options, cause in [
        ([], "exactly one of"),
        (["--tenant=other", "--namespace=test"], "exactly one of"),
        (["--tenant=other", "--everything"], "exactly one of"),
        (["--tenant=other", "--namespace=test", "--prefix=00"], "is --prefix-tenant"),
        (["--everything", "--prefix=00"], "needs one --namespace"),
        (["--namespace=test", "--prefix=d/0"], "a key in hex"),
        (["--namespace=test", "--prefix="], "a key in hex"),
        (["--namespace=test", "--prefix-tenant=other"], "only goes with --prefix"),
        (["--namespace="], "not empty"),
        (["--namespace-id=abcd"], "32 hex digits"),
        (["--everything", "--key-file", key_file(tmp_path)], "is not encrypted"),
    ]:
        refused = await store_command("purge", store, *options)
        assert refused.exit_code and cause in refused.stderr, options
    assert snapshot(store) == before
    assert "There is no store" in (await store_command("purge", tmp_path / "none", "--everything")).stderr
    assert not (tmp_path / "none").exists()
