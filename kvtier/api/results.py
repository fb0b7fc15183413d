"""What a `KVCache` is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvtier.engine.calls.call import RequestUsage
from kvtier.errors import Reason
from kvtier.keys import Chain
from kvtier.tensors.paged import KV

Digest = str | bytes
Media = Digest | Sequence[Digest]


@dataclass(frozen=True, slots=True)
class Stored:
    tokens: int
    """How many leading tokens are held now, counted from the first whatever `start` was."""
    reason: Reason | None
    """Why not every whole chunk, or None."""


@dataclass(frozen=True, slots=True)
class Hit:
    tokens: int
    """How many leading tokens the caller has now: `start`, and those that were loaded after it."""
    kv: KV = field(repr=False)
    """A view of those tokens in `out`, or else a new tensor."""
    by_tier: dict[str, int]
    reason: Reason | None
    """Why not every whole chunk, or None."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """A caller's tokens, hashed."""

    tokens: int
    chain: Chain
    use: RequestUsage | None = None


@dataclass(frozen=True, slots=True)
class TokenSpan:
    """The tokens of one call: from `start` to the end of the chain's last chunk."""

    chain: Chain
    start: int
    timeout_s: float | None
    zero_copy: bool
    too_short: bool
    """There were tokens, but not a whole chunk of them."""
    use: RequestUsage | None
    prompt: Prompt
    """All that the caller named, which may be more."""
    beyond_blocks: int = 0
