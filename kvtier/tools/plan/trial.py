"""Turns one replay into a `Trial`: hit rates, time to the first token, link load, wear and cost.

The fields of these classes are keys in the JSON of `kvtier plan`.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvtier.columns import Numbers
from kvtier.policy.admission import DAY_S
from kvtier.settings.units import MIB
from kvtier.tools.plan import valkey
from kvtier.tools.plan.node import NodeSpec
from kvtier.tools.plan.replay import ReplayResult, Sizes
from kvtier.tools.plan.valkey import ClusterSize
from kvtier.tools.traces.trace import Trace

PEAK_S = 60.0
SATURATED_SHARE = 0.9


@dataclass(frozen=True, slots=True)
class TierResult:
    """One tier's size and hit rate, and when it first had to evict."""

    size_bytes: int
    token_hit_rate: float
    filled_after_s: float | None


@dataclass(frozen=True, slots=True)
class LinkLoad:
    """A link's bandwidth, its mean load, and its load in the busiest minute."""

    bytes_per_s: int
    mean_bytes_per_s: float
    peak_bytes_per_s: float

    @property
    def peak_share(self) -> float:
        return self.peak_bytes_per_s / self.bytes_per_s


@dataclass(frozen=True, slots=True)
class WearEstimate:
    """The daily writes to the drive, beside its rating and any write budget."""

    bytes_per_day: float
    rated_bytes_per_day: int
    budget_bytes_per_day: int | None
    life_years: float | None
    """The drive's life at this rate, or None if nothing was written."""


@dataclass(frozen=True, slots=True)
class Cost:
    """The cost of prefill and of the added hardware. Decoding costs the same in every trial, and is left out."""

    prefill_gpus: float
    """The mean number of GPUs that prefill keeps busy."""
    hardware_per_hour: float
    """The price of the added RAM and flash."""
    per_million_tokens: float


@dataclass(frozen=True, slots=True)
class Trial:
    """The predicted outcome of one set of tier sizes."""

    tiers: dict[str, TierResult]
    token_hit_rate: float
    ttft_s: dict[str, float]
    links: dict[str, LinkLoad]
    wear: WearEstimate | None
    valkey: ClusterSize | None
    cost: Cost
    objections: list[str]
    """Reasons why this trial cannot be recommended at any price, such as a saturated link."""

    @property
    def sizes(self) -> Sizes:
        return {name: tier.size_bytes for name, tier in self.tiers.items()}

    @property
    def budget_bytes(self) -> int | None:
        return self.wear.budget_bytes_per_day if self.wear else None


def evaluate(
    trace: Trace, node: NodeSpec, result: ReplayResult, sizes: Sizes, budget_bytes: int | None = None
) -> Trial:
    tiers = {
        spec.name: TierResult(sizes[spec.name], trace.token_share(result.served[:, level]), result.filled_s[level])
        for level, spec in enumerate(result.specs)
    }
    prefill_s = node.prefill.estimate_s(result.served.sum(axis=1) * trace.block_tokens, trace.input_tokens)
    loaded, stored = _link_bytes(node, result)
    load_s = np.zeros(len(trace))
    for name, sizes_bytes in loaded.items():
        load_s = np.maximum(load_s, [node.link_s(name, size) for size in sizes_bytes.tolist()])
    ttft_s = load_s + prefill_s
    links = _link_loads(trace, node, result, loaded | stored)
    wear = _wear(trace, node, result, budget_bytes)
    return Trial(
        tiers=tiers,
        token_hit_rate=trace.token_share(result.served),
        ttft_s={"mean": float(ttft_s.mean())} | {f"p{at}": float(np.percentile(ttft_s, at)) for at in (50, 99)},
        links=links,
        wear=wear,
        valkey=_cluster(trace, node, sizes["shared"], links) if "shared" in sizes else None,
        cost=_cost(trace, node, result, sizes, wear, float(prefill_s.sum())),
        objections=_objections(node, tiers, links, wear),
    )


def peak_rate(arrival_s: NDArray[np.float64], amounts: NDArray[np.floating]) -> float:
    """Return the rate per second in the busiest minute. A trace of under a minute is averaged whole."""
    if arrival_s[-1] <= PEAK_S:
        return float(amounts.sum() / arrival_s[-1])
    totals = np.concatenate(([0], np.cumsum(amounts)))
    return float((totals[np.searchsorted(arrival_s, arrival_s + PEAK_S)] - totals[:-1]).max() / PEAK_S)


def _link_bytes(node: NodeSpec, result: ReplayResult) -> tuple[dict[str, Numbers], dict[str, Numbers]]:
    """Return the bytes that each request loads over each link, and those that it stores.

    A block that is stored in several tiers leaves the GPU only once.
    """
    loaded: dict[str, Numbers] = {}
    stored: dict[str, Numbers] = {}
    for level, spec in enumerate(result.specs):
        for name in spec.reads:
            read_bytes = result.stored_read_bytes if node.links[name].is_packed else result.read_bytes
            loaded[name] = loaded.get(name, 0) + read_bytes[:, level]
        for name in spec.writes:
            written_bytes = result.stored_written_bytes if node.links[name].is_packed else result.written_bytes
            stored[name] = np.maximum(stored.get(name, 0), written_bytes[:, level])
    return loaded, stored


