"""What a pool waits for between polls, and what its requests share. Only the serving loop's thread uses it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from kvtier.api.pool.agreement import AllReduce, Figures, agreed
from kvtier.api.pool.jobs import PoolJob
from kvtier.api.pool.promises import Promises
from kvtier.api.results import Hit
from kvtier.engine.calls.layered import LayeredCopy

if TYPE_CHECKING:
    from kvtier.tensors.state_copies import StateCopy  # imports torch


class Progress(NamedTuple):
    """What has happened since a pool's last poll."""

    loaded: Sequence[tuple[Any, Hit]]
    """For each load that has ended, its request's `owner` and its hit."""
    free: Sequence[Any]
    """The pages that kvtier no longer uses. Those that were given in a mapping come as (part, page)."""


class Awaited(ABC):
    """Something that a poll reports, once it has ended on every rank."""

    id: tuple[int, ...] = ()
    """The same on every rank."""

    @abstractmethod
    def figures(self) -> Figures | None:
        """Return how it has ended on this rank, or None if it has not."""

    @abstractmethod
    def report(self, figures: Figures, loaded: list[tuple[Any, Hit]], free: list[Any]) -> bool:
        """Add itself to a poll's lists, given the figures of all ranks. Return False if it needs another round."""


@dataclass(eq=False)
class PagesInUse(Awaited):
    """Pages that the serving loop gets back when a job has ended."""

    pages: list[Any]
    job: PoolJob[Any] | None

    def figures(self) -> Figures | None:
        return Figures(0, 0, 0) if self.job is None or self.job.has_ended else None

    def report(self, figures: Figures, loaded: list[tuple[Any, Hit]], free: list[Any]) -> bool:
        free += self.pages
        return True


class Tracker:
    """One pool's accounts."""

    def __init__(self, all_reduce: AllReduce | None, state_copies: list["StateCopy"]) -> None:
        self.promises = Promises()
        self.state_copies = state_copies
        """Those that no save is using."""
        self.prefills: list[tuple[int, int]] = []
        """The start and stop of each piece of a prompt that was computed since the last poll."""
        self.awaited: list[Awaited] = []
        self.arriving: Sequence[LayeredCopy] = ()
        """The copies of loads that have been reported. The model's thread reads this, so it is only ever replaced."""
        self.awaits_other_ranks = False
        """Whether the last poll found something that had ended on this rank, but not on all."""
        self._saves: list[tuple[PoolJob[Any], Callable[[], None]]] = []
        self._all_reduce, self._serials = all_reduce, count()

    @property
    def is_busy(self) -> bool:
        return bool(self.awaited or self._saves)

    @property
    def has_news(self) -> bool:
        """Whether something has ended on this rank that no poll has reported."""
        return any(own.figures() for own in self.awaited) or any(job.has_ended for job, _ in self._saves)

    def add(self, awaited: Awaited) -> None:
        awaited.id += (next(self._serials),)
        self.awaited.append(awaited)

    def add_save(self, job: PoolJob[Any], then: Callable[[], None]) -> None:
        """`then` is called by the first poll after the job's end."""
        self._saves.append((job, then))

    def collect(self) -> Progress:
        self.prefills.clear()
        if self.arriving:
            self.arriving = [copy for copy in self.arriving if copy.needs_wait or not copy.copied.done()]
        self.awaits_other_ranks = False
        own = [awaited.figures() for awaited in self.awaited]
        for save in [save for save in self._saves if save[0].has_ended]:
            self._saves.remove(save)
            save[1]()
        if not own:
            return Progress([], [])
        figures = own if self._all_reduce is None else agreed(self._all_reduce, [a.id for a in self.awaited], own)
        self.awaits_other_ranks = any(mine and not theirs for mine, theirs in zip(own, figures, strict=True))
        loaded, free = list[tuple[Any, Hit]](), list[Any]()
        pairs = zip(self.awaited, figures, strict=True)
        self.awaited = [awaited for awaited, ended in pairs if not (ended and awaited.report(ended, loaded, free))]
        return Progress(loaded, free)
