"""The sentences and table cells about a fleet and its shared tier. A plan for one node gets none."""

import math
from collections.abc import Iterator

from kvtier.settings.units import TIB, format_duration, format_size
from kvtier.tools.plan import valkey
from kvtier.tools.plan.planner import CapacityPlan
from kvtier.tools.plan.search import MIN_SAVING
from kvtier.tools.plan.trial import LinkLoad, Trial

COLUMNS = ("Shared hits", "RAM", "Primaries", "For bandwidth", "A node, in + out", "All nodes")


def verdict(plan: CapacityPlan) -> Iterator[str]:
    if not plan.fleet:
        return
    local, shared = plan.without_shared, plan.best_shared
    if shared is None:
        yield "A shared tier does not pay: too few prompts, if any, load from it sooner than they are recomputed."
        return
    saving = 1 - shared.cost.per_million_tokens / local.cost.per_million_tokens
    if shared is plan.recommended:
        yield f"That is {saving:.0%} less than the best without a shared tier, which hits {local.token_hit_rate:.1%}."
    elif saving < MIN_SAVING:
        yield f"A shared tier does not pay: none that the nodes can use makes prefill {MIN_SAVING:.0%} cheaper."
    elif plan.recommended:  # with no recommendation, the plan's main verdict gives the reason
        yield f"A shared tier would be cheaper, but it {' and '.join(shared.objections) or 'delays the first token'}."


def findings(plan: CapacityPlan) -> Iterator[tuple[str, str]]:
    if not plan.fleet:
        return
    assumed, tokens, shared = plan.node.assumed, plan.shared_break_even_tokens, plan.best_shared
    speed = plan.node.links["shared_read"].request_bytes_per_s
    limit = "network's" if speed == assumed.network_bytes_per_s else "Python client's"
    text = (
        f"{assumed.nodes:,} nodes, each with a copy of the trace. Popular prefixes, {plan.fleet.common_share:.1%} of "
        f"the input tokens, are the same in all copies. One node is replayed, and scaled. At the {limit} "
        f"{rate(speed)} for one copy of the model, a prefix loads from the shared tier sooner than it is recomputed "
        + (f"from {tokens:,} tokens on." if tokens else "at no length.")
    )
    yield "Fleet", text
    if not (shared and (cluster := shared.valkey)):
        return
    tier = shared.tiers["shared"]
    above = ", ".join(f"{name} {size(size_bytes)}" for name, size_bytes in shared.sizes.items() if name != "shared")
    text = f"{size(tier.size_bytes)} of stored KV adds hits for {tier.token_hit_rate:.1%} of the input tokens"
    text += f", under {above}." if above else "."
    yield "Shared", text if shared is plan.recommended else f"{text} It is not recommended."
    text = (
        f"Primaries: {cluster.primaries:,}, of which bandwidth needs {cluster.primaries_for_bandwidth:,}. Replicas: "
        f"{cluster.servers - cluster.primaries:,}. Each has a maxmemory of {size(cluster.maxmemory_bytes)}, which is "
        f"{size(cluster.ram_bytes)} of RAM in all, with overhead."
    )
    yield "Valkey", text
    text = (
        f"The mean, and the busiest minute's: a node reads {_load(shared.links['shared_read'])} and writes "
        f"{_load(shared.links['shared_write'])}. All nodes together move {_load(cluster)}."
    )
    yield "Network", text


def notes(plan: CapacityPlan) -> Iterator[str]:
    if not (plan.recommended and (cluster := plan.recommended.valkey)):
        return
    assumed, shared = plan.node.assumed, [trial.sizes["shared"] for trial in plan.trials if trial.valkey]
    if plan.recommended.sizes["shared"] == max(shared):
        yield f"{format_duration(plan.traffic.duration_s)} of traffic fill no larger shared tier. One may pay."
    if (cells := math.ceil(cluster.servers / valkey.MAX_SERVERS)) > 1:
        yield (
            f"{cluster.servers:,} servers are over the {valkey.MAX_SERVERS:,} that Valkey suggests for a cluster. "
            f"Split the fleet into {cells:,} cells or more, with a cluster each, and plan one of those."
        )
    if 2 * (processes := assumed.nodes * assumed.gpus) > valkey.DEFAULT_MAXCLIENTS:
        yield (
            f"{processes:,} processes each keep a few connections to every primary, so raise maxclients from its "
            f"{valkey.DEFAULT_MAXCLIENTS:,}. One primary answers their {cluster.purge_reads_per_s:,.0f} reads of the "
            "purge log a second."
        )


def row(trial: Trial) -> list[str]:
    """Return a cell for each of the `COLUMNS`. The rates are means."""
    assert trial.valkey
    return [
        f"{trial.tiers['shared'].token_hit_rate:.1%}",
        size(trial.valkey.ram_bytes),
        f"{trial.valkey.primaries:,}",
        f"{trial.valkey.primaries_for_bandwidth:,}",
        " + ".join(rate(trial.links[name].mean_bytes_per_s) for name in ("shared_read", "shared_write")),
        rate(trial.valkey.mean_bytes_per_s),
    ]


def size(size_bytes: int) -> str:
    """Format a size, including those of 1000 TiB and more that a fleet can have."""
    return f"{size_bytes / TIB:,.0f} TiB" if size_bytes >= 1000 * TIB else format_size(size_bytes)


def _load(load: LinkLoad | valkey.ClusterSize) -> str:
    return f"{rate(load.mean_bytes_per_s)} ({rate(load.peak_bytes_per_s)})"


def rate(bytes_per_s: float) -> str:
    """Format a rate in decimal units, as networks are rated."""
    amount, unit = (bytes_per_s / 1e9, "GB/s") if bytes_per_s >= 1e9 else (bytes_per_s / 1e6, "MB/s")
    return f"{amount:,.0f} {unit}" if amount >= 100 else f"{amount:.3g} {unit}"
