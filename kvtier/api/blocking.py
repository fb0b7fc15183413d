"""The caches and their requests for callers without asyncio.

A blocking cache runs an ordinary one on a uvloop thread of its own. A call's arguments are checked on the caller's
thread, and only its coroutine is sent to the cache's.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from kvtier.api.base_cache import BaseCache
from kvtier.api.base_request import BaseRequest
from kvtier.api.block_cache import BlockCache
from kvtier.api.block_request import BlockRequest
from kvtier.api.kv_cache import KVCache
from kvtier.api.kv_request import Request
from kvtier.api.options import About
from kvtier.api.pool.agreement import AllReduce
from kvtier.api.pool.pool import BlockingPool, PoolOptions
from kvtier.api.runner import Runner
from kvtier.engine.requests.context import Ready
from kvtier.runtime.shutdown import EXIT_TIMEOUT_S
from kvtier.settings import Settings
from kvtier.tensors.spec import KVSpec

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A")
C = TypeVar("C", bound=BaseCache)
R = TypeVar("R", bound=BaseRequest)


class _Wrapper(Generic[A]):
    """An asyncio cache or request, and the thread that runs its coroutines."""

    _inner: A
    _runner: Runner


class _BlockingCache(_Wrapper[C]):
    """What the two blocking caches have in common. Creating one starts its thread and opens the cache."""

    def __init__(self, cache: C) -> None:
        self._inner = cache
        self._owner: _BlockingCache[C] | None = None  # a view's cache, which this reference keeps open
        self._runner = Runner(cache)
        weakref.finalize(self, self._runner.stop, EXIT_TIMEOUT_S)
        try:
            self._runner.run(cache._open(self._runner.call))
        except BaseException:
            self.close()
            raise

    @property
    def settings(self) -> Settings:
        return self._inner.settings

    def flush(self) -> bool:
        """Wait until what was put and admitted survives a crash. Return whether all of it does."""
        return self._runner.run(self._inner.flush())

    def submit_flush(self) -> Future[bool]:
        return self._runner.submit(self._inner.flush())

    def stats(self) -> dict[str, Any]:
        return self._inner.stats()

    def close(self) -> None:
        """Let running calls end, flush, and release everything. Bounded, and safe to repeat."""
        if self._owner is None:
            self._runner.stop(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _blocking_forms(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> tuple[Callable[Concatenate[_Wrapper[A], P], T], Callable[Concatenate[_Wrapper[A], P], Future[T]]]:
    """Return a method's waiting and its submitting form. Both call the method on the caller's thread and stream."""

    def waiting(self: _Wrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._runner.run(method(self._inner, *args, **kwargs))

    def submitting(self: _Wrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._runner.submit(method(self._inner, *args, **kwargs))

    for form, name in ((waiting, method.__name__), (submitting, f"submit_{method.__name__}")):
        form.__name__ = form.__qualname__ = name
        form.__doc__, vars(form)["__wrapped__"] = method.__doc__, method
    return waiting, submitting


def _direct(method: Callable[Concatenate[A, P], T]) -> Callable[Concatenate[_Wrapper[A], P], T]:
    def direct(self: _Wrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._inner, *args, **kwargs)

    return functools.update_wrapper(direct, method)


class _RequestWrapper(_Wrapper[R]):
    """What the two blocking requests have in common."""

    def __init__(self, request: R, cache: _BlockingCache[Any]) -> None:
        self._inner, self._runner = request, cache._runner
        self._cache = cache  # keeps the cache from being garbage-collected, and so closed

    @property
    def state(self) -> str:
        return self._inner.state

    @property
    def ready(self) -> Ready:
        """Done when the request has its slot. Poll it with `if`, or wait with `result()`."""
        return self._inner.ready

    def __enter__(self) -> Self:
        self._runner.run(self._inner.__aenter__())
        return self

    def __exit__(self, *exception: object) -> None:
        self._inner.close()


class BlockingRequest(_RequestWrapper[Request]):
    """A `Request` without asyncio, made by `BlockingKVCache.request`. Use it in `with`."""

    get, submit_get = _blocking_forms(Request.get)
    put, submit_put = _blocking_forms(Request.put)
    pages, submit_pages = _blocking_forms(Request.pages)
    extend, retract, preempt = _direct(Request.extend), _direct(Request.retract), _direct(Request.preempt)
    report_prefill, close = _direct(Request.report_prefill), _direct(Request.close)


class BlockingBlockRequest(_RequestWrapper[BlockRequest]):
    """A `BlockRequest` without asyncio, made by `BlockingBlockCache.request`. Use it in `with`."""

    get, submit_get = _blocking_forms(BlockRequest.get)
    put, submit_put = _blocking_forms(BlockRequest.put)
    pages, submit_pages = _blocking_forms(BlockRequest.pages)
    extend, preempt = _direct(BlockRequest.extend), _direct(BlockRequest.preempt)
    report_prefill, close = _direct(BlockRequest.report_prefill), _direct(BlockRequest.close)


def _request_form(
    method: Callable[Concatenate[C, P], R], wrap: Callable[[R, _BlockingCache[C]], T]
) -> Callable[Concatenate[_BlockingCache[C], P], T]:
    def request(self: _BlockingCache[C], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wrap(method(self._inner, *args, **kwargs), self)

    return functools.update_wrapper(request, method)


class BlockingKVCache(_BlockingCache[KVCache]):
    """A `KVCache` that is open once made, for any thread. `submit_put` and the like return a future to poll."""

    def __init__(self, spec: KVSpec, settings: Settings | None = None, *, about: About = None) -> None:
        super().__init__(KVCache(spec, settings, about=about))
        self.spec = spec

    def attach(
        self,
        pool: Any,
        *,
        axes: str | Mapping[str, str] | None = None,
        page_tokens: int | Mapping[str, int] | None = None,
        hash_tokens: int | None = None,
        all_reduce: AllReduce | None = None,
        state_copies: int = 4,
        by_layer: bool = False,
    ) -> BlockingPool:
        """Do what `KVCache.attach` does."""
        options = PoolOptions(hash_tokens, all_reduce, state_copies, by_layer)
        return BlockingPool(self._inner._parts(self), pool, axes, page_tokens, options)

    lookup, done = _direct(KVCache.lookup), _direct(KVCache.done)
    subscribe = _direct(KVCache.subscribe)
    request = _request_form(KVCache.request, BlockingRequest)
    explain, submit_explain = _blocking_forms(KVCache.explain)
    find, submit_find = _blocking_forms(KVCache.find)
    positions, submit_positions = _blocking_forms(KVCache.positions)
    put, submit_put = _blocking_forms(KVCache.put)
    get, submit_get = _blocking_forms(KVCache.get)
    purge, submit_purge = _blocking_forms(KVCache.purge)


class BlockingBlockCache(_BlockingCache[BlockCache]):
    """A `BlockCache` that is open once made, for any thread. `submit_put` and the like return a future to poll."""

    def __init__(
        self,
        namespace: str,
        settings: Settings | None = None,
        *,
        dtype: object = None,
        note_bytes: int | None = None,
        about: About = None,
    ) -> None:
        super().__init__(BlockCache(namespace, settings, dtype=dtype, note_bytes=note_bytes, about=about))
        self.note_bytes = self._inner.note_bytes

    def namespace(self, name: str, *, dtype: object = None) -> "BlockingBlockCache":
        """Return a view of the same tiers under another namespace. Closing a view does nothing."""
        return self._view(self._inner.namespace(name, dtype=dtype))

    def scoped(self, scope: bytes, *, shard_of: bytes | None = None, dtype: object = None) -> "BlockingBlockCache":
        """Return a view of this namespace whose keys are hashed with `scope`. See `BlockCache.scoped`."""
        return self._view(self._inner.scoped(scope, shard_of=shard_of, dtype=dtype))

    def _view(self, inner: BlockCache) -> "BlockingBlockCache":
        view = copy.copy(self)
        view._inner, view._owner = inner, self
        return view

    lookup, done = _direct(BlockCache.lookup), _direct(BlockCache.done)
    report_lookup, subscribe = _direct(BlockCache.report_lookup), _direct(BlockCache.subscribe)
    request = _request_form(BlockCache.request, BlockingBlockRequest)
    explain, submit_explain = _blocking_forms(BlockCache.explain)
    find, submit_find = _blocking_forms(BlockCache.find)
    positions, submit_positions = _blocking_forms(BlockCache.positions)
    sizes, submit_sizes = _blocking_forms(BlockCache.sizes)
    put, submit_put = _blocking_forms(BlockCache.put)
    get, submit_get = _blocking_forms(BlockCache.get)
    held, submit_held = _blocking_forms(BlockCache.held)
    discard, submit_discard = _blocking_forms(BlockCache.discard)
    purge, submit_purge = _blocking_forms(BlockCache.purge)
