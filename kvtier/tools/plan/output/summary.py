"""Describes a plan in sentences and a table. The terminal, the HTML report and the JSON all use this text."""

from collections.abc import Iterator
from textwrap import fill

from kvtier.settings.units import YEAR_S, format_duration, format_size
from kvtier.tools.plan.assumptions import Assumptions
from kvtier.tools.plan.output import fleet_summary
from kvtier.tools.plan.planner import CapacityPlan
from kvtier.tools.plan.search import MIN_SAVING
from kvtier.tools.plan.trial import Trial
from kvtier.tools.sizing.blocks import describe_packing
from kvtier.tools.sizing.model import default_model

_WIDTH = 110
_HARDWARE = {"hbm": "HBM", "host": "host RAM", "ssd": "flash", "shared": "shared tier"}


def verdict(plan: CapacityPlan) -> str:
    """Return the plan's conclusion: what to add, or why nothing is worth adding."""
    return " ".join((_verdict(plan), *fleet_summary.verdict(plan)))


def _verdict(plan: CapacityPlan) -> str:
    now, best = plan.baseline, plan.recommended
    length = format_duration(plan.traffic.duration_s)
    if not plan.conclusive:
        return (
            f"The trace is too short to judge. Its {length} gain nothing from tiering, but it never fills the HBM "
            "that the node has, so that is not steady state."
        )
    if best is None:
        return f"This traffic gains nothing from tiering, as far as {length} of it can show. {_why_not(plan)}"
    saving = 1 - best.cost.per_million_tokens / now.cost.per_million_tokens
    before, after = (format_duration(trial.ttft_s["mean"]) for trial in (now, best))
    return (
        f"Add {added(plan, best)}. The hit rate goes from {now.token_hit_rate:.1%} to {best.token_hit_rate:.1%}, the "
        f"mean time to the first token from {before} to {after}, and the cost of prefill falls by {saving:.0%}."
    )


def findings(plan: CapacityPlan) -> Iterator[tuple[str, str]]:
    """Yield the plan's findings as (topic, text)."""
    traffic, best, tokens = plan.traffic, plan.recommended, plan.break_even_tokens
    yield "Model", str(plan.model)
    yield "Packing", describe_packing(plan.node.layout, plan.node.stored)
    yield "Trace", f"{traffic.name}: {traffic.requests:,} requests in {format_duration(traffic.duration_s)}"
    reuse = f"A cache without a limit would hit {traffic.unlimited_token_hit_rate:.1%} of the input tokens."
    if traffic.prefix_tokens:
        reuse += (
            f" The median reused prefix has {traffic.prefix_tokens['p50']:,.0f} tokens, and the median chunk comes "
            f"back after {format_duration(traffic.reuse_gap_s['p50'])}."
        )
    yield "Reuse", reuse
    from_on = f"from {tokens:,} tokens on" if tokens else "at no length"
    yield "Break-even", f"A prefix loads from flash sooner than it is recomputed {from_on}."
    if shown := best or cheapest_added(plan):
        which = "The" if best else f"With {added(plan, shown)}, the"
        loads = (
            f"{name} {load.mean_bytes_per_s / load.bytes_per_s:.1%} ({load.peak_share:.1%})"
            for name, load in shown.links.items()
        )
        yield "Links", f"{which} mean load, and the busiest minute's: {', '.join(loads)}."
    if (
        flash := best
        if best and best.wear
        else next((trial for trial in plan.trials[::-1] if _unbudgeted(trial)), None)
    ):
        yield "Wear", _wear(flash) + " It is not recommended." * (flash is not best)
    if best:
        gpus, price = plan.by_gpus.cost.prefill_gpus - best.cost.prefill_gpus, plan.node.assumed.gpu_price_per_hour
        costs = [dollars(trial.cost.per_million_tokens) for trial in (best, plan.by_gpus)]
        text = (
            f"{costs[0]} for a million input tokens, against {costs[1]} by adding GPUs. The tiers cost "
            f"{dollars(best.cost.hardware_per_hour)} an hour{' for each node' if plan.fleet else ''}."
        )
        if gpus > 0:
            text += f" They do the work of {gpus:.3g} GPUs, which cost {dollars(gpus * price)}."
        yield "Cost", text
    yield from fleet_summary.findings(plan)


