"""`kvtier wear`, on a model whose blocks are 1 MiB."""

import json

import pytest
from click.testing import CliRunner

from kvtier import KVSpec, Part
from kvtier.cli import main
from kvtier.placement import STRATEGIES
from kvtier.tools.traces.trace import TraceBuilder
from kvtier.tools.wear.study import WearStudy
from kvtier.tools.wear.workload import LoopedTrace, conversations

MODEL = "--layers 4 --kv-heads 4 --head-dim 64 --packing off"
ONE_ROW = "--store fdp --placement lifetime --workers 1 --no-decode"


def wear(arguments):
    return CliRunner().invoke(main, ["wear", *f"{arguments} {MODEL}".split()], catch_exceptions=False)


def report(arguments):
    return json.loads(wear(f"{arguments} --json").stdout)


def trace_file(path, requests, step_ms=1000):
    """No request shares a block with another, and each has 8 of 256 tokens."""
    lines = (
        {"timestamp": n * step_ms, "input_length": 2048, "output_length": 512, "hash_ids": [*range(8 * n, 8 * n + 8)]}
        for n in range(requests)
    )
    path.write_text("\n".join(map(json.dumps, lines)))
    return f"{path} --block-tokens 256"


def test_with_no_flags_it_compares_every_way_and_states_the_unit():
    rows = report("generated:chat --requests 40")["runs"]
    assert {(row["workers"], row["decode"]) for row in rows} == {(1, False), (1, True), (4, True)}
    assert {row["store"] for row in rows} == {"fdp", "no-fdp", "slots"}
    assert {row["placement"] for row in rows if row["store"] == "fdp"} == set(STRATEGIES)
    assert all(len(row["stalls_by_worker"]) == row["workers"] for row in rows)
    text = wear(f"generated:chat --requests 40 {ONE_ROW} --drive 1GiB --unit 8MiB").stdout
    assert "Simulated" in text and "reclaim units of 8 MiB (8 blocks)" in text and text.count("\nfdp ") == 1


def test_new_blocks_alone_wear_just_what_is_written(tmp_path):
    trace = trace_file(tmp_path / "trace", 101)
    found = report(f"{trace} --store fdp --placement lifetime --workers 1 --drive 1000MiB --unit 10MiB --spare 10")
    prefill, decode = found["runs"]
    assert found["warm_up_requests"] == 3 * 1000 // 8 and found["measured_requests"] == 4 * 101
    assert (prefill["total_amplification"], prefill["token_hit_rate"], prefill["stalls_by_worker"]) == (1, 0, [0])
    assert prefill["nand_bytes_per_token"] == 4096
    assert decode["nand_bytes_per_token"] == pytest.approx(4096 * 10 / 8 * decode["total_amplification"])
    assert prefill["life_years"] * 365 * 86400 == pytest.approx(1100 * 3000 / (101 * 8 / 100))


def test_packed_blocks_wear_by_their_stored_size(tmp_path):
    command = (
        f"wear {trace_file(tmp_path / 'trace', 101)} {MODEL.removesuffix('--packing off')} {ONE_ROW} --store slots"
    )
    for options, ratio in ("", 1.39), ("--packing 1.6", 1.6), ("--dtype float16", 1):
        found = json.loads(CliRunner().invoke(main, f"{command} {options} --json".split()).stdout)
        put = [row["nand_bytes_per_token"] / row["total_amplification"] for row in found["runs"]]
        assert put == pytest.approx([4096 / ratio] * 2, rel=0.002) and found["packing"]["ratio"] == ratio
    assert "shrink 1.39 times, so a chunk, of 1 MiB, is stored in 736 KiB" in CliRunner().invoke(main, command).stdout


def test_a_recordings_own_decode_blocks_are_put_once_and_only_with_decode(tmp_path):
    lines = (
        {"block_tokens": 256, "timestamp": n, "input_length": 1536, "output_length": 512}
        | {"hash_ids": [*range(8 * n, 8 * n + 6)], "output_hash_ids": [8 * n + 6, 8 * n + 7]}
        for n in range(100)
    )
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    found = report(f"{tmp_path / 'trace'} --store slots --placement none --workers 1 --drive 200MiB")["runs"]
    put = [row["nand_bytes_per_token"] / row["total_amplification"] for row in found]
    assert put == pytest.approx([4096, 4096 * 8 / 6])


def test_a_long_pause_and_a_store_beyond_the_trace_are_noted(tmp_path):
    trace = f"{trace_file(tmp_path / 'trace', 30)} {ONE_ROW}"
    assert report(f"{trace} --drive 128MiB --spare 7.37%")["notes"] == []
    with (tmp_path / "trace").open("a") as file:
        file.write('\n{"timestamp": 86400000, "input_length": 256, "hash_ids": [0]}')
    pause, large = report(f"{trace} --drive 512MiB")["notes"]
    assert "One pause takes 24 h" in pause and "more than the whole trace" in large


