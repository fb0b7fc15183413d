"""Around each load: whether it is worth making, what it cost, and why it stopped short."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from kvtier.engine.calls.call import BATCH_BLOCKS, CallArgs, Outcome
from kvtier.engine.parts import Parts
from kvtier.errors import Reason
from kvtier.index.block_index import STORED
from kvtier.keys import Chain, Key
from kvtier.metrics import LATENCY_BOUNDS_S, Histogram
from kvtier.policy.recompute import Prefill, Stretch, worth_loading
from kvtier.runtime import clock
from kvtier.transfer.flow import Flow

_REMEMBERED_STOPS = 4096
_READS = {"ssd_read", "shared_read"}
_STOPS = {
    Reason.TIMEOUT: "is held, but the last get reached its deadline first",
    Reason.BUSY: "is held, but the last get found every buffer taken",
    Reason.FULL: "is held, but HBM had no room for it beside the pinned blocks",
}


@dataclass(frozen=True, slots=True)
class Explanation:
    tokens: int
    """How many leading tokens are not in question. A `BlockCache` counts `chunk_tokens` for each block."""
    cause: str | None
    """Of the miss after them: never_stored, evicted, expired, purged, not_admitted, damaged, declined, timeout,
    busy, full or out_of_service."""
    tier: str | None
    detail: str

    def __str__(self) -> str:
        return self.detail


class Loads:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._prefill: dict[bytes, Prefill] = {}  # by namespace
        self._stops: OrderedDict[Key, tuple[str, str]] = OrderedDict()  # held blocks at which a get stopped
        self._coming: dict[Flow, tuple[Key | None, Counter[str]]] = {}  # first block on the drive, and bytes by link
        sources = "hbm", "host", "ssd", "shared", "recompute"  # reported before their first hit too
        self._latency = defaultdict(Histogram, {source: Histogram() for source in sources})

    def report_prefill(self, namespace: bytes, start: int, stop: int, seconds: float) -> None:
        self._prefill.setdefault(namespace, Prefill()).report(start, stop, seconds)
        self._latency["recompute"].observe(seconds)

    def is_choosy(self, args: CallArgs) -> bool:
        """Whether any of this order may be declined."""
        return args.chain.linked and args.chain.namespace in self._prefill

    def trim(self, args: CallArgs, flow: Flow) -> CallArgs:
        """Leave out the end of the chain if that is quicker to recompute. The rest is a rival until `forget`."""
        chain, queues, now_s = args.chain, self._parts.queues, clock.now_s()
        stretches = list(self._stretches(args))
        starts = zip((args.first, *(stretch.stop for stretch in stretches)), stretches, strict=False)
        first_read = next((chain.keys[start] for start, stretch in starts if _READS & set(stretch.links)), None)

        @cache
        def announced(link: str) -> dict[Flow, int]:
            """Gets that start at the same block of the drive share their reads."""
            return {
                other: 0 if link in _READS and key == first_read else link_bytes[link]
                for other, (key, link_bytes) in self._coming.items()
            }

        stop, load_s, recompute_s = worth_loading(
            args.first,
            stretches,
            self._prefill[chain.namespace],
            self._parts.settings.chunk_tokens,
            lambda link, size_bytes: queues[link].link.estimate_s(size_bytes, chain.tenant, announced(link), now_s),
        )
        self._coming[flow] = first_read, (link_bytes := Counter[str]())
        for stretch in stretches:
            link_bytes.update(dict.fromkeys(stretch.links if stretch.stop <= stop else (), stretch.size_bytes))
        if not stretches or stop == stretches[-1].stop:
            return args
        words = f"is held, but loading on from it would have taken {load_s:.3g} s, and recomputing {recompute_s:.3g} s"
        self._note_stop(chain.keys[stop], "declined", words)
        self._parts.gets.declined_blocks += stretches[-1].stop - stop
        return replace(
            args,
            chain=replace(chain, keys=chain.keys[:stop]),
            beyond=Reason.SLOWER_THAN_RECOMPUTE,
            beyond_blocks=args.beyond_blocks + len(chain.keys) - stop,
        )

    def forget(self, flow: Flow) -> None:
        self._coming.pop(flow, None)

    def record(self, args: CallArgs, outcome: Outcome, seconds: float) -> None:
        keys, served = args.chain.keys, {name for name, _, _ in outcome.sources}
        tiers = {tier.name: tier for tier in self._parts.tiers if tier.name in served}
        for name, position, count in outcome.sources:
            tiers[name].blocks.counters.hits += count
            for key in keys[position : position + count] if self._stops else ():
                self._stops.pop(key, None)
        if tiers:
            self._latency[list(tiers)[-1]].observe(seconds)  # the slowest tier that took part
        if outcome.reason in _STOPS and False in outcome.each:
            self._note_stop(keys[args.first + outcome.each.index(False)], outcome.reason.value, _STOPS[outcome.reason])

    def explain(self, chain: Chain) -> Explanation:
        keys, chunk_tokens = chain.keys, self._parts.settings.chunk_tokens
        held = self._parts.held_until(keys)
        if not keys:
            return Explanation(0, "never_stored", None, "There is less than one chunk, and only whole ones are kept.")
        tier: str | None
        if (position := next((at for at in range(held) if keys[at] in self._stops), None)) is not None:
            cause, words = self._stops[keys[position]]
            tier = next(tier.name for tier, state, _ in self._parts.survey([keys[position]]) if state == STORED)
        elif (position := held) < len(keys):
            cause, tier, words = self._fate(keys[held])
        else:
            return Explanation(held * chunk_tokens, None, None, "Every whole chunk is held.")
        tokens = position * chunk_tokens
        return Explanation(tokens, cause, tier, f"The chunk at token {tokens} {words}.")

    def stats(self) -> dict[str, Any]:
        sources = {name: {"counts": h.counts.copy(), "sum_s": h.sum_s} for name, h in self._latency.copy().items()}
        return {"bounds_s": list(LATENCY_BOUNDS_S), "sources": sources}

    def _fate(self, key: Key) -> tuple[str, str | None, str]:
        """The lowest tier that knows of a block was its last chance."""
        for away in (tier for tier in self._parts.tiers if not tier.in_service):
            if away.blocks.stored([key]):
                return "out_of_service", away.name, f"is on {away.name}, which is out of service"
        histories = {tier.name: tier.blocks.history for tier in self._parts.tiers}
        causes = {name: cause.value for name, history in histories.items() if (cause := history.latest(key))}
        if not causes and (shared := self._parts.shared) is not None:
            if not shared.in_service:
                return "out_of_service", shared.name, "is in no local tier, and the shared one is out of service"
            return "never_stored", None, "was never stored, or has left the shared tier and the others"
        if not causes:
            whole = all(history.complete for history in histories.values())
            return (
                "never_stored",
                None,
                "was never stored, or left " + ("before this cache opened" if whole else "long ago"),
            )
        tier = list(causes)[-1]
        return causes[tier][0], tier, ", and ".join(words.format(tier=name) for name, (_, words) in causes.items())

    def _note_stop(self, key: Key, cause: str, words: str) -> None:
        self._stops[key] = cause, words
        if len(self._stops) > _REMEMBERED_STOPS:
            self._stops.popitem(last=False)

    def _stretches(self, args: CallArgs) -> Iterator[Stretch]:
        keys, position = args.chain.keys, args.first
        while position < len(keys):
            found = self._parts.survey(keys[position : position + BATCH_BLOCKS])
            source = next((place for place in found if place.state == STORED), None)
            if source is None:
                return
            position += len(source.slots)
            size_bytes = sum(source.tier.blocks.sizes(source.slots))
            yield Stretch(position, size_bytes, _route(source.tier.name, args))


def _route(source: str, args: CallArgs) -> Sequence[str]:
    if source == "hbm":
        return ("hbm_read",)
    last = "hbm_write" if args.buffers is None or args.buffers.on_gpu else "host_copy"
    return (last,) if source == "host" else (f"{source}_read", last)
