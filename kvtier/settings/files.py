"""Reading a settings file: TOML, YAML or JSON, however an editor saved it."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from kvtier.errors import KVTierError
from kvtier.settings.quoting import quoted, shortened
from kvtier.settings.units import MIB, as_typed
from kvtier.settings.yaml_files import parse_yaml

MAX_FILE_BYTES = MIB

_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|'[^'\n]*+'|"(?:[^"\\\n]|\\.)*+")[ \t]*+){64}""")
_MAX_TOML_SIGNS = 50_000


def read_file(path: Path) -> dict[str, Any]:
    parse, name = _PARSERS.get(path.suffix.lower()), shortened(str(path))
    if parse is None:
        raise KVTierError(f"The settings file {name} must end in one of {', '.join(_PARSERS)}.")
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ValueError("it is larger than 1 MiB")
        # json's detection knows every byte order mark, and UTF-16 without one.
        text = raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
        values = parse(text) if text.strip() else None
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        raise KVTierError(f"Cannot read the settings file {name}: {shortened(str(error))}") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise KVTierError(f"The settings file {name} must map setting names to values at its top level.")
    return as_typed(values)


def _once_each(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Refuse a repeated key. JSON parsers let the last one win, which would hide half a section."""
    values = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{quoted(name)} is given twice")
        values[name] = value
    return values


def parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_once_each)


def _parse_toml(text: str) -> Any:
    # tomllib takes memory by the square of a key's parts.
    if _LONG_DOTTED_KEY.search(text):
        raise ValueError("a key has more than 64 parts, and no setting has more than 3")
    if sum(map(text.count, ".,=[{")) > _MAX_TOML_SIGNS:  # it would take seconds
        raise ValueError("it has too many values")
    return tomllib.loads(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _parse_toml,
    ".yaml": partial(parse_yaml, max_bytes=MAX_FILE_BYTES),
    ".yml": partial(parse_yaml, max_bytes=MAX_FILE_BYTES),
    ".json": parse_json,
}
