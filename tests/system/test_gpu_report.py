"""The one command for a machine with a GPU, as far as it gets without one. `make cuda-stand-in` runs all of it."""

import os
import re
import subprocess
import sys
import zipfile

from benchmarks import gpu_report
from benchmarks.gpu_report import PACKAGES, ROOT, TEST_FILES


def without_packages(*arguments):
    """Run the command with a Python that has only the standard library, in its own children too."""
    code = "import sys, runpy; sys.executable = sys.argv.pop(1); runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""})


def test_it_names_the_wheels_to_carry_and_then_uses_them(tmp_path):
    (bare := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    command = bare, gpu_report.__file__, "--dir", tmp_path, "--wheels", tmp_path
    done = without_packages(*command)
    assert done.returncode == 1 and re.search(r"pip download .* --dest wheels aiofiles .* pyyaml\n", done.stderr)
    with zipfile.ZipFile(tmp_path / "all.whl", "w") as wheel:
        for name in PACKAGES:
            wheel.writestr(f"{name}.py", "")
    assert "No module named 'torch'" in without_packages(*command).stderr


def test_a_stage_that_hangs_is_ended_and_reported():
    result = gpu_report.run(["-c", "import time; time.sleep(100)"], os.environ, 0.05)
    assert "ran out of time" in gpu_report.section("A stage", *result, 0)[0]


def test_it_runs_every_file_that_has_gpu_tests():
    uses_a_gpu = re.compile(r"mark\.gpu|caller\.device")
    found = {
        str(path.relative_to(ROOT)) for path in ROOT.glob("tests/**/test_*.py") if uses_a_gpu.search(path.read_text())
    }
    assert len(found) > 5 and found <= set(" ".join(TEST_FILES).split())
