"""Other Pythons and other versions of the dependencies, in `.envs/`: `python -m tests.system.environments NAME [ARGS]`.

It makes the environment if that is missing or out of date, and then runs its Python on any arguments. Python and torch
come from conda-forge, whose CPU builds of torch are a small fraction of the size of PyPI's.
"""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tomllib
from itertools import chain
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
NEWEST_PYTHON = "3.15"
"""The newest for which torch has wheels on PyPI."""

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_EXTRAS = _PROJECT["optional-dependencies"]
_TEST_TOOLS = re.findall(r"^(?:pytest|hypothesis).*", (ROOT / "requirements-dev.txt").read_text(), re.MULTILINE)


class Recipe(NamedTuple):
    conda: list[str]
    pip: list[str]


def lower_bounds(extras):
    """Return the lowest version of each package that pyproject.toml allows together with these extras."""
    requirements = chain(_PROJECT["dependencies"], *(_EXTRAS[name] for name in extras))
    # An extra's bound comes later, and so replaces the project's.
    return dict(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups() for requirement in requirements)


def _lowest(bounds, unpinned=()):
    python = _PROJECT["requires-python"].removeprefix(">=")
    pins = [name if name in unpinned else f"{name}=={version}" for name, version in bounds.items() if name != "torch"]
    return Recipe([f"python={python}", f"pytorch=={bounds['torch']}=cpu_*"], pins + _TEST_TOOLS)


# transformers has an environment of its own, since it needs a later torch and a later click than kvtier does.
_BOUNDS = lower_bounds(sorted(_EXTRAS.keys() - {"dev", "transformers"}))
RECIPES = {
    "lowest": _lowest(_BOUNDS),
    "lowest-transformers": _lowest(lower_bounds(["transformers"]), unpinned={"click"}),
    # conda-forge has no torch for this Python, and PyPI's only imports with several GB of CUDA libraries.
    "newest": Recipe([f"python={NEWEST_PYTHON}"], [name for name in _BOUNDS if name != "torch"] + _TEST_TOOLS),
    # The Python whose headers differ most from 3.11's in how they count references.
    "3.12": Recipe(["python=3.12"], []),
}


def python(name):
    """Return the interpreter of an environment, once that is made."""
    recipe, prefix = RECIPES[name], ROOT / ".envs" / name
    interpreter, made_from = prefix / "bin/python", prefix / "recipe"
    prefix.parent.mkdir(exist_ok=True)
    with (prefix.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not made_from.exists() or made_from.read_text() != repr(recipe):
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix", prefix]
            subprocess.run([*create, "pip", *recipe.conda], check=True)
            if recipe.pip:
                install = [interpreter, "-m", "pip", "install", "--quiet", "--no-compile", "--root-user-action=ignore"]
                subprocess.run([*install, *recipe.pip], check=True)
            # kvtier itself is not installed, since that would build the checkout's C module again.
            (prefix / "bin/kvtier").write_text('#!/bin/sh\nexec "${0%/*}/python" -m kvtier "$@"\n')
            (prefix / "bin/kvtier").chmod(0o755)
            made_from.write_text(repr(recipe))
    return interpreter


if __name__ == "__main__":
    chosen = python(sys.argv[1])
    if sys.argv[2:]:
        os.execve(chosen, [chosen, *sys.argv[2:]], os.environ | {"PYTHONPATH": str(ROOT)})