def test_a_trace_that_takes_no_time_gives_no_life(tmp_path):
    assert report(f"{trace_file(tmp_path / 'trace', 9, 0)} {ONE_ROW}")["runs"][0]["life_years"] is None


def test_only_the_log_with_fdp_spares_the_drive_all_copying():
    found = report("generated:chat --requests 700 --drive 2GiB --unit 32MiB --placement lifetime --workers 1 --decode")
    fdp, no_fdp, slots = found["runs"]
    assert (fdp["device_amplification"], fdp["stalls_by_worker"]) == (1, [0]) and fdp["host_amplification"] > 1
    assert all(row["device_amplification"] > 1.05 and row["stalls_by_worker"][0] for row in (no_fdp, slots))
    assert slots["host_amplification"] == 1 and slots["token_hit_rate"] == fdp["reference_hit_rate"]


@pytest.mark.slow
def test_cases_that_share_a_replay_come_out_as_they_do_alone(monkeypatch):
    arguments = "generated:chat --requests 80 --drive 256MiB --unit 2MiB"
    together = report(arguments)
    monkeypatch.setattr(WearStudy, "_simplest", lambda _, case: case)
    assert report(arguments) == together


def test_a_long_trace_is_cut_unless_the_drive_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr("kvtier.tools.wear.workload._QUICK_BLOCKS", 80)
    trace = f"{trace_file(tmp_path / 'trace', 30)} {ONE_ROW}"
    assert "Only its first 10 requests" in wear(trace).stdout
    assert [report(f"{trace} {flag}")["requests"] for flag in ("", "--drive 128MiB", "--requests 99")] == [10, 30, 30]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--drive 100", "has no unit"),
        ("--drive 0GiB", "less than 1 MiB"),
        ("--drive 1GiB --unit 512MiB", "needs 8 segments"),
        ("--drive 900PiB", "smaller --drive"),
        ("--block-tokens 512 --unit 1MiB", "less than a block"),
        ("--block-tokens 100000", "nothing would be written"),
        ("--drive 64MiB --unit 4MiB --fill 100 --spare 1 --store slots", "more spare flash"),
    ],
)
def test_what_cannot_be_simulated_is_refused_with_its_cause(arguments, cause):
    result = wear(f"generated:chat --requests 40 {arguments}")
    assert result.exit_code and cause in result.stderr and not result.stdout


def test_a_conversation_keeps_its_number_and_a_new_lap_has_new_keys():
    builder = TraceBuilder()
    for ids in ("sab", "sxy", "sabc", "sxyz", "s", "sabcd"):
        builder.add(0, len(ids), 1, ids)
    trace = builder.build("talk", 1)
    assert conversations(trace) == [0, 1, 0, 1, 2, 0]
    requests = list(LoopedTrace(trace, 8).requests(decode=True))
    first, second = ({key for request in requests[at : at + 6] for key in request.answered.keys} for at in (0, 6))
    assert len(first) == len(second) == 8 + 6 and not first & second


@pytest.mark.parametrize(
    ("parts", "bytes_per_token"),
    [
        ([Part("kv", 4, (1024,), "int8"), Part("ssm", 3, (512, 1024), "int8", state=True)], 4096 + 3 * 2**19 / 2048),
        ([Part("window", 4, (1024,), "int8", window=2048)], 4096),
        ([Part("ssm", 3, (3, 1024, 1024), "int8", state=True)], 9 * 2**20 / 2048),
    ],
)
def test_windows_and_states_wear_the_drive_as_rows_do(tmp_path, parts, bytes_per_token):
    (model := tmp_path / "parts.json").write_text(KVSpec(model="m", parts=parts).model_dump_json())
    options = "--store fdp --store slots --placement phase --workers 1 --no-decode --drive 1500MiB --unit 15MiB --json"
    arguments = f"wear {trace_file(tmp_path / 'trace', 101)} --model {model} {options}"
    found = json.loads(CliRunner().invoke(main, arguments.split(), catch_exceptions=False).stdout)
    for row in found["runs"]:
        assert row["nand_bytes_per_token"] / row["total_amplification"] == pytest.approx(bytes_per_token, rel=1e-3)
    assert found["warm_up_requests"] == pytest.approx(3 * 1500 * 2**20 / (2048 * bytes_per_token), rel=0.01)


def test_the_chunk_grows_to_suit_compressed_rows(tmp_path):
    parts = [Part("kv", 1, (1 << 20,), "int8", every=512)]
    (model := tmp_path / "parts.json").write_text(KVSpec(model="m", parts=parts).model_dump_json())
    arguments = f"wear {trace_file(tmp_path / 'trace', 101)} --model {model} {ONE_ROW} --json".split()
    assert json.loads(CliRunner().invoke(main, arguments).stdout)["block_bytes"] == 1 << 20
    assert "multiple of 512" in CliRunner().invoke(main, [*arguments, "--chunk-tokens=256"]).stderr
