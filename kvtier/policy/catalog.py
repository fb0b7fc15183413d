"""The names behind a tier's digests: which of them a full catalog keeps, and how two specs differ.

Names are for operators. No key depends on them, and no call reads them.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple

from kvtier.index.digests import adapter_id, adapter_in, namespace_start
from kvtier.keys import digest

Fields = Mapping[str, str | int]

RANKS = ("tp", "pp", "dcp")

_MAX_NAME_LENGTH, _DIGEST_BYTES = 256, 8
_MAX_SPECS = 4  # under one name. They differ if some fields are not in the namespace
_RANK_FIELDS = {f"{kind}_rank" for kind in RANKS}
_SIZE_FIELDS = {"layers", "kv_heads", "parts"}  # those that can differ between the ranks of one model


class CatalogEntry(NamedTuple):
    """What a process has said about a namespace. Copies of one model at several paths give a namespace several."""

    namespace: bytes
    fields: Fields
    """The `model` and its spec, or else only the `namespace` of a `BlockCache`."""
    recorded_s: int

    @property
    def model(self) -> str:
        return str(self.fields.get("model", self.fields.get("namespace", "")))

    @property
    def revision(self) -> str:
        return str(self.fields.get("revision", ""))

    @property
    def name(self) -> tuple[bytes, str, str]:
        return self.namespace, self.model, self.revision


@dataclass(frozen=True)
class Catalog:
    """The names of some namespaces and adapters."""

    entries: tuple[CatalogEntry, ...] = ()
    """The oldest first."""
    adapters: Mapping[str, int] = field(default_factory=dict)
    """When each name was recorded. An adapter has the same id in every namespace."""
    with_adapters: frozenset[bytes] = frozenset()
    """The namespaces in which any adapter was used."""
    tagged_since_ns: int = 0
    """Blocks that were put before this time may lack their adapter's id. With 0, any may."""

    def __bool__(self) -> bool:
        return bool(self.entries or self.adapters)

    def merged(self, later: "Catalog") -> "Catalog":
        """Add another's names. What both have keeps its time, so that merging again changes nothing."""
        by_name: dict[tuple[bytes, str, str], list[CatalogEntry]] = {}
        for own in *self.entries, *later.entries:
            if all(known.fields != own.fields for known in by_name.setdefault(own.name, [])):
                by_name[own.name].append(own)
        by_age = attrgetter("recorded_s")
        entries = [own for specs in by_name.values() for own in sorted(specs, key=by_age)[-_MAX_SPECS:]]
        return Catalog(
            tuple(sorted(entries, key=by_age)),
            {**later.adapters, **self.adapters},
            self.with_adapters | later.with_adapters,
            min(filter(None, (self.tagged_since_ns, later.tagged_since_ns)), default=0),
        )

    def beyond(self, other: "Catalog") -> "Catalog":
        """Return the names that another lacks."""
        known, adapted = {own.name for own in other.entries}, self.with_adapters - other.with_adapters
        entries = tuple(own for own in self.entries if own.namespace in adapted or own.name not in known)
        return Catalog(entries, {name: at for name, at in self.adapters.items() if name not in other.adapters}, adapted)

    def cut_to_fit(
        self, fits: Callable[["Catalog"], bool], stored: Collection[bytes], is_served: Callable[[bytes], bool]
    ) -> "Catalog":
        """Drop the least useful names, as few as will do. `stored` has the namespace tags of the stored blocks.

        First go those without blocks, then the adapters', which a purge can do without, and last those that a process
        serves. A namespace loses all of its names or none, so that a purge can tell when it may be missing one.
        """
        starts, used = set(map(namespace_start, stored)), set(map(adapter_in, stored))
        worth: dict[bytes | str, tuple[int, int]] = {
            name: (adapter_id(name) in used, recorded_s) for name, recorded_s in self.adapters.items()
        }
        for own in self.entries:
            use = 3 if is_served(own.namespace) else 2 * (namespace_start(own.namespace) in starts)
            worth[own.namespace] = use, own.recorded_s
        # A namespace that does not fit by itself must not push the others out.
        order = [own for own in sorted(worth, key=worth.__getitem__) if type(own) is str or fits(self._only({own}))]
        dropped = bisect_left(range(len(order)), True, key=lambda count: fits(self._only(set(order[count:]))))
        return self._only(set(order[dropped:]))

    def _only(self, kept: set[bytes | str]) -> "Catalog":
        return replace(
            self,
            entries=tuple(own for own in self.entries if own.namespace in kept),
            adapters={name: recorded_s for name, recorded_s in self.adapters.items() if name in kept},
            with_adapters=self.with_adapters & kept,
        )


class SpecDifference(NamedTuple):
    """A stored spec that is nearly the same as one that is being opened."""

    stored: CatalogEntry
    fields: list[str]
    is_usual: bool
    """Whether it is another rank's or another model's, both of which often share a store."""


def nearest_spec(own: CatalogEntry, stored: Collection[CatalogEntry]) -> SpecDifference | None:
    """Return the stored spec that differs least from this one, or None if this one is stored or none is like it."""
    found = []
    for other in stored:
        names = [name for name in {**own.fields, **other.fields} if own.fields.get(name) != other.fields.get(name)]
        rest = set(names) - _RANK_FIELDS
        if other.namespace == own.namespace and rest <= {"model", "revision"}:
            return None
        if other.model == own.model and names:
            is_sibling = len(rest) < len(names) and rest <= _SIZE_FIELDS
            found.append(SpecDifference(other, names, is_sibling))
        elif rest == {"model"} and own.fields.keys() > {"model"}:
            found.append(SpecDifference(other, names, True))

    def distance(near: SpecDifference) -> tuple[bool, bool, int, int]:
        return near.stored.model != own.model, not near.is_usual, len(near.fields), -near.stored.recorded_s

    return min(found, key=distance, default=None)


def as_name(given: str | bytes) -> str:
    """Return a name as a catalog keeps it: as text, and if it is long, with a digest in place of its end."""
    text = given.hex() if isinstance(given, bytes) else given
    if len(text) <= _MAX_NAME_LENGTH:
        return text
    end = "..." + digest({"name": text})[:_DIGEST_BYTES].hex()
    return text[: _MAX_NAME_LENGTH - len(end)] + end


def printable(text: str) -> str:
    """Escape what a terminal or a log would not show as text."""
    return "".join(own if own.isprintable() and own != "\\" else own.encode("unicode_escape").decode() for own in text)
