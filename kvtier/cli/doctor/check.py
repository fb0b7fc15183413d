"""The result type of `kvtier doctor`'s checks."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["ok", "warn", "fail"]


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """The outcome of one check: what was found, and how to fix it if it is a problem."""

    name: str
    status: Severity
    found: str
    fix: str | None = None
