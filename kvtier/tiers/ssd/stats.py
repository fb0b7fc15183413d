"""The SSD tier's part of `stats()`: each drive's figures, and their totals."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from kvtier.tiers.ssd.member import Member

_SUMMED = ["outages", "erased_bytes", "failed_erasures", "store_bytes", "segments", "leased_segments", "commands"]
_SUMMED += ["rewritten_bytes", "flash_bytes"]
_SUMMED_BY_KEY = ["handle_bytes", "drive_errors"]
_SUMMED_IF_ANY = ["drive", "write_budget"]
_OF_THE_FIRST = ["io", "direct", "fallback", "hints", "why_no_hints", "streams", "encrypted", "segment_bytes"]
_OF_THE_FIRST += ["why_not_packed"]


def store_stats(members: Sequence[Member]) -> dict[str, Any]:
    drives = list(map(_drive_stats, members))
    first = next((own for own in drives if own["io"]), drives[0])
    totals = {name: first[name] for name in _OF_THE_FIRST} | {
        name: sum(own[name] for own in drives) for name in _SUMMED
    }
    totals |= {name: _summed([own[name] for own in drives]) for name in _SUMMED_BY_KEY}
    totals |= {name: _summed([own[name] or {} for own in drives]) or None for name in _SUMMED_IF_ANY}
    return totals | {"in_service": any(own["in_service"] for own in drives), "drives": drives}


def _drive_stats(member: Member) -> dict[str, Any]:
    found: dict[str, Any]
    if (store := member.store) is not None:
        found = store.stats() | {"used_bytes": store.extents.live_bytes, "problem": None}
    else:
        found = dict.fromkeys(_OF_THE_FIRST + _SUMMED_IF_ANY) | dict.fromkeys([*_SUMMED, "used_bytes"], 0)
        found |= {name: {} for name in _SUMMED_BY_KEY} | {"in_service": False, "problem": str(member.problem)}
    return {"path": str(member.path)} | found | {"outages": found["outages"] + member.earlier["outages"]}


def _summed(rows: Sequence[Mapping[str, int]]) -> dict[str, int]:
    totals = Counter[str]()
    for row in rows:
        totals.update(row)
    return dict(totals)
