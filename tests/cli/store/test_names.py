"""Seeing and purging models and adapters by name."""

# ruff: noqa: F811

import json

import pytest

import kvtier
from tests.cli.commands import OTHER_KEY, key_file, snapshot, store_command, store_json
from tests.frozen import contents, reader
from tests.frozen.calls import get_prompt, settings_for
from tests.frozen.test_format_1 import frozen, kind, plain_only  # noqa: F401
from tests.support.blocks import BLOCK, MIB, chain, get, on_disk, put, tier, until
from tests.tiers.shared.fleet import node

MODELS = {  # each chain's model, revision, rank and adapter
    "a": ("org/old", "r1", 0, None),
    "b": ("org/old", "r1", 1, None),
    "c": ("org/old", "r1", 1, "sql"),
    "d": ("org/old", "r2", 0, "chat"),
    "e": ("org/new", "r1", 0, None),
    "f": ("org/new", "r1", 0, "sql"),
}
CHAINS = {name: chain(name, 2) for name in MODELS}


def rank_of(name, **settings):
    model, revision, rank, _ = MODELS[name]
    about = {"model": model, "revision": revision, "tp_rank": rank, "tp_size": 2}
    return kvtier.BlockCache(f"{model} {revision} {rank}", kvtier.Settings(**settings), about=about)


def on(store, **ssd):
    return {"ssd": {"path": store, "capacity": 4 * MIB, **ssd}}


async def fill(names=MODELS, **settings):
    for name in names:
        async with rank_of(name, **settings) as cache:
            await put(cache, CHAINS[name], adapter=MODELS[name][3], tenant="acme" if name in "cd" else None)


def in_the_file(*drives):
    return "".join(name for name, keys in CHAINS.items() if any(on_disk(drive, keys) for drive in drives))


def listed(found):
    return sorted(
        (own["model"], own["revision"], own["rank"], own["blocks"], *(each["name"] for each in own["adapters"]))
        for own in found["namespaces"]
    )


LISTED = [
    ("org/new", "r1", "tp 0/2", 4, "sql"),
    ("org/old", "r1", "tp 0/2", 2),
    ("org/old", "r1", "tp 1/2", 4, "sql"),
    ("org/old", "r2", "tp 0/2", 2, "chat"),
]


async def test_models_are_listed_and_purged_by_name_on_all_ranks_and_drives(tmp_path):
    drives = [tmp_path / "one", tmp_path / "two"]
    await fill(**on(drives, capacity=8 * MIB))
    found = await store_json("inspect", *drives)
    assert listed(found) == LISTED and sum(drive["blocks"] for drive in found["drives"]) == found["blocks"] == 12
    assert all(own["size_bytes"] == own["blocks"] * BLOCK for own in found["namespaces"])
    lines = [line.split() for line in (await store_command("inspect", *drives)).stdout.splitlines()]
    assert ["org/old", "r2", "tp", "0/2", "32", "KiB"] in [line[:6] for line in lines]
    for options, left in [
        (["--adapter=sql", "--model=org/new"], "abcde"),
        (["--model=org/old", "--revision=r2"], "abce"),
        (["--model=org/old"], "e"),
        (["--model=org/old"], "e"),  # a purge can be repeated
    ]:
        assert (await store_json("purge", *drives, *options))["warnings"] == []
        assert in_the_file(*drives) == left


async def test_a_wrong_name_fails_with_the_nearest_and_purges_nothing(store):
    await fill("acf", **on(store))
    before = snapshot(store)
    for options, said in [
        (
            ["--model=org/new", "--model=org/olf"],
            "No model is named 'org/olf', so nothing was purged. Nearest: 'org/old'",
        ),
        (["--model=org/old", "--revision=r3"], "Nearest: 'r1'."),
        (["--adapter=SQL"], "Nearest: 'sql'."),
        (["--namespace=org/old"], "takes --model"),
    ]:
        refused = await store_command("purge", store, *options)
        assert refused.exit_code == 1 and said in refused.stderr
    assert (await store_command("purge", store, "--revision=r1")).exit_code == 2
    assert (await store_command("purge", store, "--model=org/old", "--tenant=acme")).exit_code == 2
    assert snapshot(store) == before
    for options, left in [(["--tenant=acme"], "af"), (["--adapter=sql"], "a")]:
        await store_json("purge", store, *options)
        assert in_the_file(store) == left


async def test_an_adapter_leaves_a_running_caches_ram_and_its_other_blocks_stay(store):
    torch = pytest.importorskip("torch")
    spec = kvtier.KVSpec(model="org/model", layers=1, kv_heads=1, head_dim=4, dtype="float32")
    settings = kvtier.Settings(chunk_tokens=4, host={"capacity": MIB}, **on(store, min_prefix_tokens=100))
    tokens, adapters = list(range(8)), [None, "sql", b"\x01\xff", "x" * 4096]
    async with kvtier.KVCache(spec, settings) as cache:
        for adapter in adapters:
            await cache.put(tokens, torch.ones(spec.shape(8)), adapter=adapter)
        await cache.flush()
        assert tier(cache, "ssd")["blocks"] == 0
        for options, held in [
            (["--adapter=sql"], [8, 0, 8, 8]),
            (["--adapter=01ff", "--adapter", adapters[3]], [8, 0, 0, 0]),
            (["--model=org/model"], [0, 0, 0, 0]),
        ]:
            await store_json("purge", store, *options)
            assert [await cache.find(tokens, adapter=adapter) for adapter in adapters] == held


