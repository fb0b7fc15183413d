"""Every setting, with what choosing it leads to. docs/settings.md is the reference."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from kvtier.errors import KVTierError
from kvtier.settings.files import read_file
from kvtier.settings.kinds import (
    Count,
    DeviceName,
    Folded,
    KeyPrefix,
    LinkRate,
    Number,
    OnOrOff,
    PathsAsText,
    Section,
    Share,
    Shares,
    Ttl,
    Url,
    at_least,
    few_unknown_names,
    path_of,
    paths_of,
    size_or_share_of_ram,
)
from kvtier.settings.quoting import quoted
from kvtier.settings.units import GIB, KIB, MIB, Seconds, Size, as_typed
from kvtier.settings.variables import KEY_VARIABLES, PREFIX, Variables

DEFAULT_HOST_BYTES = 256 * MIB


def _without_key(section: str, values: Any) -> Any:
    if isinstance(values, dict) and "key" in values:  # pydantic's own error would quote it
        raise KVTierError(
            f"{section}.key is not a setting. Give the key in {section}.key_file or {KEY_VARIABLES[section][0]}."
        )
    return values


class TierSettings(Section):
    """The section of one tier. A field of `Settings` that holds one turns on the registered tier of its name."""

    ttl: Ttl | None = None
    """In memory, how long a copy may stay. In a persistent tier or the slowest one, a block's life in all tiers."""


class PersistentTierSettings(TierSettings):
    """The section of a tier whose blocks outlive the process."""

    min_prefix_tokens: Count = Field(default=0, ge=0)
    """Shorter prefixes are not written to this tier."""
    admit_decode: bool = True
    """When off, decode blocks are written only once a later prompt has them in its prefix."""


class HbmSettings(TierSettings):
    """The tier in GPU memory."""

    capacity: Annotated[Size, at_least(4 * KIB)]
    """Taken from the device at open, per process."""
    device: DeviceName = "cuda"
    """`cuda` is the current device. `cpu` runs the same tier in ordinary RAM."""


class HostSettings(TierSettings):
    """The tier in pinned host RAM."""

    capacity: Annotated[Size, BeforeValidator(size_or_share_of_ram), at_least(4 * KIB)]
    """A size, or a share such as `50%`. It is each process's from open to close, or with a `path` the whole pool's."""
    path: Annotated[Path, path_of("a directory")] | None = None
    """A directory on tmpfs or hugetlbfs. All processes that name it share one pool, which outlives them."""


class FlashSettings(PersistentTierSettings):
    """All of the SSD tier's section but its path. A block that reaches its `ttl` has its bytes erased."""

    capacity: Annotated[Size, at_least(MIB)] | None = None
    """The whole store's, on all drives. A store that exists is opened at the size that it has."""
    required: bool = True
    """When off, the cache opens without a store that is absent or damaged, and takes it up when it is back."""
    io: Annotated[Literal["auto", "passthru", "uring", "threads"], Folded] = "auto"
    """`auto` takes the best way, and warns if it falls back. An explicit choice that cannot be had is an error."""
    placement: Annotated[Literal["lifetime", "prompt", "phase", "worker", "none"], Folded] = "phase"
    """Which blocks share a segment, and so are reclaimed together."""
    write_budget_per_day: Annotated[Size, at_least(MIB)] | None = None
    """The most that is written to the store in any 24 hours, by all the processes that set it."""
    write_burst: Annotated[Size, at_least(64 * KIB)] | None = None
    """How much of that may be written at once, by default a tenth. The rest is spread over the day."""
    erase: Annotated[Literal["deallocate", "overwrite"], Folded] = "deallocate"
    """How purged and expired bytes go. Overwriting costs wear, and also keeps them from the device under a file."""
    key_file: Annotated[Path, path_of("a file")] | None = None
    """A store that is made with a key is encrypted, and opens with no other."""

    @model_validator(mode="before")
    @classmethod
    def _no_key(cls, values: Any) -> Any:
        return _without_key("ssd", values)

    @model_validator(mode="after")
    def _burst_within_budget(self) -> Self:
        if self.write_burst and self.write_burst >= (self.write_budget_per_day or 0):
            raise ValueError("ssd.write_burst is a part of ssd.write_budget_per_day, so set that, and set it higher")
        return self


class DriveSettings(FlashSettings):
    """The settings of one drive of a store."""

    path: Annotated[Path, path_of("a directory or a device")]


