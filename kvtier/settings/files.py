"""Reading a settings file: TOML, YAML or JSON, however an editor saved it."""

import json
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from kvtier.errors import KVTierError
from kvtier.settings.units import MIB

MAX_FILE_BYTES = MIB


def read_file(path: Path) -> dict[str, Any]:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise KVTierError(f"The settings file {path} must end in one of {', '.join(_PARSERS)}.")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        # json's detection knows every byte order mark, and UTF-16 without one.
        text = raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
        values = parse(text) if text.strip() else None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise KVTierError(f"Cannot read the settings file {path}: {error}") from None
    if values is None:
        return {}
    if not isinstance(values, dict) or not all(isinstance(name, str) for name in values):
        raise KVTierError(f"The settings file {path} must map setting names to values at its top level.")
    return values


def _once_each(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """YAML and JSON parsers let the last of two equal keys win, which would hide half a section."""
    values = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{name!r} is given twice")
        values[name] = value
    return values


class _YamlLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _once_each((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str) -> Any:
    return yaml.load(text, _YamlLoader)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": lambda text: json.loads(text, object_pairs_hook=_once_each),
}
