"""What a gate run measures and concludes.

These models are the format of result.json, state.json and saved baselines, so their field names must not change.
"""

import math
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field

from kvtier.settings.units import format_duration, format_size
from kvtier.tools.gate.config import MIXES, JsonModel, Limits, Mix, Workload

FORMAT = "kvtier-gate/1"
MAX_EXAMPLES = 8
PLANNED_WINDOWS = 96
MAX_WINDOWS = 2 * PLANNED_WINDOWS

Status = Literal["pass", "fail", "inconclusive", "skipped"]
Unit = Literal["change", "share", "bytes_per_s", "s"]


class Interval(JsonModel):
    """An estimate with its confidence interval."""

    value: float
    low: float
    high: float


class GateCheck(JsonModel):
    """One measurement, the limit that it must meet, and the outcome."""

    name: str
    status: Status
    unit: Unit | None = None
    value: float | None = None
    low: float | None = None
    high: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""


class GateResult(JsonModel):
    """The outcome of one of the four gates, which is the worst outcome among its checks."""

    title: str
    status: Status
    checks: list[GateCheck] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)


class DriveSamples(JsonModel):
    """G1's measurements of the drive."""

    path: str
    io: str
    in_use: bool
    doubt: str | None = None
    """A reason to suspect that reads did not reach the flash, if there is one."""
    read_bandwidth_bytes_per_s: list[float]
    write_bandwidth_bytes_per_s: list[float]
    read_latency_s: list[float]
    errors: dict[str, int] = Field(default_factory=dict)


class RequestCounts(JsonModel):
    """Counts of requests and failures, with the failures counted by their message."""

    requests: int = Field(default=0, ge=0)
    failed: int = Field(default=0, ge=0)
    errors: dict[str, int] = Field(default_factory=dict)

    def count(self, error: str | None) -> None:
        self.requests += 1
        if error is not None:
            self.failed += 1
            cause = error if error in self.errors or len(self.errors) < MAX_EXAMPLES else "other"
            self.errors[cause] = self.errors.get(cause, 0) + 1

    @property
    def failed_share(self) -> float:
        return self.failed / max(self.requests, 1)


class Round(JsonModel):
    """One timed burst of requests to one server, with one mix and one concurrency."""

    mix: Mix
    concurrency: int
    requests: int
    failed: int
    ttft_p50_s: float = Field(ge=0)
    ttft_p95_s: float = Field(ge=0)
    output_tokens_per_s: float = Field(ge=0)
    prompt_tokens: int
    cached_tokens: int | None
    cached_by_tier: dict[str, int]


class TokenSizing(JsonModel):
    """How a server's tokenizer counts the generated prompts, as a linear function of their words."""

    tokens_per_word: float = Field(default=1.0, gt=0.01)
    fixed_tokens: float = 0.0


class Side(RequestCounts):
    """One side of the comparison, the baseline or the candidate: the server, and the rounds that it ran."""

    url: str
    model: str
    sizing: TokenSizing | None = None
    saved: str | None = None
    """The start time of the run that measured this side, if it was loaded from a saved baseline."""
    rounds: list[Round] = Field(default_factory=list)

    def cell(self, mix: Mix, concurrency: int) -> list[Round]:
        """Return the rounds that ran this mix at this concurrency."""
        return [result for result in self.rounds if (result.mix, result.concurrency) == (mix, concurrency)]

    def is_complete(self, workload: Workload) -> bool:
        return all(len(self.cell(mix, clients)) == workload.rounds for mix in MIXES for clients in workload.concurrency)


class Token(JsonModel):
    """One generated token with its logprob, and the logprobs of the likeliest tokens at its position."""

    text: str
    logprob: float
    top: dict[str, float]


class Answer(JsonModel):
    """The text that a server generated."""

    text: str = ""
    tokens: list[Token] = Field(default_factory=list)
    """The answer's tokens. Empty if the server gives no logprobs."""


class ReferenceAnswer(JsonModel):
    """The answer to a document's question when the server first saw the document, and so recomputed it."""

    tag: str
    answer: Answer
    uses_left: int


