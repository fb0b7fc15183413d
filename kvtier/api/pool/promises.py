"""Which chunks the running requests of a pool are about to save, so that others can wait and not compute them too."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

from kvtier.keys import Key


class Promise:
    """One request's chunks from `first` to the end of `keys`. It lapses when the request drops it."""

    def __init__(self, keys: Sequence[Key], first: int) -> None:
        self.keys, self.first = keys, first
        self.wanted: set[int] = set()
        """The numbers of leading chunks that waiting requests share with it."""


class Promises:
    """All promises of a pool. A chunk is promised by the first request that offers it."""

    def __init__(self) -> None:
        self._by_key: WeakValueDictionary[Key, Promise] = WeakValueDictionary()

    def make(self, keys: Sequence[Key], first: int) -> Promise:
        promise = Promise(keys, first)
        for key in keys[first:]:
            self._by_key.setdefault(key, promise)
        return promise

    def settle(self, promise: Promise, stop: int) -> None:
        """Take back the chunks before `stop`, since they are cached now or will not be."""
        self._remove(promise, promise.keys[promise.first : stop])
        promise.first = max(promise.first, stop)

    def cut(self, promise: Promise, first: int, stop: int | None = None) -> None:
        """Take back the chunks from `first` to `stop`, since their request will not save them."""
        self._remove(promise, promise.keys[first:stop])

    def first_promised(self, keys: Sequence[Key], position: int, own: Promise | None) -> int | None:
        """Return the first of a chain's chunks from `position` on that another request has promised."""
        later = range(position, len(keys)) if self._by_key else ()
        return next((at for at in later if self._by_key.get(keys[at]) not in (None, own)), None)

    def reach(self, keys: Sequence[Key], position: int, own: Promise | None) -> int:
        """Return how far the others' promises continue a chain from `position`, and tell the last that it is wanted."""
        last = None
        while position < len(keys) and (promise := self._by_key.get(keys[position])) not in (None, own):
            position, last = position + 1, promise
        if last is not None:
            last.wanted.add(position)
        return position

    def _remove(self, promise: Promise, keys: Sequence[Key]) -> None:
        for key in keys:
            if self._by_key.get(key) is promise:
                del self._by_key[key]
