"""One of `kvtier doctor`'s findings."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["ok", "warn", "fail"]


@dataclass(frozen=True, slots=True)
class Diagnosis:
    name: str
    status: Severity
    found: str
    fix: str | None = None