class WrongAnswer(JsonModel):
    """An answer from cached KV that did not match its reference."""

    at_s: float
    expected: str
    got: str
    logprob_gap: float | None


class TtftSum(JsonModel):
    """Running totals from which the geometric mean of the time to the first token (TTFT) is taken."""

    requests: int = 0
    sum_log_s: float = 0.0


class SoakWindow(JsonModel):
    """The counts of one time window of a soak."""

    requests: int = 0
    failed: int = 0
    wrong: int = 0
    ttft: dict[Mix, TtftSum] = Field(default_factory=dict)

    @classmethod
    def merged(cls, windows: Sequence[Self]) -> Self:
        whole = cls()
        for window in windows:
            whole.requests += window.requests
            whole.failed += window.failed
            whole.wrong += window.wrong
            for mix, part in window.ttft.items():
                latency = whole.ttft.setdefault(mix, TtftSum())
                latency.requests += part.requests
                latency.sum_log_s += part.sum_log_s
        return whole

    def ttft_s(self, mix: Mix) -> float | None:
        """Return the geometric mean of this mix's TTFT, or None if the window has no such request."""
        latency = self.ttft.get(mix)
        return math.exp(latency.sum_log_s / latency.requests) if latency and latency.requests else None


class SoakState(RequestCounts):
    """A soak's results so far, and all that is needed to resume it."""

    planned_s: float
    concurrency: int
    logprob_tolerance: float
    elapsed_s: float = 0.0
    resumes: int = 0
    window_s: float = Field(gt=0)
    windows: list[SoakWindow] = Field(default_factory=list)
    checked: int = 0
    checked_from_cache: int | None = None
    cached_by_tier: dict[str, int] = Field(default_factory=dict)
    wrong: int = 0
    wrong_examples: list[WrongAnswer] = Field(default_factory=list)
    largest_logprob_gap: float | None = None
    next_document: int = 0
    references: dict[int, ReferenceAnswer] = Field(default_factory=dict)

    def window_at(self, at_s: float) -> SoakWindow:
        """Return the window that covers this time, adding windows as needed.

        There are never more than `MAX_WINDOWS`. If a resumed soak runs for longer, pairs of windows are merged.
        """
        while at_s >= self.window_s * MAX_WINDOWS:
            self.windows = [
                SoakWindow.merged(self.windows[first : first + 2]) for first in range(0, len(self.windows), 2)
            ]
            self.window_s *= 2
        number = int(at_s / self.window_s)
        self.windows += [SoakWindow() for _ in range(number + 1 - len(self.windows))]
        return self.windows[number]


class GateRun(JsonModel):
    """A whole run: its options, its measurements and its verdict."""

    format: str = FORMAT
    verdict: Literal["pass", "fail", "inconclusive", "incomplete"] = "inconclusive"
    summary: str = ""
    interrupted: bool = False
    gates: dict[str, GateResult] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    started: str
    seed: int
    workload: Workload
    limits: Limits
    drive: DriveSamples | None = None
    baseline: Side | None = None
    candidate: Side | None = None
    soak: SoakState | None = None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    @property
    def sides(self) -> dict[str, Side]:
        return {name: side for name, side in (("baseline", self.baseline), ("candidate", self.candidate)) if side}


def cached_share(rounds: list[Round]) -> float | None:
    """Return the share of prompt tokens that were cached, or None if the server does not report it.

    Some servers leave out a count of 0, so one round with a count shows that the others had 0.
    """
    if all(result.cached_tokens is None for result in rounds):
        return None
    return sum(result.cached_tokens or 0 for result in rounds) / max(sum(result.prompt_tokens for result in rounds), 1)


def format_value(value: float, unit: Unit | None) -> str:
    if unit == "bytes_per_s":
        return f"{format_size(round(value))}/s"
    if unit == "s":
        return f"{value * 1e6:.3g} us" if 0 < value < 999.5e-6 else format_duration(value)
    if unit == "change":
        return f"{value:+.1%}" if value < 100 else "over +10000%"
    return f"{value * 100:.3g}%"
