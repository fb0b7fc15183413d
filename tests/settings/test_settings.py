import codecs
import json
import logging
import sys

import pydantic
import pytest

import kvtier
from kvtier import KVTierError, Settings
from kvtier.engine.footprint import Footprint
from kvtier.settings.url import parse_url

GIB = 1 << 30
VALUES = {"chunk_tokens": 64, "host": {"capacity": "64GiB"}, "ssd": {"path": "/mnt/kv é", "capacity": "1TiB"}}
FILES = {
    "kv.toml": 'chunk_tokens = 64\n[host]\ncapacity = "64gib"\n[ssd]\npath = "/mnt/kv é"\ncapacity = "1 TiB"\n',
    "kv.yaml": "chunk_tokens: 64\nhost:\n  capacity: 64 GiB\nssd:\n  path: /mnt/kv é\n  capacity: 1Ti\n",
    "KV.JSON": json.dumps(VALUES, indent=2, ensure_ascii=False),
}
SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_however_it_was_saved(tmp_path, name, saved):
    (tmp_path / name).write_bytes(SAVED[saved](FILES[name]))
    assert Settings.from_file(tmp_path / name) == Settings(**VALUES)


@pytest.mark.parametrize("size", ["64GiB", "64gib", " 64 GiB ", "64Gi", "65536MiB", "0.0625TiB", 64 * GIB])
def test_sizes_as_people_write_them(size):
    assert Settings(host={"capacity": size}).host.capacity == 64 * GIB


def test_decimal_units_are_decimal():
    assert Settings(host={"capacity": "2GB"}).host.capacity == 2 * 10**9


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"host": {"capacity": "68719476736"}}, "host.capacity(?s:.*)no unit"),
        ({"host": {"capacity": "64G"}}, "ambiguous"),
        ({"host": {"capacity": 64}}, "counts bytes"),
        ({"host": {"capacity": "-1GiB"}}, "not a size"),
        ({"host": {"capacity": True}}, "not a size"),
        ({"host": {"capacity": "1GiB", "capacty": 1}}, "host.capacty"),
        ({"hots": {}}, "hots"),
        ({"ssd": {"capacity": "1GiB"}}, "ssd.path"),
        ({"ssd": {"path": "kv", "io": "fast"}}, "ssd.io"),
        ({"hbm": {"capacity": "1GiB", "device": "gpu"}}, "hbm.device"),
        ({"transfer": {"timeout": "soon"}}, "transfer.timeout"),
        ({"worker": {"rank": 2, "count": 2}}, "worker.rank"),
        ({"chunk_tokens": 0}, "chunk_tokens"),
    ],
)
def test_a_bad_setting_is_refused_by_name(values, named):
    with pytest.raises(pydantic.ValidationError, match=named):
        Settings(**values)


def test_keywords_override_variables_which_override_a_file(tmp_path, monkeypatch):
    (tmp_path / "kv.toml").write_text(FILES["kv.toml"])
    monkeypatch.setenv("KVTIER_SSD_CAPACITY", "2TiB")
    monkeypatch.setenv("KVTIER_HOST__CAPACITY", "2GiB")
    found = Settings.from_file(tmp_path / "kv.toml", host={"capacity": "3GiB"})
    assert (found.chunk_tokens, str(found.ssd.path)) == (64, "/mnt/kv é")
    assert (found.ssd.capacity, found.host.capacity) == (2048 * GIB, 3 * GIB)


