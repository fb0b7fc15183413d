"""Chooses the tier sizes to replay, and the trial to recommend.

A replay takes seconds, so tiers are sized one at a time, each beneath the best sizes found for the faster tiers. The
faster tiers are then shrunk for as long as that saves money. Whatever the trace's length, there are at most
`MAX_REPLAYS` replays, and `MAX_SHARED_REPLAYS` more for a fleet.
"""

from collections.abc import Iterable
from functools import cache, partial

import numpy as np

from kvtier.policy.admission import DAY_S
from kvtier.settings.units import MIB
from kvtier.tools.plan.demand import demand
from kvtier.tools.plan.fleet import FleetModel
from kvtier.tools.plan.node import NodeSpec, TierSpec
from kvtier.tools.plan.replay import ReplayResult, Sizes, replay_node
from kvtier.tools.plan.trial import Trial, evaluate
from kvtier.tools.sim.replay import Progress
from kvtier.tools.traces.trace import Trace

MIN_SAVING = 0.05
"""The smallest saving that is worth a recommendation. A smaller one is within the error of the assumptions."""
TIE = 0.01
"""Costs that differ by less than this share count as equal."""
FILLABLE_SHARE = 0.9
"""A tier is tried at no more than this share of what the trace could put in it, so that it does fill."""

_MORE_GPUS = (2, 4)
_RAM_SIZES, _RAM_SPAN = 5, 64
_FLASH_SIZES, _FLASH_SPAN = 3, 4  # a drive costs the same however full, so only large stores are tried
_BUDGETED_SIZES = _SHRINKS = 2
_MIN_BLOCKS = 16
MAX_REPLAYS = 1 + len(_MORE_GPUS) + _RAM_SIZES + _FLASH_SIZES + _BUDGETED_SIZES + _SHRINKS
_SHARED_SIZES = 10
MAX_SHARED_REPLAYS = 3 * _SHARED_SIZES


