import asyncio
import json
import shutil
from contextlib import nullcontext

import pytest
from click.testing import CliRunner

from kvtier import KVCache, KVSpec, KVTierError, Part, Settings, machine
from kvtier.cli import main
from tests.cli.commands import KEY, OTHER_KEY, key_file, snapshot, store_json
from tests.support import processes
from tests.support.blocks import MIB, prefilled, ssd_cache
from tests.support.host_pools import pool_cache


@pytest.fixture
def doctor(tmp_path):
    def run(*options, **settings):
        (path := tmp_path / "kv.json").write_text(json.dumps(settings, default=str))
        return CliRunner().invoke(main, ["doctor", "--settings", str(path), *options], catch_exceptions=False)

    return run


def checks(result):
    report = json.loads(result.stdout)
    assert report["ok"] == (result.exit_code == 0)
    return {check["name"]: check for check in report["checks"]}


def test_sound_settings_pass_and_nothing_is_left_behind(doctor, store, needs_uring):
    found = checks(doctor("--json", ssd={"path": store, "capacity": "16MiB", "io": "uring"}))
    assert ", ".join(found) == "io_uring, C module, huge pages, memlock, RAM, swap, O_DIRECT, disk, hints, volume"
    assert [found[name]["status"] for name in ("io_uring", "O_DIRECT", "RAM", "disk")] == ["ok"] * 4
    assert [path.name for path in store.parent.iterdir()] == ["kv.json"]


async def test_a_pool_is_checked_and_counts_once_for_all_processes(doctor, tmpfs, monkeypatch):
    monkeypatch.setattr(machine, "available_ram_bytes", lambda: 100 * MIB)
    host = {"capacity": "64MiB", "path": tmpfs}
    found = checks(doctor("--json", "--processes=8", host=host))
    assert [found[name]["status"] for name in ("host pool", "RAM")] == ["ok", "ok"] and not any(tmpfs.iterdir())
    async with pool_cache(tmpfs, 64 * MIB):
        monkeypatch.setattr(machine, "available_ram_bytes", lambda: 30 * MIB)
        assert checks(doctor("--json", "--processes=8", host=host))["host pool"]["status"] == "ok"
        assert doctor("--processes=8", host=host).exit_code == 0
        resized = checks(doctor("--json", host=host | {"capacity": "32MiB"}))["host pool"]
        assert resized["status"] == "warn" and "has 64 MiB" in resized["found"]
    assert "--shm-size" in checks(doctor("--json", host=host | {"capacity": "15TiB"}))["host pool"]["fix"]


def test_totals_are_shown_per_process_and_per_host(doctor, monkeypatch):
    monkeypatch.setattr(machine, "available_ram_bytes", lambda: 10 << 30)
    assert doctor(host={"capacity": "2GiB"}).exit_code == 0
    for result in (
        doctor("--processes=8", host={"capacity": "2GiB"}),
        doctor(host={"capacity": "2GiB"}, worker={"count": 8}),
    ):
        assert result.exit_code == 1
        assert "2 GiB of RAM per process, 16 GiB of RAM per host with 8 processes" in result.stdout
        assert "Fix: Lower host.capacity" in result.stdout


def test_a_host_that_will_be_slow_gets_warnings_with_fixes(doctor, tmpfs, monkeypatch):
    monkeypatch.setattr(machine, "huge_page_mode", lambda: "never")
    monkeypatch.setattr("kvtier.native.MODULE", None)
    monkeypatch.setattr(machine, "memlock_limit_bytes", lambda: 65536)
    result = doctor("--json", host={"capacity": "1MiB"}, ssd={"path": tmpfs, "capacity": "4MiB"})
    found = checks(result)
    slow = "O_DIRECT", "C module", "huge pages", "memlock"
    assert all(found[name]["status"] == "warn" and found[name]["fix"] for name in slow)
    assert result.exit_code == 0


