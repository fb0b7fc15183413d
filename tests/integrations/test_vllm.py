"""The parts of the vLLM integration that need no vLLM. tests/system/vllm has the rest."""

import asyncio
import json
import shlex

import numpy as np
import pytest
from click.testing import CliRunner

from kvtier import KVTierError
from kvtier.cli import main
from kvtier.integrations import vllm
from kvtier.integrations.vllm import config, version
from kvtier.integrations.vllm.rows import Group, RequestRows, RowStore
from tests.support.blocks import open_tier, page_aligned, ssd_cache

FULL, SECOND, WINDOW = Group(b"\0\0\0\1", 2, None), Group(b"\0\0\0\2", 2, None), Group(b"\0\0\0\0", 1, 3)
HASHES = [bytes([number]) * 32 for number in range(12)]
ROW = 4096


def test_the_printed_flags_survive_a_shell_and_lead_back_to_the_settings(tmp_path):
    (path := tmp_path / "it's $mine.toml").write_text('[host]\ncapacity = "2GiB"\n[ssd]\npath = "/mnt/kv"\n')
    line = CliRunner().invoke(main, ["vllm-flags", str(path)]).stdout
    words = shlex.split(line)
    assert line.count("\n") == 1
    assert words == json.loads(CliRunner().invoke(main, ["vllm-flags", str(path), "--json"]).stdout)["flags"]
    extra = json.loads(words[1])["kv_connector_extra_config"]
    assert extra["cpu_bytes_to_use"] == 2 << 30
    assert str(config.read_settings(extra["secondary_tiers"][0]["settings"]).ssd.path) == "/mnt/kv"


@pytest.mark.parametrize(("eviction", "scheduler"), [(None, None), ("lru", None), ("learned", "LearnedScheduler")])
def test_an_eviction_policy_that_is_set_orders_vllms_pool_too(eviction, scheduler, tmp_path):
    settings = {"ssd": {"path": "/mnt/kv"}} | ({"eviction": eviction} if eviction else {})
    (path := tmp_path / "kv.json").write_text(json.dumps(settings))
    assert config.flags(path)[4:] == (["--scheduler-cls", f"kvtier.integrations.vllm.{scheduler}"] if scheduler else [])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (None, "a mapping of settings or a file's path"),
        ({"host": {"capacity": "1GiB"}}, "there is no store"),
        ({"ssd": {"path": "p"}, "hbm": {"capacity": "1GiB"}}, "Leave hbm out"),
        ({"ssd": {"path": "p"}, "host": {"capacity": "1GiB", "ttl": "1h"}}, "Leave host.ttl out"),
        ({"ssd": {"path": "p"}, "host": {"capacity": "1GiB", "path": "/dev/shm/kv"}}, "Leave host.path out"),
    ],
)
def test_settings_that_cannot_hold_under_vllm_are_refused(settings, cause):
    with pytest.raises(KVTierError, match=cause):
        config.read_settings(settings)


@pytest.mark.parametrize("installed", ["0.35.2", "0.37.0", "0.360.0"])
def test_a_vllm_whose_interface_is_unknown_is_refused_by_its_version(installed, monkeypatch):
    monkeypatch.setattr(version, "installed_version", lambda: installed)
    with pytest.raises(KVTierError, match=f"this vLLM is {installed}"):
        _ = vllm.OffloadingConnector


def keys(group, start, stop):
    return [own + group.tag for own in HASHES[group.stride - 1 :: group.stride][start:stop]]


@pytest.fixture
async def rows(store):
    """A store over 32 random rows and 32 empty ones."""
    (memory,) = page_aligned([np.random.default_rng(0).bytes(32 * ROW) + bytes(32 * ROW)])
    async with ssd_cache(store) as cache:
        yield RowStore(cache, [WINDOW, FULL, SECOND], np.frombuffer(memory, np.uint8).reshape(-1, ROW))


def request():
    return RequestRows(HASHES, len(HASHES), "acme", None)


async def test_rows_come_back_whatever_their_order_and_wherever_they_end(rows):
    within_a_chunk = HASHES[8] + FULL.tag
    put = [*keys(WINDOW, 5, 8), *keys(FULL, 0, 4), *keys(SECOND, 0, 4), within_a_chunk]
    assert await rows.put(request(), put, np.arange(len(put)), b"") == len(put)
    order = np.random.default_rng(0).permutation(len(put))
    assert all(await rows.get(request(), [put[at] for at in order], order + 32, b""))
    assert (rows._rows[32 : 32 + len(put)] == rows._rows[: len(put)]).all()

    answers = await rows.look_up(request(), b"")
    assert {key for key, is_held in answers.items() if is_held} == set(put) - {within_a_chunk}
    assert answers[keys(FULL, 4, 5)[0]] is False
    assert await rows.look_up_keys(request(), [within_a_chunk], b"") == {within_a_chunk: True}
    assert not any((await rows.look_up(request(), b"after a reset")).values())


async def test_calls_that_overlap_store_one_chain_off_which_the_windows_hang(rows):
    calls = [keys(WINDOW, 11, 12), *(keys(FULL, at, at + 2) for at in (0, 2, 4))]
    stored = await asyncio.gather(*(rows.put(request(), own, np.arange(len(own)), b"") for own in calls))
    index = open_tier(rows.cache, "ssd").blocks
    depths = [len(index.tree.lineage(slot)) for slot, state in enumerate(index.state) if state]
    assert (stored, sorted(depths)) == ([1, 2, 2, 2], [1, 2, 3, 4, 5, 6, 7])
