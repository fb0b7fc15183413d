"""Counting the tokens that gets miss, by cause."""

from collections.abc import Sequence
from itertools import compress
from operator import not_

import numpy as np

from kvtier.engine.calls.args import CallArgs, Outcome
from kvtier.errors import Reason
from kvtier.index.history import CAUSES
from kvtier.keys import Key
from kvtier.settings import Settings
from kvtier.tiers.stack import TierStack

_OF_HELD_BLOCKS = {
    Reason.SLOWER_THAN_RECOMPUTE: "declined",
    Reason.TIMEOUT: "timeout",
    Reason.BUSY: "busy",
    Reason.FULL: "full",
}


class Misses:
    """The causes are those of `explain`. The event loop counts, and any thread may read `tokens`."""

    def __init__(self, tiers: TierStack, settings: Settings) -> None:
        self._of_absent_blocks = ["never_stored" if settings.enabled else "disabled", *(c.value[0] for c in CAUSES)]
        self.tokens = dict.fromkeys([*self._of_absent_blocks, *_OF_HELD_BLOCKS.values(), "no_checkpoint", "other"], 0)
        self._tiers, self._chunk_tokens = tiers, settings.chunk_tokens

    def count_get(self, args: CallArgs, outcome: Outcome, *, needs_checkpoint: bool = False) -> None:
        """`args` are the caller's, before any part of the get was declined."""
        keys = [*args.chain.keys[args.first :], *args.beyond_keys]
        cause = "no_checkpoint" if needs_checkpoint and outcome.reason is Reason.MISS else "other"
        cause = _OF_HELD_BLOCKS.get(outcome.reason or Reason.MISS, cause)
        if args.chain.linked:
            self.count(keys[sum(outcome.each) :], cause)
        else:
            missed = [*compress(keys, map(not_, outcome.each)), *keys[len(outcome.each) :]]
            absent = [key for key, size in zip(missed, self._tiers.sizes(missed, 0), strict=True) if size is None]
            self.tokens[cause] += (len(missed) - len(absent)) * self._chunk_tokens
            self._count_absent(absent, linked=False)

    def count(self, missed: Sequence[Key], cause_if_held: str = "other") -> None:
        """Count the end of a chain."""
        held = self._tiers.held_until(missed, 0, 0)
        self.tokens[cause_if_held] += held * self._chunk_tokens
        for tier in self._tiers:
            if not tier.in_service:
                stranded = tier.blocks.held_until(missed, held) - held
                self.tokens["out_of_service"] += stranded * self._chunk_tokens
                held += stranded
        self._count_absent(missed[held:], linked=True)

    def _count_absent(self, keys: Sequence[Key], *, linked: bool) -> None:
        """The slowest tier that remembers a block was its last chance."""
        if not keys:
            return
        fingerprints, causes = np.frombuffer(b"".join(keys), "<u8")[::2], np.zeros(len(keys), np.uint8)
        for tier in self._tiers:
            causes = np.where(own := tier.blocks.history.causes(fingerprints), own, causes)
        known = np.flatnonzero(causes)
        # In a chain, a block that no history has any more was stored if a later one was, and shares its cause.
        blocks = np.bincount(causes[known], np.diff(known, prepend=-1) if linked else None).astype(int).tolist() or [0]
        blocks[0] = len(keys) - sum(blocks)
        for cause, count in zip(self._of_absent_blocks, blocks, strict=False):
            self.tokens[cause] += count * self._chunk_tokens
