"""The rules of CONTRIBUTING.md that no linter checks. Each check is also run on code that breaks its rule."""

import ast
from collections import Counter
from pathlib import Path

import pytest

import kvtier
from kvtier.tiers.registry import TIER_TYPES

PACKAGE = Path(kvtier.__file__).parent
TIER_NAMES = {tier_type.name for tier_type in TIER_TYPES}


def nodes_under(folder):
    return [node for path in sorted(folder.rglob("*.py")) for node in ast.walk(ast.parse(path.read_text()))]


def undescribed(nodes):
    return [node.name for node in nodes if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)]


def defined_twice(nodes):
    counts = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    return [name for name, count in counts.items() if count > 1]


def tells_tiers_apart(nodes):
    def does(node):
        match node:
            case ast.Constant(value=str(text)):
                return text in TIER_NAMES
            case ast.Attribute(attr="traits"):
                return True
            case ast.Compare(left=ast.Attribute(attr="name")):
                return True
            case ast.ImportFrom(module=module):
                return module.startswith("kvtier.tiers.") and module.split(".")[2] in {*TIER_NAMES, "memory"}
        return False

    return [ast.unparse(node) for node in nodes if does(node)]


def test_every_class_says_what_it_is_and_has_a_name_of_its_own():
    nodes = nodes_under(PACKAGE)
    assert undescribed(nodes) == []
    assert defined_twice(nodes) == []


def test_the_engine_does_not_tell_tiers_apart():
    assert tells_tiers_apart(nodes_under(PACKAGE / "engine")) == []


@pytest.mark.parametrize(
    ("check", "code"),
    [
        (undescribed, "class Door: pass"),
        (defined_twice, "class Door: pass\nclass _Door: pass"),
        (tells_tiers_apart, "tiers.get('ssd')"),
        (tells_tiers_apart, "tier.traits.remote"),
        (tells_tiers_apart, "tier.name == other"),
        (tells_tiers_apart, "from kvtier.tiers.ssd.tier import SsdTier"),
    ],
)
def test_control_each_rule_can_be_broken(check, code):
    assert check(list(ast.walk(ast.parse(code))))