class SizeSearch:
    """Tries tier sizes on one node, and collects a `Trial` for each."""

    def __init__(self, trace: Trace, node: NodeSpec, progress: Progress | None = None) -> None:
        self._trace, self._node, self._progress = trace, node, progress
        self.demand = cache(partial(demand, trace, node.layout))
        """Gives the `Demand` of the prompts of at least some length."""
        self._stored_demand = cache(partial(demand, trace, node.stored)) if node.stored.savings else self.demand
        self._min_bytes = node.layout.prefix_bytes(_MIN_BLOCKS)
        self.trials: list[Trial] = []
        """Every trial so far. The first is the baseline: the node as it is."""
        self._replays: list[ReplayResult] = []

    def run(self) -> None:
        """Try the baseline, then more GPUs, then each further local tier."""
        own, *added = self._node.tiers
        self._try({own.name: own.max_bytes} if own.max_bytes else {})
        for times in _MORE_GPUS:
            fillable = self.fillable_bytes(own)
            if 0 < times * own.max_bytes <= fillable and not self._hits_all(self.trials[-1]):
                self._try({own.name: times * own.max_bytes})
        for spec in added:
            self._sweep(spec)
        self._shrink()

    def add_shared_tier(self, fleet: FleetModel) -> None:
        """Try a shared tier beneath the best local tiers, and beneath fewer of them, since it may replace some."""
        best = recommend(self.trials) or self.trials[0]
        bases = [dict(list(best.sizes.items())[:count]) for count in range(len(self.trials[0].tiers), 4)]
        for above, local in zip(self.trials.copy(), self._replays, strict=True):
            if above is best or (above.sizes in bases and not above.wear):
                self.trials += self._sweep_shared(fleet, above, local)[::-1]

    def fillable_bytes(self, spec: TierSpec) -> int:
        """Return the largest tier that this trace fills with something to spare."""
        if not spec.rated_bytes_per_day:
            return int(FILLABLE_SHARE * self.demand(0).size_bytes * spec.copies)
        min_tokens = self._node.break_even_tokens(spec)
        return 0 if min_tokens is None else int(FILLABLE_SHARE * self._stored_demand(min_tokens).size_bytes)

    def _sweep_shared(self, fleet: FleetModel, above: Trial, local: ReplayResult) -> list[Trial]:
        """Try the largest shared tier, and halve it until the total cost rises or the tier is nearly free."""
        tried: list[Trial] = []
        size_bytes = _round(int(FILLABLE_SHARE * fleet.admitted_bytes))
        while len(tried) < _SHARED_SIZES and size_bytes >= self._min_bytes:
            result, sizes = fleet.add_shared_tier(local, size_bytes), above.sizes | {"shared": size_bytes}
            tried.append(last := evaluate(self._trace, self._node, result, sizes, above.budget_bytes))
            if self._progress:
                self._progress(len(self._trace))
            price = last.cost.hardware_per_hour - above.cost.hardware_per_hour
            if price < TIE * last.cost.prefill_gpus * self._node.assumed.gpu_price_per_hour:
                break
            if last.cost.per_million_tokens > (1 + TIE) * min(trial.cost.per_million_tokens for trial in tried):
                break
            size_bytes //= 2
        return tried

    def _try(self, sizes: Sizes, budget_bytes: int | None = None) -> Trial:
        self._replays.append(result := replay_node(self._trace, self._node, sizes, budget_bytes, self._progress))
        self.trials.append(evaluate(self._trace, self._node, result, sizes, budget_bytes))
        return self.trials[-1]

    def _hits_all(self, result: Trial) -> bool:
        """Whether this trial is so near the unlimited hit rate that at most 0.5% of its misses are avoidable."""
        return self.demand(0).token_hit_rate - result.token_hit_rate <= TIE / 2 * (1 - result.token_hit_rate)

    def _sweep(self, spec: TierSpec) -> None:
        """Try rising sizes of one tier. If the largest wears the drive out, try again with a write budget."""
        earlier, fillable = self.trials.copy(), self.fillable_bytes(spec)

        def under_the_best(size_bytes: int, budget_bytes: int | None = None) -> Trial:
            # Tiers are inclusive, so a tier adds little unless it is much larger than the faster ones.
            smaller = [trial for trial in earlier if 2 * max(trial.sizes.values(), default=0) <= size_bytes]
            above = choose(smaller) or earlier[0]
            return self._try(above.sizes | {spec.name: size_bytes}, budget_bytes)

        wear = None
        for size_bytes in self._sizes(spec, fillable):
            result = under_the_best(size_bytes)
            if self._hits_all(choose(self.trials) or self.trials[0]):
                return
            wear = result.wear
        if wear and wear.bytes_per_day > (rated := wear.rated_bytes_per_day) >= MIB:
            allowed_bytes = int(FILLABLE_SHARE * rated * self._trace.duration_s / DAY_S)
            for size_bytes in self._sizes(spec, min(fillable, allowed_bytes))[::-1][:_BUDGETED_SIZES]:
                if under_the_best(size_bytes, rated).tiers[spec.name].filled_after_s is not None:
                    break

    def _shrink(self) -> None:
        """Try less of the second-slowest added tier, since the tier beneath it may now serve its hits."""
        for _ in range(_SHRINKS):
            best = choose(self.trials)
            if best is None or len(added := [spec for spec in self._node.tiers[1:] if spec.name in best.tiers]) < 2:
                return
            name, price = added[-2].name, added[-2].price_per_hour
            smaller = [size for trial in self.trials if (size := trial.sizes.get(name, 0)) < best.sizes[name]]
            sizes = {tier: size for tier, size in (best.sizes | {name: max(smaller)}).items() if size}
            saving = price(best.sizes[name]) - price(max(smaller))
            if saving < TIE * best.cost.prefill_gpus * self._node.assumed.gpu_price_per_hour:
                return
            if any((trial.sizes, trial.budget_bytes) == (sizes, best.budget_bytes) for trial in self.trials):
                return
            self._try(sizes, best.budget_bytes)

    def _sizes(self, spec: TierSpec, fillable: int) -> list[int]:
        """Return a geometric series of sizes, up to the largest that is allowed and that the trace can fill."""
        count, span = (_FLASH_SIZES, _FLASH_SPAN) if spec.rated_bytes_per_day else (_RAM_SIZES, _RAM_SPAN)
        own_bytes, largest = self._node.tiers[0].max_bytes, min(spec.max_bytes, fillable)
        floor = max(own_bytes + 1, spec.copies * self._min_bytes, spec.processes * MIB)
        if largest < floor:
            return []
        smallest = min(max(floor, 2 * own_bytes, largest / span), largest)
        parts = np.geomspace(smallest, largest, count) / spec.processes
        return sorted(size for size in {_round(round(part)) * spec.processes for part in parts} if size >= floor)


def choose(trials: Iterable[Trial]) -> Trial | None:
    """Return the cheapest trial that has no objections. Among near ties, take the one that buys the least hardware."""
    if not (eligible := [trial for trial in trials if not trial.objections]):
        return None
    limit = (1 + TIE) * min(trial.cost.per_million_tokens for trial in eligible)
    tied = [trial for trial in eligible if trial.cost.per_million_tokens <= limit]
    return min(tied, key=lambda trial: (trial.cost.hardware_per_hour, trial.cost.per_million_tokens))


def recommend(trials: list[Trial]) -> Trial | None:
    """Return the trial to recommend, or None if none is clearly better than the baseline.

    A cluster is one more service to run, so a shared tier must beat the best local tiers by the same margin as those
    must beat the baseline.
    """
    local = _better(trials[0], [trial for trial in trials if not trial.valkey])
    return _better(local or trials[0], [trial for trial in trials if trial.valkey]) or local


def _better(now: Trial, trials: list[Trial]) -> Trial | None:
    """Return the best trial that is at least `MIN_SAVING` cheaper than `now`, and no slower to the first token."""
    return choose(
        trial
        for trial in trials
        if trial.cost.per_million_tokens <= (1 - MIN_SAVING) * now.cost.per_million_tokens
        and trial.ttft_s["mean"] <= now.ttft_s["mean"]
    )


def _round(size_bytes: int) -> int:
    """Round down to four significant bits."""
    shift = max(size_bytes.bit_length() - 4, 0)
    return size_bytes >> shift << shift