@pytest.mark.parametrize("name", ["KVTIER_CHUNK_TOKEN", "KVTIER_HOST_CAPACTY"])
def test_a_misspelt_variable_is_refused(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    with pytest.raises(pydantic.ValidationError, match=r"(?i)chunk_token|capacty"):
        Settings()


def test_a_tenants_name_never_loses_its_case_in_a_variable(monkeypatch):
    monkeypatch.setenv("KVTIER_QUOTA_TENANT_SHARES", '{"Acme": 0.5}')
    assert Settings().quota.tenant_shares == {"Acme": 0.5}
    monkeypatch.setenv("KVTIER_QUOTA__TENANT_SHARES__Acme", "0.5")
    with pytest.raises(KVTierError, match="JSON in KVTIER_QUOTA_TENANT_SHARES"):
        Settings()


def test_what_kubernetes_injects_is_ignored(monkeypatch):
    expected = Settings()
    for name in ("PORT", "SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_80_TCP_ADDR", "METRICS_SERVICE_PORT"):
        monkeypatch.setenv(f"KVTIER_{name}", "tcp://10.0.0.1:80")
    assert Settings() == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("kv.ini", "", "must end in"),
        ("kv.toml", "[host", "Cannot read"),
        ("kv.yaml", "host: {}\nhost: {}", "twice"),
        ("kv.json", "[1]", "top level"),
        ("kv.json", " " * 2**21, "larger than"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(KVTierError, match=cause):
        Settings.from_file(tmp_path / name)


def test_a_tier_that_is_not_named_is_off():
    assert Settings().host.capacity == 256 << 20
    assert Settings(ssd={"path": "kv"}).host is None


def test_settings_survive_their_own_dump():
    settings = Settings(**VALUES)
    assert Settings(**json.loads(settings.model_dump_json())) == settings


async def test_totals_are_shown_per_process_and_per_host(caplog):
    caplog.set_level(logging.INFO, "kvtier")
    async with kvtier.BlockCache("x", Settings(host={"capacity": "2MiB"}, worker={"count": 4})) as cache:
        assert cache.stats()["memory"]["host_ram_bytes"] == 8 << 20
    assert "2 MiB of RAM per process, 8 MiB of RAM per host with 4 processes" in caplog.text
    assert Footprint.of(Settings(hbm={"capacity": "1GiB"})).process_ram_bytes == 0


@pytest.mark.parametrize("rate", ["500MiB/s", "500 mib / s", "500MiB", "500Mi/sec", 500 << 20])
def test_a_rate_may_be_written_in_several_ways(rate):
    assert Settings(transfer={"ssd_write_rate": rate}).transfer.ssd_write_rate == 500 << 20


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"transfer": {"ssd_read_rate": "500/s"}}, "has no unit"),
        ({"transfer": {"ssd_read_rate": "500Mb/s"}}, "counts bits"),
        ({"transfer": {"ssd_read_rate": "10Gbps"}}, "counts bits"),
        ({"transfer": {"hbm_read_rate": 500}}, "at least|between 64KiB"),
        ({"transfer": {"prefetch_share": 25}}, "prefetch_share"),
        ({"long_context": {"slots": 0}}, "slots"),
        ({"overload": {"enter_share": 0.4}}, "must be below overload.enter_share"),
        ({"ssd": {"path": "p", "write_burst": "1GiB"}}, "a part of ssd.write_budget_per_day"),
    ],
)
def test_bad_rates_and_limits_name_their_cause(settings, cause):
    with pytest.raises(pydantic.ValidationError, match=cause):
        Settings(**settings)


def test_a_section_with_an_underscore_can_be_set_by_variable(monkeypatch):
    monkeypatch.setenv("KVTIER_LONG_CONTEXT_SLOTS", "5")
    monkeypatch.setenv("KVTIER_LONG_CONTEXT__THRESHOLD_TOKENS", "9")
    assert (Settings().long_context.slots, Settings().long_context.threshold_tokens) == (5, 9)


@pytest.mark.parametrize(
    ("url", "servers", "login"),
    [
        ("valkey://cache", "cache:6379", (None, None)),
        (" REDIS://:s3cr3t@10.0.0.1:7000/2\n", "10.0.0.1:7000", (None, "s3cr3t")),
        ("valkeys://me:s3cr3t/?#@:%25@a:1,[::1]:2?ssl_check_hostname=false", "a:1,[::1]:2", ("me", "s3cr3t/?#@:%")),
    ],
)
def test_a_url_is_read_and_its_password_is_not_shown(monkeypatch, url, servers, login):
    monkeypatch.setenv("KVTIER_SHARED_URL", url)
    settings = kvtier.Settings()
    address = parse_url(settings.shared.url.get_secret_value())
    assert (str(address), (address.username, address.password), settings.host) == (servers, login, None)
    assert "s3cr3t" not in f"{settings!r} {settings} {settings.model_dump()} {settings.model_dump_json()} {address!r}"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3cr3t:6379", "must look like"),
        ("http://:s3cr3t@host", "must look like"),
        ("valkey://user:s3cr3t", "a host and a port"),
        ("valkey://:s3cr3t@host:65536", "a host and a port"),
        ("valkey://s3cr3t@host", "no password"),
        ("valkey://:s3cr3t@host/zero", "number of a database"),
        ("valkeys://:s3cr3t@host?ssl_ca_certs=ca@prod.pem", "as %40"),
        ("valkey://host?password=s3cr3t", "for TLS"),
        ("valkeys://host?password=s3cr3t", "takes only the options"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        kvtier.Settings(shared={"url": url})
    assert "s3cr3t" not in str(caught.value)


@pytest.mark.parametrize("shared", [{"url": "http://:s3cr3t@h"}, {"uri": "valkey://:s3cr3t@h"}, "valkey://:s3cr3t@h"])
def test_a_refused_password_is_not_kept_in_the_errors_details(shared):
    with pytest.raises(ValueError, match="shared") as caught:
        kvtier.Settings(shared=shared)
    assert "s3cr3t" not in f"{caught.value.errors()} {caught.value.json()}"


def test_a_broken_yaml_file_is_not_quoted(tmp_path):
    (path := tmp_path / "kv.yaml").write_text('shared:\n  url: "valkey://:s3cr3t@h\n')
    with pytest.raises(kvtier.KVTierError, match="at line") as caught:
        kvtier.Settings.from_file(path)
    assert "s3cr3t" not in str(caught.value)


async def test_a_shared_tier_without_its_client_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "valkey", None)
    with pytest.raises(kvtier.KVTierError, match=r"kvtier\[valkey\]"):
        await kvtier.BlockCache("test", kvtier.Settings(shared={"url": "valkey://127.0.0.1:1"})).open()
