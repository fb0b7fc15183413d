"""What puts and gets return."""

from dataclasses import dataclass, field
from typing import cast

from kvtier.engine.calls.layered import LayeredCopy
from kvtier.engine.requests.context import Ready
from kvtier.errors import Reason
from kvtier.limits import whole_number
from kvtier.tensors.paged import KV


@dataclass(frozen=True, slots=True)
class Stored:
    """The result of a `KVCache` put."""

    tokens: int
    """How many leading tokens are cached now. The count begins at the first token, whatever `start` was.

    If the put had a window or a state, and that was not stored, it is the last position that can be restored.
    """
    reason: Reason | None
    """Why the put stopped early, or None if it stored every whole chunk."""


@dataclass(frozen=True, slots=True)
class Hit:
    """The result of a `KVCache` get."""

    tokens: int
    """How many leading tokens the caller has now: `start`, plus the tokens that were loaded after it."""
    kv: KV = field(repr=False)
    """The KV of those tokens: a view of `out`, or a new tensor if the get had no `out`."""
    by_tier: dict[str, int]
    """How many tokens each tier supplied."""
    reason: Reason | None
    """Why the get stopped early, or None if it loaded every whole chunk."""
    matched: int = field(default=0, repr=False)
    """How far the cached rows reach. Beyond `tokens`, a window or a state is missing: prompts branch there."""
    _layered: LayeredCopy | None = field(default=None, repr=False, compare=False)

    def wait_layer(self, layer: int) -> None:
        """After a get with `by_layer`, call this before anything reads or writes a layer of its KV.

        On a GPU, the current stream then waits for this layer and all before it. On the CPU, this thread does.
        """
        layer = whole_number(layer, "layer")
        if self._layered is not None:
            self._layered.wait(layer)

    @property
    def copied(self) -> Ready:
        """Done once the get writes no more, which without `by_layer` is when it has returned."""
        if self._layered is not None:
            return cast(Ready, self._layered.copied)
        (ready := Ready(None)).set_result(None)
        return ready


@dataclass(frozen=True, slots=True)
class StoredBlocks:
    """The result of a `BlockCache` put."""

    blocks: int
    """How many of the batch's blocks are cached now. In a chain, they are the leading ones."""
    reason: Reason | None
    """Why a block was not stored, or None if all were."""
    each: list[bool] = field(repr=False)
    """For each key, whether its block is cached now."""


@dataclass(frozen=True, slots=True)
class BlockHit:
    """The result of a `BlockCache` get."""

    blocks: int
    """How many buffers were filled. In a chain, they are the leading ones."""
    by_tier: dict[str, int]
    """How many blocks each tier supplied."""
    reason: Reason | None
    """Why a buffer was not filled, or None if all were."""
    each: list[bool] = field(repr=False)
    """For each key, whether its buffer was filled."""
