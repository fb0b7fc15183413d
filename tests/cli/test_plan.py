"""`kvtier plan`, from its options to its files."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import kvtier
from kvtier.cli import main
from kvtier.tools.plan.assumptions import OPTIONS, Assumptions
from kvtier.tools.plan.search import MAX_REPLAYS
from kvtier.tools.traces.generators import generate
from tests.support.blocks import empties, put

TINY = "--layers 1 --kv-heads 1 --head-dim 4 --gpus 2 --hbm 1MiB --max-host 4MiB --ram-price 1e-3 --drive 10GB"
READING = ["generated:document-qa", "--requests", "300", *TINY.split()]
FLEET = ["generated:chat", "--requests", "300", *TINY.split(), "--nodes", "1000", "--affinity", "0", "--drive", "0"]


def plan(*arguments):
    return CliRunner().invoke(main, ["plan", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.slow
async def test_the_written_settings_open_a_cache_that_hits_as_planned(tmp_path):
    store, out = tmp_path / 'a "store" \\ \N{FLOPPY DISK}', tmp_path / "out"
    ran = await asyncio.to_thread(plan, *READING, "--gpus", 1, "--ssd-path", store, "--out", out, "--json")
    found = json.loads(ran.stdout)
    assert found == json.loads((out / "result.json").read_text()) and not store.exists()
    settings = kvtier.Settings.from_file(found["files"]["settings"], hbm={"device": "cpu"})
    planned = found["recommended"]["tiers"]
    assert {name: getattr(settings, name).capacity for name in ("hbm", "host", "ssd") if name in planned} == {
        name: tier["size_bytes"] for name, tier in planned.items()
    }
    assert (settings.ssd.path, settings.ssd.min_prefix_tokens) == (store, found["break_even_tokens"])
    trace, hits = generate("document-qa", requests=300), 0
    async with kvtier.BlockCache("planned", settings) as cache:
        for keys in trace.chains():
            hits += (await cache.get(keys, empties(len(keys), 4096))).blocks
            await put(cache, keys, 4096)
            await cache.flush()
    assert hits * 256 / trace.input_tokens.sum() == pytest.approx(found["recommended"]["token_hit_rate"], abs=0.01)
    assert found["recommended"]["token_hit_rate"] > found["baseline"]["token_hit_rate"] + 0.1


async def test_the_written_settings_give_each_process_its_part(tmp_path):
    arguments = *READING, "--requests", 200, "--max-host", "8MiB", "--drive", 0, "--out", tmp_path, "--json"
    found = json.loads((await asyncio.to_thread(plan, *arguments)).stdout)
    settings = kvtier.Settings.from_file(tmp_path / "kvtier.toml", hbm={"device": "cpu"})
    assert (settings.hbm.capacity, settings.worker.count, settings.ssd) == (1 << 20, 2, None)
    assert 2 * settings.host.capacity == found["recommended"]["tiers"]["host"]["size_bytes"]
    async with kvtier.BlockCache("planned", settings) as cache:
        assert (await put(cache, [b"a", b"b"])).blocks == 2


def test_the_written_settings_give_a_pool_its_whole_size(tmp_path):
    arguments = *READING, "--requests", 200, "--max-host", "8MiB", "--drive", 0, "--host", "pool", "--out", tmp_path
    planned = json.loads(plan(*arguments, "--json").stdout)["recommended"]["tiers"]["host"]
    host = kvtier.Settings.from_file(tmp_path / "kvtier.toml").host
    assert (host.capacity, host.path) == (planned["size_bytes"], Path("/dev/shm/kvtier"))


def test_the_written_settings_list_every_drive(tmp_path):
    paths = tmp_path / "a", tmp_path / "b"
    options = "--drives", 2, "--ssd-path", paths[0], "--ssd-path", paths[1], "--requests", 200, "--max-host", 0
    found = json.loads(plan(*READING, *options, "--out", tmp_path, "--json").stdout)["recommended"]
    ssd = kvtier.Settings.from_file(tmp_path / "kvtier.toml").ssd
    assert (ssd.path, ssd.capacity) == (paths, found["tiers"]["ssd"]["size_bytes"])
    assert found["wear"]["rated_bytes_per_day"] == 2 * 3 * 10**10


def test_a_fleets_plan_is_in_every_output(tmp_path):
    ran = plan(*FLEET, "--shared-replicas", 1, "--out", tmp_path)
    found, page = json.loads((tmp_path / "result.json").read_text()), (tmp_path / "report.html").read_text()
    fleet, cluster = found["fleet"], found["recommended"]["valkey"]
    assert fleet["gains"] and fleet["with_shared"] == found["recommended"]
    assert fleet["without_shared"]["token_hit_rate"] < found["recommended"]["token_hit_rate"]
    assert cluster["servers"] == 2 * cluster["primaries"]
    assert cluster["ram_bytes"] > 2 * found["recommended"]["tiers"]["shared"]["size_bytes"]
    for text in ran.stdout, page:
        assert f"Primaries: {cluster['primaries']:,}," in text and "--affinity" in text and "1,000 nodes" in text
    assert "<h2>Valkey</h2>" in page
    assert kvtier.Settings.from_file(tmp_path / "kvtier.toml").shared.min_prefix_tokens == fleet["break_even_tokens"]


def test_short_prompts_gain_nothing_and_get_no_settings(tmp_path):
    model = tmp_path / "<b>$x$"
    model.write_text(json.dumps({"n_layer": 32, "n_head": 8, "head_dim": 128}))
    ran = plan("generated:short", "--requests", 600, "--hbm", "1GiB", "--model", model, "--out", tmp_path / "out")
    assert "gains nothing" in ran.stdout and "--hbm=1GiB" in ran.stdout and "--drive=12.8TB" in ran.stdout
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.html", "result.json"]
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;$x$" in page and "<b>" not in page and "data:image/svg+xml" in page and "://" not in page


def test_no_file_is_replaced(tmp_path):
    (tmp_path / "kvtier.toml").write_text("mine")
    ran = plan(*READING, "--out", tmp_path)
    assert ran.exit_code == 1 and "kvtier.toml exists" in ran.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--hbm 16", "no unit"),
        ("--read-bandwidth 100Gbit/s", "counts bits"),
        ("--gpu-price nan", "above 0"),
        ("--read-latency 80", "2ms"),
        ("--tensor-parallel 3", "multiple"),
        ("--model config.json", "not both"),
        ("--layers 1000 --head-dim 65536", "A chunk would take 62.5 GiB"),
        ("--requests 1", "at once"),
        ("--affinity 0", "Give --nodes too"),
        ("--drives 65", "from 1 to 64"),
        ("--drives 2 --ssd-path a", "each of --drives"),
        ("--drives 2 --ssd-path a --ssd-path a", "each of --drives"),
        ("--nodes 0", "from 1"),
        ("--nodes 8 --affinity 90", "from 0 to 1"),
        ("--nodes 8 --affinity sticky", "from 0 to 1"),
        ("--nodes 8 --network-bandwidth 100Gbps", "counts bits"),
        ("--nodes 8 --shared-replicas -1", "from 0 to 16"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing_behind(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    ran = plan(*READING, *arguments.split())
    assert ran.exit_code and words in ran.stderr and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_all_but_the_report_works_without_matplotlib_or_torch(tmp_path):
    code = "import sys; sys.modules.update(matplotlib=None, torch=None); from kvtier.cli import main; main()"
    ran = subprocess.run([sys.executable, "-c", code, "plan", *READING, "--json"], cwd=tmp_path, capture_output=True)
    assert ran.returncode == 0 and b"kvtier[plots]" in ran.stderr
    files = json.loads(ran.stdout)["files"]
    assert set(files) == {"settings", "result"} and all((tmp_path / path).exists() for path in files.values())


def test_the_manual_gives_each_assumption_with_its_default():
    page = (Path(__file__).parents[2] / "docs/planning.md").read_text()
    listed = re.findall(r"^\| `(--.*?)` \| (.*?) \|", page, re.MULTILINE)
    assert listed == [(option.flag, option.format(getattr(Assumptions(), name))) for name, option in OPTIONS.items()]
    assert f"at most {MAX_REPLAYS} replays" in page
