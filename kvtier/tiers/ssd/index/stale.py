"""Notes on *stale* payloads: those that still lie in a segment, although the index no longer leads to them.

They are old copies of moved blocks, and blocks that were dropped. A purge has to erase them too, and finds them by
these notes without reading every segment's records. A note is the first four bytes of a namespace, a tenant and a root.
One that matches by chance only costs a read of the segment's index pages.
"""

from collections.abc import Sequence

import numpy as np

from kvtier.index.digests import SHORT_BYTES, head, heads
from kvtier.index.tags import TENANT, TagColumns
from kvtier.policy.purge.rules import Kind, TargetIndex
from kvtier.tiers.ssd.format.records import Records

NOTE_BYTES = 3 * SHORT_BYTES
ANYONE = bytes(NOTE_BYTES)
"""A note without a namespace matches every purge."""


def of_records(found: Records) -> bytes:
    rows = np.stack([heads(found[field]) for field in ("namespace", "tenant", "root")], axis=1)
    return b"".join(set(rows.view(f"V{NOTE_BYTES}").ravel().tolist()))


def of_slots(tags: TagColumns, slots: Sequence[int]) -> bytes:
    chosen, scopes = np.array(slots, np.intp), tags.scopes.by_number
    numbers, roots = np.frombuffer(tags.scope, np.uint32)[chosen], heads(tags.roots()[chosen])
    return b"".join(
        scopes[number][:SHORT_BYTES] + scopes[number][TENANT][:SHORT_BYTES] + root.to_bytes(SHORT_BYTES, "little")
        for number, root in set(zip(numbers.tolist(), roots.tolist(), strict=True))
    )


def matching(notes: Sequence[bytes | bytearray], targets: TargetIndex) -> set[int]:
    """Given each segment's notes, return the numbers of the segments with a note that the targets may cover."""
    namespaces, tenants, roots = np.frombuffer(b"".join(notes), "<u4").reshape(-1, 3).T
    purged_roots = [*targets.heads(Kind.ROOT), *(head(branch.root) for branch in targets.branches)]
    matches = (namespaces == 0) | bool(targets.everything) | np.isin(roots, np.array(purged_roots, np.uint32))
    matches |= np.isin(namespaces, targets.heads(Kind.NAMESPACE)) | np.isin(tenants, targets.heads(Kind.TENANT))
    ends = np.cumsum([len(each) // NOTE_BYTES for each in notes])
    return set(np.searchsorted(ends, np.flatnonzero(matches), side="right").tolist())
