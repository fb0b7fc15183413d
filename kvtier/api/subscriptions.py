"""Subscriptions to a cache's events, and how its calls pass their names on to them.

While a view without headers has a subscriber, its calls use a `NamedChain`. Without one, they copy and keep nothing.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvtier.engine.block_headers import Description
from kvtier.engine.core import Engine
from kvtier.engine.events import BlockEvent, EventFeed, Feed
from kvtier.engine.listing import Listing, ListingFeed
from kvtier.errors import KVTierError
from kvtier.keys import Chain
from kvtier.policy.hits import SideKeys

PartName = str | bytes
ViewId = tuple[bytes, bytes | None]
"""A namespace and a scope. Views that have the same hash their names alike."""

_NOTHING = nullcontext()


@dataclass(frozen=True, slots=True, kw_only=True)
class NamedChain(Chain):
    """A chain with the caller's own keys and tenant, and the feeds that want them."""

    names: list[bytes]
    tenant_name: str | None
    feeds: list[EventFeed]
    note: Callable[[int], bytes] | None = None
    """Makes the note of the block at a position."""

    def announce(self, first: int = 0, *, is_put: bool = False) -> None:
        """Give the feeds the names, on the event loop. The keys before `first` are a prefix."""
        for feed in self.feeds:
            feed.learn(self.keys, self.names, self.tenant_name, first, is_chain=is_put and self.linked, note=self.note)

    def announce_side(self, part: PartName, side: SideKeys, positions: Sequence[int]) -> None:
        """Do the same for a part's blocks at these positions."""
        keys, names = side.at(positions), self.names
        said = [Description(names[at], names[at - 1] if at else None, self.tenant_name, part) for at in positions]
        for feed in self.feeds:
            feed.learn_sides(keys, said)


class Subscriptions:
    """The subscriptions to all views of one engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.feeds: dict[ViewId, list[EventFeed]] = {}
        """Only views with a subscriber have an entry. Any thread may look one up."""
        self.listing_feeds: dict[ViewId, list[ListingFeed]] = {}
        """The same for a cache with headers."""

    def add(
        self, view: ViewId, callback: Callable[[BlockEvent], object], listing: Listing | None = None
    ) -> Callable[[], None]:
        """Start a subscription, and return the function that ends it. A view with headers gives its `listing`."""
        engine = self._engine
        engine.check()
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise KVTierError(f"callback must be a plain function that takes a BlockEvent, not {callback!r}.")
        feed = engine.on_loop(lambda: self._start(view, callback, listing))

        def unsubscribe() -> None:
            if engine.is_open:
                engine.on_loop(lambda: self._end(view, feed))
            feed.stop()

        return unsubscribe

    def _start(self, view: ViewId, callback: Callable[[BlockEvent], object], listing: Listing | None) -> Feed:
        if listing is not None:
            self.listing_feeds.setdefault(view, []).append(listed := self._engine.follow(listing, callback))
            return listed
        self.feeds.setdefault(view, []).append(feed := EventFeed(self._engine.tiers, callback))
        return feed

    def _end(self, view: ViewId, feed: Feed) -> None:
        by_view: dict[ViewId, list[Any]] = self.feeds if isinstance(feed, EventFeed) else self.listing_feeds
        if feed in (feeds := by_view.get(view, [])):
            feed.close()
            feeds.remove(feed)
            if not feeds:
                del by_view[view]


def announcing(engine: Engine, chain: Chain, first: int = 0, *, is_put: bool = False) -> AbstractContextManager[None]:
    """Surround a call, so that its names are announced however it ends."""
    if not isinstance(chain, NamedChain):
        return _NOTHING
    return _afterwards(engine, partial(chain.announce, first, is_put=is_put))


def announcing_side(
    engine: Engine, chain: Chain, part: PartName, side: SideKeys, first: int = 0
) -> AbstractContextManager[None]:
    """Do the same for a call on a part's blocks, from the position `first` on."""
    if not isinstance(chain, NamedChain):
        return _NOTHING
    return _afterwards(engine, partial(chain.announce_side, part, side, range(first, len(chain.keys))))


@contextmanager
def _afterwards(engine: Engine, announce: Callable[[], None]) -> Iterator[None]:
    engine.check_loop()
    try:
        yield
    finally:
        announce()
