"""YAML for settings: quick to refuse, and without the values that YAML reads otherwise than people do."""

import re
from typing import Any

import yaml

from kvtier.settings.quoting import shortened

_MAX_DEPTH = _MAX_DIRECTIVES = 16
_VALUE_BYTES = 16  # what a value counts for besides its text, so that aliases of empty ones are not free
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_NULL_TAG, _TEXT_TAG, _MERGE_TAG = (f"tag:yaml.org,2002:{name}" for name in ("null", "str", "merge"))
_DIRECTIVE = re.compile(r"%TAG\s")
_OCTAL = re.compile(r"[-+]?0[0-9_]+")


def parse_yaml(text: str, max_bytes: int) -> Any:
    """Raises `ValueError`. With its aliases written out, the text may be as large as `max_bytes`."""
    loader = yaml.CSafeLoader(text)
    try:
        _check_size(text, max_bytes)
        if (root := loader.get_single_node()) is None:
            return None
        _check_values(root, "", 0)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a password
        where = f" (at line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{where}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
    except (LookupError, AttributeError, TypeError):  # PyYAML trusts a tag to fit its value
        raise ValueError("a value does not fit its tag, such as !!int. Leave the tag out") from None


def _check_size(text: str, max_bytes: int) -> None:
    """Refuse a huge document early: parsing is quadratic in depth, and a few aliases can stand for gigabytes."""
    if len(_DIRECTIVE.findall(text)) > _MAX_DIRECTIVES:  # each is compared with all the others
        raise ValueError("it has too many % directives")
    size_bytes = 0
    anchored_bytes: dict[str | None, int] = {}
    enclosing: list[tuple[str | None, int]] = []  # each open list or mapping's anchor, and the size at its start
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.ScalarEvent):
            anchored_bytes[event.anchor] = _VALUE_BYTES + len(event.value)
            size_bytes += anchored_bytes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size_bytes += anchored_bytes.get(event.anchor, _VALUE_BYTES)
        elif isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, size_bytes))
            anchored_bytes[event.anchor] = max_bytes  # an alias inside what it names never ends
            size_bytes += _VALUE_BYTES
            _check_depth(len(enclosing))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_bytes = enclosing.pop()
            anchored_bytes[anchor] = size_bytes - start_bytes
        if size_bytes > max_bytes:
            raise ValueError("it has too many values, with its aliases written out")


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep, and no setting is deeper than 3")


def _check_values(node: yaml.Node, name: str, depth: int) -> None:
    """`name` is the dotted name of the setting that the node belongs to."""
    _check_depth(depth)
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"the key at line {key.start_mark.line + 1} is no name. Templates are not filled in")
            inner = shortened(f"{name}.{key.value}" if name else key.value, 80)
            if key.value in seen:  # YAML would let the last win, which hides half a section
                raise ValueError(f"{inner} is given twice")
            seen.add(key.value)
            if key.tag != _MERGE_TAG:  # a tenant may be named 1234, or no
                key.tag = _TEXT_TAG
            _check_values(value, inner, depth + 1)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_values(item, name, depth + 1)
    elif name:
        line = node.start_mark.line + 1
        if node.tag == _NULL_TAG and not node.value:
            raise ValueError(f"{name} has no value, at line {line}. Give it one, or remove the line")
        if node.tag in _NUMBER_TAGS and ":" in node.value:
            raise ValueError(f"YAML would read {name} at line {line} as a number in base 60. Write it like '90s'")
        if node.tag in _NUMBER_TAGS and _OCTAL.fullmatch(node.value):
            raise ValueError(f"YAML would read {name} at line {line} as a number in base 8. Leave out the leading 0")
