"""Every target as one table, and the arithmetic that judges a run by it."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.contenders import DEFAULT, ENCRYPTED, LIBRARIES, RELEASE, UNBOUNDED, ZERO_COPY
from benchmarks.plan import Figures, family

Runs = dict[str, list[Figures | None]]
"""One case: each contender's figures in each round, or None where it failed."""

BULK = "bulk GiB/s"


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


def only(name: str) -> Rivals:
    return Rivals(name, lambda runs: [name])


THE_BEST = families("the best", *LIBRARIES)
THE_QUICKEST = Rivals("the peer with the best p99", lambda runs: [best(runs, THE_BEST.among(runs), "p99 ms")])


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
        involved += (THE_BEST if target.rivals is THE_QUICKEST else target.rivals).among(runs)
    return Verdict(target, rival, Spread.of(values), any(None in runs.get(name, ()) for name in involved))


def verdicts(suites: dict) -> list[Verdict]:
    """Judge the targets of the cases that were run."""
    found = [(target, suites.get(target.suite, {}).get("cases", {}).get(target.case)) for target in TARGETS]
    return [judge(target, runs) for target, runs in found if runs]


_WORKS = ("get", "put")
_SIZES = ("16 KiB", "192 KiB", "2 MiB", "32 MiB")
_LOADS, _FLOOD = "beside loads", "beside a write flood"
_AUTO, _OFF = "kvtier compression auto", "kvtier compression off"
_OVER_THE_BEST = {"16 KiB": (3.5, 6), "192 KiB": (1.3, 1.5), "2 MiB": (0.92, 0.92), "32 MiB": (0.92, 0.92)}

TARGETS = (
    *(
        Target("real", f"{size}, capped at {cap} GiB/s", f"{work} over the cap", _AUTO, None, least=1.3)
        for size in _SIZES[1:]
        for cap in (1, 2)
        for work in (*_WORKS, "unflushed put")
    ),
    *(
        Target("real", f"{size}, uncapped", f"{work} GiB/s", _AUTO, only(_OFF), least=1)
        for size in _SIZES[1:]
        for work in _WORKS
    ),
    *(
        Target("throughput", size, f"{work} GiB/s", DEFAULT, THE_BEST, least=least)
        for size, bounds in _OVER_THE_BEST.items()
        for work, least in zip(_WORKS, bounds, strict=True)
    ),
    *(
        Target("throughput", size, f"{work} GiB/s", ZERO_COPY, THE_BEST, least=0.97)
        for size in _SIZES[2:]
        for work in _WORKS
    ),
    *(
        Target("throughput", size, f"{work} GiB/s", ENCRYPTED, only(DEFAULT), least=0.6 if size == "16 KiB" else 0.8)
        for size in _SIZES
        for work in _WORKS
    ),
    Target("throughput", "192 KiB", "get beside a thread GiB/s", ZERO_COPY, THE_BEST, least=1),
    *(Target("first", size, f"{work} GiB/s", DEFAULT, THE_BEST, least=0.92) for size in _SIZES for work in _WORKS),
    *(
        Target("first", f"store sizes, {size}", "put GiB/s", f"{DEFAULT}: small", only(f"{DEFAULT}: large"), least=0.9)
        for size in _SIZES[:3]
    ),
    *(
        Target("short", f"{blocks} of {size} from {where}", "get GiB/s", DEFAULT, only(RELEASE), least=least)
        for blocks, where, least in ((1, "RAM", 3), (3, "flash", 1.7))
        for size in _SIZES[:2]
    ),
    Target("steady", "chat", "get GiB/s", DEFAULT, only(RELEASE), least=2),
    Target("steady", "chat", "get GiB/s", DEFAULT, THE_BEST, least=1),
    Target("latency", _LOADS, "p99 ms", DEFAULT, THE_QUICKEST, most=0.5),
    Target("latency", _LOADS, BULK, DEFAULT, THE_QUICKEST, least=0.9),
    Target("latency", _FLOOD, "p99 ms", DEFAULT, THE_QUICKEST, most=0.5),
    Target("latency", _FLOOD, BULK, DEFAULT, THE_QUICKEST, least=0.9),
    *(
        Target("latency", case, metric, ZERO_COPY, only(UNBOUNDED), **bound)
        for case in (_LOADS, _FLOOD)
        for metric, bound in (("p99 ms", {"most": 0.1}), (BULK, {"least": 0.8}))
    ),
    *(
        Target("shared", size, f"{work} GiB/s", DEFAULT, only("LMCache resp://"), least=1)
        for size in _SIZES[1:]
        for work in _WORKS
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
    *(Target("stalls", size, "p99 ms", "kvtier", None, most=1.5) for size in _SIZES),
    Target("opening", "a full store", "open s", "kvtier", None, most=3),
    Target("opening", "a full store", "bytes a block after churn", "kvtier", None, most=300),
    *(
        Target("scaling", grown, "µs an operation", "kvtier 10x", families("kvtier 1x"), most=1.3)
        for grown in ("blocks in RAM", "blocks on the SSD", "requests", "tenants")
    ),
    *(
        Target("node", f"{where}, {size}", f"{work} GiB/s", contender, THE_BEST, least=1)
        for where, contender in (("RAM", "kvtier pool"), ("flash", DEFAULT))
        for size in ("192 KiB", "2 MiB")
        for work in ("put", "get")
    ),
)