async def test_a_pool_that_no_process_has_open_loses_a_model_too(store, tmpfs, tmp_path):
    settings = {"host": {"path": str(tmpfs), "capacity": MIB}} | on(str(store), min_prefix_tokens=10**5)
    await fill("cf", **settings)
    (file := tmp_path / "kv.json").write_text(json.dumps(settings))
    await store_json("purge", "--settings", file, "--model=org/old")
    for name, blocks in ("c", 0), ("f", 2):
        async with rank_of(name, **settings) as cache:
            assert (await get(cache, CHAINS[name], tenant="acme" if name == "c" else None)).blocks == blocks


async def test_names_stay_text(store):
    name = "-\x1b[2J\n\u202e\udcff é\\"
    async with kvtier.BlockCache(name, kvtier.Settings(**on(store))) as cache:
        await put(cache, CHAINS["a"], adapter=name, tenant="a secret tenant")
    (own,) = (await store_json("inspect", store))["namespaces"]
    assert own["model"] == own["adapters"][0]["name"] == name
    for result in await store_command("inspect", store), await store_command("purge", store, "--model=x"):
        assert r"-\x1b[2J\n\u202e\udcff é\\" in result.output and "\x1b" not in result.output
    _, entries, adapters = reader.Store(store).catalog()
    assert [entry[3] for entry in entries] == [{"namespace": name}] and adapters[0][0] == name
    assert (await store_json("purge", store, f"--model={name}"))["purged_blocks"] == 2


async def test_an_encrypted_store_shows_names_only_with_its_key(store, tmp_path):
    pytest.importorskip("cryptography")
    await fill("c", **on(store, key_file=(key := key_file(tmp_path))))
    for options, why in ([], "no key was given"), (["--key-file", key_file(tmp_path, OTHER_KEY)], "another key"):
        shown = (await store_command("inspect", store, *options)).stdout
        assert why in shown and "(no name)" in shown and "org/old" not in shown and "sql" not in shown
    assert "Give its key in --key-file" in (await store_command("purge", store, "--model=org/old")).stderr
    assert listed(await store_json("inspect", store, "--key-file", key)) == [("org/old", "r1", "tp 1/2", 2, "sql")]
    assert reader.Store(store, bytes.fromhex(key.read_text())).catalog()[2][0][0] == "sql"
    (unnamed,) = (await store_json("inspect", store))["namespaces"]
    assert (await store_json("purge", store, "--namespace-id", unnamed["id"], "--key-file", key))["purged_blocks"] == 2


@plain_only
async def test_a_purge_by_name_tells_of_the_blocks_of_format_1_that_it_cannot_judge(frozen, kind):
    pytest.importorskip("torch")
    refused = await store_command("purge", frozen, "--model", (prompt := contents.PROMPTS[0]).spec["model"])
    assert refused.exit_code == 1 and "blocks have no name" in refused.stderr
    (adapted,) = (own for own in contents.PROMPTS if own.adapter == "lora-1")
    assert await get_prompt(settings_for(frozen, kind), adapted) == adapted.dense()
    assert "from before kvtier tagged" in (await store_command("purge", frozen, "--adapter=lora-1")).stderr
    done = await store_command("purge", frozen, "--model", prompt.spec["model"], "--json")
    (warning,) = json.loads(done.stdout)["warnings"]
    assert done.exit_code == 0 and "blocks have no name" in warning and warning in done.stderr
    assert await get_prompt(settings_for(frozen, kind), adapted) != adapted.dense()


@pytest.mark.valkey
@pytest.mark.parametrize("is_encrypted", [False, True])
async def test_a_fleet_is_purged_by_name_from_a_node_that_never_ran_the_model(valkey, tmp_path, is_encrypted):
    shared = {"url": valkey.url, "timeout": 20} | ({"key_file": str(key_file(tmp_path))} if is_encrypted else {})
    await fill("abde", shared=shared)
    (file := tmp_path / "kv.json").write_text(json.dumps({"shared": shared}))
    await fill("cf", shared=shared)
    assert valkey("LLEN", "kvtier:names") == 7  # four namespaces, and the three that came to have an adapter
    # A get names no adapter, and still copies the blocks to this node's flash as the adapter's.
    async with rank_of("f", shared=shared, **on(store := tmp_path / "store")) as cache:
        assert (await get(cache, CHAINS["f"])).by_tier == {"shared": 2} and await cache.flush()
        assert in_the_file(store) == "f"
        assert "Nearest: 'org/old'" in (await store_command("purge", "--settings", file, "--model=old")).stderr
        assert (await store_json("purge", "--settings", file, "--adapter=sql"))["warnings"] == []
        assert len(valkey.heads()) == 8
        await until(lambda: not in_the_file(store))
    await store_json("purge", "--settings", file, "--model=org/old")
    assert len(valkey.heads()) == 2
    valkey("DEL", "kvtier:names")
    assert "2 blocks have no name" in (await store_command("purge", "--settings", file, "--model=org/new")).stderr


@pytest.mark.valkey
async def test_a_running_node_gives_its_names_back_to_a_server_that_has_restarted(valkey):
    async with node(valkey):
        assert valkey("LLEN", "kvtier:names") == 1
        valkey.kill()
        valkey.start()
        await until(lambda: valkey("LLEN", "kvtier:names") == 1)
