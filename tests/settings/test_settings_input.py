"""A setting means what its writer meant, or is refused by name, quickly and in few words."""

import json
from pathlib import Path

import pydantic
import pytest
import yaml

from kvtier import KVTierError, Settings
from kvtier.settings import problems, yaml_files

REFUSED = (KVTierError, pydantic.ValidationError)
PATHS = [("ssd", "path"), ("ssd", "key_file"), ("shared", "key_file"), ("trace", "path")]
NEEDED = {"ssd": {"path": "kv"}, "shared": {"url": "valkey://host"}, "trace": {"path": "trace"}}


@pytest.fixture
def load(tmp_path):
    def load(text, suffix="yaml"):
        (path := tmp_path / f"kv.{suffix}").write_text(text)
        return Settings.from_file(path)

    return load


def with_path(section, name, value):
    return getattr(getattr(Settings(**{section: NEEDED[section] | {name: value}}), section), name)


@pytest.mark.parametrize(
    "text",
    [
        *("file:///mnt/my kv", "FILE:/mnt/my%20kv/", "file://localhost/mnt/my kv", Path("file:///mnt/my kv")),
        *("$DRIVE/my kv", "${DRIVE}/my kv", "file://$DRIVE/my kv", "~/my kv", " /mnt/my kv\n"),
    ],
    ids=repr,
)
def test_a_path_is_the_place_that_was_meant(monkeypatch, text):
    monkeypatch.setenv("DRIVE", "/mnt")
    monkeypatch.setenv("HOME", "/mnt")
    assert {with_path(*setting, text) for setting in PATHS} == {Path("/mnt/my kv")}


