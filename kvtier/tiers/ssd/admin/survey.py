"""What a store holds, read from outside. Nothing is written or locked, so the store may be in use."""

import asyncio
import io
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kvtier.errors import KVTierError
from kvtier.io.block import is_device
from kvtier.io.threads import ThreadDrive
from kvtier.memory.buffers import PAGE_BYTES, aligned
from kvtier.placement.handles import Roles
from kvtier.policy.catalog import Catalog
from kvtier.policy.reclaim import live_capacity_bytes
from kvtier.tiers.secret import Secret
from kvtier.tiers.ssd.admin.holdings import Holdings
from kvtier.tiers.ssd.format.catalog_pages import CATALOG_BYTES, CatalogFormat, newest
from kvtier.tiers.ssd.format.records import RECORDS_PER_PAGE
from kvtier.tiers.ssd.format.superblock import CATALOG_OFFSETS, ENCRYPTED, USERS_LOCK, Superblock
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.sharing.locks import is_locked_elsewhere
from kvtier.tiers.ssd.store import access, directory, header
from kvtier.tiers.ssd.store.device import Device
from kvtier.tiers.ssd.store.meter import WriteMeter

_CATALOG_READS = 3


def describe(path: Path, layout: Superblock) -> dict[str, Any]:
    return {
        "path": str(path),
        "format": layout.version,
        "id": layout.store_id.hex(),
        "created": datetime.fromtimestamp(layout.created_ns // 10**9, UTC).isoformat(),
        "encrypted": bool(layout.features & ENCRYPTED),
        "capacity_bytes": layout.capacity_bytes,
        "usable_bytes": live_capacity_bytes(layout.segments, layout.segment_bytes),
        "segments": layout.segments,
        "segment_bytes": layout.segment_bytes,
        "unit_bytes": layout.unit_bytes or None,
    }


@contextmanager
def opened(path: Path) -> Iterator[tuple[Superblock, io.FileIO, Device | None]]:
    """Open a store for reading only."""
    with header.explaining_errors(path), ExitStack() as stack:
        device = None
        if is_device(path):
            device = stack.enter_context(closing(Device(path, os.O_RDONLY)))
            layout, file = device.recognise(), device.file
        elif found := directory.inspect(path):
            layout, file = found, stack.enter_context(access.open_file(path / directory.STORE_NAME, os.O_RDONLY)[0])
        else:
            raise KVTierError(f"There is no store at {path}.")
        yield layout, file, device


def survey(path: Path, key: Secret | None = None, holdings: Holdings | None = None) -> dict[str, Any]:
    """Describe one drive, and add its blocks and names to the `holdings` of its store. Only names need the key."""
    with opened(path) as (layout, file, device):
        own = Holdings()
        own.catalog, why_no_names = _catalog(layout, file, key)
        roles = Roles.of(len(device.namespace.hints) if device and device.namespace else 0)
        contents = asyncio.run(_contents(layout, file, roles, own))
        if holdings is not None:
            holdings.add(own)
        return {
            **describe(path, layout),
            "in_use": is_locked_elsewhere(file, USERS_LOCK),
            "missing_bytes": max(layout.file_bytes - file.seek(0, os.SEEK_END), 0),
            **contents,
            **own.as_json(),
            "why_no_names": why_no_names,
            **_drive(device),
        }


def catalog_copies(read: Callable[[int, int], bytes | None]) -> list[bytes]:
    """`read(offset, size_bytes)` returns None for a page that cannot be read."""
    return [b"".join(read(offset, PAGE_BYTES) or b"" for offset in offsets) for offsets in CATALOG_OFFSETS]


def _catalog(layout: Superblock, file: io.FileIO, key: Secret | None) -> tuple[Catalog, str | None]:
    """Return a drive's catalog, or an empty one and why."""

    def read(offset: int, size_bytes: int) -> bytes | None:
        with suppress(OSError):
            return bytes((buffer := aligned(size_bytes))[: os.preadv(file.fileno(), [buffer], offset)])
        return None

    if not layout.features & ENCRYPTED:
        key = None
    elif key is None:
        return Catalog(), "the store is encrypted, and no key was given"
    elif key.key_check(layout.store_id) != layout.key_check:
        return Catalog(), "the store is encrypted with another key"
    for _ in range(_CATALOG_READS):  # this takes no lock, so it can meet each copy just as it is being written
        if found := newest(map(CatalogFormat(layout, key).decode, copies := catalog_copies(read))):
            return found.catalog, None
    return Catalog(), None if copies == [bytes(CATALOG_BYTES)] * len(copies) else "its catalog of names is damaged"


async def _contents(layout: Superblock, file: io.FileIO, roles: Roles, holdings: Holdings) -> dict[str, Any]:
    """Count the blocks and bytes that lie in the store now, whether they are live or not."""
    used: dict[int, tuple[int, int]] = {}  # by segment: its handle, and its pages of index
    stored: Counter[int] = Counter()
    meter = WriteMeter()
    with closing(ThreadDrive(file)) as drive:
        async for segment, lease, found in IndexPages(drive, layout, meter).scan_all():
            holdings.add_records(found.extents())
            stored[lease.handle] += int(found.numbers("pages").sum()) * PAGE_BYTES
            used[segment] = lease.handle, int(found.positions[-1]) // RECORDS_PER_PAGE + 1
    # A writer that had a handle for its payloads wrote its index pages to the index's handle.
    for handle, pages in used.values():
        stored[roles.index_handle if handle else 0] += pages * PAGE_BYTES
    segments = Counter(handle for handle, _ in used.values())
    return {
        "used_segments": segments.total(),
        "read_errors": sum(meter.stats()["drive_errors"].values()),
        "handles": [
            {"handle": handle, "role": roles.role(handle), "segments": segments[handle], "stored_bytes": size_bytes}
            for handle, size_bytes in sorted(stored.items())
        ],
    }


def _drive(device: Device | None) -> dict[str, Any]:
    why_no_fdp = device.why_no_fdp if device else "the store is a file"
    wear, why_no_wear = None, why_no_fdp
    if device and device.namespace and not why_no_fdp:
        try:
            wear = device.namespace.wear(device.file.fileno())._asdict()
        except OSError as error:
            why_no_wear = "reading them needs CAP_SYS_ADMIN" if isinstance(error, PermissionError) else str(error)
    return {"fdp": not why_no_fdp, "why_no_fdp": why_no_fdp, "drive": wear, "why_no_drive_counters": why_no_wear}
