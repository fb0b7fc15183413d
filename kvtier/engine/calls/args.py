"""What the public classes pass to the engine, and what they get back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from kvtier.engine.calls.layered import LayeredCopy
from kvtier.errors import Reason
from kvtier.keys import Chain, Key, SideChain
from kvtier.memory.buffers import Buffers
from kvtier.metrics import CallCounters
from kvtier.transfer.flow import Label

if TYPE_CHECKING:
    from kvtier.memory.gpu import Gpu  # imports torch


@dataclass(slots=True)
class RequestUsage:
    """What the calls of one request share."""

    label: Label
    counted: int = 0
    """How many leading blocks have been counted as used. A request counts once for each, however often it asks."""
    copies: set[LayeredCopy] = field(default_factory=set)
    """The copies that its gets leave running when they return."""


@dataclass(slots=True)
class CallArgs:
    """The checked arguments of a get or a put. Nothing changes them, but a frozen class is slow to make."""

    chain: Chain
    first: int
    """The position in the chain of the first block that the caller gives or wants."""
    buffers: Buffers | None
    """A get's destination or a put's source, for the keys from `first` on. None if blocks only move between tiers."""
    timeout_s: float | None
    zero_copy: bool
    use: RequestUsage | None = None
    beyond: Reason | None = None
    """Why the chain is shorter than the caller's was."""
    beyond_keys: Sequence[Key] = ()
    """The keys that were cut off."""
    label: Label | None = None
    """For side blocks, the label of their request. They have no `use`, which counts by position in the chain."""
    gpu: "Gpu | None" = None
    """The GPU that `buffers` are on."""
    layered: LayeredCopy | None = None
    """For a get that loads layer by layer: what takes over the blocks that are in memory."""

    @property
    def is_late(self) -> bool:
        """Whether the call has no time left."""
        return self.timeout_s is not None and self.timeout_s <= 0

    def up_to(self, stop: int) -> "CallArgs":
        """Return the arguments without the blocks from `stop` on, which then count as misses."""
        if stop >= len(self.chain.keys):
            return self
        buffers = self.buffers and self.buffers.cut(0, stop - self.first)
        chain, cut = replace(self.chain, keys=self.chain.keys[:stop]), [*self.chain.keys[stop:], *self.beyond_keys]
        return replace(self, chain=chain, buffers=buffers, beyond=Reason.MISS, beyond_keys=cut)

    def for_sides(self, chain: SideChain, buffers: Buffers, first: int = 0) -> "CallArgs":
        """Return the arguments for the side blocks of this call."""
        return CallArgs(
            chain, first, buffers, self.timeout_s, self.zero_copy, label=self.use.label if self.use else None
        )

    def after(self, spent_s: float) -> "CallArgs":
        """Return the arguments for a call that has already spent some of its time."""
        return self if self.timeout_s is None else replace(self, timeout_s=self.timeout_s - spent_s)


@dataclass(slots=True)
class PutHints:
    """What a caller says about the blocks that it puts."""

    decode_from: int | None = None
    """The position of the first block with decoded tokens."""
    prompt_id: int | None = None
    more: bool = False
    """Whether the chain goes on in a later put."""
    ram_only: bool = False
    prompt_blocks: int = 0
    """The length of a prompt that is put in parts. Admission judges it by this."""
    mid_prompt: bool = False
    """For side blocks: whether the same prefill or answer will put later ones."""
    allow_gap: bool = False
    """For side blocks: whether to store them even if their parents have yet to be put."""


@dataclass(slots=True)
class Outcome:
    """The result of a get or a put."""

    each: list[bool]
    """For each of the caller's buffers, whether it was stored or filled."""
    reason: Reason | None
    held: int = 0
    """For a put of a chain: how many keys are held, from the root on."""
    sources: list[tuple[str, int, int]] = field(default_factory=list)
    """For a get: the tier's name, the first position and the length of each run of blocks that was delivered."""

    @classmethod
    def nothing(cls, args: CallArgs, reason: Reason) -> "Outcome":
        return cls([False] * (len(args.chain.keys) - args.first), reason)

    def by_tier(self) -> dict[str, int]:
        """For a get: return how many blocks each tier supplied."""
        blocks: dict[str, int] = {}
        for name, _, count in self.sources:
            blocks[name] = blocks.get(name, 0) + count
        return blocks

    def count(self, counters: CallCounters, beyond_blocks: int) -> None:
        """Add the call to the totals. `beyond_blocks` were asked for too, and cut off its chain."""
        counters.calls += 1
        counters.asked_blocks += len(self.each) + beyond_blocks
        counters.blocks += sum(self.each)
        if self.reason is not None:
            counters.stopped[self.reason] += 1
