import json
import subprocess
import sys

import pytest

from tests.system.engine_environment import ROOT


@pytest.mark.sglang
def test_the_benchmark_runs_cold_and_checks_its_bytes(tmp_path):
    options = f"--size 1MiB --rounds 1 --layout page_first --page-tokens 64 --json --dir {tmp_path}".split()
    rows = json.loads(subprocess.check_output([sys.executable, ROOT / "benchmarks/sglang_pages.py", *options]))
    assert [(row["work"], row["ratio"] > 0) for row in rows] == [("get", True), ("put", True)]
