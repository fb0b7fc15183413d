"""Counting a store's blocks by namespace and adapter, and giving those their names. No I/O."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from kvtier.index.digests import adapter_id, adapter_in, head, is_short, namespace_start
from kvtier.index.tags import NEVER
from kvtier.keys import Key
from kvtier.policy.catalog import RANKS, Catalog, CatalogEntry, Fields
from kvtier.tiers.ssd.format.records import Records


@dataclass(slots=True)
class Tally:
    """Some blocks' number, size and times."""

    blocks: int = 0
    size_bytes: int = 0
    oldest_ns: int = NEVER
    newest_ns: int = 0
    untagged: int = 0
    """How many may have been put by a release that did not tag an adapter's blocks."""

    def add(self, other: "Tally") -> None:
        self.blocks += other.blocks
        self.size_bytes += other.size_bytes
        self.untagged += other.untagged
        self.oldest_ns, self.newest_ns = min(self.oldest_ns, other.oldest_ns), max(self.newest_ns, other.newest_ns)

    def as_json(self) -> dict[str, Any]:
        oldest, newest = (datetime.fromtimestamp(ns // 10**9, UTC) for ns in (self.oldest_ns, self.newest_ns))
        sizes = {"blocks": self.blocks, "size_bytes": self.size_bytes}
        return sizes | {"oldest": oldest.isoformat(), "newest": newest.isoformat()}


@dataclass(slots=True)
class HeldNamespace:
    """One namespace's names and blocks. It may lack either."""

    id: bytes
    """Its digest. Without a name, it may be the tag of one of its adapters, which names it in a purge just as well."""
    entries: list[CatalogEntry] = field(default_factory=list)
    total: Tally = field(default_factory=Tally)
    by_adapter: dict[bytes, Tally] = field(default_factory=dict)
    """By id."""


class Holdings:
    """The blocks and the names of one drive or of several. A block that has several copies counts once."""

    def __init__(self) -> None:
        self.catalog = Catalog()
        self._blocks: dict[Key, tuple[bytes, int, int, bool]] = {}  # the tag, the size, the time, and if it is untagged
        self._tags: dict[bytes, bytes] = {}  # interns them, to save memory
        self._counted = Counter[bytes]()

    def add_records(self, extents: Records) -> None:
        """The drive's `catalog` must have been set."""
        tags, born_ns = extents["namespace"].tolist(), extents.numbers("born_ns")
        is_older = born_ns < (self.catalog.tagged_since_ns or NEVER)
        columns = map(self._tags.setdefault, tags, tags), extents.stored_sizes().tolist(), born_ns.tolist()
        self._blocks.update(zip(extents["key"].tolist(), zip(*columns, is_older.tolist(), strict=True), strict=True))

    def add_counts(self, catalog: Catalog, counts: Mapping[bytes, int]) -> None:
        """Add another tier's names, and its number of blocks with each tag."""
        self.catalog = self.catalog.merged(catalog)
        self._counted.update(counts)

    def add(self, other: "Holdings") -> None:
        self.catalog = self.catalog.merged(other.catalog)
        self._blocks |= other._blocks

    def namespaces(self) -> list[HeldNamespace]:
        found: dict[bytes, HeldNamespace] = {}
        for entry in self.catalog.entries:
            found.setdefault(namespace_start(entry.namespace), HeldNamespace(entry.namespace)).entries.append(entry)
        by_head = {head(own.id): own for own in found.values()}
        for tag, tally in self._by_tag().items():
            own = by_head.get(head(tag)) if is_short(tag) else None
            own = own or found.setdefault(namespace_start(tag), HeldNamespace(tag))
            if (adapter := adapter_in(tag)) and not (own.entries and tag == own.id):
                tally.untagged = 0
                own.by_adapter[adapter] = tally
            elif is_short(tag):
                tally.untagged = tally.blocks
            else:
                own.id = tag
            own.total.add(tally)
        return list(found.values())

    def as_json(self) -> dict[str, Any]:
        adapters = {adapter_id(name): name for name in self.catalog.adapters}
        held = sorted((own for own in self.namespaces() if own.total.blocks), key=lambda own: -own.total.blocks)
        return {"blocks": len(self._blocks), "namespaces": [_described(own, adapters) for own in held]}

    def _by_tag(self) -> dict[bytes, Tally]:
        tallies = {tag: Tally(count) for tag, count in self._counted.items()}
        for tag, size_bytes, born_ns, is_untagged in self._blocks.values():
            tally = tallies.get(tag) or tallies.setdefault(tag, Tally())
            tally.add(Tally(1, size_bytes, born_ns, born_ns, is_untagged))
        return tallies


def _described(own: HeldNamespace, adapters: dict[bytes, str]) -> dict[str, Any]:
    latest = own.entries[-1] if own.entries else None
    names = dict.fromkeys((entry.model, entry.revision) for entry in reversed(own.entries))
    by_size = sorted(own.by_adapter.items(), key=lambda pair: -pair[1].blocks)
    return {
        "id": own.id.hex(),
        "model": latest and latest.model,
        "revision": (latest and latest.revision) or None,
        "rank": _rank(latest.fields) if latest else None,
        **own.total.as_json(),
        "other_names": [{"model": model, "revision": revision or None} for model, revision in list(names)[1:]],
        "adapters": [
            {"name": adapters.get(adapter), "id": adapter.hex(), **tally.as_json()} for adapter, tally in by_size
        ],
        "spec": latest and dict(latest.fields),
    }


def _rank(fields: Fields) -> str | None:
    """Return a text such as `tp 1/8`. A namespace that all ranks use has `all` in place of its rank."""
    sizes = {kind: fields[f"{kind}_size"] for kind in RANKS if f"{kind}_size" in fields}
    shown = [f"{kind} {fields.get(f'{kind}_rank', 'all')}/{size}" for kind, size in sizes.items() if size != 1]
    return ", ".join(shown) or ("0/1" if sizes else None)