def notes(plan: CapacityPlan) -> Iterator[str]:
    """Yield the caveats that limit how far the plan can be trusted."""
    assumed, traffic, best = plan.node.assumed, plan.traffic, plan.recommended
    yield from plan.trace_notes
    yield from plan.model.notes
    other_model = plan.model.bytes_per_token != default_model(plan.model.main_part.dtype).bytes_per_token
    if other_model and assumed.prefill_tokens_per_s == Assumptions().prefill_tokens_per_s:
        yield "The prefill speed is the default, which is meant for Llama-3-8B. Give this model's with --prefill-speed."
    if (gpus := plan.baseline.cost.prefill_gpus) > assumed.gpus:
        then = f", or {best.cost.prefill_gpus:.1f} with the tiers" if best else ""
        yield (
            f"Prefill alone keeps {gpus:.1f} GPUs busy{then}, and the node has {assumed.gpus}. The times leave out "
            "the queue that too few would have."
        )
    short = [spec.name for spec in plan.node.tiers[1:] if 0 < plan.fillable_bytes[spec.name] < spec.max_bytes]
    if short:
        limits = " or ".join(f"{name} above {format_size(plan.fillable_bytes[name])}" for name in short)
        yield (
            f"The trace is too short to judge {limits}. A tier that never fills is not in steady state, so no such "
            "size is recommended. A longer trace may justify one."
        )
    for name, tier in best.tiers.items() if best else ():
        if (tier.filled_after_s or 0) > traffic.duration_s / 2:
            yield (
                f"The {name} tier fills only after {format_duration(tier.filled_after_s or 0)}, so most of the "
                "replay is warm-up. In steady state it may hit more, and a log rewrites more."
            )
    if best and best.wear and assumed.gpus > 1:
        yield (
            f"Flash is replayed with one writer. With {assumed.gpus} it hits less and rewrites more, and "
            f"`kvtier wear --workers 1 --workers {assumed.gpus}` shows by how much."
        )
    yield from fleet_summary.notes(plan)
    cheapest = cheapest_added(plan)
    limit = (1 - MIN_SAVING) * (best or plan.baseline).cost.per_million_tokens
    if best and cheapest and cheapest.objections and cheapest.cost.per_million_tokens <= limit:
        yield (
            f"Adding {added(plan, cheapest)} would cost only {dollars(cheapest.cost.per_million_tokens)} a million, "
            f"but it {' and '.join(cheapest.objections)}."
        )


def table(plan: CapacityPlan) -> tuple[list[str], list[list[str]]]:
    """Return the column names, and a row for each trial. A row's last cell has remarks, such as "recommended"."""
    names = [spec.name for spec in plan.node.all_tiers]
    rows = [
        [
            *(fleet_summary.size(trial.sizes[name]) if name in trial.tiers else "-" for name in names),
            f"{trial.token_hit_rate:.1%}",
            format_duration(trial.ttft_s["mean"]),
            format_duration(trial.ttft_s["p99"]),
            dollars(trial.cost.per_million_tokens),
            _remark(plan, trial),
        ]
        for trial in plan.trials
    ]
    return [*names, "hit rate", "mean TTFT", "p99 TTFT", "per M tokens", ""], rows


