"""Whose bytes a link is moving, and how urgent they are."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Priority(IntEnum):
    """How urgent a flow is. The lowest number goes first."""

    WAITED = 0
    """A caller is waiting for it."""
    PREFETCH = 1
    BACKGROUND = 2
    RECLAIM = 3


class Label(NamedTuple):
    """A request's class in the metrics."""

    length: str
    """`short` or `long`, or `none` for the cache's own work."""
    kind: str


OWN_WORK = Label("none", "")


@dataclass(eq=False, slots=True)
class Flow:
    """All the moves of one call."""

    priority: Priority
    size_bytes: int
    tenant: bytes = b""
    label: Label = OWN_WORK
    found_bytes: int = 0
    """For a get: how much it has asked of the drives so far, or needs no read for."""
    tapers: bool = False
    """For a get: whether its last reads should go to a drive a few at a time."""


@dataclass(eq=False, slots=True)
class Move(Generic[T]):
    """One copy or one drive command, as a link queues it."""

    size_bytes: int
    flow: Flow
    ticket: T
    """Whatever the link's user needs to start the move."""
    window_bytes: float = math.inf
    """A bound of its own on the bytes in flight. It holds only while its flow has the link to itself."""
    priority: Priority = Priority.WAITED
    """The priority that its flow had when the move arrived. The flow's own may rise later."""
    queued_s: float = 0.0
    started: bool = False
    withdrawn: bool = False
