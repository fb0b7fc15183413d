"""Every target as one table, and the arithmetic that judges a run by it."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.contenders import DEFAULT, FIO, LIBRARIES, UNBOUNDED, ZERO_COPY
from benchmarks.plan import Figures, family

Runs = dict[str, list[Figures | None]]
"""One case: each contender's figures in each round, or None where it failed."""

BULK, NEAR_THE_BEST = "bulk GiB/s", 0.8


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        return cls(statistics.median(known), min(known), max(known)) if known else None


def series(runs: Runs, contender: str, metric: str) -> list[float | None]:
    return [figures and figures.get(metric) for figures in runs.get(contender, ())]


def medians(runs: Runs, contenders: Iterable[str], metric: str) -> dict[str, float]:
    spreads = {name: Spread.of(series(runs, name, metric)) for name in contenders}
    return {name: spread.median for name, spread in spreads.items() if spread}


def best(runs: Runs, contenders: Iterable[str], metric: str) -> str | None:
    """By median. The best of each round would be a contender that does not exist, made of everyone's luck."""
    found = medians(runs, contenders, metric)
    return (max if metric.endswith("GiB/s") else min)(found, key=found.get, default=None)


class Rivals(NamedTuple):
    label: str
    among: Callable[[Runs], list[str]]


def families(label: str, *names: str) -> Rivals:
    return Rivals(label, lambda runs: [name for name in runs if family(name) in (names or [label])])


def _fast_peers(runs: Runs) -> list[str]:
    rates = medians(runs, THE_BEST.among(runs), BULK)
    return [name for name, rate in rates.items() if rate >= NEAR_THE_BEST * max(rates.values())]


THE_BEST = families("the best", *LIBRARIES)
FAST_PEERS = Rivals("peers within 20% of the best bulk rate", _fast_peers)


@dataclass(frozen=True)
class Target:
    """The contender's figure over the best rival's, or the figure itself where there are no rivals."""

    suite: str
    case: str
    metric: str
    contender: str
    rivals: Rivals | None
    least: float | None = None
    most: float | None = None


@dataclass(frozen=True)
class Verdict:
    target: Target
    rival: str | None
    value: Spread | None
    """None if it could not be measured."""
    doubtful: bool
    """Whether a round of the contender, or of any that might have been its rival, failed."""

    @property
    def met(self) -> bool:
        least, most = self.target.least, self.target.most
        return self.value is not None and (self.value.median >= least if most is None else self.value.median <= most)


def judge(target: Target, runs: Runs) -> Verdict:
    """A ratio compares two runs of one round, so that slow minutes slow both."""
    values, rival, involved = series(runs, target.contender, target.metric), None, [target.contender]
    if target.rivals:
        rival = best(runs, target.rivals.among(runs), target.metric)
        pairs = zip(values, series(runs, rival, target.metric), strict=False)
        values = [mine / theirs for mine, theirs in pairs if mine is not None and theirs]
        involved += (THE_BEST if target.rivals is FAST_PEERS else target.rivals).among(runs)
    return Verdict(target, rival, Spread.of(values), any(None in runs.get(name, ()) for name in involved))


def verdicts(suites: dict) -> list[Verdict]:
    """Judge the targets of the cases that were run."""
    found = [(target, suites.get(target.suite, {}).get("cases", {}).get(target.case)) for target in TARGETS]
    return [judge(target, runs) for target, runs in found if runs]


_WORKS = ("get", "put", "full put")
_LOADS, _FLOOD = "beside loads", "beside a write flood"

