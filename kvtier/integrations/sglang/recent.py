"""A map of bounded size, for facts about recent pages."""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")

_GENERATION = 1 << 16


class RecentMap(Generic[T]):
    """A map that keeps at least the last 65,536 keys that were set. One thread may set while others read."""

    def __init__(self) -> None:
        self._young: dict[str, T] = {}
        self._old: dict[str, T] = {}

    def set(self, names: Iterable[str], value: T) -> None:
        if len(self._young) >= _GENERATION:
            self._old = self._young
            self._young = {}
        self._young.update(dict.fromkeys(names, value))

    def get(self, name: str) -> T | None:
        found = self._young.get(name)
        return self._old.get(name) if found is None else found
