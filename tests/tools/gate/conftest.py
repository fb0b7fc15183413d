"""The command and its servers share one loop whose clock jumps over every wait, so scripted latency is exact."""

import asyncio
import json
import selectors
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvtier.cli import main
from kvtier.tools.gate import report
from tests.tools.gate.server import Server

SMALL = [
    *("--concurrency=1,2", "--rounds=3", "--documents=4", "--output-tokens=2", "--soak=0", "--soak-concurrency=1"),
    *("--short-tokens=40", "--long-tokens=300", "--document-tokens=200"),
    *("--short-requests=1", "--long-requests=1", "--reuse-requests=1"),
]


class _Jumping(selectors.DefaultSelector):
    now_s = 0.0

    def select(self, timeout=None):
        # A long wait is for a deadline, so what a thread or the kernel is still doing gets time to arrive.
        events = super().select(timeout if timeout is None else 0.05 if timeout > 0.9 else 0)
        if not events and timeout:
            self.now_s += timeout
        return events


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def result(self):
        return json.loads((self.out / "result.json").read_text())

    def gate(self, name):
        return self.result["gates"][name]["status"]

    def check(self, gate, name):
        return next(check for check in self.result["gates"][gate]["checks"] if check["name"] == name)

    def having(self, status, gate):
        return {check["name"] for check in self.result["gates"][gate]["checks"] if check["status"] == status}


@pytest.fixture
def loop(monkeypatch):
    selector = _Jumping()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now_s
    monkeypatch.setattr(asyncio, "run", loop.run_until_complete)
    yield loop
    loop.run_until_complete(loop.shutdown_default_executor())
    loop.close()


@pytest.fixture
def serve(loop):
    servers = []

    def start(**options):
        servers.append(loop.run_until_complete(Server(**{"seed": len(servers)} | options).start()))
        return servers[-1]

    yield start
    for server in servers:
        loop.run_until_complete(server.runner.cleanup())


@pytest.fixture
def gate(loop, tmp_path, monkeypatch):
    """Run the command on a small workload. Plots take longer than a run does, so they are drawn only on request."""
    numbers, render = count(), report.render

    def run(*arguments, out=None, plots=False):
        monkeypatch.setattr(report, "render", render if plots else lambda run: "")
        out = out or tmp_path / f"out{next(numbers)}"
        line = ["gate", *SMALL, f"--out={out}", *map(str, arguments)]
        done = CliRunner().invoke(main, line, catch_exceptions=False)
        return Outcome(done.exit_code, done.stdout, done.stderr, out)

    return run
