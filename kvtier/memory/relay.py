"""Buffers that name the caller's memory beyond them, so that a tier's one pass over a batch can also be its copy."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from kvtier import native
from kvtier.memory.buffers import Buffers, HostBuffers, Runs
from kvtier.memory.pieces import Pieces

Places = Sequence[Runs] | NDArray[np.int64]
"""Where a batch lies in host memory: each block's runs, as lists or as an array of the shape [block, run, 2]."""

Gate = bytearray
"""One byte by which a batch tells the next of its chain whether all is intact so far. Any thread may read it."""
UNKNOWN, CHECKING, WHOLE = range(3)


def places_of(buffers: Buffers) -> Places | None:
    """Return None for blocks that addresses cannot describe, or whose many pieces Python would copy slowly."""
    if isinstance(buffers, HostBuffers):
        return buffers.runs
    if native.MODULE is None:
        return None
    pieces = buffers.pieces() if hasattr(buffers, "pieces") else buffers
    return pieces.vectors if isinstance(pieces, Pieces) else None


@dataclass(slots=True)
class StagingBuffers(HostBuffers):
    """Buffers of a tier's own, whose bytes it may change as it writes them."""

    source: Places | None = None
    """If set, the buffers are still empty. Their bytes lie here, and may be read only within a `loan`."""
    loan: Callable[[], AbstractContextManager[object]] = nullcontext
    source_owner: object = None

    def cut(self, start: int, stop: int) -> "StagingBuffers":
        own = self.runs[start:stop], self.sizes[start:stop], self.keep, self.padded
        source = None if self.source is None else self.source[start:stop]
        return StagingBuffers(*own, source, self.loan, self.source_owner)

    def standing_for(
        self, source: Buffers, loan: Callable[[], AbstractContextManager[object]]
    ) -> "StagingBuffers | None":
        """Return the same buffers with a `source`, if that can be described."""
        if (places := places_of(source)) is None:
            return None
        return StagingBuffers(self.runs, self.sizes, self.keep, self.padded, places, loan, source)


class Delivery(Protocol):
    """A caller's memory, to which the blocks of a read may go as soon as each has been verified."""

    places: Places
    owner: object
    """Keeps that memory alive."""
    before: Gate
    """No block may be delivered until this says WHOLE."""
    own: Gate

    async def wait_for_turn(self) -> None:
        """Wait until the batch before is being checked, or has been. Reads may end in any order."""

    def begin(self) -> bool | None:
        """Borrow the memory, and set the `own` gate to CHECKING.

        Return whether the read's buffers need the blocks too, or None if it is too late.
        """

    def end(self, count: int) -> None:
        """Give the memory back, with so many leading blocks in it."""


@dataclass(slots=True)
class ReadBuffers(HostBuffers):
    """A read's buffers, with an offer that its tier may ignore. A part that is cut from them makes no offer."""

    delivery: Delivery | None = None


def with_delivery(buffers: HostBuffers, delivery: Delivery) -> HostBuffers:
    return ReadBuffers(buffers.runs, buffers.sizes, buffers.keep, buffers.padded, delivery)
