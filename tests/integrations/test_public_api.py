"""Integrations are outsiders. import-linter checks what they import, ruff their attributes, and this file the rest."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import kvtier
from kvtier.integrations import prometheus
from kvtier.policy.pressure import ALARMS

PACKAGE = Path(kvtier.__file__).parent
FILES = sorted((PACKAGE / "integrations").rglob("*.py"))


def ways_in(source):
    """Return what the linters cannot see: names that kvtier does not export, and subclasses, which inherit privates."""
    nodes, found = list(ast.walk(ast.parse(source))), []
    imports = [
        name for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "kvtier" for name in node.names
    ]
    found += [name.name for name in imports if name.name not in kvtier.__all__]
    classes = {name.asname or name.name for name in imports if name.name not in ("KVTierError", "Overloaded")}
    for node in nodes:
        if isinstance(node, ast.Import):  # `kvtier.engine` would then be an attribute
            found += [name.name for name in node.names if name.name.partition(".")[0] == "kvtier"]
        elif isinstance(node, ast.ClassDef):
            found += [node.name for base in node.bases if ast.unparse(base) in classes]
    return found


def test_integrations_use_only_the_names_that_kvtier_exports():
    assert len(FILES) > 10
    assert {path.name: found for path in FILES if (found := ways_in(path.read_text()))} == {}


@pytest.mark.parametrize(
    "source", ["from kvtier import keys", "import kvtier", "from kvtier import BlockCache as B\nclass Mine(B): ..."]
)
def test_control_a_way_in_is_noticed(source):
    assert ways_in(source)


@pytest.mark.slow
def test_control_ruff_refuses_a_private_attribute_in_an_integration():
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", "--stdin-filename", "kvtier/integrations/new.py"]
    source = "def peek(cache):\n    return cache._engine\n"
    assert "SLF001" in subprocess.run(command, input=source, cwd=PACKAGE.parent, capture_output=True, text=True).stdout


def test_prometheus_has_a_series_for_every_sign_of_memory_pressure():
    assert tuple(ALARMS) == prometheus._PRESSURE_SIGNS
