"""The kinds of value that settings have, each with its check."""

import os
import re
from collections.abc import Collection
from itertools import islice, pairwise
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SecretStr,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from kvtier.machine import memory_limit_bytes
from kvtier.settings.paths import parse_path
from kvtier.settings.quoting import quoted, shortened
from kvtier.settings.units import KIB, MIB, TIB, YEAR_S, Rate, Seconds, exact_size
from kvtier.settings.url import parse_url

MAX_CAPACITY_BYTES = 256 * TIB
MIN_TTL_S = 0.01

_MAX_UNKNOWN_NAMES = 5


def at_least(min_bytes: int) -> AfterValidator:
    def check(size_bytes: int) -> int:
        if not min_bytes <= size_bytes <= MAX_CAPACITY_BYTES:
            raise ValueError(
                f"must be between {exact_size(min_bytes)} and {exact_size(MAX_CAPACITY_BYTES)}, "
                f"not {quoted(size_bytes)} bytes. A number without a unit counts bytes"
            )
        return size_bytes

    return AfterValidator(check)


def size_or_share_of_ram(value: object) -> object:
    """Turn a percentage into a size. It is of the container's memory limit, or else of the machine's RAM."""
    if not (isinstance(value, str) and "%" in value):
        if isinstance(value, float) and 0 < value < 1:
            raise ValueError(f"{value} has no unit. Write a share like '{100 * value:g}%', or a size like '{value}GiB'")
        return value
    found = re.fullmatch(r"\s*([0-9]{1,3}(?:\.[0-9]{1,6})?)\s*%\s*", value)
    if not found or not 0 < float(found[1]) < 100:
        raise ValueError(f"{quoted(value)} is not a share of RAM above 0% and below 100%, such as '50%'")
    if (limit_bytes := memory_limit_bytes()) is None:
        raise ValueError(f"{quoted(value)} is a share of RAM, whose size cannot be read here. Give a size")
    return f"{int(limit_bytes * float(found[1]) / 100) // MIB}MiB"


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _device(value: object) -> str:
    name = "" if isinstance(value, list | dict) else str(value).strip().lower()
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", name):
        raise ValueError(f"{quoted(value)} is not 'cpu', 'cuda' or 'cuda:N'. ROCm devices are named cuda too")
    return name


def path_of(what: str) -> BeforeValidator:
    return BeforeValidator(lambda value: _path(value, what))


def paths_of(what: str) -> BeforeValidator:
    def check(value: object) -> object:
        if not isinstance(value, list | tuple):
            return Path(_path(value, what))
        if not 1 <= len(value) <= MAX_DRIVES:
            raise ValueError(f"must list from 1 to {MAX_DRIVES} places, not {len(value)}")
        paths = tuple(Path(_path(own, what)) for own in value)
        places = sorted(Path(os.path.realpath(path)) for path in paths)
        if any(later.is_relative_to(earlier) for earlier, later in pairwise(places)):
            raise ValueError("names one place twice, or one inside another")
        return paths

    return BeforeValidator(check)


def _path(value: object, what: str) -> str:
    if isinstance(value, list | tuple | set):
        raise ValueError(f"must name {what}, not a {type(value).__name__}")
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"must name {what}, in text. In YAML, put it in quotation marks")
    return parse_path(value, what)


def _ttl(seconds: float) -> float:
    if not MIN_TTL_S <= seconds <= YEAR_S:
        raise ValueError(f"must be between 10ms and 365d, not {seconds:g} s. Leave it out for no limit")
    return seconds


def _url(url: SecretStr) -> SecretStr:
    parse_url(url.get_secret_value())
    return url


def _key_prefix(text: str) -> str:
    if not re.fullmatch(r"[\w.:-]{1,64}", text, re.ASCII):
        raise ValueError("must be 1 to 64 letters, digits and the signs _ . : -")
    return text


def _each_share(shares: object) -> object:
    """Report only the first wrong share, where pydantic would list thousands."""
    for tenant, share in shares.items() if isinstance(shares, dict) else ():
        try:
            _TENANT_AND_SHARE.validate_python((tenant, share))
        except ValidationError:
            raise ValueError(
                f"must map names to shares above 0 and up to 1, not {quoted(tenant)} to {quoted(share)}"
            ) from None
    return shares


def few_unknown_names(values: Any, known: Collection[str]) -> Any:
    """Keep only the first few unknown names, shortened and without their values, since the error lists them all."""
    if not isinstance(values, dict):
        return values
    unknown = islice((name for name in values if name not in known), _MAX_UNKNOWN_NAMES)
    shown = (shortened(name, 60) if isinstance(name, str) and name.isprintable() else quoted(name) for name in unknown)
    return {name: values[name] for name in known if name in values} | dict.fromkeys(shown)


Ttl = Annotated[Seconds, AfterValidator(_ttl)]
Share = Annotated[float, Field(gt=0, le=1), BeforeValidator(_not_bool)]
Shares = Annotated[dict[str, Share], BeforeValidator(_each_share)]
_TENANT_AND_SHARE = TypeAdapter(tuple[str, Share])
Number = Annotated[float, BeforeValidator(_not_bool)]
Count = Annotated[int, BeforeValidator(_not_bool)]
LinkRate = Annotated[Rate, at_least(64 * KIB)]
Folded = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
OnOrOff = BeforeValidator(lambda value: {"true": "on", "false": "off"}.get(str(value).strip().lower(), value))
"""YAML reads the bare words `on` and `off` as booleans, and a boolean in the environment is text."""
PathsAsText = PlainSerializer(
    lambda value: list(map(str, value)) if isinstance(value, tuple) else str(value), when_used="json"
)
"""For one path or several. Older releases of pydantic would write several as one text."""
DeviceName = Annotated[str, BeforeValidator(_device)]
Url = Annotated[SecretStr, AfterValidator(_url)]
KeyPrefix = Annotated[str, AfterValidator(_key_prefix)]

MAX_DRIVES = 64


class Section(BaseModel):
    """A group of settings. It is frozen, and refuses unknown names."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _short_errors(cls, values: Any) -> Any:
        return few_unknown_names(values, cls.model_fields)