class SsdSettings(FlashSettings):
    """The tier on flash."""

    path: Annotated[Path | tuple[Path, ...], paths_of("a directory or a device"), PathsAsText]
    """A directory (missing, empty or a store), a device that `kvtier store init` has prepared, or a list of such."""

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.path if isinstance(self.path, tuple) else (self.path,)

    def drives(self) -> list[DriveSettings]:
        return [DriveSettings.model_construct(None, **dict(self) | {"path": path}) for path in self.paths]


class SharedSettings(PersistentTierSettings):
    """The tier on Valkey, which the nodes of a fleet share."""

    url: Url
    """A Valkey or Redis server, or nodes of a cluster. It may hold a password, so it prints as stars."""
    prefix: KeyPrefix = "kvtier"
    """Every key's name starts with it. Caches share blocks, purges and an encryption key if they share it."""
    timeout: Seconds = Field(default=1.0, ge=0.01, le=600)
    """A server that leaves a request unanswered for this long is out of service until it answers a probe."""
    key_file: Annotated[Path, path_of("a file")] | None = None
    """Encrypts what is sent. Without it or its variable, the SSD's key does, if there is one."""

    @model_validator(mode="before")
    @classmethod
    def _no_key(cls, values: Any) -> Any:
        return _without_key("shared", values)


class GpuSettings(Section):
    """The GPU that the caller's KV is on."""

    device: DeviceName | None = None
    """Scratch is taken on it at open, and RAM is pinned. By default it is guessed, or found out at the first call."""
    numa_node: Annotated[Literal["auto", "off"] | Annotated[Count, Field(ge=0, lt=1024)], Folded] = "auto"
    """Where the cache's RAM should lie. `auto` is the GPU's own node, and `off` leaves it to the process's policy."""


class TransferSettings(Section):
    """Deadlines and rates."""

    timeout: Seconds = Field(default=10.0, gt=0)
    """The deadline of a call that names none."""
    when_busy: Annotated[Literal["wait", "drop"], Folded] = "wait"
    """When all buffers are held by other moves: wait up to the deadline, or give up at once."""
    ssd_read_rate: LinkRate | None = None
    """Each rate is per process. Without one, a link goes as fast as it can."""
    ssd_write_rate: LinkRate | None = None
    hbm_read_rate: LinkRate | None = None
    hbm_write_rate: LinkRate | None = None
    shared_read_rate: LinkRate | None = None
    shared_write_rate: LinkRate | None = None
    prefetch_share: Number = Field(default=0.25, ge=0, le=1)
    """How much of the host tier may hold blocks fetched for requests that still wait. 0 turns prefetch off."""


class LongContextSettings(Section):
    """Which requests are long, and how many of them may run at once."""

    threshold_tokens: Count = Field(default=32768, ge=0)
    """A request with more tokens than this is long."""
    slots: Annotated[Count, Field(ge=1)] | None = None
    """How many long requests may run at once. By default any number may, and only their long loads take turns."""
    timeout: Annotated[Seconds, Field(gt=0)] | None = None
    """How long a request waits for a slot, by default `transfer.timeout`."""


class OverloadSettings(Section):
    """When to hold work back. A link's saturation is the share of the time in which a caller has to queue for it."""

    enter_share: Number = Field(default=0.9, gt=0, le=1)
    enter_after: Seconds = Field(default=10.0, gt=0)
    """One more thing is held back each time that a link stays at `enter_share` or above for this long."""
    recover_share: Number = Field(default=0.5, ge=0, lt=1)
    recover_after: Seconds = Field(default=20.0, gt=0)
    """One is let go each time that all links stay at `recover_share` or below for this long."""

    @model_validator(mode="after")
    def _hysteresis(self) -> Self:
        if self.recover_share >= self.enter_share:
            raise ValueError(f"overload.recover_share must be below overload.enter_share, {self.enter_share}")
        return self


class QuotaSettings(Section):
    """Shares of each tier. Whoever has reached theirs makes room among their own blocks."""

    tenant_share: Share = 1.0
    tenant_shares: Shares = Field(default_factory=dict)
    """For the tenants whose share is another."""
    namespace_share: Share = 1.0


class WorkerSettings(Section):
    """Which of the processes on one store this is."""

    rank: Count = Field(default=0, ge=0)
    count: Count = Field(default=1, ge=1)

    @model_validator(mode="after")
    def _rank_exists(self) -> Self:
        if self.rank >= self.count:
            raise ValueError(
                f"worker.rank is {quoted(self.rank)}, but must be below worker.count, {quoted(self.count)}"
            )
        return self


