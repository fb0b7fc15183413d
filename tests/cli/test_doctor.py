import json

import pytest
from click.testing import CliRunner

from kvtier.cli import main
from kvtier.devices import machine
from tests.support import processes
from tests.support.blocks import MIB, ssd_cache


@pytest.fixture
def doctor(tmp_path):
    def run(*options, **settings):
        (path := tmp_path / "kv.json").write_text(json.dumps(settings, default=str))
        return CliRunner().invoke(main, ["doctor", "--settings", str(path), *options])

    return run


def checks(result):
    report = json.loads(result.stdout)
    assert report["ok"] == (result.exit_code == 0)
    return {check["name"]: check for check in report["checks"]}


def test_sound_settings_pass_and_nothing_is_left_behind(doctor, store, needs_uring):
    found = checks(doctor("--json", ssd={"path": store, "capacity": "16MiB", "io": "uring"}))
    assert list(found) == ["io_uring", "C module", "huge pages", "memlock", "RAM", "O_DIRECT", "disk", "hints"]
    assert [found[name]["status"] for name in ("io_uring", "O_DIRECT", "RAM", "disk")] == ["ok"] * 4
    assert [path.name for path in store.parent.iterdir()] == ["kv.json"]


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
    for name, cause, settings in [
        ("disk", "was made with 4MiB", {"ssd": {"path": store, "capacity": "8MiB"}}),
        ("disk", "is free", {"ssd": {"path": store.parent / "new", "capacity": "200TiB"}}),
        ("disk", "not a kvtier store", {"ssd": {"path": store.parent, "capacity": "8MiB"}}),
        ("O_DIRECT", "tmpfs", {"ssd": {"path": tmpfs, "capacity": "4MiB", "io": "uring"}}),
        ("HBM", "cuda:99", {"hbm": {"capacity": "1MiB", "device": "cuda:99"}}),
    ]:
        check = checks(doctor("--json", **settings))[name]
        assert check["status"] == "fail" and cause in check["found"]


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
