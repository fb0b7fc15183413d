"""G4."""

import asyncio
import json
import shutil
import signal
import subprocess
import sys

import pytest

from kvtier.tools.gate.results import MAX_WINDOWS, Answer, SoakState, SoakWindow, Token
from kvtier.tools.gate.soak import answers_match
from tests.tools.gate.conftest import SMALL
from tests.tools.gate.server import Server

SOAK = "--soak=4s"


def test_a_sound_server_passes_on_answers_from_its_cache_and_documents_are_renewed(gate, serve):
    server = serve(holds=99)
    done = gate(server.url, SOAK)
    soak = done.result["soak"]
    assert done.gate("G4") == "pass" and soak["checked_from_cache"] == soak["checked"] > 50
    assert len({asked.prompt for asked in server.seen if asked.is_reuse}) > 8


def test_a_soak_that_never_reads_from_storage_is_inconclusive(gate, serve):
    assert gate(serve(holds=99, tier="device").url, SOAK).gate("G4") == "inconclusive"


@pytest.mark.parametrize(("tier", "status"), [("storage", "pass"), ("host", "inconclusive")])
def test_vllms_tiers_are_told_apart_by_its_metrics(gate, serve, tier, status):
    done = gate(serve(holds=99, engine="vllm", tier=tier).url, "--soak=2s", f"--baseline={serve(engine='vllm').url}")
    assert done.check("G4", "wrong answers")["status"] == status
    assert list(done.result["soak"]["cached_by_tier"]) == [tier]
    rounds = [own for own in done.result["candidate"]["rounds"] if own["mix"] == "reuse"]
    assert rounds and all(abs(own["cached_by_tier"][tier] - own["cached_tokens"]) <= 2 for own in rounds)


@pytest.mark.parametrize("metrics", ["<html>", 'vllm:prompt_tokens_cached_by_source_total{source="disk"} NaN'])
def test_a_vllm_without_usable_metrics_is_judged_by_its_answers(gate, serve, metrics):
    done = gate(serve(holds=99, engine="vllm", metrics=metrics).url, "--soak=2s")
    assert done.check("G4", "wrong answers")["status"] == "pass" and not done.result["soak"]["cached_by_tier"]


@pytest.mark.parametrize(
    ("change", "failing", "tolerance"),
    [
        ({"wrong": True}, "wrong answers", "--max-wrong=5%"),
        ({"logprob_shift": 0.6}, "wrong answers", "--logprob-tolerance=0.7"),
        ({"status": 500}, "failed requests", "--max-errors=5%"),
    ],
)
def test_one_bad_answer_fails_unless_it_is_tolerated(gate, serve, change, failing, tolerance):
    def spoiled():
        pending = [change]
        return serve(holds=99, script=lambda asked: asked.cached and pending and vars(asked).update(pending.pop()))

    done = gate(spoiled().url, "--soak=2s")
    assert (done.status, done.having("fail", "G4")) == (1, {failing})
    assert gate(spoiled().url, "--soak=2s", tolerance).check("G4", failing)["status"] == "pass"


@pytest.mark.parametrize("wrong", [False, True])
def test_without_logprobs_the_text_must_be_the_same(gate, serve, wrong):
    server = serve(holds=99, logprobs=False, script=lambda asked: vars(asked).update(wrong=wrong and asked.cached))
    done = gate(server.url, "--soak=1s")
    assert done.check("G4", "wrong answers")["status"] == ("fail" if wrong else "pass")
    assert "no logprobs" in done.stdout


def test_answers_that_were_all_recomputed_prove_nothing(gate, serve):
    assert gate(serve().url, "--soak=1s").check("G4", "wrong answers")["status"] == "inconclusive"


def test_latency_that_creeps_up_fails(gate, serve):
    def creep(asked):
        asked.wait_s *= 1 + asked.number / 40 * asked.is_reuse * bool(asked.cached)

    assert gate(serve(holds=99, script=creep).url, SOAK).having("fail", "G4") == {"reuse TTFT drift"}


