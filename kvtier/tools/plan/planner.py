"""Makes a capacity plan from a trace, a model and prices: whether tiering pays, and how large each tier should be.

Every figure comes from a simulated replay. `search` picks the sizes to try, `replay` replays them, `trial` prices each
replay, and `fleet` extends the result from one node to many.
"""

from dataclasses import dataclass, replace

from kvtier.errors import KVTierError
from kvtier.tools.plan.assumptions import Assumptions
from kvtier.tools.plan.demand import demand
from kvtier.tools.plan.fleet import FleetModel
from kvtier.tools.plan.node import NodeSpec
from kvtier.tools.plan.search import FILLABLE_SHARE, SizeSearch, recommend
from kvtier.tools.plan.traffic import TraceTraffic, describe
from kvtier.tools.plan.trial import Trial
from kvtier.tools.sim.replay import Progress
from kvtier.tools.sizing.model import ModelSize
from kvtier.tools.traces.trace import Trace


@dataclass(frozen=True, slots=True)
class CapacityPlan:
    """The planner's result: every trial, and the one that it recommends."""

    model: ModelSize
    node: NodeSpec
    traffic: TraceTraffic
    fillable_bytes: dict[str, int]
    """For each tier, the largest size that the trace fills. Larger sizes cannot be judged from this trace."""
    trials: list[Trial]
    recommended: Trial | None
    """The trial to adopt, or None if this traffic gains nothing from tiering."""
    trace_notes: list[str]
    fleet: FleetModel | None = None

    @property
    def conclusive(self) -> bool:
        """False if the trace may just be too short: it has reuse, but gains nothing and never fills the HBM."""
        tiers = self.baseline.tiers.values()
        never_full = bool(tiers) and all(tier.filled_after_s is None for tier in tiers)
        return not (never_full and self.traffic.unlimited_token_hit_rate and self.recommended is None)

    @property
    def baseline(self) -> Trial:
        """The trial of the node as it is, with only its HBM."""
        return self.trials[0]

    @property
    def by_gpus(self) -> Trial:
        """The cheapest trial that adds no tier. It may add GPUs for the sake of their HBM."""
        return min((trial for trial in self.trials if not trial.links), key=lambda trial: trial.cost.per_million_tokens)

    @property
    def without_shared(self) -> Trial:
        """The best trial that has no shared tier."""
        return recommend([trial for trial in self.trials if not trial.valkey]) or self.baseline

    @property
    def best_shared(self) -> Trial | None:
        """The trial with a shared tier that comes nearest to being recommended."""
        if self.recommended and self.recommended.valkey:
            return self.recommended
        shared = [trial for trial in self.trials if trial.valkey]
        return min(shared, key=lambda trial: (bool(trial.objections), trial.cost.per_million_tokens), default=None)

    @property
    def shared_break_even_tokens(self) -> int | None:
        """The shortest prefix that loads from the shared tier faster than it is recomputed."""
        return self.node.break_even_tokens(self.node.shared) if self.node.shared else None

    @property
    def break_even_tokens(self) -> int | None:
        """The shortest prefix that loads from flash faster than it is recomputed."""
        return next(self.node.break_even_tokens(spec) for spec in self.node.tiers if spec.rated_bytes_per_day)


def make_plan(trace: Trace, model: ModelSize, assumed: Assumptions, progress: Progress | None = None) -> CapacityPlan:
    if not trace.duration_s > 0:
        raise KVTierError(f"All requests of {trace.name} arrive at once, so it gives no rate to plan for.")
    if not trace.input_tokens.any():
        raise KVTierError(f"The requests of {trace.name} have no input tokens, so there is nothing to plan for.")
    node = NodeSpec(model, assumed, trace.block_tokens)
    fleet = FleetModel(trace, node) if node.shared else None
    asked, traffic = fleet.routed() if fleet else trace, describe(trace)
    search = SizeSearch(asked, node, progress)
    search.run()
    fillable = {spec.name: search.fillable_bytes(spec) for spec in node.tiers}
    unlimited = demand(trace, node.layout) if fleet else search.demand(0)
    traffic = replace(traffic, unlimited_token_hit_rate=unlimited.token_hit_rate)
    if fleet:
        search.add_shared_tier(fleet)
        fillable["shared"] = int(FILLABLE_SHARE * fleet.admitted_bytes)
        by_others = fleet.common_tokens * (1 - 1 / assumed.nodes) / traffic.input_tokens
        traffic = replace(traffic, unlimited_token_hit_rate=traffic.unlimited_token_hit_rate + by_others)
    return CapacityPlan(model, node, traffic, fillable, search.trials, recommend(search.trials), trace.notes(), fleet)
