"""The last release as a package of another name, so that it runs beside this checkout in one process."""

import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

from benchmarks import RELEASED_PACKAGE, environment

COMMIT = "9043d19"
HOME = environment.CACHE / f"release-{COMMIT}"


def is_built() -> bool:
    return (HOME / RELEASED_PACKAGE).exists()


def build() -> None:
    """Take it from git and compile its C module, unless that has been done. If it cannot be, say so and go on."""
    if is_built():
        return
    HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HOME) as folder:
        if cause := _compile(Path(folder)):
            print(f"The release is left out: {cause}.", file=sys.stderr)
            return
        for path in Path(folder, "kvtier").rglob("*.py"):
            path.write_text(re.sub(r'(from |import_module\(")kvtier\b', rf"\1{RELEASED_PACKAGE}", path.read_text()))
        with suppress(OSError):  # another run has just built it
            Path(folder, "kvtier").rename(HOME / RELEASED_PACKAGE)


def load() -> ModuleType:
    if str(HOME) not in sys.path:
        sys.path.append(str(HOME))
    return import_module(RELEASED_PACKAGE)


def _compile(folder: Path) -> str | None:
    """Return what went wrong."""
    command = ["git", "-C", environment.ROOT, "archive", COMMIT]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        return f"this checkout has no git history with commit {COMMIT}. A full clone has it"
    subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=folder, check=True)
    subprocess.run([sys.executable, "setup.py", "build_ext", "--inplace"], cwd=folder, stdout=subprocess.DEVNULL)
    return None if any(folder.glob("kvtier/_native*.so")) else "its C module did not build. It needs gcc and setuptools"
