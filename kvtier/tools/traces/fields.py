"""Reads and validates single fields of a request. All trace formats use these functions."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from kvtier.tools.traces.ids import Ids, pack
from kvtier.tools.traces.records import brief_json

MAX_TOKENS = 1 << 24

_LATEST_S = 10**11  # admits Unix times in the format's own unit, but not in a finer one
_EXACT_FLOATS = 2**53
_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,79}")


class ParsedRequest(NamedTuple):
    """One request as the file gives it, with its times in seconds and its ids packed."""

    arrival_s: float
    input_tokens: int
    output_tokens: int
    ids: Ids
    output_ids: Ids
    """The ids of the decode blocks that were put. Only kvtier's own recordings have them."""


class BadField(Exception):
    """A field is missing or invalid. `RequestParser` adds the file's name and the line to the message."""


def has(record: dict[str, Any], name: str) -> bool:
    return record.get(name) is not None


def seconds(record: dict[str, Any], name: str, ticks_per_s: int) -> float:
    """Read a time that the file counts in units of 1 / `ticks_per_s` seconds."""
    return _number(record, name, _LATEST_S * ticks_per_s) / ticks_per_s


def tokens(record: dict[str, Any], name: str, minimum: int = 0) -> int:
    if not (value := _number(record, name, MAX_TOKENS, minimum)).is_integer():
        raise BadField(f"{name} must be a whole number, not {brief_json(record[name])}")
    return int(value)


def items(record: dict[str, Any], name: str) -> list[Any]:
    if not isinstance(found := _field(record, name), list):
        raise BadField(f"{name} must be a list, not {brief_json(found)}")
    return found


def ids(record: dict[str, Any], name: str) -> Ids:
    raw = items(record, name)
    return pack(raw if set(map(type, raw)) <= {int} else [_id(value, name) for value in raw])


def _field(record: dict[str, Any], name: str) -> Any:
    if name not in record:
        raise BadField(f"the request has no {name}")
    return record[name]


def _number(record: dict[str, Any], name: str, maximum: int, minimum: int = 0) -> float:
    raw = value = _field(record, name)
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if type(value) not in (int, float) or not minimum <= value <= maximum:
        raise BadField(f"{name} must be a number from {minimum} to {maximum:,}, not {brief_json(raw)}")
    return float(value)


def _id(value: object, name: str) -> int | str:
    """Normalise an id, so that 12, 12.0 and "12" are the same."""
    if isinstance(value, str):
        return int(value) if _DECIMAL.fullmatch(value) else value
    if type(value) is int:
        return value
    if not (isinstance(value, float) and value.is_integer()):
        raise BadField(f"{name} must hold whole numbers or text, not {brief_json(value)}")
    if abs(value) >= _EXACT_FLOATS:
        raise BadField(f"{name} has {brief_json(value)}, which has lost digits. Save ids as integers or as text")
    return int(value)
