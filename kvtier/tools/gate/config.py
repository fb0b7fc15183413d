"""The options of a gate run. A field has the name of its option, followed by its unit."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

from kvtier.settings.units import GIB

Mix = Literal["short", "long", "reuse"]
"""A kind of traffic: short prompts, long prompts, or questions about documents that come back."""
MIXES: tuple[Mix, ...] = get_args(Mix)


class JsonModel(BaseModel):
    """The base of all that a run saves. It refuses NaN and infinity, which JSON cannot hold."""

    model_config = ConfigDict(allow_inf_nan=False)


class Workload(JsonModel):
    """The traffic of a run. Two servers can be compared only if they ran the same workload.

    The request counts are per client and round.
    """

    concurrency: tuple[int, ...] = (1, 4, 16)
    rounds: int = 6
    short_tokens: int = 256
    short_requests: int = 16
    long_tokens: int = 16384
    long_requests: int = 2
    documents: int = 128
    document_tokens: int = 8192
    reuse_requests: int = 4
    output_tokens: int = 32
    timeout_s: float = 300.0

    def tokens(self, mix: Mix) -> int:
        return {"short": self.short_tokens, "long": self.long_tokens, "reuse": self.document_tokens}[mix]

    def requests(self, mix: Mix) -> int:
        return {"short": self.short_requests, "long": self.long_requests, "reuse": self.reuse_requests}[mix]

    def differences(self, saved: "Workload") -> list[str]:
        """Describe each option that differs from a saved run's."""
        return [
            f"{flag_of(name)} was {_as_typed(was)} and is now {_as_typed(now)}"
            for (name, was), (_, now) in zip(saved, self, strict=True)
            if was != now
        ]


class Limits(JsonModel):
    """The thresholds that the measurements must meet. A field without a unit is a share: 0.25 is 25%."""

    read_bandwidth_bytes_per_s: int | None = None
    write_bandwidth_bytes_per_s: int | None = None
    read_latency_s: float | None = None
    drive_tolerance: float = 0.10
    min_ttft_drop: float = 0.25
    min_throughput_gain: float = 0.29
    max_harm: float = 0.05
    max_errors: float = 0.0
    max_drift: float = 0.20
    max_wrong: float = 0.0
    confidence: float = 0.95


@dataclass(frozen=True, slots=True, kw_only=True)
class GateConfig:
    """All options of one run of `kvtier gate`."""

    out: Path
    url: str | None = None
    baseline: str | None = None
    """The baseline server's URL, or the path of a saved run."""
    save_baseline: Path | None = None
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    seed: int | None = None
    store: Path | None = None
    drive_sample_bytes: int = 4 * GIB
    soak_s: float = 72 * 3600.0
    soak_concurrency: int = 4
    logprob_tolerance: float = 0.5
    resume: bool = False
    workload: Workload = field(default_factory=Workload)
    limits: Limits = field(default_factory=Limits)

    @property
    def measures_drive(self) -> bool:
        """Whether G1 has its inputs: a store, and at least one figure from the drive's data sheet."""
        limits = self.limits
        stated = limits.read_bandwidth_bytes_per_s or limits.write_bandwidth_bytes_per_s or limits.read_latency_s
        return bool(self.store and stated)

    @property
    def candidate_url(self) -> str | None:
        return None if self.save_baseline else self.url

    @property
    def baseline_url(self) -> str | None:
        if self.save_baseline:
            return self.url
        return self.baseline if self.baseline and "://" in self.baseline else None

    @property
    def baseline_file(self) -> Path | None:
        return Path(self.baseline) if self.baseline and not self.baseline_url else None


def flag_of(name: str) -> str:
    """Return the command-line flag that sets a field."""
    return "--" + re.sub(r"_(bytes_per_s|bytes|s)$", "", name).replace("_", "-")


def _as_typed(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
