"""Every setting, with what choosing it leads to. docs/settings.md is the reference."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from kvtier.settings.files import read_file
from kvtier.settings.units import GIB, KIB, MIB, TIB, Rate, Seconds, Size, exact_size
from kvtier.settings.variables import PREFIX, Variables

DEFAULT_HOST_BYTES = 256 * MIB
MAX_CAPACITY_BYTES = 256 * TIB


def _at_least(least_bytes: int) -> AfterValidator:
    def check(size_bytes: int) -> int:
        if not least_bytes <= size_bytes <= MAX_CAPACITY_BYTES:
            raise ValueError(
                f"must be between {exact_size(least_bytes)} and {exact_size(MAX_CAPACITY_BYTES)}, "
                f"not {size_bytes} bytes. A number without a unit counts bytes"
            )
        return size_bytes

    return AfterValidator(check)


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a whole number, not true or false")
    return value


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise ValueError(f"{name!r} is not 'cpu', 'cuda' or 'cuda:N'. ROCm devices are named cuda too")
    return name


def _path_of(what: str) -> BeforeValidator:
    def check(value: object) -> object:
        if not isinstance(value, str | os.PathLike):
            return value
        text = os.fsdecode(value)
        if not text.strip() or "\0" in text:
            raise ValueError(f"must name {what}")
        return os.path.expanduser(text)

    return BeforeValidator(check)


Count = Annotated[int, BeforeValidator(_not_bool)]
_LinkRate = Annotated[Rate, _at_least(64 * KIB)]
_Folded = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class HbmSettings(_Section):
    capacity: Annotated[Size, _at_least(4 * KIB)]
    """Taken from the device at open, per process."""
    device: Annotated[str, _Folded, BeforeValidator(str), AfterValidator(_device)] = "cuda"
    """`cuda` is the current device. `cpu` runs the same tier in ordinary RAM."""


class HostSettings(_Section):
    capacity: Annotated[Size, _at_least(4 * KIB)]
    """Resident from open to close, per process."""


class SsdSettings(_Section):
    path: Annotated[Path, _path_of("a directory or a device")]
    """A directory (missing, empty or a store), or a device that `kvtier store init` has prepared."""
    capacity: Annotated[Size, _at_least(MIB)] | None = None
    """The whole store's, fixed when it is made. Leave it out to open an existing store as it is."""
    io: Annotated[Literal["auto", "passthru", "uring", "threads"], _Folded] = "auto"
    """`auto` takes the best way, and warns if it falls back. An explicit choice that cannot be had is an error."""
    placement: Annotated[Literal["lifetime", "prompt", "phase", "worker", "none"], _Folded] = "phase"
    """Which blocks share a segment, and so are reclaimed together."""
    min_prefix_tokens: Count = Field(default=0, ge=0)
    """Shorter prefixes stay off flash."""
    admit_decode: bool = True
    """When off, decode blocks reach flash only once a later prompt has them in its prefix."""
    write_budget_per_day: Annotated[Size, _at_least(MIB)] | None = None
    """The most that is written to the store in any 24 hours, by all the processes that set it."""
    write_burst: Annotated[Size, _at_least(64 * KIB)] | None = None
    """How much of that may be written at once, by default a tenth. The rest is spread over the day."""

    @model_validator(mode="after")
    def _burst_within_budget(self) -> Self:
        if self.write_burst and self.write_burst >= (self.write_budget_per_day or 0):
            raise ValueError("ssd.write_burst is a part of ssd.write_budget_per_day, so set that, and set it higher")
        return self


class TransferSettings(_Section):
    timeout: Seconds = Field(default=10.0, gt=0)
    """The deadline of a call that names none."""
    when_busy: Annotated[Literal["wait", "drop"], _Folded] = "wait"
    """When all buffers are held by other moves: wait up to the deadline, or give up at once."""
    ssd_read_rate: _LinkRate | None = None
    """Each rate is per process. Without one, a link goes as fast as it can."""
    ssd_write_rate: _LinkRate | None = None
    hbm_read_rate: _LinkRate | None = None
    hbm_write_rate: _LinkRate | None = None
    prefetch_share: float = Field(default=0.25, ge=0, le=1)
    """How much of the host tier may hold blocks fetched for requests that still wait. 0 turns prefetch off."""