@pytest.mark.parametrize(
    ("cause", "values"),
    [
        ("list", ["/a,/b", "/a, /b", "/a:/b", "/a;/b", "/a /b", "a,b", "a:b", "/a,", '["/a"]']),
        ("this machine", ["s3://bucket/kv", "nas:/export", "file://mnt/kv", "file:kv", "C:\\kv", Path("s3://b/kv")]),
        ("variable", ["$UNSET/kv", "${UNSET}/kv", "/mnt/$BLANK", "${UNSET:-/mnt}/kv", "$(POD)/kv"]),
        ("placeholder", ["/mnt/kv{rank}", "/mnt/{{ dir }}/kv", "%TEMP%/kv", "/mnt/kv%d", "<dir>/kv", "$NESTED"]),
        ("placeholder", ["/mnt/$1", "/mnt/kv.$$"]),
        ("list", ["/a|/b"]),
        ("this machine", ["\\\\nas\\kv", "localhost:6379", "10.0.0.1:6379"]),
        ("invisible", ["\ufeff/mnt/kv", "/mnt/kv\u200b"]),
        ("other text", ["=/mnt/kv", "path=/mnt/kv", "(/mnt/kv)", "--capacity"]),
        ("size", ["/mnt/kv:100GiB"]),
        ("wildcard", ["/mnt/nvme*/kv", "/mnt/nvme[0-3]"]),
        ("quotation", ['"/mnt/kv"', "'/mnt/kv'", "\u201c/mnt/kv\u201d"]),
        ("comment", ["/mnt/kv # the fast drive"]),
        ("no home", ["~no-such-user/kv", "./~/kv"]),
        ("must name", ["", " ", "None", "null", 8, False]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_path_that_would_lead_elsewhere_is_refused_by_name(monkeypatch, cause, values):
    monkeypatch.setenv("BLANK", "")
    monkeypatch.setenv("NESTED", "$HOME/kv")
    for section, name in PATHS:
        for value in values:
            with pytest.raises(pydantic.ValidationError, match=rf"{section}\.{name}\n.*{cause}"):
                with_path(section, name, value)


def test_a_variable_in_a_url_is_not_taken_for_the_password():
    with pytest.raises(pydantic.ValidationError, match=r"shared\.url\n.*KVTIER_SHARED_URL"):
        Settings(shared={"url": "valkey://:${PASSWORD}@host"})


def test_an_odd_name_that_exists_and_a_device_with_colons_are_taken(tmp_path):
    (odd := tmp_path / "lr=1,bs={2}$x").mkdir()
    for path in odd / "kv", Path("/dev/disk/by-path/pci-0000:01:00.0-nvme-1"), Path("runs/12:30/bob's kv"):
        assert with_path("ssd", "path", str(path)) == path


@pytest.mark.parametrize("number", [5, 0.5, 800, 4096, 13000, 13000.0, 65536, 512000])
def test_a_bare_size_that_was_meant_in_a_larger_unit_is_refused(load, monkeypatch, number):
    for section, name in ("host", "capacity"), ("trace", "max_size"), ("transfer", "ssd_read_rate"):
        values, refusal = {section: NEEDED.get(section, {}) | {name: number}}, rf"{section}\.{name}\n.*no unit"
        for suffix in "json", "yaml":
            with pytest.raises(pydantic.ValidationError, match=refusal):
                load(json.dumps(values), suffix)
        with monkeypatch.context() as patch, pytest.raises(pydantic.ValidationError, match=refusal):
            patch.setenv(f"KVTIER_{section.upper()}", json.dumps(values[section]))
            Settings()
        if number < 16384:
            with pytest.raises(pydantic.ValidationError, match=refusal):
                Settings(**values)


@pytest.mark.parametrize("size", ["8KiB", "5000B", 65536, 1 << 20, 2e9])
def test_a_size_of_any_magnitude_survives_a_dump(load, size):
    settings = Settings(host={"capacity": size}, ssd={"path": "kv"})
    assert Settings(**settings.model_dump()) == load(settings.model_dump_json(), "json") == settings
    assert load(yaml.safe_dump(settings.model_dump(mode="json"))) == settings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ssd:\n  path: kv\n  key_file:\n", "ssd.key_file has no value, at line 3"),
        ("ssd: {path: kv, ttl}", "ssd.ttl has no value"),
        ("ssd:\n  # path: kv\n", "ssd has no value"),
        ("ssd: {path: kv, ttl: 1M}", "ssd.ttl\n.*minutes or months"),
        ("ssd: {path: kv, ttl: off}", "ssd.ttl\n.*not a duration"),
        ("ssd:\n  path: {{ dir }}", "Templates are not filled in"),
        ("ssd: {path: a, path: b}", "ssd.path is given twice"),
        ("chunk_tokens: 064", "chunk_tokens at line 1 as a number in base 8"),
        ("transfer: {prefetch_share: yes}", "prefetch_share\n.*not true or false"),
        ("transfer: {ssd_read_rate: 500Mb}", "counts bits"),
        ("host: {capacity: 1e9}", "host.capacity\n.*not a size"),
    ],
)
def test_a_slip_in_yaml_is_refused_by_name(load, text, cause):
    with pytest.raises(REFUSED, match=cause):
        load(text)


def test_a_tenants_name_in_yaml_is_text(load):
    assert set(load("quota: {tenant_shares: {no: 0.5, 007: 0.5}}").quota.tenant_shares) == {"no", "007"}


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"KVTIER_SSD_KEY": "a" * 64, "KVTIER_SSD__KEY": "b" * 64}, "one setting, but differ"),
        *(({f"KVTIER_{name}": ""}, f"KVTIER_{name} is set, but blank") for name in ("SSD_KEY_FILE", "SSD_TTL", "SSD")),
        ({"KVTIER_SSD_TTL": "1h", "KVTIER_SSD__TTL": "2h"}, "one setting, but differ"),
        ({"KVTIER_TRANSFER": "fast"}, "KVTIER_TRANSFER must hold a JSON object"),
        ({"KVTIER_HOST": "[" * 50000}, "KVTIER_HOST must hold a JSON object"),
        ({"KVTIER_HOST": '{"ttl": 1, "ttl": 2}'}, "given twice"),
        ({"KVTIER_SHARED_PORT": "6380"}, "shared.port"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_slip_in_a_variable_is_refused_by_name(monkeypatch, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(REFUSED, match=cause):
        Settings(ssd={"path": "kv"})


def test_a_variable_for_one_setting_overrides_that_for_its_section(monkeypatch):
    monkeypatch.setenv("KVTIER_HOST_TTL", "5s")
    monkeypatch.setenv("KVTIER_HOST", '{"capacity": "1MiB", "ttl": 9}')
    assert Settings().host.model_dump() == {"capacity": 1 << 20, "ttl": 5, "path": None}


@pytest.mark.parametrize(("item", "max_events"), [("[" * 200 + "]" * 200, 30), ("a", 70_000)], ids=["deep", "long"])
def test_yaml_that_is_too_deep_or_too_long_is_refused_before_it_is_all_parsed(load, monkeypatch, item, max_events):
    parse, events = yaml.parse, []
    monkeypatch.setattr(yaml_files.yaml, "parse", lambda *given: (events.append(0) or e for e in parse(*given)))
    with pytest.raises(KVTierError, match=r"nested|too many"):
        load(f"host: [{f'{item},' * (500_000 // (len(item) + 1))}]")
    assert 0 < len(events) < max_events


LONG, MANY = "x" * 100_000, {f"name{number}": 2 for number in range(3000)}
LARGE = {
    "names": MANY,
    "names in a section": {"host": MANY},
    "a long name": {LONG: 1, "ssd": {LONG: 1}},
    "shares": {"quota": {"tenant_shares": MANY}},
    "a long tenant": {"quota": {"tenant_shares": {LONG: 2}}},
    "text": {"hbm": dict.fromkeys(["capacity", "device", "ttl"], LONG), "trace": {"path": LONG}, "eviction": LONG},
    "mappings": {"hbm": dict.fromkeys(["capacity", "device", "ttl"], MANY)},
    "numbers": {"host": {"capacity": 10**4000, "ttl": 10**4000}, "worker": {"rank": 10**4000}},
}


@pytest.mark.parametrize("name", LARGE)
def test_an_error_is_short_however_large_the_input(load, name):
    for attempt in lambda: Settings(**LARGE[name]), lambda: load(json.dumps(LARGE[name]), "json"):
        with pytest.raises(pydantic.ValidationError) as caught:
            attempt()
        assert len(str(caught.value)) < 1500 and len(problems(caught.value)) < 700


@pytest.mark.parametrize(
    ("suffix", "text"),
    [("toml", f"[{LONG}]\n[{LONG}]"), ("yaml", f"a: !{LONG} 1"), ("json", f'{{"{LONG}": 1, "{LONG}": 1}}')],
    ids=["toml", "yaml", "json"],
)
def test_a_parsers_error_is_short_too(load, tmp_path, suffix, text):
    with pytest.raises(KVTierError) as caught:
        load(text, suffix)
    assert len(str(caught.value)) < 300 + len(str(tmp_path))