def test_ctrl_c_leaves_a_partial_result_that_resumes(gate, serve):
    server = serve(holds=99, script=lambda asked: asked.number == 40 and signal.raise_signal(signal.SIGINT))
    done = gate(server.url, SOAK, "--resume")
    before = done.result
    assert (done.status, before["verdict"], before["interrupted"]) == (130, "inconclusive", True)
    assert 0 < before["soak"]["elapsed_s"] < 4 and before["soak"]["checked"]
    assert "holds an earlier run" in gate(server.url, SOAK, out=done.out).stderr
    assert "--documents was 4" in gate(server.url, SOAK, "--resume", "--documents=5", out=done.out).stderr
    after = gate(server.url, SOAK, "--resume", out=done.out)
    assert after.gate("G4") == "pass" and after.result["soak"]["resumes"] == 1
    assert after.result["soak"]["windows"][:10] == before["soak"]["windows"][:10]


def test_a_resumed_soak_holds_answers_against_the_references_from_before(gate, serve, tmp_path):
    server = serve(holds=99)
    done = gate(server.url, "--soak=1s")
    (killed := tmp_path / "killed").mkdir()
    shutil.copy(done.out / "state.json", killed)
    server.script = lambda asked: vars(asked).update(wrong=True)  # and so would any new reference be
    assert gate(server.url, "--soak=2s", "--resume", out=killed).having("fail", "G4") == {"wrong answers"}


@pytest.mark.slow
async def test_a_killed_process_resumes_from_its_state(tmp_path):
    server, state = await Server(holds=99).start(), tmp_path / "state.json"
    line = [sys.executable, "-m", "kvtier", "gate", server.url, *SMALL, "--soak=6s", "--resume", f"--out={tmp_path}"]
    first = await asyncio.create_subprocess_exec(*line)
    try:
        while not (state.exists() and (json.loads(state.read_text())["soak"] or {}).get("checked")):
            assert first.returncode is None
            await asyncio.sleep(0.05)
        first.kill()
        await first.wait()
        before = json.loads(state.read_text())["soak"]
        second = await asyncio.to_thread(subprocess.run, [*line, "--json"], capture_output=True)
    finally:
        await server.runner.cleanup()
    soak = json.loads(second.stdout)["soak"]
    assert (soak["resumes"], soak["wrong"], soak["failed"]) == (1, 0, 0)
    assert soak["elapsed_s"] >= 6 > before["elapsed_s"] and soak["checked"] > before["checked"]


def test_history_stays_bounded_and_loses_no_request():
    soak = SoakState(planned_s=1, concurrency=1, logprob_tolerance=0, window_s=1)
    for at_s in range(0, 72 * 3600, 100):
        soak.window_at(at_s).requests += 1
    assert len(soak.windows) <= MAX_WINDOWS
    assert SoakWindow.merged(soak.windows).requests == 72 * 36


def answer(*tops):
    tokens = [Token(text=max(top, key=top.get), logprob=max(top.values()), top=top) for top in tops]
    return Answer(text="".join(token.text for token in tokens), tokens=tokens)


@pytest.mark.parametrize(
    ("got", "right"),
    [
        (answer({"a": -0.15, "b": -5}, {"c": -0.7, "d": -0.8}, {"e": -0.1}), True),
        (answer({"a": -0.1, "b": -5}, {"d": -0.7, "c": -0.8}, {"anything": -3}), True),
        (answer({"a": -0.1, "b": -5}, {"d": -0.7, "c": -4}), False),
        (answer({"b": -0.1, "a": -5}), False),
        (answer({"z": -4, "y": -4.1}), False),
        (answer({"a": -0.1, "b": -5}), False),
    ],
    ids=["noise", "a near tie", "no tie now", "no tie before", "flat", "cut short"],
)
def test_answers_may_part_only_at_a_near_tie(got, right):
    reference = answer({"a": -0.1, "b": -5}, {"c": -0.7, "d": -0.8}, {"e": -0.1})
    assert answers_match(reference, got, 0.5) == right
