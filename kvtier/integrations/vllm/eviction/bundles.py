"""Groups the pages of vLLM's block pool into the blocks that a policy orders.

A page's *key* is its hash with its group. A *bundle* is the keys that a request used in one group, within 256 aligned
tokens, and is named by the last of them. To order pages of 16 tokens singly would triple the CPU time of vLLM's
cache manager, and `learned` tells requests apart by sizes that suit blocks of some hundreds of tokens.

A request's bundles, of all groups, form one chain in the order of their positions. So a window or a Mamba state stays
for as long as the pages after it. Once a later request goes past it without using it, it is a leaf, and ages alone.

Invariant: bundles overlap where prompts part within one, so a key leaves only with the last bundle that has it.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from kvtier import EvictionOrder

BUNDLE_TOKENS = 256


class RequestBundles:
    """The bundles of one unfinished request."""

    def __init__(self) -> None:
        self.keys: dict[tuple[int, int], list[bytes]] = {}
        """Each bundle's keys, by the token at which it ends and by its group."""
        self.pinned: list[bytes] = []

    def add(
        self, group: int, page_tokens: int, first: int, keys: Sequence[bytes | None], end_token: int | None
    ) -> None:
        """Add the keys of a group's pages, from page number `first` on.

        `end_token` closes the last bundle early. A hit ends so, since what is shared is worth more than what follows.
        """
        bundle_pages = max(BUNDLE_TOKENS // page_tokens, 1)
        for start in range(-(first % bundle_pages), len(keys), bundle_pages):
            stop = start + bundle_pages
            if own := list(filter(None, keys[max(start, 0) : stop])):
                end = end_token if end_token and stop >= len(keys) else (first + stop) * page_tokens
                self.keys.setdefault((end, group), []).extend(own)


class BundleOrder:
    """The bundles of finished requests, in a policy's order. Sizes are in pages."""

    def __init__(self, policy: str, capacity: int) -> None:
        self._order = EvictionOrder[bytes](policy, capacity)
        self._bundles: dict[bytes, list[bytes]] = {}  # by name
        self.keys: set[bytes] = set()
        """The keys of all the bundles."""
        self._overlaps = Counter[bytes]()  # for a key that several bundles have, how many beyond the first

    def clear(self) -> None:
        for each in self._order, self._bundles, self.keys, self._overlaps:
            each.clear()

    def pin(self, request: RequestBundles) -> None:
        """Keep the bundles that a request has so far, until `use`."""
        self._order.unpin(request.pinned)
        request.pinned = [keys[-1] for keys in request.keys.values()]
        self._order.pin(request.pinned)

    def use(self, request: RequestBundles) -> None:
        """Count a finished request's use of its bundles."""
        names, added = [], list[bytes]()
        for _, keys in sorted(request.keys.items()):
            names.append(name := keys[-1])
            if (bundle := self._bundles.setdefault(name, keys)) is keys:
                added += keys
            elif bundle != keys:  # as when a longer window ends at the same page
                bundle[:0] = earlier = [key for key in keys if key not in bundle]
                added += earlier
        self._count_in(added)
        self._order.use(names, sizes=[len(self._bundles[name]) for name in names])
        self._order.unpin(request.pinned)

    def evict(self, pages: int) -> list[bytes] | None:
        """Evict bundles of so many pages. Return the keys that left with them, tail first, or None if none can go."""
        if not (names := self._order.evict(pages)):
            return None
        keys = list(chain.from_iterable(map(reversed, map(self._bundles.pop, names))))
        if not self._overlaps.keys().isdisjoint(keys):
            keys = list(filter(self._leaves, keys))
        self.keys.difference_update(keys)
        return keys

    def _count_in(self, keys: list[bytes]) -> None:
        """Count that bundles have gained these keys. After a preemption, a key can be among them twice."""
        overlaps, before = self.keys.intersection(keys), len(self.keys)
        self.keys.update(keys)
        if len(self.keys) - before + len(overlaps) == len(keys):
            self._overlaps.update(overlaps)
        else:
            self._overlaps.update(Counter(keys) - Counter(set(keys) - overlaps))

    def _leaves(self, key: bytes) -> bool:
        """Count that a bundle with this key is gone. Return whether it was the last."""
        if (others := self._overlaps.pop(key, 0)) > 1:
            self._overlaps[key] = others - 1
        return not others
