"""`make bench-vllm` at a toy's scale, so that it keeps working."""

import json
import multiprocessing
import runpy
import sys

import pytest
from click.testing import CliRunner

from tests.system.engine_environment import ROOT

pytestmark = pytest.mark.vllm


def run(folder, results):
    sys.path.insert(0, str(ROOT / "benchmarks"))
    main = runpy.run_path(str(ROOT / "benchmarks/vllm_rows.py"))["main"]
    options = f"--dir {folder} --row 16KiB --request-size 64KiB --requests 2 --rounds 1 --threads 1 --json"
    done = CliRunner().invoke(main, options, catch_exceptions=False)
    assert not done.exit_code, done.output
    results.write_text(done.stdout)


def test_both_tiers_give_back_their_rows_from_the_drive(tmp_path):
    (process := multiprocessing.get_context("fork").Process(target=run, args=(tmp_path, tmp_path / "out"))).start()
    process.join()
    tiers = json.loads((tmp_path / "out").read_text())["16 KiB"]
    assert len(tiers) == 2 and all(figure > 0 for own in tiers.values() for figure in own.values())
