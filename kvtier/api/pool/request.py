"""`PoolRequest`: one request of a serving loop, from its arrival until its pages are free.

- Its loads and saves run one after the other, in the order of its calls. So pages are free when its last job has ended.
- A call that is refused changes nothing, and stores nothing.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from kvtier.api.options import checked_flag
from kvtier.api.pool.calls import RequestCalls
from kvtier.api.pool.jobs import Jobs, PoolJob
from kvtier.api.pool.keys import GrowingKeys
from kvtier.api.pool.load import PoolLoad
from kvtier.api.pool.promises import Promise
from kvtier.api.pool.tracker import PagesInUse, Tracker
from kvtier.api.results import Hit, Stored
from kvtier.engine.calls.layered import LayeredCopy
from kvtier.engine.core import Engine
from kvtier.engine.requests.context import Ready
from kvtier.errors import KVTierError, Reason
from kvtier.keys import Key, Tokens
from kvtier.limits import MAX_TOKENS, whole_number

if TYPE_CHECKING:  # these import torch
    from kvtier.api.kv_calls import KVCalls
    from kvtier.tensors.attached import AttachedTensors
    from kvtier.tensors.state_copies import StateCopy

T = TypeVar("T")

_TRIED_AGAIN = (Reason.TIMEOUT, Reason.BUSY, Reason.FULL, Reason.IO_ERROR)


@dataclass(frozen=True, slots=True)
class PoolParts:
    """What all requests of a pool use."""

    engine: Engine
    calls: "KVCalls"
    jobs: Jobs
    tensors: "AttachedTensors"
    tracker: Tracker
    wake: Callable[[], None]
    """Ends the wait of a poll."""
    cache: object
    """A blocking cache closes when nothing refers to it."""
    by_layer: bool
    decoding: "WeakSet[PoolRequest]" = field(default_factory=WeakSet)


class PoolRequest:
    """A request on a `Pool` or a `BlockingPool`, made by its `request`. No call waits for a transfer."""

    def __init__(self, pool: PoolParts, keys: GrowingKeys, calls: RequestCalls, owner: Any) -> None:
        self._pool, self._keys, self._calls, self._owner = pool, keys, calls, owner
        self._chunk_tokens, self._turn = pool.calls.chunk_tokens, asyncio.Lock()
        self._length = keys.prompt_tokens  # the tokens that it is known to have, for a prefill
        self._last_transfer: PoolJob[Any] | None = None
        self._is_released = False
        self._wait_again()

    def _wait_again(self) -> None:
        self._count = self._matched = 0
        self._next_edge = 0  # `computed` has nothing to do before this count, which is 0 until the prefill has ended
        self._saved = 0  # the tokens that are cached or being saved
        self._computed_from = 0  # the tokens before this were loaded, and may lack their windows
        self._rows_only_from: int | None = None  # where the latest saves began to leave out windows and states
        self._has_begun = False
        self._load: PoolLoad | None = None
        self._layered: LayeredCopy | None = None
        self._promise: Promise | None = None

    @property
    def ready(self) -> Ready:
        """Done when the request has its slot, which is at once unless `long_context.slots` is set."""
        return self._calls.ready

    @property
    def held(self) -> int:
        """How many tokens a load would bring, as far as this process knows."""
        return self._pool.calls.held(self._wanted_keys())

    @property
    def in_ram(self) -> int:
        """How many tokens a load would bring from GPU memory and host RAM alone."""
        return self._pool.calls.held(self._wanted_keys(), in_memory=True)

    @property
    def coming(self) -> int:
        """How many tokens beyond `held` the pool's running requests are about to save."""
        promises, keys, held = self._pool.tracker.promises, self._wanted_keys(), self.held // self._chunk_tokens
        # A hit ends only at a checkpoint, so the chunks between `held` and a promise may have been saved already.
        first = promises.first_promised(keys, held, self._promise) if self._pool.tensors.layout.sides else held
        return 0 if first is None else (promises.reach(keys, first, self._promise) - held) * self._chunk_tokens

    @property
    def next_checkpoint(self) -> int:
        """Where the next step of the prefill should end at the latest, so that a state can be saved there."""
        if not (self._pool.tensors.layout.states and self._promise):
            return MAX_TOKENS
        chunks = (*self._promise.wanted, self._matched // self._chunk_tokens, (self._length - 1) // self._chunk_tokens)
        return min(
            (own * self._chunk_tokens for own in chunks if own * self._chunk_tokens > self._count), default=MAX_TOKENS
        )

    def load(
        self, table: Any, *, start: int = 0, stop: int | None = None, timeout: float | None = None, after: Any = None
    ) -> None:
        """Begin to load the cached prefix into these pages. A poll reports the hit, which is never the last token.

        The loop has the first `start` tokens already. The table must reach to the last chunk's edge before `stop`.
        `after` is as for a get.
        """
        self._check()
        if self._has_begun:
            raise KVTierError("The request has begun already. Only after preempt() can it load again.")
        if (start := whole_number(start, "start")) > self._length:
            raise KVTierError(f"start is {start}, but the request has {self._length} tokens.")
        stop = self._length - 1 if stop is None else min(whole_number(stop, "stop"), self._length - 1)
        stop = max(stop - stop % self._chunk_tokens, start)
        views, held = self._pool.tensors.views(table, stop), self.held
        after, by_layer = self._pool.tensors.fence_for_load(after), self._pool.by_layer

        def begin(stop: int) -> PoolJob[Hit]:
            job = self._transfer(self._calls.load(views, self._length, start, stop, timeout, after, by_layer))
            if by_layer:
                self._transfer(self._calls.finish_layers())
            return job

        self._load = PoolLoad(views, start, stop, begin, partial(self._note_hit, start))
        self._pool.tracker.add(self._load)
        self._saved = self._edge(min(start, held))
        self._begin(held)

    def computed(self, count: int, tokens: Tokens, table: Any) -> None:
        """Say that the first `count` tokens have KV, in these pages. Whole chunks that are new are saved.

        `tokens` is the prompt followed by the output. It is read only up to `count`, so it may end in draft tokens.
        """
        if type(count) is int and self._count <= count < self._next_edge:
            self._count = count
        else:
            self._advance(count, tokens, table)

    def recycle(self, pages: Any) -> None:
        """Have a poll hand back pages that the request no longer needs, such as those behind its window."""
        self._check()
        if self._load is not None:  # ranks may need to load again
            raise KVTierError("The request's load has not ended. Recycle pages only once a poll has reported it.")
        self._hand_back(self._pool.tensors.listed(pages))

    def preempt(self, pages: Any = ()) -> None:
        """Stop a load, and wait again. A poll hands `pages` back once what was computed has been saved."""
        self._check()
        self._stop(pages)
        self._start(self._calls.preempt_in_turn())
        self._length = max(self._length, self._count)
        self._keys.compare_anew()
        self._wait_again()

    def release(self, pages: Any = (), *, done: bool = False) -> None:
        """End the request as `preempt` interrupts it. `done` says that its conversation is over too."""
        if self._is_released:
            raise KVTierError("The request has been released already.")
        done = checked_flag(done, "done")
        self._stop(pages)
        if self._pool.engine.is_open:
            self._start(self._calls.close_in_turn(done=done), is_save=self._calls.saves_at_close(done=done))
        self._is_released, self._next_edge, self._promise = True, 0, None

    def _check(self) -> None:
        if self._is_released:
            raise KVTierError("The request has been released.")
        self._pool.engine.check_thread()

    def _edge(self, tokens: int) -> int:
        return tokens - tokens % self._chunk_tokens

    def _wanted_keys(self) -> list[Key]:
        return self._keys.keys[: max(self._length - 1, 0) // self._chunk_tokens]

    def _begin(self, held: int) -> None:
        """Promise the prompt's chunks after the first `held` tokens, unless the request has begun already."""
        if self._pool.engine.settings.enabled and not self._has_begun:
            keys = self._keys.keys[: self._length // self._chunk_tokens]
            self._promise = self._pool.tracker.promises.make(keys, held // self._chunk_tokens)
        self._has_begun = True

    def _note_hit(self, start: int, hit: Hit) -> Any:
        self._load, self._count, self._computed_from, self._matched = None, hit.tokens, hit.tokens, hit.matched
        if (layered := hit._layered) is not None:
            self._layered, self._pool.tracker.arriving = layered, [*self._pool.tracker.arriving, layered]
        if self._saved == self._edge(start):  # otherwise the cache lacks some of what the loop had by itself
            self._saved = self._edge(hit.tokens)
        if self._promise is not None:
            self._pool.tracker.promises.settle(self._promise, self._saved // self._chunk_tokens)
        return self if self._owner is None else self._owner

    def _advance(self, count: int, tokens: Tokens, table: Any) -> None:
        self._check()
        if self._load is not None:
            raise KVTierError("The request's load has not ended. Compute only once a poll has reported it.")
        if (count := whole_number(count, "count")) < self._count:
            raise KVTierError(
                f"count is {count}, but {self._count} tokens were computed already. It cannot go back: "
                "count a draft token only once it is accepted, and call preempt() to start again."
            )
        if self._layered is not None and self._layered.needs_wait and count > self._count:
            raise KVTierError(
                "The model has not waited for the last layer of the request's load, so its KV may be wrong. "
                "In a pool with by_layer, call wait_layer before each layer."
            )
        if (stop := self._edge(count)) > self._saved and count > self._count:
            self._save(stop, tokens, table, with_states=stop == count)
        self._begin(0)
        if self._count < min(count, self._length):
            self._pool.tracker.prefills.append((self._count, count))
        self._count = count
        if count >= self._length:
            self._next_edge = stop + self._chunk_tokens
            self._pool.decoding.add(self)

    def _save(self, stop: int, tokens: Tokens, table: Any, *, with_states: bool) -> None:
        tensors, tracker, start = self._pool.tensors, self._pool.tracker, self._saved
        self._keys.check(tokens, stop)
        copy = tracker.state_copies[-1] if with_states and tracker.state_copies else None
        # Without its states, a model's windows would give no hit.
        views = tensors.views(table, stop, with_sides=copy is not None or not tensors.layout.states)
        self._keys.extend(tokens, stop)
        if not views.by_name:  # a model that has only states, between two of them
            if self._promise is not None:
                tracker.promises.cut(self._promise, start // self._chunk_tokens, stop // self._chunk_tokens)
            return
        views = tensors.hide_windows_before(views, self._computed_from)
        earliest = start if self._rows_only_from is None else min(self._rows_only_from, start)
        save = self._calls.save(views, start, stop, earliest if copy else start, copy.take if copy else None)
        job, self._rows_only_from = self._transfer(save, is_save=True), None if views.has_sides else earliest
        if copy is not None:
            tracker.state_copies.pop()
        self._begin(0)
        tracker.add_save(job, partial(self._note_saved, job, start, stop, copy, self._promise))
        self._saved = stop

    def _note_saved(
        self, job: PoolJob[Stored], start: int, stop: int, copy: "StateCopy | None", promise: Promise | None
    ) -> None:
        tracker, stored = self._pool.tracker, job.result or Stored(start, Reason.IO_ERROR)
        if copy is not None:
            tracker.state_copies.append(copy)
        if promise is not None:
            tracker.promises.settle(promise, MAX_TOKENS if stored.reason else stop // self._chunk_tokens)
        if stored.reason in _TRIED_AGAIN and promise is self._promise:
            self._saved = min(self._saved, max(stored.tokens, start))

    def _stop(self, pages: Any) -> None:
        """Stop a load, and take back the promise of all that no save has been started for."""
        pool, pages = self._pool, self._pool.tensors.listed(pages)
        if self._load is not None:
            pool.tracker.awaited.remove(self._load)
            self._load = None
            if pool.engine.is_open:
                self._calls.stop_loads()
        if self._promise is not None:
            pool.tracker.promises.cut(self._promise, self._saved // self._chunk_tokens)
        if self._layered is not None:
            self._layered.needs_wait = False
        pool.decoding.discard(self)
        self._hand_back(pages)

    def _hand_back(self, pages: list[Any]) -> None:
        if pages:
            self._pool.tracker.add(PagesInUse(pages, self._last_transfer))

    def _transfer(self, work: Coroutine[Any, Any, T], *, is_save: bool = False) -> PoolJob[T]:
        """Start a job that uses the request's pages."""
        self._last_transfer = job = self._start(work, is_save=is_save)
        return job

    def _start(self, work: Coroutine[Any, Any, T], *, is_save: bool = False) -> PoolJob[T]:
        return self._pool.jobs.start(work, self._turn, self._pool.wake, is_save=is_save)
