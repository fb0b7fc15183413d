"""A request's states, and where its blocks belong in each."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from kvtier.index.reservations import ReservationLevel


class State(StrEnum):
    """Where a request is in its life."""

    WAITING = "waiting"
    PREFILL = "prefill"
    DECODE = "decode"
    IDLE = "idle"
    FINISHED = "finished"


class Event(Enum):
    """What moves a request from one state to another."""

    RUN = auto()
    """The caller has entered its `with` block, or has made its first get, put or `pages`."""
    EXTEND = auto()
    PREEMPT = auto()
    CLOSE = auto()
    DONE = auto()
    """The request was closed, and its conversation is over."""


class Home(StrEnum):
    """The memory in which a request's blocks belong."""

    HBM = "hbm"
    HOST = "host"


class StateRule(NamedTuple):
    """One row of the table of states."""

    home: Home | None
    """With None, the blocks are the first to leave every tier."""
    reservations: Mapping[Home, ReservationLevel]
    moves: Mapping[Event, State]
    """Any other event leaves the state as it is."""


_QUEUED = {Home.HBM: ReservationLevel.QUEUED, Home.HOST: ReservationLevel.QUEUED}
_RUNNING = {Home.HBM: ReservationLevel.PINNED, Home.HOST: ReservationLevel.RUNNING}
_ENDS = {Event.CLOSE: State.IDLE, Event.DONE: State.FINISHED}

RULES = {
    State.WAITING: StateRule(Home.HOST, _QUEUED, {Event.RUN: State.PREFILL, **_ENDS}),
    State.PREFILL: StateRule(Home.HBM, _RUNNING, {Event.EXTEND: State.DECODE, Event.PREEMPT: State.WAITING, **_ENDS}),
    State.DECODE: StateRule(Home.HBM, _RUNNING, {Event.PREEMPT: State.WAITING, **_ENDS}),
    State.IDLE: StateRule(Home.HOST, {}, {Event.DONE: State.FINISHED}),
    State.FINISHED: StateRule(None, {}, {}),
}

OPEN_STATES = (State.WAITING, State.PREFILL, State.DECODE)


def after(state: State, event: Event) -> State:
    return RULES[state].moves.get(event, state)