async def test_what_would_not_open_fails(doctor, store, tmpfs):
    async with ssd_cache(store, 4 * MIB):
        pass
    assert "holds a store of 4 MiB" in doctor(ssd={"path": store}).stdout
    other_size = checks(doctor("--json", ssd={"path": store, "capacity": "8MiB"}))["capacity"]
    assert other_size["status"] == "warn" and "has 4MiB, and is used as it is" in other_size["found"]
    both = checks(doctor("--json", ssd={"path": [str(store), str(new := store.parent / "new")], "capacity": "10MiB"}))
    assert "A store of 6 MiB will be made" in both[f"disk {new}"]["found"] and "capacity" not in both
    for name, cause, settings in [
        ("disk", "is free", {"ssd": {"path": store.parent / "new", "capacity": "200TiB"}}),
        ("disk", "not a kvtier store", {"ssd": {"path": store.parent, "capacity": "8MiB"}}),
        ("O_DIRECT", "tmpfs", {"ssd": {"path": tmpfs, "capacity": "4MiB", "io": "uring"}}),
        ("HBM", "cuda:99", {"hbm": {"capacity": "1MiB", "device": "cuda:99"}}),
    ]:
        check = checks(doctor("--json", **settings))[name]
        assert check["status"] == "fail" and cause in check["found"]


@pytest.mark.parametrize(
    ("case", "required", "opens", "words"),
    [
        ("new", True, True, "on one filesystem"),
        ("one unmounted", True, True, "There is no directory"),
        ("one damaged", True, True, "would go on without"),
        ("both damaged", True, False, "no superblock"),
        ("both damaged", False, True, "0 of 2 would be used"),
        ("a copy", False, False, "one store twice"),
        ("other files", False, False, "is not empty"),
    ],
)
async def test_a_list_fails_exactly_if_a_cache_would_not_open_it(doctor, tmp_path, case, required, opens, words):
    a, b = paths = [tmp_path / name / "kv" for name in "ab"]
    if case != "new":
        await prefilled(paths, 2 * MIB, [])
    for path in {"one damaged": [b], "both damaged": paths}.get(case, []):
        (path / "kvtier.store").write_bytes(bytes(MIB))
    if case in ("one unmounted", "a copy", "other files"):
        shutil.rmtree(b.parent)
    if case == "a copy":
        shutil.copytree(a, b)
    if case == "other files":
        (b / "photos").mkdir(parents=True)
    ran = await asyncio.to_thread(doctor, ssd={"path": list(map(str, paths)), "capacity": "2MiB", "required": required})
    assert (ran.exit_code == 0) == opens and words in ran.stdout and "ssd.capacity is" not in ran.stdout
    with nullcontext() if opens else pytest.raises(KVTierError):
        async with ssd_cache(paths, 2 * MIB, ssd={"required": required}):
            pass


def test_directories_that_fit_one_filesystem_only_one_at_a_time_fail(doctor, tmp_path):
    capacity = shutil.disk_usage(tmp_path).free * 3 // 2
    found = checks(doctor("--json", ssd={"path": [tmp_path / "a", tmp_path / "b"], "capacity": capacity}))
    assert [found[name]["status"] for name in (f"disk {tmp_path / 'a'}", "drives")] == ["ok", "fail"]


def test_bad_settings_are_named_without_a_traceback(doctor):
    result = doctor(host={"capacity": "64", "size": 1})
    assert result.exit_code == 1
    assert "host.capacity: '64' has no unit" in result.stderr and "host.size: there is no such setting" in result.stderr


def test_a_seccomp_profile_that_forbids_io_uring_is_diagnosed():
    code = """
        from tests.support.seccomp import forbid_io_uring
        from kvtier.cli import main
        forbid_io_uring()
        main(["doctor"])
    """
    assert "allow io_uring_setup" in processes.run(code).stdout


SWAP = {"proc/meminfo": "MemAvailable: 4194304 kB\nSwapTotal: 1048576 kB\n"}
POD = SWAP | {"cgroup/pod/memory.current": 512 * MIB}


