"""One of `kvtier doctor`'s findings."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warn", "fail"]


@dataclass(frozen=True, slots=True)
class DoctorCheck:
    name: str
    status: Status
    found: str
    fix: str | None = None
