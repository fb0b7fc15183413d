"""Renders a plan as one HTML page."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kvtier.settings.units import GIB, format_size
from kvtier.tools.plan.output import fleet_summary, summary
from kvtier.tools.plan.planner import CapacityPlan
from kvtier.tools.plan.traffic import PERCENTILES, Percentiles
from kvtier.tools.plan.trial import Trial
from kvtier.tools.reports import plots
from kvtier.tools.reports.page import Badge, Page, Text
from kvtier.tools.reports.plots import Panel, Series

_LIMITS = (
    "The time to the first token is loading plus prefill, with no queueing for a GPU or a link. The cache starts cold. "
    "The copies of the model pool their caches, as if each request went to the one that has its prefix. Only prompts "
    "are cached. Costs cover prefill and added hardware, and not decoding."
)


def render(plan: CapacityPlan) -> str:
    page = Page("kvtier plan")
    page.paragraph(
        Badge("gains", "good") if plan.recommended else Badge("no gain" if plan.conclusive else "too short", "muted"),
        summary.verdict(plan),
    )
    page.table(["Simulated", ""], summary.findings(plan))
    for note in summary.notes(plan):
        page.paragraph(Badge("note", "doubtful"), note)
    for section in (_sizes, _servers, _traffic, _break_even, _links, _wear):
        section(page, plan)
    page.heading("Assumptions")
    rows = [(option.flag, value, option.meaning) for option, value in plan.node.assumed.formatted()]
    page.table(["Option", "Value", "Meaning"], rows)
    page.paragraph(_LIMITS)
    return page.html()


def _sizes(page: Page, plan: CapacityPlan) -> None:
    def panel(title: str, unit: str, value: Callable[[Trial], float], marks: dict[str, float]) -> Panel:
        curves: dict[str, dict[float, float]] = {}
        for trial in plan.trials:
            for name, size_bytes in list(trial.sizes.items())[-1:]:
                label, gib = f"{name}, budget" if trial.budget_bytes else name, size_bytes / GIB
                if trial.valkey:
                    label, gib = " + ".join(trial.tiers), gib / plan.node.assumed.nodes
                curve = curves.setdefault(label, {})
                if gib not in curve or trial is plan.recommended:
                    curve[gib] = value(trial)
        series = [Series(name, sorted(ys), [ys[x] for x in sorted(ys)]) for name, ys in curves.items()]
        return Panel(title, "size of the lowest tier, GiB a node", unit, series, marks, log_x=True)

    page.heading("Sizes")
    ceiling, now = {"no limit": plan.traffic.unlimited_token_hit_rate * 100}, plan.baseline.cost.per_million_tokens
    panels = [
        panel("Hit rate", "% of input tokens", lambda trial: trial.token_hit_rate * 100, ceiling),
        panel("Mean time to the first token", "seconds", lambda trial: trial.ttft_s["mean"], {}),
    ]
    page.figure(plots.svg(panels), "Each point is one replay. The table gives the tiers above the lowest.")
    (columns, rows), best = summary.table(plan), plan.recommended
    table: list[list[Text]] = []
    for trial, (*cells, remark) in zip(plan.trials, rows, strict=True):
        by_tier = " + ".join(f"{tier.token_hit_rate * 100:.1f}" for tier in trial.tiers.values())
        table.append([*map(_unbroken, (*cells, by_tier)), Badge(remark, "good") if trial is best else remark])
    page.table([*columns[:-1], "hits by tier, %", ""], table)
    cost = panel("Cost", "$ per million input tokens", lambda trial: trial.cost.per_million_tokens, {"as it is": now})
    panels = [
        replace(cost, log_y=True),
        panel("GPUs that prefill keeps busy", "GPUs", lambda trial: trial.cost.prefill_gpus, {}),
    ]
    caption = "More HBM means more GPUs. Those are paid for in full, whether or not prefill keeps them busy."
    page.figure(plots.svg(panels), caption)


def _servers(page: Page, plan: CapacityPlan) -> None:
    if trials := [trial for trial in plan.trials if trial.valkey]:
        page.heading("Valkey")
        rows = [[_label(plan, trial), *map(_unbroken, fleet_summary.row(trial))] for trial in trials]
        page.table(["Added", *fleet_summary.COLUMNS], rows)


def _traffic(page: Page, plan: CapacityPlan) -> None:
    def curve(label: str, percentiles: Percentiles) -> list[Series]:
        return [Series(label, list(percentiles.values()), PERCENTILES)] if percentiles else []

    traffic = plan.traffic
    page.heading("Traffic")
    distinct = format_size(traffic.distinct_tokens * plan.model.bytes_per_token)
    beside = " besides windows and states" * bool(plan.node.layout.sides)
    page.paragraph(
        f"{traffic.input_tokens:,} input tokens hold {distinct} of distinct KV{beside}, in chunks of "
        f"{traffic.chunk_tokens} tokens. "
        f"{traffic.reusing_share:.0%} of the requests start with a prefix that was seen before."
    )
    lengths = curve("prompt", traffic.prompt_tokens) + curve("reused prefix", traffic.prefix_tokens)
    uses = Series("chunks", range(len(traffic.uses)), [share * 100 for share in traffic.uses.values()])
    panels = [
        Panel("Lengths", "tokens", "percentile", lengths, log_x=True),
        Panel("Time between uses", "seconds", "percentile", curve("chunks", traffic.reuse_gap_s), log_x=True),
        Panel("Uses of a chunk", "requests", "% of distinct chunks", [uses], x_names=list(traffic.uses)),
    ]
    page.figure(plots.svg(panels), "A tier earns a hit only if it keeps a chunk from one use to the next.")


def _break_even(page: Page, plan: CapacityPlan) -> None:
    node, break_even_tokens = plan.node, max(plan.break_even_tokens or 0, plan.shared_break_even_tokens or 0)
    longest = max(plan.traffic.prompt_tokens["p99"], 2 * break_even_tokens, 16 * node.chunk_tokens)
    lengths = np.geomspace(node.chunk_tokens, longest, 12).round().astype(int).tolist()
    series = [Series("recompute", lengths, [node.prefill.estimate_s(0, tokens) * 1e3 for tokens in lengths])]
    for spec in node.all_tiers[1:]:
        series.append(Series(spec.name, lengths, [node.load_s(spec.reads, tokens) * 1e3 for tokens in lengths]))
    page.heading("Load or recompute")
    panel = Panel("Time to have a prefix on the GPU", "tokens", "ms", series, log_x=True, log_y=True)
    page.figure(plots.svg([panel]), dict(summary.findings(plan))["Break-even"])


def _links(page: Page, plan: CapacityPlan) -> None:
    if not (trials := [trial for trial in plan.trials if trial.links]):
        return
    page.heading("Links")
    speeds = ", ".join(f"{name} {link.bytes_per_s / 1e9:g} GB/s" for name, link in plan.node.links.items())
    page.paragraph(f"Cells give the mean and the busiest minute in GB/s, and its share of the link's speed: {speeds}.")
    rows = []
    for trial in trials:
        cells: dict[str, Text] = dict.fromkeys(plan.node.links, "-")
        for name, load in trial.links.items():
            mean, peak = load.mean_bytes_per_s / 1e9, load.peak_bytes_per_s / 1e9
            text = _unbroken(f"{mean:.1f} / {peak:.1f} ({load.peak_share:.0%})")
            cells[name] = Badge(text, "bad") if f"saturates {name}" in trial.objections else text
        rows.append([_label(plan, trial), *cells.values()])
    page.table(["Added", *plan.node.links], rows)


def _wear(page: Page, plan: CapacityPlan) -> None:
    rows: list[list[Text]] = []
    for trial in plan.trials:
        if wear := trial.wear:
            life = f"{wear.life_years:,.1f}" if wear.life_years else "-"
            worn = wear.bytes_per_day > wear.rated_bytes_per_day
            written = map(summary.terabytes, (wear.bytes_per_day, wear.rated_bytes_per_day))
            rows.append([_label(plan, trial), *written, Badge(life, "bad") if worn else life])
    if rows:
        page.heading("Wear")
        page.paragraph(
            "Writes include the log's rewrites, and go on all day at the trace's rate. A drive that wears out early "
            "is charged for each replacement. The command kvtier wear models what happens inside it."
        )
        page.table(["Added", "Written a day", "Rated for", "Life, years"], rows)


def _label(plan: CapacityPlan, trial: Trial) -> Text:
    text = summary.added(plan, trial).replace(" with a write budget", ", budget").replace(" of ", " ")
    text = text.replace(" to each node", "")
    return Badge(text, "good") if trial is plan.recommended else text


def _unbroken(text: str) -> str:
    return text.replace(" ", "\N{NO-BREAK SPACE}")