def render(plan: CapacityPlan) -> str:
    """Return the text that `kvtier plan` prints."""
    columns, rows = table(plan)
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    grid = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]).rstrip() for row in (columns, *rows)]
    assumed = " ".join(f"{option.flag}={value}" for option, value in plan.node.assumed.formatted())
    topics = [*findings(plan), *(("Note", note) for note in notes(plan)), ("Assumed", assumed)]
    lines = [_wrapped(text, f"{topic:12}") for topic, text in topics]
    title = "Simulated, with sizes for the whole node" + (", and shared for the whole fleet:" if plan.fleet else ":")
    return "\n".join([title, *grid, "", *lines, "", _wrapped(verdict(plan), "")])


def cheapest_added(plan: CapacityPlan) -> Trial | None:
    """Return the cheapest trial that adds a tier, even if there are objections to it."""
    adding = [trial for trial in plan.trials if trial.links]
    return min(adding, key=lambda trial: trial.cost.per_million_tokens, default=None)


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 1 else f"${amount:#.3g}"


def terabytes(size_bytes: float) -> str:
    """Format a size in decimal terabytes, as drives are rated."""
    return f"{size_bytes / 1e12:,.0f} TB" if size_bytes >= 1e14 else f"{size_bytes / 1e12:.3g} TB"


def _wrapped(text: str, label: str) -> str:
    indent = " " * len(label)
    return fill(
        text, _WIDTH, initial_indent=label, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def added(plan: CapacityPlan, trial: Trial) -> str:
    """Describe the hardware that a trial adds to the baseline."""
    sizes = {name: size for name, size in trial.sizes.items() if name not in plan.baseline.tiers}
    tiers = [f"{fleet_summary.size(size)} of {_HARDWARE[name]}" for name, size in sizes.items()]
    shared = [tiers.pop()] if trial.valkey else []
    local = " and ".join(tiers) + (" with a write budget" if trial.budget_bytes else "")
    return ", and ".join(([local + " to each node" * bool(plan.fleet)] if tiers else []) + shared)


def _remark(plan: CapacityPlan, trial: Trial) -> str:
    remarks = {
        "as it is": trial is plan.baseline,
        "recommended": trial is plan.recommended,
        "budget": trial.budget_bytes,
    }
    return ", ".join([*(words for words, holds in remarks.items() if holds), *trial.objections])


def _unbudgeted(trial: Trial) -> bool:
    return trial.wear is not None and not trial.budget_bytes


def _wear(trial: Trial) -> str:
    assert trial.wear
    wear = trial.wear
    text = f"A store of {format_size(trial.sizes['ssd'])} takes {terabytes(wear.bytes_per_day)} a day"
    if trial.budget_bytes:
        text += " under its write budget"
    text += f", and the flash is rated for {terabytes(wear.rated_bytes_per_day)}."
    return text + (f" It lasts {format_duration(wear.life_years * YEAR_S)}." if wear.life_years else "")


def _why_not(plan: CapacityPlan) -> str:
    """Explain why nothing is recommended."""
    now, traffic, cheapest = plan.baseline, plan.traffic, cheapest_added(plan)
    if not (ceiling := traffic.unlimited_token_hit_rate):
        return f"No two of its prompts start with the same {traffic.chunk_tokens} tokens."
    if ceiling - now.token_hit_rate < MIN_SAVING * (1 - now.token_hit_rate):
        return f"HBM alone hits {now.token_hit_rate:.1%} of its tokens, and no cache could pass {ceiling:.1%}."
    if cheapest is None and plan.node.assumed.drive_bytes and not plan.fillable_bytes["ssd"]:
        return "None of its prompts is long enough to load from flash sooner than it is recomputed."
    if cheapest is None:
        return "No tier that --max-host and --drive allow is both larger than HBM and filled by the trace."
    if cheapest.cost.per_million_tokens > (1 - MIN_SAVING) * now.cost.per_million_tokens:
        return f"At these speeds and prices, no size that was tried makes prefill {MIN_SAVING:.0%} cheaper."
    objections = " and ".join(cheapest.objections) or "delays the first token"
    return f"Adding {added(plan, cheapest)} would be cheaper, but it {objections}."
