"""Applying a process's own time to live to the blocks that others have put in a pool, or that were there before it."""

from collections.abc import Iterable, Sequence

import numpy as np

from kvtier.columns import pick, scatter
from kvtier.index.block_index import BlockIndex
from kvtier.index.digests import namespace_start
from kvtier.index.tags import CENTISECOND_NS, NAMESPACE, shorter_life
from kvtier.policy.purge.coverage import present


class Lives:
    """In the namespaces that a process serves, a block gets the shorter of its writer's time to live and this one's."""

    def __init__(self, blocks: BlockIndex) -> None:
        self._blocks, self._tags = blocks, blocks.tags
        self._life_cs = 0
        self._served: set[bytes] = set()

    def set_limit(self, life_cs: int, namespaces: Iterable[bytes]) -> None:
        """Call it while the index is empty. 0 stands for no limit."""
        self._life_cs, self._served = life_cs, set(map(namespace_start, namespaces))

    def add_namespace(self, namespace: bytes) -> None:
        if self._life_cs:
            self._served.add(namespace_start(namespace))
            lives_cs = np.array(self._tags.ttl_cs, np.uint32)
            is_longer = (lives_cs == 0) | (lives_cs > self._life_cs)
            self.limit(np.flatnonzero(present(self._blocks) & is_longer).tolist())

    def limit(self, slots: Sequence[int]) -> None:
        """Shorten the lives of those of these blocks that this process serves."""
        if not self._life_cs:
            return
        tags, scopes = self._tags, pick(self._tags.scope, slots)
        served = {own for own in set(scopes) if namespace_start(tags.scopes.by_number[own][NAMESPACE]) in self._served}
        if slots := [slot for slot, scope in zip(slots, scopes, strict=True) if scope in served]:
            scatter(tags.ttl_cs, slots, [shorter_life(own_cs, self._life_cs) for own_cs in pick(tags.ttl_cs, slots)])
            tags.end_by(slots, [born_ns + self._life_cs * CENTISECOND_NS for born_ns in pick(tags.born_ns, slots)])

    def ended(self, slots: Sequence[int], now_ns: int) -> list[int]:
        """Return those of these blocks that have expired."""
        return [slot for slot in slots if self._tags.until_ns[slot] <= now_ns] if self._tags.next_ns <= now_ns else []
