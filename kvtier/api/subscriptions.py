"""Subscriptions to a `BlockCache`'s events, and how its calls pass their names on to them.

While a view has a subscriber, its calls use a `NamedChain`. Without one, they copy and keep nothing.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from kvtier.engine.core import Engine
from kvtier.engine.events import BlockEvent, EventFeed
from kvtier.errors import KVTierError
from kvtier.keys import Chain

ViewId = tuple[bytes, bytes | None]
"""A namespace and a scope. Views that have the same hash their names alike."""

_NOTHING = nullcontext()


@dataclass(frozen=True, slots=True, kw_only=True)
class NamedChain(Chain):
    """A chain with the caller's own keys and tenant, and the feeds that want them."""

    names: list[bytes]
    tenant_name: str | None
    feeds: list[EventFeed]

    def announce(self, first: int = 0, *, is_put: bool = False) -> None:
        """Give the feeds the names, on the event loop. The keys before `first` are a prefix."""
        for feed in self.feeds:
            feed.learn(self.keys, self.names, self.tenant_name, first, is_chain=is_put and self.linked)


class Subscriptions:
    """The subscriptions to all views of one engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.feeds: dict[ViewId, list[EventFeed]] = {}
        """Only views with a subscriber have an entry. Any thread may look one up."""

    def add(self, view: ViewId, callback: Callable[[BlockEvent], object]) -> Callable[[], None]:
        """Start a subscription, and return the function that ends it."""
        engine = self._engine
        engine.check()
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise KVTierError(f"callback must be a plain function that takes a BlockEvent, not {callback!r}.")
        feed = engine.on_loop(lambda: self._start(view, callback))

        def unsubscribe() -> None:
            if engine.is_open:
                engine.on_loop(lambda: self._end(view, feed))
            feed.stop()

        return unsubscribe

    def _start(self, view: ViewId, callback: Callable[[BlockEvent], object]) -> EventFeed:
        self.feeds.setdefault(view, []).append(feed := EventFeed(self._engine.tiers, callback))
        return feed

    def _end(self, view: ViewId, feed: EventFeed) -> None:
        if feed in (feeds := self.feeds.get(view, [])):
            feed.close()
            feeds.remove(feed)
            if not feeds:
                del self.feeds[view]


def announcing(engine: Engine, chain: Chain, first: int = 0, *, is_put: bool = False) -> AbstractContextManager[None]:
    """Surround a call, so that its names are announced however it ends."""
    return _announcing(engine, chain, first, is_put) if isinstance(chain, NamedChain) else _NOTHING


@contextmanager
def _announcing(engine: Engine, chain: NamedChain, first: int, is_put: bool) -> Iterator[None]:
    engine.check_loop()
    try:
        yield
    finally:
        chain.announce(first, is_put=is_put)
