"""A cache's `stats()` as Prometheus metrics.

prometheus_client.REGISTRY.register(Collector(cache))
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, Protocol

from kvtier import KVTierError

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
except ImportError as error:
    raise ImportError("This needs prometheus-client. Install kvtier with its extra: kvtier[prometheus].") from error

__all__ = ["Collector"]

_OWN_LABELS = (
    *("eviction_policy", "miss_cause", "size_factor"),
    *("call", "direction", "drive", "error", "handle", "kind", "le", "length"),
    *("link", "list", "reason", "sign", "source", "state", "tier"),
)
_PRESSURE_SIGNS = "cgroup", "ram", "swap", "psi"  # each has a series, whether or not this machine has its reading

_Stats = Mapping[str, Any]
_Rows = Iterable[tuple[dict[str, str], _Stats]]


def _by(label: str, found: _Stats) -> _Rows:
    return (({label: name}, row) for name, row in found.items())


def _ssd(stats: _Stats) -> _Rows:
    return [({}, stats["tiers"]["ssd"])] if "ssd" in stats["tiers"] else []


def _drives(stats: _Stats) -> _Rows:
    """A store on one drive has no label for it."""
    drives = stats["tiers"]["ssd"]["drives"] if "ssd" in stats["tiers"] else []
    return [({"drive": own["path"]} if drives[1:] else {}, own) for own in drives]


def _shared(stats: _Stats) -> _Rows:
    return [({}, stats["tiers"]["shared"])] if "shared" in stats["tiers"] else []


def _classes(stats: _Stats) -> _Rows:
    for name, link in stats["links"].items():
        for row in link["classes"]:
            yield {"link": name, "length": row["length"], "kind": row["kind"]}, row


def _eviction(stats: _Stats, needed: str, pattern: str) -> _Rows:
    """Yield the figures of each policy that has the `needed` one. `found` has those whose names fit a pattern."""
    for labels, tier in _by("tier", stats["tiers"]):
        if needed in (own := tier["eviction"]):
            matches = (re.fullmatch(pattern, name) for name in own)
            yield labels, own | {"found": {match[1]: own[match[0]] for match in matches if match}}


def _pressure(stats: _Stats) -> _Rows:
    found = stats["memory_pressure"]
    return [({}, found | {"alarms": {sign: sign in found["alarms"] for sign in _PRESSURE_SIGNS}})]


# Each entry has a function that finds labelled rows in `stats()`, and the metrics of those rows: name -> (field, help).
# A counter's name ends in _total. In "field by label" the field is a dict, whose keys become that label's values.
_METRICS: list[tuple[Callable[[_Stats], _Rows], dict[str, tuple[str, str]]]] = [
    (
        lambda stats: _by("call", {call: stats[call] for call in ("get", "put")}),
        {
            "calls_total": ("calls", "Calls that have ended."),
            "asked_blocks_total": ("asked_blocks", "Blocks that calls asked for."),
            "done_blocks_total": ("blocks", "Blocks that calls loaded or stored."),
            "stopped_calls_total": ("stopped by reason", "Calls that stopped short."),
            "zero_copy_fallbacks_total": ("zero_copy_fallbacks", "Batches that were staged despite zero_copy."),
        },
    ),
    (
        lambda stats: [({}, stats["get"])],
        {"declined_load_blocks_total": ("declined_blocks", "Cached blocks that were quicker to recompute.")},
    ),
    (
        lambda stats: [({}, stats["tokens"])],
        {
            "asked_tokens_total": ("asked", "Tokens in the whole chunks that gets asked for."),
            "hit_tokens_total": ("hit", "Those that were loaded."),
            "missed_tokens_total": ("missed by miss_cause", "The others."),
        },
    ),
    (
        lambda stats: _by("tier", stats["tiers"]),
        {
            "tier_capacity_bytes": ("capacity_bytes", "What the eviction policy may fill."),
            "tier_used_bytes": ("used_bytes", "What the tier has filled of its capacity."),
            "tier_pending_bytes": ("pending_bytes", "Admitted, and not yet written."),
            "tier_blocks": ("blocks", "Blocks that can be read."),
            "tier_pins": ("pins", "Pins that transfers and requests have on blocks."),
            "hit_blocks_total": ("hits", "Blocks that gets took from this tier."),
            "written_blocks_total": ("writes", "Blocks put or promoted into this tier."),
            "written_bytes_total": ("written_bytes", "The own size of those blocks."),
            "packing_saved_bytes_total": ("saved_bytes", "The part of that which packing has saved."),
            "decode_blocks_total": ("decode_writes", "Written blocks that a put marked as decode."),
            "evicted_blocks_total": ("evictions by reason", "Blocks that were evicted."),
            "dropped_blocks_total": ("dropped_writes by reason", "Blocks that were admitted and not written."),
            "declined_write_blocks_total": ("declined_writes by reason", "Blocks that were not admitted."),
            "damaged_blocks_total": ("damaged", "Blocks that failed their checksum."),
            "io_errors_total": ("io_errors", "Blocks that met an I/O error."),
            "joined_read_blocks_total": ("joined_reads", "Blocks served by another call's read."),
            "damped_promotions_total": ("damped_promotions", "Blocks not promoted because they kept bouncing."),
        },
    ),
    (
        lambda stats: [row for row in _by("tier", stats["tiers"]) if "pinned_bytes" in row[1]],
        {"tier_pinned_bytes": ("pinned_bytes", "RAM that a GPU's driver has pinned for its copies.")},
    ),
    (
        lambda stats: _eviction(stats, "uses", r"hits_at_(.+)x"),
        {
            "tier_uses_total": ("uses", "Blocks that were hit or stored in the tier, by any process."),
            "estimated_hits_total": (
                "found by size_factor",
                "How many of those would have hit at so many times its size.",
            ),
        },
    ),
    (
        lambda stats: _eviction(stats, "arc_leads", r"(.+)_missed_bytes"),
        {
            "policy_missed_bytes_total": (
                "found by eviction_policy",
                "What the tier would have missed under this policy alone.",
            )
        },
    ),
    (
        lambda stats: _eviction(stats, "arc_leads", r"(.+)_leads"),
        {"policy_leads": ("found by eviction_policy", "1 for the policy that the tier follows now.")},
    ),
    (
        lambda stats: _eviction(stats, "t1_bytes", r"([tb][12])_bytes"),
        {
            "arc_list_bytes": ("found by list", "The sizes of ARC's four lists."),
            "arc_target_bytes": ("t1_target_bytes", "The size that ARC wants for t1."),
        },
    ),
    (
        _drives,
        {
            "flash_written_bytes_total": ("flash_bytes", "Payloads, rewrites and index pages from this process."),
            "flash_rewritten_bytes_total": ("rewritten_bytes", "Bytes that reclaim wrote again."),
            "flash_handle_bytes_total": ("handle_bytes by handle", "Flash writes by placement handle. 0 is none."),
            "drive_errors_total": ("drive_errors by error", "Commands that failed, by NVMe status or errno."),
            "drive_in_service": ("in_service", "0 while the drive is left alone because it hangs or keeps failing."),
            "drive_outages_total": ("outages", "Times that the drive was taken out of service."),
            "erased_bytes_total": ("erased_bytes", "What this process has erased for purges and the time to live."),
            "failed_erasures_total": ("failed_erasures", "Rounds of erasing that left some bytes behind."),
        },
    ),
    (
        lambda stats: [(labels, own["drive"]) for labels, own in _drives(stats) if own["drive"]],
        {
            "drive_host_written_bytes_total": ("host_written_bytes", "What an FDP drive has been sent, by anyone."),
            "drive_media_written_bytes_total": ("media_written_bytes", "What an FDP drive has written to its media."),
            "drive_media_erased_bytes_total": ("media_erased_bytes", "What an FDP drive has erased."),
        },
    ),
    (
        lambda stats: [({}, ssd["write_budget"]) for _, ssd in _ssd(stats) if ssd["write_budget"]],
        {
            "write_budget_per_day_bytes": ("per_day_bytes", "The store's daily budget."),
            "write_budget_burst_bytes": ("burst_bytes", "The most that may be written at once."),
            "write_budget_available_bytes": ("available_bytes", "What may be written now."),
        },
    ),
    (
        _shared,
        {
            "shared_in_service": ("in_service", "0 while the shared tier's server does not answer, or cannot be used."),
            "shared_primaries_down": ("primaries_down", "Cluster primaries whose blocks are misses for now."),
            "shared_outages_total": ("outages", "Times that the shared tier was taken out of service."),
            "shared_requests_total": ("requests", "Pipelines that were sent to the shared tier."),
            "shared_failed_erasures_total": ("failed_erasures", "Sweeps that left purged bytes on the shared tier."),
        },
    ),
    (
        lambda stats: _by("link", stats["links"]),
        {
            "link_in_flight_bytes": ("in_flight_bytes", "Moves that have started."),
            "link_queued_bytes": ("queued_bytes", "Moves that wait."),
            "link_window_bytes": ("window_bytes", "The present bound on bytes in flight."),
            "link_rate_bytes_per_second": ("rate_bytes_per_s", "The configured rate."),
            "link_saturated_seconds_total": ("saturated_s", "Time in which some caller had to queue."),
        },
    ),
    (
        _classes,
        {
            "link_moves_total": ("moves", "Moves that have started."),
            "link_moved_bytes_total": ("moved_bytes", "The bytes of moves that have started."),
            "link_queue_wait_seconds_total": ("queue_wait_s", "The time that moves spent in the queue."),
        },
    ),
    (lambda stats: [({}, stats["requests"])], {"requests": ("states by state", "Open requests.")}),
    (
        lambda stats: _by("length", stats["requests"]["slots"]),
        {
            "slots": ("limit", "How many requests may be admitted, where that is limited."),
            "slots_in_use": ("in_use", "Requests that are admitted."),
            "slots_queued": ("queued", "Requests that wait for a slot."),
            "slots_granted_total": ("granted", "Slots that were given out."),
            "slot_wait_seconds_total": ("wait_s", "The time that requests waited for their slots."),
            "slot_timeouts_total": ("timeouts", "Requests that got Overloaded."),
        },
    ),
    (
        lambda stats: [({}, stats["requests"]["long_loads"])],
        {
            "long_loads_limit": ("limit", "How many long loads may run from each tier, unless slots are set."),
            "long_loads_running": ("running", "Long loads that have their turn."),
            "long_loads_queued": ("queued", "Long loads that wait for their turn."),
        },
    ),
    (
        lambda stats: [({}, stats["requests"]["prefetch"])],
        {
            "prefetch_capacity_bytes": ("capacity_bytes", "Prefetch's share of the host tier."),
            "prefetch_used_bytes": ("used_bytes", "What waiting requests have taken of prefetch's share."),
            "prefetched_blocks_total": ("blocks", "Blocks that were prefetched."),
        },
    ),
    (
        lambda stats: [({}, stats["overload"])],
        {
            "overload_level": ("level", "The overload level, from 0 to 3."),
            "overload_steps_total": ("steps by direction", "Changes of the overload level."),
        },
    ),
    (
        _pressure,
        {
            "memory_pressure": ("alarms by sign", "1 while this sign says that memory is short."),
            "memory_pressure_ratio": ("readings by sign", "The reading of this sign, as a share."),
        },
    ),
]


class _Cache(Protocol):
    """Any of kvtier's caches."""

    def stats(self) -> dict[str, Any]: ...


