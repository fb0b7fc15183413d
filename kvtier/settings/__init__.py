"""Every setting, with what choosing it leads to. docs/settings.md is the reference."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from kvtier.settings.files import read_file
from kvtier.settings.units import KIB, MIB, TIB, Seconds, Size, exact_size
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


def _path(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fsdecode(value)
    if not text.strip() or "\0" in text:
        raise ValueError("must name a directory")
    return os.path.expanduser(text)


Count = Annotated[int, BeforeValidator(_not_bool)]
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
    path: Annotated[Path, BeforeValidator(_path)]
    """A directory: missing, empty or a store."""
    capacity: Annotated[Size, _at_least(MIB)] | None = None
    """The whole store's, fixed when it is made. Leave it out to open an existing store as it is."""
    io: Annotated[Literal["auto", "uring", "threads"], _Folded] = "auto"
    """`auto` falls back to threads, with a warning. An explicit choice that cannot be had is an error."""
    placement: Annotated[Literal["none", "phase", "prompt", "worker"], _Folded] = "none"
    """Which blocks share a segment, and so are reclaimed together."""
    min_prefix_tokens: Count = Field(default=0, ge=0)
    """Shorter prefixes stay off flash."""


class TransferSettings(_Section):
    timeout: Seconds = Field(default=10.0, gt=0)
    """The deadline of a call that names none."""
    when_busy: Annotated[Literal["wait", "drop"], _Folded] = "wait"
    """When all buffers are held by other moves: wait up to the deadline, or give up at once."""


class WorkerSettings(_Section):
    rank: Count = Field(default=0, ge=0)
    count: Count = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _rank_exists(self) -> Self:
        if self.rank >= self.count:
            raise ValueError(f"worker.rank is {self.rank}, but must be below worker.count, {self.count}")
        return self


class Settings(BaseSettings):
    """A cache's tiers and behaviour. Keywords override KVTIER_* variables, which override a file.

    A tier that is not named is off. With none named, there is a host tier of 256 MiB.
    """

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", frozen=True
    )

    chunk_tokens: Count = Field(default=256, ge=1)
    eviction: Annotated[Literal["arc", "lru"], _Folded] = "arc"
    hbm: HbmSettings | None = None
    host: HostSettings | None = None
    ssd: SsdSettings | None = None
    transfer: TransferSettings = TransferSettings()
    worker: WorkerSettings = WorkerSettings()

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
        # A leading underscore would reach pydantic-settings as an option, not as a setting.
        return cls(**{repr(name) if name.startswith("_") else name: value for name, value in values.items()})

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
