"""A request's life, and where its blocks belong at each point of it."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from kvtier.index.reservations import ReservationLevel


class State(StrEnum):
    WAITING = "waiting"
    PREFILL = "prefill"
    DECODE = "decode"
    IDLE = "idle"
    FINISHED = "finished"


class Event(Enum):
    RUN = auto()
    """Its block was entered, or it was first asked to get, put or show its pages."""
    EXTEND = auto()
    PREEMPT = auto()
    CLOSE = auto()
    DONE = auto()
    """It was closed, and its conversation is over."""


class StateRule(NamedTuple):
    home: str | None
    """The tier that should have the blocks. With None, they leave every tier first."""
    reservations: Mapping[str, ReservationLevel]
    moves: Mapping[Event, State]
    """Any other event leaves the state as it is."""


_QUEUED = {"hbm": ReservationLevel.QUEUED, "host": ReservationLevel.QUEUED}
_RUNNING = {"hbm": ReservationLevel.PINNED, "host": ReservationLevel.RUNNING}
_ENDS = {Event.CLOSE: State.IDLE, Event.DONE: State.FINISHED}

RULES = {
    State.WAITING: StateRule("host", _QUEUED, {Event.RUN: State.PREFILL, **_ENDS}),
    State.PREFILL: StateRule("hbm", _RUNNING, {Event.EXTEND: State.DECODE, Event.PREEMPT: State.WAITING, **_ENDS}),
    State.DECODE: StateRule("hbm", _RUNNING, {Event.PREEMPT: State.WAITING, **_ENDS}),
    State.IDLE: StateRule("host", {}, {Event.DONE: State.FINISHED}),
    State.FINISHED: StateRule(None, {}, {}),
}

OPEN_STATES = (State.WAITING, State.PREFILL, State.DECODE)


def after(state: State, event: Event) -> State:
    return RULES[state].moves.get(event, state)
