"""Sizes, rates and durations as people write them."""

import re
import sys
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer

from kvtier.settings.quoting import quoted

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))
YEAR_S = 365 * 86400

_MIN_BARE_BYTES = MIB  # other caches count bare numbers in gigabytes or megabytes

_QUANTITY = re.compile(r"\s*([0-9][0-9_]{0,23}(?:\.[0-9]{1,18})?|\.[0-9]{1,18})\s*+([a-z]*)\s*", re.IGNORECASE)
_SIZE_UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    unit: factor
    for power, letter in enumerate("kmgtp", 1)
    for unit, factor in (
        (f"{letter}b", 1000**power),
        (f"{letter}i", 1024**power),
        (f"{letter}ib", 1024**power),
    )
}
_TIME_UNITS = {
    "": 1.0,
    "ms": 1e-3,
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}


class _Typed(int):
    """An integer that somebody typed in a file or a variable, and no program computed."""


def as_typed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Mark the integers in each section of these settings, for `parse_size`."""

    def mark(section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        return {name: _Typed(value) if type(value) is int else value for name, value in section.items()}

    return {name: mark(section) for name, section in values.items()}


def parse_size(value: object) -> int:
    """Return bytes. Text must carry a unit, and so must a number that is too small to be meant as bytes."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if 0 < value < _MIN_BARE_BYTES and not _is_computed(value):
            raise ValueError(
                f"{value} has no unit. A bare number counts bytes, and should be at least 1MiB. "
                f"Write it like '{value:.7g}GB', '{value:.7g}MiB' or '{int(value)}B'"
            )
        if isinstance(value, int) or value.is_integer():
            return int(value)
    number, unit = _split(value, "a size, such as '64GiB'")
    if not unit:
        raise ValueError(f"{quoted(value)} has no unit. Write it like '{number}GiB' or '{number}B'")
    if f"{unit}b" in _SIZE_UNITS and f"{unit}ib" in _SIZE_UNITS:
        # Docker reads 64g as binary and Kubernetes reads 64G as decimal.
        raise ValueError(f"{quoted(value)} is ambiguous. Write '{number}{unit.upper()}iB' or '{number}{unit.upper()}B'")
    if unit not in _SIZE_UNITS:
        raise ValueError(f"{quoted(value)} has an unknown unit. Use B, KiB, MiB, GiB, TiB or kB, MB, GB, TB")
    return int(Fraction(number) * _SIZE_UNITS[unit])


def _is_computed(number: float) -> bool:
    """Whether a small number is likely a program's count of bytes, such as a tensor's size."""
    return type(number) is int and (number >= 16 * KIB or (number > 8 * KIB and not number % KIB))


def parse_rate(value: object) -> int:
    """Return bytes a second. An integer is that already; text is a size, with or without `/s`."""
    if isinstance(value, str) and re.search(r"(?<=[kKMGT])(i?b\b|bit|bps)", value) and not value.islower():
        raise ValueError(f"{quoted(value)} counts bits. Write bytes a second, like '500MiB/s'")
    return parse_size(re.sub(r"(?i)/\s*+s(ec|econd)?\s*+$", "", value) if isinstance(value, str) else value)


def parse_seconds(value: object) -> float:
    """Return seconds. A bare number is seconds already."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not abs(value) <= sys.float_info.max:  # this also catches NaN, and an integer too large for a float
            raise ValueError(f"{quoted(value)} is not a finite duration")
        return float(value)
    number, unit = _split(value, "a duration, such as '500ms' or '10s'")
    if unit == "m" and "M" in str(value):
        raise ValueError(f"{quoted(value)} could be minutes or months. Write '{number}min', or days like '30d'")
    if unit not in _TIME_UNITS:
        raise ValueError(f"{quoted(value)} has an unknown unit. Use ms, s, m, h or d")
    return float(number) * _TIME_UNITS[unit]


def format_size(size_bytes: int) -> str:
    """Round a size for people to read."""
    for unit, factor in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size_bytes >= factor:
            return f"{size_bytes / factor:.4g} {unit}"
    return f"{size_bytes} B"


def exact_size(size_bytes: int) -> str:
    """Spell a size so that `parse_size` gives it back."""
    for unit in ("TiB", "GiB", "TB", "GB", "MiB", "MB", "KiB"):
        count, rest = divmod(size_bytes, _SIZE_UNITS[unit.lower()])
        if not rest:
            return f"{count}{unit}"
    return f"{size_bytes}B"


def _split(value: object, wanted: str) -> tuple[str, str]:
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        raise ValueError(f"{quoted(value)} is not {wanted}")
    return match[1].replace("_", ""), match[2].lower()


# A small size is dumped with its unit, so that the dump can be read again.
_DUMP = PlainSerializer(lambda size_bytes: exact_size(size_bytes) if size_bytes < _MIN_BARE_BYTES else size_bytes)
Size = Annotated[int, BeforeValidator(parse_size), _DUMP]
Rate = Annotated[int, BeforeValidator(parse_rate), _DUMP]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]


def format_duration(seconds: float) -> str:
    for unit, unit_s in ("years", YEAR_S), ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:,.0f} {unit}" if seconds >= 100 * unit_s else f"{seconds / unit_s:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
