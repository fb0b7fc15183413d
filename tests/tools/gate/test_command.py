"""Bad input, secrets and the report."""

import base64
import importlib.util
import re
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kvtier.cli.gate import gate as command
from kvtier.tools.gate import state
from tests.tools.gate.test_drive import MODEST


def refused(done, cause):
    assert done.status == 2 and cause in done.stderr, done.stderr
    assert not (done.out / "state.json").exists()


def test_all_four_gates_pass_and_the_report_stands_alone_with_text_as_text(gate, serve, tmp_path, needs_uring):
    model = "<script>alert(1)</script>$\\x$"
    candidate, baseline = serve(holds=99, models=(model,)), serve(models=(model,))
    done = gate(candidate.url, "--baseline", baseline.url, "--store", tmp_path, *MODEST, "--soak=3s", plots=True)
    assert (done.status, done.result["summary"]) == (0, "G1, G2, G3, G4 passed.")
    page = (done.out / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "href" not in page
    images = [base64.b64decode(source.split(",")[1]) for source in re.findall(r'src="(.*?)"', page)]
    assert [ElementTree.fromstring(image).tag[-3:] for image in images] == ["svg"] * 4


def test_a_server_that_dies_still_gets_a_report(gate, serve):
    def die(asked):
        if asked.number > 2:
            asked.status, asked.message = 500, "<img src=x>\x1b[2J\ud800"

    done = gate(serve(script=die).url, "--baseline", serve().url, "--soak=1s", plots=True)
    assert done.status == 1 and "\x1b" not in done.stdout + done.stderr
    assert "&lt;img src=x&gt;" in (done.out / "report.html").read_text()


def test_an_unreachable_server_is_named(gate):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # and not listening
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        done = gate(url, "--soak=1s")
    refused(done, f"Cannot use {url}/v1/models")
    assert not done.out.exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context": 250}, "--long-tokens 300 and --output-tokens 2 do not fit the context of 250"),
        ({"context": 250, "states_context": False}, "(--long-tokens): HTTP 400: The input is longer"),
        ({"script": lambda asked: vars(asked).update(tokens=min(asked.tokens, 200))}, "cut a prompt of 300 tokens"),
        ({"script": lambda asked: vars(asked).update(status=500)}, "a first request: HTTP 500: scripted failure"),
        ({"models": ("a", "b")}, "lists a, b. Name one with --model"),
        ({"tokens_per_word": 2}, "their models differ"),
        ({"key": "secret"}, "HTTP 401 (is --api-key-env right?)"),
    ],
)
def test_a_server_that_cannot_take_the_workload_is_refused_early(gate, serve, options, cause):
    server = serve(**options)
    refused(gate(server.url, "--baseline", serve().url), cause)
    assert len(server.seen) <= 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<html>", "is not JSON"),
        ('{"format": 1}', "is not a run that"),
        ("[]", "is not a run that"),
        ('{"format": "kvtier-gate/2"}', "has format 'kvtier-gate/2'"),
        ('{"format": "kvtier-gate/1"}', "is damaged at started"),
    ],
)
def test_a_foreign_file_is_neither_read_nor_replaced(gate, serve, tmp_path, text, cause):
    (saved := tmp_path / "saved.json").write_text(text)
    refused(gate(serve().url, "--baseline", saved), cause)
    refused(gate(serve().url, "--save-baseline", saved), "would replace")
    assert saved.read_text() == text


def test_bad_options_and_outputs_are_refused_before_any_request(gate, serve, tmp_path):
    server = serve()
    for option, cause in {
        "--min-ttft-drop=0.25": "not a percentage",
        "--confidence=100%": "under 100%",
        "--soak=72": "has no unit",
        "--read-bandwidth=10Gbit/s": "counts bits",
        "--concurrency=0,1": "1 to 4096",
        "--logprob-tolerance=nan": "0 or more",
        "--soak=0": "every gate would be skipped",
        "--baseline=localhost:1": "neither a file nor a URL",
        "--baseline=ftp://127.0.0.1": "not a server's URL",
        "--api-key-env=KVTIER_UNSET": "is not set",
        f"--save-baseline={tmp_path}/none/saved.json": "Cannot write to --save-baseline",
    }.items():
        refused(gate(server.url, "--soak=1s", option), cause)
    (file := tmp_path / "file").touch()
    refused(gate(server.url, "--soak=1s", out=file / "out"), "Cannot write to --out")
    (tmp_path / "busy").mkdir()
    with state.locked(tmp_path / "busy"):
        refused(gate(server.url, "--soak=1s", out=tmp_path / "busy"), "Another run is using")
    assert not server.seen


def test_the_key_is_sent_and_never_shown(gate, serve, monkeypatch):
    def echo(asked):
        if asked.number == 9:
            asked.status, asked.message = 500, "Bearer sk-secret"

    monkeypatch.setenv("GATE_KEY", "sk-secret")
    server = serve(key="sk-secret", script=echo)
    done = gate(server.url, "--soak=1s", "--api-key-env=GATE_KEY")
    assert "Bearer [key]" in done.stdout
    others = (
        gate(serve(key="another").url, "--soak=1s", "--api-key-env=GATE_KEY"),
        gate(server.url, "--soak=1s", "--api-key-env=sk-secret"),
        gate(server.url.replace("//", "//me:sk-secret@"), "--soak=1s"),
    )
    shown = [one.stdout + one.stderr for one in (done, *others)] + [path.read_text() for path in done.out.iterdir()]
    assert [one.status for one in others] == [2, 2, 2] and "sk-secret" not in "".join(shown)


def test_a_missing_extra_is_named(gate, serve, monkeypatch):
    server = serve()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    refused(gate(server.url, "--soak=1s"), "kvtier[gate]")


def test_other_commands_do_not_import_the_extra():
    code = "import sys, kvtier.cli; print({'aiohttp', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_manual_names_every_option_and_no_other():
    page = (Path(__file__).parents[3] / "docs/gate.md").read_text()
    real = {name for parameter in command.params for name in parameter.opts if name.startswith("--")}
    of_engines = {"--enable-cache-report", "--enable-prompt-tokens-details"}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", page)) - of_engines == real
