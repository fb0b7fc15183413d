"""The benchmarks still run, judge by the right arithmetic, and refuse what they should. No speed is judged here."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import kvtier
from benchmarks import environment, measure, release, report, targets, traces
from benchmarks.contenders import FIO, RELEASE, ZERO_COPY, own, variants
from benchmarks.plan import ROUNDS, Plan
from benchmarks.targets import BULK, THE_BEST, THE_QUICKEST, Target, judge
from kvtier.settings.units import KIB

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TOY_SCALE = 0.01
GET = "get GiB/s"


def bench(*options):
    command = [sys.executable, "-m", "benchmarks", "--no-peers", *map(str, options)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def toy_run(directory, suite, **options):
    saved = []
    plan = Plan(str(directory), [suite], [192 * KIB], rounds=1, scale=TOY_SCALE, peers=False, **options)
    measure.measure(plan, saved.append)
    return saved[-1]


def rounds(metric, *values):
    return [None if value is None else {metric: value} for value in values]


def test_a_toy_run_measures_every_target_that_needs_no_peer(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    done = bench("--scale", TOY_SCALE, "--rounds", 1, "--dir", disk, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    text = (tmp_path / "results.json").read_text()
    suites = json.loads(text)["suites"]
    assert list(suites) == list(ROUNDS)
    verdicts = targets.verdicts(suites)
    assert len(verdicts) == len(targets.TARGETS)
    for verdict in verdicts:
        target = verdict.target
        assert all(targets.series(suites[target.suite]["cases"][target.case], target.contender, target.metric)), target
        needs_peers = target.rivals in (THE_BEST, THE_QUICKEST) or (target.rivals and "LMCache" in target.rivals.label)
        assert (verdict.value is None) == bool(needs_peers), target
    assert "## Targets" in (tmp_path / "report.md").read_text()
    assert FIO in "".join(ElementTree.parse(tmp_path / "throughput.svg").getroot().itertext())
    assert str(tmp_path) not in text
    assert not list(disk.iterdir())


def test_a_filter_that_matches_nothing_leaves_the_last_results(tmp_path):
    (tmp_path / "results.json").write_text("earlier")
    done = bench("--suite", "host", "--scale", TOY_SCALE, "--case", "lokup", "--dir", tmp_path, "--out", tmp_path)
    assert done.returncode == 2 and "match nothing" in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("suite", "contenders", "cases"),
    [
        ("throughput", "zero_copy", ""),
        ("latency", "zero_copy", ""),
        ("host", "kvtier", "^2 MiB|put|attaching"),
        ("paged", "BlockCache", "Smol"),
        ("stalls", "kvtier", "192"),
        ("scaling", "1x", "blocks|tenants"),
        ("steady", "zero_copy", ""),
        ("real", "compression on", "2 MiB"),
        ("first", "default", ""),
        ("short", "default", "16"),
        ("shared", "default", ""),
    ],
)
def test_one_wrong_byte_refuses_a_run(tmp_path, monkeypatch, suite, contenders, cases):
    real_get = kvtier.BlockCache.get

    async def get(cache, keys, buffers, **options):
        hit = await real_get(cache, keys, buffers, **options)
        buffers[-1][-1] ^= 1
        return hit

    monkeypatch.setattr(kvtier.BlockCache, "get", get)
    results = toy_run(tmp_path, suite, contenders=contenders, cases=cases)
    assert len(results["failures"]) == sum(map(len, results["suites"][suite]["cases"].values())) > 0
    assert all("wrong bytes" in failure for failure in results["failures"])
    assert "FAILED" in report.markdown(results)


@pytest.mark.parametrize("suite", ["throughput", "latency", "paged", "steady", "short"])
def test_a_warm_read_refuses_a_run(tmp_path, monkeypatch, suite):
    monkeypatch.setattr(own, "settings", lambda *_, **tiers: kvtier.Settings(host={"capacity": "512MiB"}, **tiers))
    results = toy_run(tmp_path, suite, contenders="default|KVCache", cases="^192|3 of 16|loads|Smol|chat")
    (failure,) = results["failures"]
    assert "the read was warm" in failure


def test_a_ratio_is_the_median_of_each_rounds_ratio():
    runs = {ZERO_COPY: rounds(GET, 2, 9, 4), "vLLM fs: a": rounds(GET, 1, 3, 4)}
    verdict = judge(Target("", "", GET, ZERO_COPY, THE_BEST, least=2), runs)
    assert (verdict.value, verdict.met, verdict.doubtful) == ((2, 1, 3), True, False)


def test_the_best_is_the_library_with_the_best_median():
    runs = {"vLLM fs: lucky": rounds(GET, 1, 1, 9), "LMCache": rounds(GET, 2, 2, 2), FIO: rounds(GET, 9, 9, 9)}
    assert judge(Target("", "", GET, ZERO_COPY, THE_BEST, least=1), runs).rival == "LMCache"


def test_a_latency_and_its_bulk_rate_are_set_against_one_peer():
    figures = {ZERO_COPY: (2, 8), "vLLM fs": (1, 4), "LMCache": (50, 16)}
    runs = {name: [{"p99 ms": p99_ms, BULK: rate}] for name, (p99_ms, rate) in figures.items()}
    for metric in "p99 ms", BULK:
        verdict = judge(Target("", "", metric, ZERO_COPY, THE_QUICKEST, most=1), runs)
        assert (verdict.rival, verdict.value.median, verdict.met) == ("vLLM fs", 2, False)


def test_a_peer_that_failed_puts_a_win_in_doubt():
    runs = {ZERO_COPY: rounds(GET, 4, 4), "vLLM fs": rounds(GET, 1, 1), "LMCache": rounds(GET, None, None)}
    verdict = judge(Target("", "", GET, ZERO_COPY, THE_BEST, least=2), runs)
    assert verdict.met and verdict.doubtful


def test_a_target_whose_rivals_were_not_run_is_not_met():
    verdict = judge(Target("", "", GET, ZERO_COPY, THE_BEST, most=2), {ZERO_COPY: rounds(GET, 1)})
    assert verdict.value is None and not verdict.met


def test_a_target_without_rivals_bounds_the_figure_itself():
    runs = {"kvtier": rounds("open s", 2, 3, 9)}
    assert [judge(Target("", "", "open s", "kvtier", None, most=most), runs).met for most in (3, 2.9)] == [True, False]


def test_a_trace_gives_each_prompts_whole_blocks(tmp_path):
    lines = [json.dumps({"input_length": tokens, "hash_ids": [7, 8, 9]}) for tokens in (1100, 511, 1536)]
    (path := tmp_path / "trace.jsonl").write_text("\n\n".join(lines))
    assert traces.prompts(path) == [[1, 2], [1, 2, 3]]


@pytest.mark.parametrize("text", ["", "[]", "{}", "text", '{"input_length": 1024, "hash_ids": []}'])
def test_a_bad_trace_is_refused_before_anything_runs(tmp_path, text):
    (path := tmp_path / "trace.jsonl").write_text(text)
    done = bench("--trace", path, "--out", tmp_path)
    assert done.returncode == 2 and str(path) in done.stderr


def test_the_release_runs_its_own_code_and_its_own_c_module():
    release.build()
    check = """if True:
        import sys
        from benchmarks import release
        release.load().BlockCache
        assert "kvtier" not in sys.modules and sys.modules["kvtier_released.native"].MODULE"""
    subprocess.run([sys.executable, "-c", check], cwd=environment.ROOT, check=True)


def test_without_git_history_the_release_is_left_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(environment, "ROOT", tmp_path)
    monkeypatch.setattr(release, "HOME", tmp_path / "release")
    release.build()
    assert "no git history" in capsys.readouterr().err
    assert RELEASE not in variants(Plan(peers=False), "short")


def test_the_benchmark_of_announcing_hears_every_block(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zmq")
    command = [sys.executable, "-m", "benchmarks.announcing", "--blocks", "1000", "--dir", folder]
    assert "1,000 blocks took" in subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
