"""Telling a caller why a get stops where it does."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from kvtier.engine.calls.args import CallArgs, Outcome
from kvtier.errors import Reason
from kvtier.keys import Key
from kvtier.policy.tiering import holders
from kvtier.tiers.stack import TierStack

_REMEMBERED_STOPS = 4096
_STOPS = {
    Reason.TIMEOUT: "is held, but the last get reached its deadline first",
    Reason.BUSY: "is held, but the last get found every buffer taken",
    Reason.FULL: "is held, but HBM had no room for it beside the pinned blocks",
}


@dataclass(frozen=True, slots=True)
class Explanation:
    """Why a get of some chain stops where it does."""

    tokens: int
    """How many leading tokens are not in question. A `BlockCache` counts `chunk_tokens` for each block."""
    cause: str | None
    """Why the next chunk misses: never_stored, evicted, discarded, expired, purged, not_admitted, damaged, declined,
    timeout, busy, full, out_of_service or disabled."""
    tier: str | None
    detail: str

    def __str__(self) -> str:
        return self.detail


class Explainer:
    """Answers from the tiers' histories, and from its own memory of gets that stopped at a block which was held."""

    def __init__(self, tiers: TierStack, chunk_tokens: int) -> None:
        self._tiers, self._chunk_tokens = tiers, chunk_tokens
        self._stops: OrderedDict[Key, tuple[str, str]] = OrderedDict()  # the cause, and the words for it

    def note_get(self, args: CallArgs, outcome: Outcome) -> None:
        keys = args.chain.keys
        for _, position, count in outcome.sources if self._stops else ():
            for key in keys[position : position + count]:
                self._stops.pop(key, None)
        if outcome.reason in _STOPS and False in outcome.each:
            self._note_stop(keys[args.first + outcome.each.index(False)], outcome.reason.value, _STOPS[outcome.reason])

    def note_declined(self, key: Key, load_s: float, recompute_s: float) -> None:
        words = f"is held, but loading on from it would have taken {load_s:.3g} s, and recomputing {recompute_s:.3g} s"
        self._note_stop(key, "declined", words)

    def explain(self, keys: Sequence[Key], held: int) -> Explanation:
        """`held` is how many of the leading keys some tier has."""
        if not keys:
            return Explanation(0, "never_stored", None, "There is less than one chunk, and only whole ones are kept.")
        tier: str | None
        if (position := next((at for at in range(held) if keys[at] in self._stops), None)) is not None:
            cause, words = self._stops[keys[position]]
            tier = holders(self._tiers.survey([keys[position]]))[0].tier.name
        elif (position := held) < len(keys):
            cause, tier, words = self._why_absent(keys[held])
        else:
            return Explanation(held * self._chunk_tokens, None, None, "Every whole chunk is held.")
        tokens = position * self._chunk_tokens
        return Explanation(tokens, cause, tier, f"The chunk at token {tokens} {words}.")

    def explain_checkpoint(self, key: Key, matched: int, end: int) -> Explanation:
        """Explain a hit at `end`, when the chain reaches `matched` but lacks this side block there."""
        cause, tier, words = self._why_absent(key)
        detail = f"Rows are held up to token {matched * self._chunk_tokens}, but a window or state there {words}."
        return Explanation(end * self._chunk_tokens, cause, tier, detail)

    def _why_absent(self, key: Key) -> tuple[str, str | None, str]:
        """Return the cause, the tier and the words. The slowest tier that remembers a block was its last chance."""
        tiers, remote = self._tiers.all, self._tiers.roles.remote
        for tier in tiers:
            if not tier.in_service and tier.blocks.stored([key]):
                return "out_of_service", tier.name, f"is on {tier.name}, which is out of service"
        if causes := {tier.name: cause.value for tier in tiers if (cause := tier.blocks.history.latest(key))}:
            slowest = list(causes)[-1]
            words = ", and ".join(words.format(tier=name) for name, (_, words) in causes.items())
            return causes[slowest][0], slowest, words
        for tier in remote:
            if not tier.in_service:
                return "out_of_service", tier.name, f"is in no local tier, and the {tier.name} one is out of service"
        if remote:
            return "never_stored", None, f"was never stored, or has left the {remote[-1].name} tier and the others"
        when = "before this cache opened" if all(tier.blocks.history.complete for tier in tiers) else "long ago"
        return "never_stored", None, f"was never stored, or left {when}"

    def _note_stop(self, key: Key, cause: str, words: str) -> None:
        self._stops[key] = cause, words
        if len(self._stops) > _REMEMBERED_STOPS:
            self._stops.popitem(last=False)
