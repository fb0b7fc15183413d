"""A hybrid model's put: a chain's rows, then the checkpoint at its end, and then the windows of earlier chunks."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, Protocol

from kvtier.engine.calls.args import CallArgs, Outcome, PutHints
from kvtier.engine.hybrid.lookup import SideLookup
from kvtier.errors import ENDS_A_CALL, Reason
from kvtier.keys import Key
from kvtier.memory.buffers import Buffers, HostBuffers
from kvtier.policy.checkpoints import Occasion, kept_at, note_checkpoint, occasion_of
from kvtier.policy.hits import SideKeys
from kvtier.runtime import clock
from kvtier.tiers.stack import TierStack

Store = Callable[[CallArgs, PutHints], Coroutine[Any, Any, Outcome]]

_REMEMBERED_HITS = 1 << 16


class CheckpointSource(Protocol):
    """The windows and states that a put was given."""

    @property
    def sides(self) -> Sequence[SideKeys]: ...

    @property
    def is_whole(self) -> bool:
        """Whether those are all that the model has."""

    @property
    def has_states(self) -> bool:
        """Whether the model has states. Then a window alone gives no hit."""

    @property
    def are_windows(self) -> Sequence[bool]:
        """For each side, whether it is a window."""

    @property
    def prompt(self) -> Sequence[Key]:
        """The keys of all the caller's tokens, which may go on beyond the put's end."""

    def given(self, first: int, stop: int) -> list[list[int]]:
        """Return, for each side, the positions from `first` to `stop` for which the caller has given memory."""

    def buffers(self, positions: Sequence[Sequence[int]]) -> Buffers:
        """Return the memory of each side's blocks at its positions."""


class Saver:
    """Runs such puts.

    A get fills only the window that its hit needs. So when the same tensors come back in a put, their earlier rows may
    hold anything. Those are never stored: a chunk's window is taken only if the caller must have computed it, because
    the chunk was not cached and no hit is known to have passed it. The window at the put's end is taken unless it lies
    before that of such a hit.
    """

    def __init__(self, tiers: TierStack, lookup: SideLookup, put_rows: Store, put_sides: Store) -> None:
        self._tiers, self._lookup, self._put_rows, self._put_sides = tiers, lookup, put_rows, put_sides
        self._hits: OrderedDict[Key, None] = OrderedDict()  # the last key of each of the latest hits

    def note_hit(self, last: Key) -> None:
        self._hits[last] = None
        self._hits.move_to_end(last)
        if len(self._hits) > _REMEMBERED_HITS:
            self._hits.popitem(last=False)

    async def save(self, args: CallArgs, hints: PutHints, source: CheckpointSource) -> Outcome:
        began_s, keys, sides = clock.now_s(), args.chain.keys, source.sides
        hit = self._last_hit(source.prompt, args.first) if any(source.are_windows) else 0
        computed_from, end = max(self._tiers.held_until(keys, args.first, 0), hit), len(keys)
        rows = await self._put_rows(args, hints)
        given, reason = source.given(args.first, rows.held), rows.reason
        for side, positions in compress(zip(sides, given, strict=True), source.are_windows):
            del positions[: bisect_left(positions, hit - side.span)]
        kept, at_end = kept_at(end, sides, computed_from, has_states=source.has_states)
        at_end = [own if rows.held == end else [] for own in at_end]
        if any(at_end) and reason not in ENDS_A_CALL:
            occasion = occasion_of(self._tiers.indexes(), keys, hints.decode_from, hints.prompt_blocks)
            own = PutHints(prompt_id=hints.prompt_id, mid_prompt=hints.mid_prompt or occasion is Occasion.MID_PROMPT)
            reason = await self._store(args.after(clock.now_s() - began_s), own, source, at_end, given) or reason
            if not self._lookup.missing(sides, end):
                note_checkpoint(self._tiers.indexes(), keys, kept, occasion)
        earlier = [
            [position for position in own if computed_from <= position < min(last, default=end)]
            for own, last in zip(given, at_end, strict=True)
        ]
        if any(earlier) and not source.has_states and reason not in ENDS_A_CALL:
            own = PutHints(prompt_id=hints.prompt_id)
            await self._store(args.after(clock.now_s() - began_s), own, source, earlier, given, spare=True)
        if not source.is_whole or not self._lookup.missing(sides, rows.held):
            return rows
        held = max(self._lookup.allowed(range(1, rows.held), sides), default=0)
        return Outcome(rows.each, reason or Reason.FULL, held)

    async def save_side(self, args: CallArgs, hints: PutHints, side: SideKeys) -> Outcome:
        """Put one side's blocks by themselves, for the chain's positions from `args.first` on."""
        began_s, keys = clock.now_s(), args.chain.keys
        if not hints.allow_gap:  # another process may have put the parents
            await self._lookup.find(keys, (), args.timeout_s and args.timeout_s / 4, args.first)
        own = replace(args, chain=self._lookup.attach(args.chain, [(side, range(args.first, len(keys)))]), first=0)
        outcome = await self._put_sides(own.after(clock.now_s() - began_s), hints)
        if outcome.each and all(outcome.each):
            # The rows of later positions may have been put first, so a chain that goes on shows no branch.
            is_answer = hints.decode_from is not None and hints.decode_from < len(outcome.each)
            note_checkpoint(self._tiers.indexes(), keys, [side], Occasion.ANSWER if is_answer else Occasion.PROMPT_END)
        return outcome

    async def persist(self, args: CallArgs, hints: PutHints, sides: Sequence[SideKeys]) -> None:
        """Make the checkpoint at a chain's end last. It was put with `mid_prompt`, and the answer has ended since."""
        keys = args.chain.keys
        if not self._lookup.missing(sides, len(keys)):
            chain = self._lookup.checkpoint(args.chain, sides, len(keys))
            await self._put_sides(args.for_sides(chain, HostBuffers([], [], None), len(chain.keys)), hints)
            note_checkpoint(self._tiers.indexes(), keys, sides, Occasion.ANSWER)

    def _last_hit(self, keys: Sequence[Key], first: int) -> int:
        """Return the last position beyond `first` at which a hit on these keys is known to have ended, or 0."""
        return max((end for end, key in enumerate(keys[first:], first + 1) if key in self._hits), default=0)

    async def _store(
        self,
        args: CallArgs,
        hints: PutHints,
        source: CheckpointSource,
        wanted: list[list[int]],
        given: list[list[int]],
        *,
        spare: bool = False,
    ) -> Reason | None:
        """Put each side's wanted blocks. Those that were not given go first, and are only copied to slower tiers."""
        having = [sorted(set(own) & set(has)) for own, has in zip(wanted, given, strict=True)]
        lacking = [sorted(set(own) - set(has)) for own, has in zip(wanted, given, strict=True)]
        spans = [span for positions in (lacking, having) for span in zip(source.sides, positions, strict=True)]
        chain = replace(self._lookup.attach(args.chain, spans), spare=spare)
        own = args.for_sides(chain, source.buffers(having), sum(map(len, lacking)))
        return (await self._put_sides(own, hints)).reason
