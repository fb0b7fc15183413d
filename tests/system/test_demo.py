"""The demo on its real model: from the checkout, and installed from a git URL without a compiler."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvtier.cli import main
from kvtier.integrations.transformers.layout import KVLayout

pytestmark = [pytest.mark.slow, pytest.mark.first, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]


def run(*command, cwd, **variables):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check(output):
    result = json.loads(output)
    assert (result["identical"], result["io"], result["direct"]) == (True, "uring", True)
    assert list(result["ttft_ms"]) == ["recompute", "hbm", "host", "ssd"]
    assert [run["tokens"] > 0 for run in result["runs"]] == [False, True, True, True, True]
    return result


def test_make_demo_brings_the_document_back_from_each_tier():
    result = check(run("make", "--silent", "demo", "ARGS=--json", cwd=ROOT))
    assert all(run["answer"] for run in result["runs"])


def test_control_one_changed_value_is_not_identical(monkeypatch):
    build = KVLayout.build

    def spoil(self, past, stored, length):
        if length >= 256:
            stored["kv.0"][-1, 1, 0, 0, 0] += 8
        build(self, past, stored, length)

    monkeypatch.setattr(KVLayout, "build", spoil)
    result = CliRunner().invoke(main, ["demo", "--tokens", "256"])
    assert result.exit_code == 1
    assert "NOT identical" in result.stdout


def test_a_model_that_does_not_exist_is_named(tmp_path):
    result = CliRunner().invoke(main, ["demo", "--model", str(tmp_path)])
    assert result.exit_code == 1
    assert f"Cannot load the model {tmp_path}" in result.stderr


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A new environment, with the user's own torch in it."""
    home = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "venv", home, cwd=home)
    (torch,) = (line for line in (ROOT / "requirements-dev.txt").read_text().split() if line.startswith("torch=="))
    run(home / "bin/pip", "install", torch, cwd=home)
    yield home
    shutil.rmtree(home)


@pytest.mark.parametrize(("source", "compiler"), [("wheel", "cc"), ("git", "no-such-compiler")])
def test_the_installed_package_works_and_leaves_torch_alone(environment, tmp_path, source, compiler):
    pip, url = (
        environment / "bin/pip",
        ROOT.as_uri().replace("file://", "git+file://localhost"),
    )  # older pips want a host
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        url = next(tmp_path.glob("*.whl")).as_uri()
    run(pip, "uninstall", "--yes", "kvtier", cwd=tmp_path)
    (torch,) = (line for line in run(pip, "freeze", cwd=tmp_path).splitlines() if line.startswith("torch"))
    run(pip, "install", f"kvtier[transformers] @ {url}", cwd=tmp_path, CC=compiler)
    checks = json.loads(run(environment / "bin/kvtier", "doctor", "--json", cwd=tmp_path))["checks"]
    assert {check["name"]: check["status"] for check in checks}["C module"] == ("ok" if compiler == "cc" else "warn")
    assert torch in run(pip, "freeze", cwd=tmp_path).splitlines()
    if source == "git":  # `make demo` has run it with the C module
        check(run(environment / "bin/kvtier", "demo", "--json", "--tokens", "300", cwd=tmp_path))
