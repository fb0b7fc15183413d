import json
import shlex
import shutil

import pytest
from click.testing import CliRunner

from kvtier.cli import main
from kvtier.integrations.vllm import config, version
from tests.cli.test_doctor import checks
from tests.support.blocks import MIB

OF_VLLM = "vLLM /dev/shm flags connector tier RAM_tier shutdown hosts hashes metrics"


@pytest.fixture(autouse=True)
def host(monkeypatch):
    real = shutil.disk_usage
    monkeypatch.setattr(version, "installed_version", lambda: "0.36.0")
    monkeypatch.setattr(shutil, "disk_usage", lambda at: (96 * MIB, 0, 64 * MIB) if at == "/dev/shm" else real(at))
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


@pytest.fixture
def path(tmp_path):
    settings = {"host": {"capacity": "40MiB"}, "ssd": {"path": str(tmp_path / "store"), "capacity": "64MiB"}}
    (path := tmp_path / "kv.json").write_text(json.dumps(settings))
    return path


def doctor(*options):
    return CliRunner().invoke(main, ["doctor", "--json", *map(str, options)], catch_exceptions=False)


def problems(*options):
    found = [own for own in checks(doctor(*options)).values() if own["name"].replace(" ", "_") in OF_VLLM.split()]
    assert found and all(own["fix"] for own in found if own["status"] != "ok")
    return ", ".join(f"{own['status']} {own['name']}" for own in found if own["status"] != "ok")


def test_the_printed_flags_pass_and_name_the_settings(path):
    flags = f"vllm serve org/name --api-key secret \\\n {shlex.join(config.flags(path))}"
    for text in flags, json.dumps(config.transfer_config(path)):
        assert problems("--vllm-flags", text) == ""
    result = doctor("--vllm-flags", flags)
    assert checks(result)["disk"]["status"] == "ok" and "secret" not in result.output
    several = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [{}, json.loads(text)]}}
    assert problems("--vllm-flags", json.dumps(several)) == ""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('"OffloadingConnector"', '"Mine"', "fail connector"),
        ("kv_connector_module_path", "other", "fail connector"),
        ("recompute", "fail", "warn connector"),
        ("--kv-transfer-config", "--config", "fail connector, warn flags"),
        ("KVTier", "fs", "fail tier"),
        ("Tiering", "CPU", "fail tier"),
        (str(40 * MIB), '"much"', "fail RAM tier"),
        (str(40 * MIB), str(MIB), "warn RAM tier"),
        ("10$", "10 --kv-offloading-size 0.5", "fail /dev/shm, warn RAM tier"),
        ("10$", "0", "warn shutdown"),
        ("10$", "10 -n 2", "fail hosts"),
        ("10$", "10 --nnodes=2 -dp 2 -dpl 1", ""),
        ("10$", "10 --data_parallel_size 2", "fail /dev/shm"),
        ("10$", "10 --distributed-executor-backend ray", "fail hosts"),
        ("10$", "10 --distributed-executor-backend external_launcher", ""),
        ("10$", "10 --distributed-executor-backend external_launcher -tp 2", "fail hosts"),
        ("10$", "10 -dp 2 -dpl 1 -dpb ray", "fail hosts"),
        ("10$", "10 --nnodes 2 -dp 2", ""),
        ("10$", "10 -dp 8 --data-parallel-rank 3", ""),
        ("10$", "10 --kv-offloading-size 0.01 --kv-offloading-backend lmcache", "warn RAM tier, fail connector"),
        ("10$", "10 --prefix-caching-hash-algo xxhash_cbor", "warn hashes"),
        ("10$", "10 --disable-log-stats", "warn metrics"),
    ],
)
def test_each_mistake_in_the_flags_is_named(path, old, new, expected):
    flags = f"{shlex.join(config.flags(path))}$".replace(old, new).removesuffix("$")
    assert problems("--settings", path, "--vllm-flags", flags) == expected


def test_the_version_and_shared_memory_are_checked_without_flags(path, monkeypatch):
    assert problems("--settings", path, "--vllm") == ""
    assert "vllm_offload_" in checks(doctor("--settings", path, "--vllm", "--processes", 2))["/dev/shm"]["fix"]
    for installed in "0.37.0", None:
        monkeypatch.setattr(version, "installed_version", lambda installed=installed: installed)
        assert problems("--settings", path, "--vllm") == "fail vLLM"


def test_flags_for_other_settings_get_a_warning(path):
    (other := path.with_name("other.json")).write_text(path.read_text().replace("64MiB", "32MiB"))
    assert problems("--settings", other, "--vllm-flags", shlex.join(config.flags(path))) == "warn tier"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("--model 'open", "cannot be split"),
        ('--kv-transfer-config {"a": 1}', "not JSON"),
        ("--kv-transfer-config []", "JSON object"),
        ("--nnodes two", "--nnodes"),
    ],
)
def test_flags_that_cannot_be_read_are_refused(text, cause):
    result = doctor("--vllm-flags", text)
    assert result.exit_code and cause in result.output
