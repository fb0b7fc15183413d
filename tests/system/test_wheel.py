"""The wheel is tagged cp311-abi3, so it must work on Python 3.11 whichever Python built it."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.system import environments

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

COUNT_REFERENCES = """
import asyncio, gc, os, sys, kvtier, kvtier._native

async def main():
    async with kvtier.BlockCache("wheel", kvtier.Settings(host={"capacity": "64KiB"})) as cache:
        for lap in range(2):
            gc.collect()
            before = [sys.getrefcount(constant) for constant in (None, True, False)]
            for number in range(500):
                await cache.put([key := b"%d %d" % (lap, number)], [bytes(4096)])
                assert (await cache.get([key], [bytearray(4096)])).blocks == 1
        gc.collect()
        changes = [sys.getrefcount(constant) - count for constant, count in zip((None, True, False), before)]
        assert all(abs(change) < 250 for change in changes), changes

assert sys.version_info[:2] == (3, 11) and kvtier._native.__file__.startswith(os.getcwd())
asyncio.run(main())
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("builder", ["3.12", "newest"])
def test_a_wheel_built_on_a_later_python_works_on_the_oldest(tmp_path, builder):
    source, unpacked = tmp_path / "source", tmp_path / "unpacked"
    built_here = shutil.ignore_patterns("*.so", "__pycache__")
    for name in "kvtier", "native":
        shutil.copytree(environments.ROOT / name, source / name, ignore=built_here)
    for name in "pyproject.toml", "setup.py", "README.md", "LICENSE":
        shutil.copy(environments.ROOT / name, source)
    run(environments.python(builder), "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*-cp311-abi3-*.whl"))) as wheel:
        wheel.extractall(unpacked)
    shutil.copytree(environments.ROOT / "tests", unpacked / "tests")
    shutil.copy(source / "pyproject.toml", unpacked)
    oldest = sys.executable if sys.version_info < (3, 12) else environments.python("lowest")
    run(oldest, "-c", COUNT_REFERENCES, cwd=unpacked)
    run(oldest, "-m", "pytest", "--no-skips", "tests/test_native.py", cwd=unpacked)