class LongContextSettings(_Section):
    threshold_tokens: Count = Field(default=32768, ge=0)
    """A request with more tokens than this is long."""
    slots: Count = Field(default=2, ge=1)
    """How many long requests may run at once."""
    timeout: Annotated[Seconds, Field(gt=0)] | None = None
    """How long a request waits for a slot, by default `transfer.timeout`."""


class OverloadSettings(_Section):
    """A link's saturation is the share of the time in which some caller has to queue for it."""

    enter_share: float = Field(default=0.9, gt=0, le=1)
    enter_after: Seconds = Field(default=10.0, gt=0)
    """One more thing is held back each time that a link stays at `enter_share` or above for this long."""
    recover_share: float = Field(default=0.5, ge=0, lt=1)
    recover_after: Seconds = Field(default=20.0, gt=0)
    """One is let go each time that all links stay at `recover_share` or below for this long."""

    @model_validator(mode="after")
    def _hysteresis(self) -> Self:
        if self.recover_share >= self.enter_share:
            raise ValueError(f"overload.recover_share must be below overload.enter_share, {self.enter_share}")
        return self


class WorkerSettings(_Section):
    rank: Count = Field(default=0, ge=0)
    count: Count = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _rank_exists(self) -> Self:
        if self.rank >= self.count:
            raise ValueError(f"worker.rank is {self.rank}, but must be below worker.count, {self.count}")
        return self


class TraceSettings(_Section):
    path: Annotated[Path, _path_of("a file")]
    """A line is appended for each request. Its salt is kept beside it, in the same name with `.salt` added."""
    max_size: Annotated[Size, _at_least(4 * KIB)] = GIB
    """The whole file's. Recording stops there, and the cache goes on."""


class Settings(BaseSettings):
    """A cache's tiers and behaviour. Keywords override KVTIER_* variables, which override a file.

    A tier that is not named is off. With none named, there is a host tier of 256 MiB.
    """

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", frozen=True
    )

    chunk_tokens: Count = Field(default=256, ge=1)
    eviction: Annotated[Literal["arc", "lru", "learned"], _Folded] = "arc"
    hbm: HbmSettings | None = None
    host: HostSettings | None = None
    ssd: SsdSettings | None = None
    transfer: TransferSettings = TransferSettings()
    long_context: LongContextSettings = LongContextSettings()
    overload: OverloadSettings = OverloadSettings()
    worker: WorkerSettings = WorkerSettings()
    trace: TraceSettings | None = None

    def __init__(self, /, **values: Any) -> None:
        # Spelt out so that type checkers accept a dict for a section and text for a size.
        super().__init__(**values)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Load a .toml, .yaml, .yml or .json file."""
        values = read_file(Path(path).expanduser())
        for layer in (Variables(cls)(), overrides):
            for name, value in layer.items():
                below = values.get(name)
                both_sections = isinstance(below, dict) and isinstance(value, dict)
                values[name] = below | value if both_sections else value
        return cls(**as_keywords(values))

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, Variables(settings_cls)

    @model_validator(mode="before")
    @classmethod
    def _some_tier(cls, values: Any) -> Any:
        if isinstance(values, dict) and all(values.get(tier) is None for tier in ("hbm", "host", "ssd")):
            return values | {"host": {"capacity": DEFAULT_HOST_BYTES}}
        return values

    @model_validator(mode="after")
    def _trace_outside_the_store(self) -> Self:
        if self.trace and self.ssd and self.trace.path.absolute().is_relative_to(self.ssd.path.absolute()):
            raise ValueError("trace.path must lie outside ssd.path, which is for the store alone")
        return self


def as_keywords(values: Mapping[str, Any]) -> dict[str, Any]:
    """A leading underscore would reach pydantic-settings as an option, not as a setting."""
    return {repr(name) if name.startswith("_") else name: value for name, value in values.items()}


def problems(error: ValidationError) -> str:
    """Return a line for each wrong setting, which starts with its name."""
    lines = []
    for found in error.errors():
        unknown, message = found["type"] == "extra_forbidden", found["msg"].removeprefix("Value error, ")
        lines.append(
            f"{'.'.join(map(str, found['loc'])) or 'settings'}: {'there is no such setting' if unknown else message}"
        )
    return "\n".join(lines)