def _link_loads(trace: Trace, node: NodeSpec, result: ReplayResult, moved: dict[str, Numbers]) -> dict[str, LinkLoad]:
    loads = {}
    for name, link in node.links.items():
        if name in moved:
            moved_bytes = moved[name] * float(link.copies)
            if link.carries_reclaim:
                moved_bytes += result.rewritten_bytes
            mean = float(moved_bytes.sum() / trace.duration_s)
            loads[name] = LinkLoad(link.bytes_per_s, mean, max(mean, peak_rate(trace.arrival_s, moved_bytes)))
    return loads


def _wear(trace: Trace, node: NodeSpec, result: ReplayResult, budget_bytes: int | None) -> WearEstimate | None:
    for level, spec in enumerate(result.specs):
        if rated := spec.rated_bytes_per_day:
            total_bytes = int(result.stored_written_bytes[:, level].sum() + result.rewritten_bytes.sum())
            per_day = total_bytes * DAY_S / trace.duration_s
            return WearEstimate(per_day, rated, budget_bytes, node.assumed.years * rated / per_day if per_day else None)
    return None


def _cluster(trace: Trace, node: NodeSpec, size_bytes: int, links: dict[str, LinkLoad]) -> ClusterSize:
    assumed, read, write = node.assumed, links["shared_read"], links["shared_write"]
    copies, memory_bytes = 1 + assumed.shared_replicas, node.maxmemory_bytes(size_bytes)
    # A primary sends each write on to its replicas.
    load = assumed.nodes * (read.peak_bytes_per_s + copies * write.peak_bytes_per_s)
    for_bandwidth = math.ceil(load / (SATURATED_SHARE * assumed.primary_bytes_per_s))
    primaries = valkey.primaries(for_bandwidth, memory_bytes)
    each_bytes = -(-memory_bytes // (primaries * MIB)) * MIB
    return ClusterSize(
        primaries=primaries,
        primaries_for_bandwidth=for_bandwidth,
        servers=primaries * copies,
        maxmemory_bytes=each_bytes,
        ram_bytes=each_bytes * primaries * copies,
        mean_bytes_per_s=assumed.nodes * (read.mean_bytes_per_s + write.mean_bytes_per_s),
        peak_bytes_per_s=assumed.nodes * (read.peak_bytes_per_s + write.peak_bytes_per_s),
        purge_reads_per_s=assumed.nodes * (assumed.gpus + assumed.tensor_parallel * len(trace) / trace.duration_s),
    )


def _cost(
    trace: Trace, node: NodeSpec, result: ReplayResult, sizes: Sizes, wear: WearEstimate | None, prefill_s: float
) -> Cost:
    assumed, duration_s = node.assumed, trace.duration_s
    drives = max(wear.bytes_per_day / wear.rated_bytes_per_day, 1) if wear else 1  # worn out over the term
    prices = {
        spec.name: spec.price_per_hour(sizes[spec.name]) * (drives if spec.rated_bytes_per_day else 1)
        for spec in result.specs
    }
    added_gpus_price, hardware = prices.pop(node.tiers[0].name, 0.0), sum(prices.values())
    gpus = prefill_s * assumed.tensor_parallel / duration_s
    # GPUs that are added for their HBM also do the prefill, so only their idle time is an extra cost.
    total = (max(gpus * assumed.gpu_price_per_hour, added_gpus_price) + hardware) * duration_s / 3600
    return Cost(gpus, hardware, total / int(trace.input_tokens.sum()) * 1e6)


def _objections(
    node: NodeSpec, tiers: dict[str, TierResult], links: dict[str, LinkLoad], wear: WearEstimate | None
) -> list[str]:
    own, *added = node.all_tiers
    result = [f"saturates {name}" for name, load in links.items() if load.peak_share >= SATURATED_SHARE]
    result += [
        f"never fills {spec.name}" for spec in added if spec.name in tiers and tiers[spec.name].filled_after_s is None
    ]
    moved = sum(links[name].peak_bytes_per_s for name in ("shared_read", "shared_write") if name in links)
    if moved >= SATURATED_SHARE * node.assumed.gpus * valkey.CLIENT_BYTES_PER_S:
        result.append("saturates the clients")
    if wear and wear.bytes_per_day > wear.rated_bytes_per_day:
        result.append("wears the drive out")
    if own.name in tiers and tiers[own.name].size_bytes > own.max_bytes:
        result.append(f"takes {node.assumed.gpus * tiers[own.name].size_bytes // own.max_bytes} GPUs")
    return result
