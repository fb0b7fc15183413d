"""Equal bytes for each tenant, and within a tenant for each flow.

This is self-clocked fair queueing (Golestani, 1994), twice. Each level has a clock that counts the bytes given
to one backlogged member. A move is due when that clock reaches its last byte, so a newcomer waits for at most
one move of each other member, however much they have queued.
"""

from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from typing import Generic, TypeVar

from kvtier.transfer.flow import Flow, Move

T = TypeVar("T")


@dataclass(slots=True)
class _Tenant(Generic[T]):
    """One tenant's queued moves."""

    clock: int = 0
    moves: list[tuple[int, int, Move[T]]] = field(default_factory=list)
    last_due: dict[Flow, int] = field(default_factory=dict)


class FairQueue(Generic[T]):
    """The queued moves of one priority.

    A withdrawn move stays in its heap until it comes to the top, or until such moves are the majority.
    """

    def __init__(self) -> None:
        self._tenants: dict[bytes, _Tenant[T]] = {}
        self._turns: list[tuple[int, int, bytes]] = []
        self._clock = 0
        self._order = count()
        self._live = self._dead = 0

    def __len__(self) -> int:
        return self._live

    def push(self, move: Move[T]) -> None:
        flow = move.flow
        if (tenant := self._tenants.get(flow.tenant)) is None:
            tenant = self._tenants[flow.tenant] = _Tenant()
            heappush(self._turns, (self._clock + move.size_bytes, next(self._order), flow.tenant))
        due = tenant.last_due[flow] = max(tenant.last_due.get(flow, 0), tenant.clock) + move.size_bytes
        heappush(tenant.moves, (due, next(self._order), move))
        self._live += 1

    def peek(self) -> Move[T]:
        while True:
            name = self._turns[0][2]
            tenant = self._tenants[name]
            while tenant.moves and tenant.moves[0][2].withdrawn:
                self._take(tenant)
                self._dead -= 1
            if tenant.moves:
                return tenant.moves[0][2]
            heappop(self._turns)
            del self._tenants[name]

    def pop(self) -> None:
        """Remove the move that `peek` has just returned."""
        self._clock, _, name = self._turns[0]
        tenant = self._tenants[name]
        tenant.clock = tenant.moves[0][0]
        size_bytes = self._take(tenant).size_bytes
        self._live -= 1
        if tenant.moves:
            heapreplace(self._turns, (self._clock + size_bytes, next(self._order), name))
        else:
            heappop(self._turns)
            del self._tenants[name]

    def withdraw(self, move: Move[T]) -> None:
        move.withdrawn = True
        self._live -= 1
        self._dead += 1
        if self._dead > self._live:
            self._compact()

    def extract(self, flow: Flow) -> list[Move[T]]:
        """Remove a flow's moves, and return them in order."""
        if (tenant := self._tenants.get(flow.tenant)) is None:
            return []
        found = [move for _, _, move in sorted(tenant.moves) if move.flow is flow and not move.withdrawn]
        tenant.moves = [entry for entry in tenant.moves if entry[2].flow is not flow]
        self._live -= len(found)
        self._compact()
        return found

    def flows(self) -> list[Flow]:
        return [flow for tenant in self._tenants.values() for flow in tenant.last_due]

    def _take(self, tenant: _Tenant[T]) -> Move[T]:
        due, _, move = heappop(tenant.moves)
        if tenant.last_due.get(move.flow) == due:
            del tenant.last_due[move.flow]
        return move

    def _compact(self) -> None:
        for tenant in self._tenants.values():
            tenant.moves = sorted(entry for entry in tenant.moves if not entry[2].withdrawn)
            tenant.last_due = {move.flow: due for due, _, move in tenant.moves}
        self._tenants = {name: tenant for name, tenant in self._tenants.items() if tenant.moves}
        self._turns = [turn for turn in self._turns if turn[2] in self._tenants]
        heapify(self._turns)
        self._dead = 0
