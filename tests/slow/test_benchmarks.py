"""The benchmarks still run and still verify what they move. Their speed is not judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def rows(name, *options):
    script = Path(__file__).parents[2] / "benchmarks" / name
    done = subprocess.run([sys.executable, script, "--json", *map(str, options)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_ssd_benchmark_covers_each_size_both_ways(tmp_path):
    found = rows("ssd.py", "--dir", tmp_path, "--total", "64MiB", "--rounds", 1)
    assert [(row["block_bytes"] >> 10, row["work"]) for row in found] == [
        (kib, work) for kib in (192, 2048, 32768) for work in ("put", "get")
    ]
    assert not list(tmp_path.iterdir())


def test_the_fairness_benchmark_covers_both_kinds_of_bulk_in_both_modes(tmp_path):
    found = rows("fairness.py", "--dir", tmp_path, "--total", "64MiB", "--seconds", 0.2, "--rounds", 1)
    assert [(row["bulk"], row["mode"]) for row in found] == [
        (bulk, mode) for bulk in ("loads", "writes") for mode in ("zero_copy", "default")
    ]


def test_the_opening_benchmark_finds_every_block(tmp_path):
    assert rows("opening.py", "--dir", tmp_path, "--chains", 5)["blocks"] == 5000
