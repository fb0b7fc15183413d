"""G2 and G3, from the command line to the exit status."""

import json

import pytest


def bodies(server):
    return sorted(asked.prompt.split(maxsplit=1)[1] for asked in server.seen)


def test_a_cache_passes_on_the_same_words_as_the_baseline(gate, serve):
    candidate, baseline = serve(holds=99, tokens_per_word=2), serve(tokens_per_word=2)
    done = gate(candidate.url, "--baseline", baseline.url + "/v1/", "--json")
    assert (done.status, done.result["verdict"]) == (4, "incomplete")
    assert done.result["summary"] == "G1, G4 skipped; G2, G3 passed."
    assert json.loads(done.stdout) == done.result
    assert bodies(candidate) == bodies(baseline)
    for one in done.result["candidate"]["rounds"]:
        assert one["prompt_tokens"] / one["requests"] == pytest.approx(
            {"short": 40, "long": 300, "reuse": 200}[one["mix"]], rel=0.05
        )
        assert (one["cached_tokens"] > 0) == (one["mix"] == "reuse") == ("storage" in one["cached_by_tier"])


def test_the_sides_take_turns_to_go_first(gate, serve):
    done = gate(serve().url, "--baseline", serve().url, "--concurrency=1")
    order = [line.split(", ")[2][0] for line in done.stderr.splitlines() if "] short" in line]
    assert "".join(order) == "bccbbc"


def test_a_server_against_itself_fails_and_never_hits_what_another_side_or_run_left(gate, serve):
    server = serve(holds=9999)
    for _ in range(2):
        done = gate(server.url, "--baseline", server.url, "--seed=1", "--concurrency=2")
        assert (done.status, done.having("fail", "G3")) == (1, {"reuse x2 TTFT", "reuse x2 throughput"})
        assert "not a recompute" in done.stdout
    assert not [asked for asked in server.seen if asked.cached and not asked.is_reuse]


def test_a_working_set_beyond_the_cache_gains_nothing(gate, serve):
    assert gate(serve(holds=3).url, "--baseline", serve().url, "--concurrency=1").gate("G3") == "fail"


def test_harm_to_short_requests_fails_unless_it_is_tolerated(gate, serve):
    def slower(asked):
        asked.wait_s *= 1.3

    arguments = serve(holds=99, script=slower).url, "--baseline", serve().url, "--concurrency=1"
    done = gate(*arguments)
    assert done.having("fail", "G3") == {"short x1 TTFT", "short x1 throughput"}
    assert gate(*arguments, "--max-harm=50%", "--resume", out=done.out).gate("G3") == "pass"
    strict = gate(*arguments, "--max-harm=50%", "--min-ttft-drop=95%", "--resume", out=done.out)
    assert strict.having("fail", "G3") == {"reuse x1 TTFT"}


def test_noise_is_inconclusive(gate, serve):
    done = gate(serve(holds=99, noise=0.4).url, "--baseline", serve(noise=0.4).url, "--concurrency=1")
    assert (done.status, done.gate("G3")) == (3, "inconclusive")


def refuse_one(asked):
    if asked.number == 20:
        asked.status = 503


def test_a_failed_request_counts_against_the_candidate(gate, serve):
    done = gate(serve(holds=99, script=refuse_one).url, "--baseline", serve().url)
    assert done.check("G3", "failed requests")["status"] == "fail"
    assert "HTTP 503: scripted failure" in done.stdout
    assert [one["ttft_p95_s"] > 200 for one in done.result["candidate"]["rounds"] if one["failed"]] == [True]


def test_a_failing_baseline_is_no_gain_and_is_not_saved(gate, serve, tmp_path):
    done = gate(serve(holds=99).url, "--baseline", serve(script=refuse_one).url)
    assert (done.status, done.gate("G2"), done.gate("G3")) == (1, "fail", "inconclusive")
    assert gate(serve(script=refuse_one).url, "--save-baseline", tmp_path / "saved.json").status == 1
    assert not (tmp_path / "saved.json").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"events": ['{"choices": [{"text": "a"}]}']}, "ended before"),
        ({"events": ['{"choices": [{"text": "a"}]}', '{"error": {"message": "no memory"}}', "[DONE]"]}, "no memory"),
        ({"events": ['{"choices": [{"text": "", "finish_reason": "abort"}]}', "[DONE]"]}, "aborted"),
        ({"events": ["[1, 2]"]}, "not an OpenAI completion"),
        ({"wait_s": 0.8}, "within 0.5 s"),
    ],
)
def test_a_broken_stream_is_a_failure_and_ends_the_load_early(gate, serve, change, cause):
    server = serve(script=lambda asked: asked.number > 2 and vars(asked).update(change))
    done = gate(server.url, "--baseline", serve().url, "--concurrency=1", "--timeout=500ms")
    assert done.status == 1 and cause in done.check("G3", "failed requests")["detail"]
    assert len(server.seen) == 5


def test_a_saved_baseline_stands_in_for_its_server_on_the_same_workload_only(gate, serve, tmp_path):
    baseline, candidate, saved = serve(), serve(holds=99), tmp_path / "saved.json"
    assert gate(baseline.url, "--save-baseline", saved).status == 0
    assert gate(candidate.url, "--baseline", saved).gate("G3") == "pass"
    assert bodies(candidate) == bodies(baseline)
    assert gate(baseline.url, "--baseline", saved).gate("G3") == "fail"
    other = gate(candidate.url, "--baseline", saved, "--documents=5", "--concurrency=1")
    assert other.status == 2
    assert "--concurrency was 1,2 and is now 1; --documents was 4 and is now 5" in other.stderr
    assert "model is 'tiny', not 'big'" in gate(serve(models=("big",)).url, "--baseline", saved).stderr


def test_a_plain_server_without_counts_or_extras_is_measured_with_notes(gate, serve):
    plain = {"strict": True, "counts": False}
    done = gate(serve(holds=99, **plain).url, "--baseline", serve(**plain).url, "--concurrency=1")
    assert done.gate("G3") == "pass"
    assert "ignore_eos" in done.stdout and "does not count tokens" in done.stdout
