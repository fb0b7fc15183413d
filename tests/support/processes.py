"""Running a few lines of Python in a process of their own."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_PRELUDE = "import asyncio, os, sys, time, kvtier\nfrom tests.support.blocks import *\n"


def _command(code, arguments):
    return [sys.executable, "-c", _PRELUDE + textwrap.dedent(code), *map(str, arguments)]


def run(code, *arguments, **variables):
    done = subprocess.run(
        _command(code, arguments), cwd=_ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done


@contextmanager
def started(code, *arguments):
    """Yield the running process, and kill it afterwards."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(_command(code, arguments), cwd=_ROOT, text=True, bufsize=1, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