@pytest.mark.parametrize(
    ("files", "capacity", "status", "words"),
    [
        (SWAP, "3GiB", "ok", "fits without"),
        (SWAP, "3.5GiB", "warn", "may push the machine into swap"),
        (SWAP, "5GiB", "warn", "would push the machine into swap"),
        ({"proc/meminfo": "MemAvailable: 4194304 kB\nSwapTotal: 0 kB\n"}, "5GiB", "warn", "no swap"),
        (POD | {"cgroup/pod/memory.max": "max", "cgroup/pod/memory.high": "max"}, "2GiB", "ok", "fits without"),
        (POD | {"cgroup/pod/memory.max": 2048 * MIB}, "2GiB", "warn", "would push its cgroup into swap"),
        (POD | {"cgroup/pod/memory.high": 2048 * MIB}, "2GiB", "warn", "its cgroup has 1.5 GiB to spare"),
        (POD | {"cgroup/pod/memory.max": 2048 * MIB, "cgroup/pod/memory.swap.max": 0}, "2GiB", "warn", "no swap"),
    ],
)
def test_a_host_tier_that_would_be_swapped_gets_a_warning(
    doctor, tmp_path, monkeypatch, files, capacity, status, words
):
    for name, content in (files | {"proc/self/cgroup": "0::/pod/server"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "cgroup")
    check = checks(doctor("--json", host={"capacity": capacity}))["swap"]
    assert check["status"] == status and words in check["found"] and bool(check["fix"]) == (status == "warn")


@pytest.fixture
def volume(doctor, store, tmp_path, monkeypatch):
    def check(**variables):
        with monkeypatch.context() as patch:
            for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
                patch.delenv(name, raising=False)
            for name, value in ({"HOME": tmp_path} | variables).items():
                patch.setenv(name, str(value))
            return checks(doctor("--json", ssd={"path": store, "capacity": "4MiB"}))["volume"]

    return check


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"])
def test_a_store_on_the_volume_of_the_model_cache_gets_a_warning(volume, tmp_path, tmpfs, variable):
    shared = volume(**{variable: "~/models"})
    assert shared["status"] == "warn" and str(tmp_path / "models") in shared["found"] and variable in shared["fix"]
    assert volume(**{variable: tmpfs})["status"] == "ok"


def test_the_model_cache_is_looked_for_where_the_hub_keeps_it(volume, tmp_path, tmpfs):
    assert volume()["status"] == "ok"
    (tmp_path / ".cache/huggingface/hub").mkdir(parents=True)
    assert volume()["status"] == volume(HOME=tmpfs, XDG_CACHE_HOME=tmp_path / ".cache")["status"] == "warn"
    (tmp_path / "link").symlink_to(tmpfs)
    assert volume(HF_HOME=tmp_path, HF_HUB_CACHE=tmp_path / "link")["status"] == "ok"


async def test_a_missing_or_wrong_key_fails_and_is_never_shown(doctor, store, tmp_path, monkeypatch):
    pytest.importorskip("cryptography")
    right, wrong, plain = key_file(tmp_path), key_file(tmp_path, OTHER_KEY), tmp_path / "plain"
    right.chmod(0o600)
    await store_json("init", store, "--capacity=4MiB", "--key-file", right)
    await store_json("init", plain, "--capacity=4MiB")
    before = snapshot(store)

    def check(path, given):
        result = doctor("--json", ssd={"path": path, "capacity": "4MiB", "key_file": given})
        assert KEY[:16] not in result.output and OTHER_KEY[:16] not in result.output
        return checks(result)["key"]

    for path, given, status, words in [
        (store, right, "ok", "holds the store's key"),
        (tmp_path / "new", right, "ok", "will be encrypted"),
        (store, None, "fail", "is encrypted"),
        (store, wrong, "fail", "wrong key"),
        (store, KEY, "fail", "cannot be read"),
        (tmp_path / "new", tmp_path / "kv.json", "fail", "does not hold a key"),
        (plain, right, "fail", "was made without"),
    ]:
        assert (found := check(path, given))["status"] == status and words in found["found"]
    right.chmod(0o644)
    assert check(store, right)["status"] == "warn"
    monkeypatch.setenv("KVTIER_SSD_KEY", OTHER_KEY)
    assert "KVTIER_SSD_KEY holds the wrong key" in check(store, None)["found"]
    assert snapshot(store) == before


def hybrid(tmp_path, *more):
    """Return the options for a model with 64 bytes of rows a token, a window of 512 tokens and a state of 64 KiB."""
    parts = [
        Part("kv", 1, (2, 2, 8), "float16"),
        Part("local", 1, (2, 2, 8), "float16", window=512),
        Part("ssm", 1, (4, 4096), "float32", state=True),
        *more,
    ]
    (file := tmp_path / "parts.json").write_text((spec := KVSpec(model="m", parts=parts)).model_dump_json())
    return spec, ("--json", f"--model={file}", "--conversation-tokens=512")


async def test_a_tier_holds_as_many_conversations_as_the_doctor_says(doctor, tmp_path):
    import torch

    spec, options = hybrid(tmp_path)
    room = json.loads(doctor(*options, host={"capacity": "1MiB"}).stdout)["room"]["host"]
    assert (room["tokens"], room["conversations"], room["checkpoint_bytes"]) == (16384, 8, 96 << 10)
    kv = {part.name: torch.zeros(spec.shape(512, part.name), dtype=getattr(torch, part.dtype)) for part in spec.parts}
    async with KVCache(spec, Settings(host={"capacity": "1MiB"})) as cache:
        for count in range(1, 10):
            await cache.put([count] * 512, kv)
            whole = [cache.lookup([number] * 512) == 512 for number in range(1, count + 1)]
            assert sum(whole) == min(count, room["conversations"])


def test_ranks_each_bring_their_memory_and_share_the_store(doctor, tmp_path, store):
    tiers = {"host": {"capacity": "1MiB"}, "ssd": {"path": store, "capacity": "64MiB"}}
    one, two, four = (
        json.loads(doctor(*hybrid(tmp_path)[1], f"--tensor-parallel={ranks}", **tiers).stdout)["room"]
        for ranks in (1, 2, 4)
    )
    assert [room["host"]["tokens"] for room in (one, two, four)] == [16384, 32768, 32768]  # there are only 2 KV heads
    assert one["ssd"] == two["ssd"] and 32 * MIB < one["ssd"]["size_bytes"] < 64 * MIB


def test_a_store_holds_more_bfloat16_unless_compression_is_off(doctor, store):
    tiers = {"host": {"capacity": "1GiB"}, "ssd": {"path": store, "capacity": "64MiB"}}
    model = "--json", "--layers=1", "--kv-heads=2", "--head-dim=256"
    packed, raw = (json.loads(doctor(*model, compression=mode, **tiers).stdout)["room"] for mode in ("on", "off"))
    assert packed["host"] == raw["host"] and (packed["ssd"]["packing_ratio"], raw["ssd"]["packing_ratio"]) == (1.39, 1)
    assert packed["ssd"]["tokens"] / raw["ssd"]["tokens"] == pytest.approx(1.39, rel=0.02)


def test_a_checkpoint_that_does_not_fit_warns_and_a_chunk_that_does_not_suit_fails(doctor, tmp_path):
    found = checks(doctor(*hybrid(tmp_path)[1], host={"capacity": "64KiB"}))["host room"]
    assert found["status"] == "warn" and "windows and states" in found["found"] and "2 times" in found["fix"]
    _, options = hybrid(tmp_path, Part("index", 1, (8,), "uint8", every=128))
    assert checks(doctor(*options))["model"]["status"] == "ok"
    found = checks(doctor(*options, chunk_tokens=64))["model"]
    assert found["status"] == "fail" and "multiple of 128" in found["fix"]
    assert doctor("--dtype=fp8_e4m3").exit_code == 2
