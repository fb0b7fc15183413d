"""What the public classes pass to the engine, and what they get back."""

from dataclasses import dataclass, field, replace

from kvtier.errors import Reason
from kvtier.keys import Chain
from kvtier.memory.buffers import Buffers
from kvtier.transfer.flow import Label


@dataclass(slots=True)
class RequestUsage:
    """What the calls of one request share."""

    label: Label
    counted: int = 0
    """How many leading blocks have been counted as used. A request counts once for each, however often it asks."""


@dataclass(frozen=True, slots=True)
class CallArgs:
    """The checked arguments of a get or a put."""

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
    beyond_blocks: int = 0
    """By how much it is shorter."""

    def after(self, spent_s: float) -> "CallArgs":
        """Return the arguments for a call that has already spent some of its time."""
        return self if self.timeout_s is None else replace(self, timeout_s=self.timeout_s - spent_s)


@dataclass(frozen=True, slots=True)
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