TARGETS = (
    Target("throughput", "16 KiB", "get GiB/s", ZERO_COPY, THE_BEST, least=3),
    Target("throughput", "16 KiB", "put GiB/s", ZERO_COPY, THE_BEST, least=5),
    Target("throughput", "192 KiB", "get GiB/s", ZERO_COPY, THE_BEST, least=1.3),
    Target("throughput", "192 KiB", "put GiB/s", ZERO_COPY, THE_BEST, least=2),
    Target("throughput", "192 KiB", "full put GiB/s", ZERO_COPY, THE_BEST, least=2.5),
    *(
        Target("throughput", size, f"{work} GiB/s", ZERO_COPY, rivals, least=0.9)
        for size in ("2 MiB", "32 MiB")
        for rivals in (THE_BEST, families(FIO))
        for work in _WORKS
    ),
    *(
        Target("throughput", size, f"{work} GiB/s", DEFAULT, families(ZERO_COPY), least=0.75)
        for size in ("16 KiB", "192 KiB", "2 MiB", "32 MiB")
        for work in _WORKS
    ),
    *(Target("throughput", "192 KiB", f"{work} CPU s/GiB", ZERO_COPY, THE_BEST, most=1) for work in _WORKS),
    Target("throughput", "192 KiB", "get beside a thread GiB/s", ZERO_COPY, THE_BEST, least=1),
    Target("latency", _LOADS, "p99 ms", ZERO_COPY, THE_BEST, most=1),
    Target("latency", _LOADS, "p99 ms", ZERO_COPY, FAST_PEERS, most=1 / 3),
    Target("latency", _LOADS, BULK, ZERO_COPY, THE_BEST, least=NEAR_THE_BEST),
    Target("latency", _FLOOD, "p99 ms", ZERO_COPY, THE_BEST, most=1),
    Target("latency", _FLOOD, "p99 ms", ZERO_COPY, FAST_PEERS, most=1 / 8),
    Target("latency", _FLOOD, BULK, ZERO_COPY, THE_BEST, least=NEAR_THE_BEST),
    *(
        Target("latency", case, metric, ZERO_COPY, families(UNBOUNDED), **bound)
        for case in (_LOADS, _FLOOD)
        for metric, bound in (("p99 ms", {"most": 0.1}), (BULK, {"least": NEAR_THE_BEST}))
    ),
    Target("host", "2 MiB", "put GiB/s", "kvtier", families("memcpy"), least=0.85),
    Target("host", "2 MiB", "get GiB/s", "kvtier", families("memcpy"), least=0.85),
    *(
        Target("host", case, f"{work} GiB/s", "kvtier pool", families("kvtier"), least=0.9)
        for case in ("2 MiB", "1 of 2 MiB", "32 of 192 KiB", "256 of 16 KiB", "1 of 16 KiB")
        for work in ("put", "get")
    ),
    Target("host", "attaching", "ms a GiB to attach", "kvtier pool", None, most=10),
    Target("host", "evicting put", "µs a block", "kvtier", families("LMCache"), most=0.2),
    Target("host", "lookup of 32k tokens", "µs", "kvtier", families("LMCache"), most=1),
    *(
        Target("paged", model, "get GiB/s", "KVCache", families("BlockCache"), least=0.8)
        for model in ("Llama 3 8B", "SmolLM2 135M")
    ),
    *(
        Target("hybrid", f"{model}, {tokens} tokens, {tier}", "get GiB/s", "hybrid", families("plain"), least=0.9)
        for model in ("Qwen3.5", "gpt-oss")
        for tokens in (2048, 6144)
        for tier in ("ssd", "host")
    ),
    *(Target("stalls", size, "p99 ms", "kvtier", None, most=2) for size in ("16 KiB", "192 KiB", "32 MiB")),
    Target("opening", "a full store", "open s", "kvtier", None, most=3),
    Target("opening", "a full store", "bytes a block after churn", "kvtier", None, most=300),
    *(
        Target("scaling", grown, "µs an operation", "kvtier 10x", families("kvtier 1x"), most=1.3)
        for grown in ("blocks in RAM", "blocks on the SSD", "requests", "tenants")
    ),
    *(
        Target("node", f"{where}, {size}", f"{work} GiB/s", contender, THE_BEST, least=1)
        for where, contender in (("RAM", "kvtier pool"), ("flash", ZERO_COPY))
        for size in ("192 KiB", "2 MiB")
        for work in ("put", "get")
    ),
)