class Collector(registry.Collector):
    """A Prometheus collector that reads its caches at each scrape. `labels` go on every series of a cache."""

    def __init__(self, cache: _Cache, *, labels: Mapping[str, object] | None = None) -> None:
        self._caches: list[tuple[dict[str, str], _Cache]] = []
        self.add(cache, labels=labels or {})

    def add(self, cache: _Cache, *, labels: Mapping[str, object]) -> None:
        """Serve one more cache, with the same label names and other values. A registry takes only one collector."""
        own = {name: str(value) for name, value in labels.items()}
        for name in own:
            if not (isinstance(name, str) and re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]*", name)) or name in _OWN_LABELS:
                raise KVTierError(
                    f"{name!r} cannot name a label. Use letters, digits and _, and none of {_OWN_LABELS}."
                )
        if any(own == other or own.keys() != other.keys() for other, _ in self._caches):
            raise KVTierError(f"The labels {own} must have the names of the other caches' labels, and other values.")
        self._caches.append((own, cache))

    def collect(self) -> Iterator[Metric]:
        caches = [(own, cache.stats()) for own, cache in self._caches]
        for find_rows, metrics in _METRICS:
            rows = [(own | labels, row) for own, stats in caches for labels, row in find_rows(stats)]
            for name, (source, help_text) in metrics.items():
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = kind(f"kvtier_{name}", help_text)
                for labels, value in _samples(rows, source):
                    family.add_sample(f"kvtier_{name}", labels, float(value))
                yield family
        yield _latency(caches)


def _latency(caches: list[tuple[dict[str, str], dict[str, Any]]]) -> Metric:
    names = list(caches[0][0])
    help_text = "Gets by the slowest tier that served them, and the prefills that callers reported."
    family = HistogramMetricFamily("kvtier_latency_seconds", help_text, labels=[*names, "source"])
    for own, stats in caches:
        bounds = [f"{bound_s:g}" for bound_s in stats["latency"]["bounds_s"]] + ["+Inf"]
        for source, found in stats["latency"]["sources"].items():
            buckets = list(zip(bounds, accumulate(found["counts"]), strict=True))
            family.add_metric([*(own[name] for name in names), source], buckets, found["sum_s"])
    return family


def _samples(rows: _Rows, source: str) -> Iterator[tuple[dict[str, str], float]]:
    field, _, label = source.partition(" by ")
    for labels, row in rows:
        if label:
            yield from ((labels | {label: name}, value) for name, value in row[field].items())
        elif row[field] is not None:
            yield labels, row[field]
