import codecs
import json
import logging

import pydantic
import pytest

import kvtier
from kvtier import KVTierError, Settings
from kvtier.engine.footprint import Footprint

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
