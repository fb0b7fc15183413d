"""From a trace, a model and prices: whether tiering pays, and how large each tier should be."""

from dataclasses import dataclass, replace

from kvtier.errors import KVTierError
from kvtier.tools.plan.assumptions import Assumptions
from kvtier.tools.plan.fleet import Fleet
from kvtier.tools.plan.node import NodeSpec
from kvtier.tools.plan.search import FILLABLE_SHARE, Search, fillable_bytes, recommend
from kvtier.tools.plan.traffic import TraceTraffic, describe
from kvtier.tools.plan.trial import Trial
from kvtier.tools.sim.model import ModelSize
from kvtier.tools.sim.replay import Progress
from kvtier.tools.traces.trace import Trace


@dataclass(frozen=True, slots=True)
class Plan:
    model: ModelSize
    node: NodeSpec
    traffic: TraceTraffic
    fillable_bytes: dict[str, int]
    """By tier, the largest that the trace says anything about."""
    trials: list[Trial]
    recommended: Trial | None
    """None if this traffic gains nothing."""
    trace_notes: list[str]
    fleet: Fleet | None = None

    @property
    def conclusive(self) -> bool:
        """A trace with reuse that never fills the node's HBM may only be too short."""
        tiers = self.baseline.tiers.values()
        roomy = bool(tiers) and all(tier.filled_after_s is None for tier in tiers)
        return not (roomy and self.traffic.unlimited_token_hit_rate and self.recommended is None)

    @property
    def baseline(self) -> Trial:
        """The node as it is, with only its HBM."""
        return self.trials[0]

    @property
    def by_gpus(self) -> Trial:
        """The cheapest way without tiers: recompute, with the HBM that more GPUs bring if that helps."""
        return min((each for each in self.trials if not each.links), key=lambda each: each.cost.per_million_tokens)

    @property
    def without_shared(self) -> Trial:
        """The best that the nodes do by themselves."""
        return recommend([each for each in self.trials if not each.valkey]) or self.baseline

    @property
    def best_shared(self) -> Trial | None:
        """The trial with a shared tier that comes nearest to being recommended."""
        if self.recommended and self.recommended.valkey:
            return self.recommended
        shared = [each for each in self.trials if each.valkey]
        return min(shared, key=lambda each: (bool(each.objections), each.cost.per_million_tokens), default=None)

    @property
    def shared_break_even_tokens(self) -> int | None:
        return self.node.break_even_tokens(self.node.shared) if self.node.shared else None

    @property
    def break_even_tokens(self) -> int | None:
        return next(self.node.break_even_tokens(kind) for kind in self.node.tiers if kind.rated_bytes_per_day)


def make_plan(trace: Trace, model: ModelSize, given: Assumptions, progress: Progress | None = None) -> Plan:
    if not trace.arrival_s[-1] > 0:
        raise KVTierError(f"All requests of {trace.name} arrive at once, so it gives no rate to plan for.")
    if not trace.input_tokens.any():
        raise KVTierError(f"The requests of {trace.name} have no input tokens, so there is nothing to plan for.")
    node = NodeSpec(model, given, trace.block_tokens)
    fleet = Fleet(trace, node) if node.shared else None
    asked, traffic = fleet.routed() if fleet else trace, describe(trace)
    search = Search(asked, node, progress)
    search.run()
    fillable = {kind.name: fillable_bytes(asked, node, kind) for kind in node.tiers}
    if fleet:
        search.share(fleet)
        fillable["shared"] = int(FILLABLE_SHARE * fleet.admitted_bytes)
        by_others = fleet.common_tokens * (1 - 1 / given.nodes) / traffic.input_tokens
        traffic = replace(traffic, unlimited_token_hit_rate=traffic.unlimited_token_hit_rate + by_others)
    return Plan(model, node, traffic, fillable, search.trials, recommend(search.trials), trace.notes(), fleet)