class TraceSettings(Section):
    """The recording of a cache's requests."""

    path: Annotated[Path, path_of("a file")]
    """A line is appended for each request. Its salt is kept beside it, in the same name with `.salt` added."""
    max_size: Annotated[Size, at_least(4 * KIB)] = GIB
    """The whole file's. Recording stops there, and the cache goes on."""


class Settings(BaseSettings):
    """A cache's tiers and behaviour. Keywords override KVTIER_* variables, which override a file.

    A tier that is not named is off. With none named, there is a host tier of 256 MiB.
    """

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,  # it may be a key under a misspelt name
    )

    enabled: bool = True
    """When off, every get is a miss and every put does nothing. No memory is taken, and no store is opened."""
    chunk_tokens: Count = Field(default=256, ge=1)
    eviction: Annotated[Literal["auto", "arc", "lru", "learned"], Folded] = "arc"
    compression: Annotated[Literal["auto", "on", "off"], Folded, OnOrOff] = "auto"
    """Whether bfloat16 blocks are packed, without loss, on flash and in the shared tier."""
    hbm: HbmSettings | None = None
    host: HostSettings | None = None
    ssd: SsdSettings | None = None
    shared: SharedSettings | None = None
    gpu: GpuSettings = GpuSettings()
    transfer: TransferSettings = TransferSettings()
    long_context: LongContextSettings = LongContextSettings()
    overload: OverloadSettings = OverloadSettings()
    quota: QuotaSettings = QuotaSettings()
    worker: WorkerSettings = WorkerSettings()
    trace: TraceSettings | None = None

    def __init__(self, /, **values: Any) -> None:
        # Spelt out so that type checkers accept a dict for a section and text for a size.
        super().__init__(**values)

    @classmethod
    @cache
    def tier_names(cls) -> tuple[str, ...]:
        """Return the names of the sections that configure a tier, whether they are on or off."""
        kinds = {name: (field.annotation, *get_args(field.annotation)) for name, field in cls.model_fields.items()}
        return tuple(
            name for name in kinds if any(TierSettings in getattr(kind, "__mro__", ()) for kind in kinds[name])
        )

    @property
    def tiers(self) -> dict[str, TierSettings]:
        """The sections of the tiers that are on, by name."""
        return {name: section for name in self.tier_names() if (section := getattr(self, name)) is not None}

    def in_force(self) -> Self:
        """Return the settings that a cache goes by. One that is not `enabled` has no tier, trace, slots or GPU."""
        if self.enabled:
            return self
        return self.model_copy(
            update=dict.fromkeys([*self.tier_names(), "trace"])
            | {"long_context": LongContextSettings(), "gpu": GpuSettings()}
        )

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Load a .toml, .yaml, .yml or .json file."""
        values = read_file(Path(os.path.expanduser(path)))
        for layer in (Variables(cls)(), overrides):
            for name, value in layer.items():
                below = values.get(name)
                both_sections = isinstance(below, dict) and isinstance(value, dict)
                values[name] = below | value if both_sections else value
        return cls(**as_keywords(values))

    @classmethod
    def from_config(cls, value: Mapping[str, Any] | str | os.PathLike[str]) -> Self:
        """Load what a person wrote in an engine's own config: a mapping of settings, or the path of a file.

        A mapping is read as strictly as a file. Wrong settings raise a `KVTierError` with a line for each.
        """
        try:
            return cls(**as_keywords(as_typed(value))) if isinstance(value, Mapping) else cls.from_file(value)
        except ValidationError as error:
            raise KVTierError(f"kvtier's settings are wrong. {problems(error)}") from None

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
        if isinstance(values, dict) and all(values.get(name) is None for name in cls.tier_names()):
            return values | {"host": {"capacity": DEFAULT_HOST_BYTES}}
        return values

    @model_validator(mode="before")
    @classmethod
    def _short_errors(cls, values: Any) -> Any:
        return few_unknown_names(values, cls.model_fields)

    @field_validator("shared", mode="before")
    @classmethod
    def _hide_urls(cls, section: Any) -> Any:
        """pydantic's errors keep what they refuse, under a misspelt name too."""

        def hide(value: Any) -> Any:
            return SecretStr(value) if isinstance(value, str) and "@" in value and "://" in value else value

        return {name: hide(value) for name, value in section.items()} if isinstance(section, dict) else hide(section)

    @model_validator(mode="after")
    def _trace_outside_the_store(self) -> Self:
        stores = self.ssd.paths if self.ssd else ()
        if self.trace and any(self.trace.path.absolute().is_relative_to(path.absolute()) for path in stores):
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
