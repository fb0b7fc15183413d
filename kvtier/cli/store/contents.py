"""The table in which `kvtier store inspect` shows what a store holds."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from kvtier.policy.catalog import printable
from kvtier.settings.units import format_size

_MAX_NAMESPACES, _MAX_ADAPTERS = 64, 10
_HEADINGS = "Model", "Revision", "Rank", "Size", "Newest", "Oldest", "Namespace"
_UNITS_S = {"d": 86400, "h": 3600, "min": 60}


def contents_table(namespaces: Sequence[dict[str, Any]]) -> str:
    """Show the largest namespaces, with each model's ranks together. `namespaces` has the largest first."""
    rows: list[Sequence[str]] = [_HEADINGS]
    for own in sorted(namespaces[:_MAX_NAMESPACES], key=_order):
        names = own["model"] or "(no name)", own["revision"] or "-", own["rank"] or "-"
        rows.append((*map(printable, names), *_figures(own), f"{own['id']} ({own['blocks']} blocks)"))
        for other in own["other_names"][:_MAX_ADAPTERS]:
            rows.append((f"  also named {printable(other['model'])}", printable(other["revision"] or "-")))
        for adapter in own["adapters"][:_MAX_ADAPTERS]:
            name = "(no name)" if adapter["name"] is None else printable(adapter["name"])
            rows.append((f"  adapter {name}", "", "", *_figures(adapter), f"{adapter['blocks']} of those"))
        if more := len(own["adapters"][_MAX_ADAPTERS:]) + len(own["other_names"][_MAX_ADAPTERS:]):
            rows.append((f"  and {more} more, which --json lists",))
    if more := len(namespaces[_MAX_NAMESPACES:]):
        rows.append((f"and {more} more, which --json lists",))
    widths = [max(len(row[at]) for row in rows if row[at:]) for at in range(len(_HEADINGS))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _order(own: dict[str, Any]) -> tuple[object, ...]:
    rank = own["rank"] or ""
    return own["model"] is None, own["model"] or "", own["revision"] or "", len(rank), rank


def _figures(own: dict[str, Any]) -> tuple[str, ...]:
    return format_size(own["size_bytes"]), _age(own["newest"]), _age(own["oldest"])


def _age(time: str) -> str:
    age_s = max(int((datetime.now(UTC) - datetime.fromisoformat(time)).total_seconds()), 0)
    return next((f"{age_s // unit_s} {unit}" for unit, unit_s in _UNITS_S.items() if age_s >= 2 * unit_s), f"{age_s} s")
