"""Checks on the keyword options that both caches and their requests take."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import get_args

from kvtier.engine.calls.args import PutHints
from kvtier.errors import KVTierError
from kvtier.keys import Phase
from kvtier.limits import MAX_ABOUT_FIELDS, whole_number
from kvtier.settings import Settings
from kvtier.tensors.spec import Dtype, dtype_name

MAX_REPORTED = 2**32
About = Mapping[str, str | int | None] | None

_PHASES, _DTYPES = get_args(Phase), get_args(Dtype)


def call_timeout_s(settings: Settings, timeout: float | None) -> float | None:
    """Return how long a call may take, given its `timeout=`. A result of None means no limit."""
    return settings.transfer.timeout if timeout is None else checked_timeout_s(timeout)


def checked_dtype(dtype: object) -> str | None:
    """Return the name of a dtype, which may be given as a `KVSpec`'s may."""
    if dtype is None:
        return None
    if (name := dtype_name(dtype)) in _DTYPES:
        return name
    raise KVTierError(f"dtype must be one of {', '.join(_DTYPES)}, or None if it is not known, not {dtype!r:.60}.")


def checked_timeout_s(timeout: float) -> float | None:
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise KVTierError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}.")
    return None if timeout == math.inf else float(timeout)


def checked_seconds(seconds: float) -> float:
    """Check a time that the caller has measured."""
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) <= MAX_REPORTED:
        raise KVTierError(f"seconds must be a finite number above 0, not {seconds!r}.")
    return float(seconds)


def slot_timeout_s(settings: Settings, timeout: float | None) -> float | None:
    """Return how long a request may wait for a slot, given its `timeout=`."""
    return call_timeout_s(settings, settings.long_context.timeout if timeout is None else timeout)


def put_hints(
    phase: Phase,
    prompt_id: int | None,
    first: int,
    *,
    more: bool = False,
    prompt_blocks: int = 0,
    decode_from: int | None = None,
) -> PutHints:
    """Return a put's hints. `phase` and `decode_from` describe the caller's batch, which begins at position `first`."""
    if phase not in _PHASES:
        raise KVTierError(f"phase must be 'prefill' or 'decode', not {phase!r}.")
    prompt_id = None if prompt_id is None else whole_number(prompt_id, "prompt_id")
    if decode_from is None:
        decode_position = first if phase == "decode" else None
    elif phase == "decode":
        raise KVTierError("phase='decode' makes every block a decode block, so it cannot go with decode_from=.")
    else:
        decode_position = first + whole_number(decode_from, "decode_from")
    return PutHints(decode_position, prompt_id, more, prompt_blocks=prompt_blocks)


def checked_about(about: About) -> dict[str, str | int]:
    """Return the fields of an `about=` that have a value."""
    if about is None:
        return {}
    if not isinstance(about, Mapping) or len(about) > MAX_ABOUT_FIELDS:
        raise KVTierError(f"about must map up to {MAX_ABOUT_FIELDS} names to values, such as {{'model': 'org/name'}}.")
    for name, value in about.items():
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 64):
            raise KVTierError(f"A name in about must be 1 to 64 printable characters, not {name!r:.80}.")
        if not isinstance(value, str | int | None) or (isinstance(value, int) and value.bit_length() > 64):
            raise KVTierError(f"about[{name!r}] must be a str, a 64-bit int or None, not this {type(value).__name__}.")
    return {name: value for name, value in about.items() if value is not None and value != ""}


def checked_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise KVTierError(f"{name} must be True or False, not {value!r}.")
    return value
