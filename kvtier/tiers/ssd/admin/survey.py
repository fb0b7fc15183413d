"""What a store holds, read from outside. Nothing is written or locked, so the store may be in use."""

import asyncio
import io
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kvtier.errors import KVTierError
from kvtier.io.block import is_device
from kvtier.io.threads import ThreadDrive
from kvtier.memory.buffers import PAGE_BYTES
from kvtier.placement.handles import Roles
from kvtier.policy.reclaim import live_capacity_bytes
from kvtier.tiers.ssd.format.records import RECORDS_PER_PAGE
from kvtier.tiers.ssd.format.superblock import ENCRYPTED, USERS_LOCK, Superblock
from kvtier.tiers.ssd.index.pages import IndexPages
from kvtier.tiers.ssd.sharing.locks import is_locked_elsewhere
from kvtier.tiers.ssd.store import access, directory, header
from kvtier.tiers.ssd.store.device import Device
from kvtier.tiers.ssd.store.meter import WriteMeter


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


def survey(path: Path) -> dict[str, Any]:
    with opened(path) as (layout, file, device):
        roles = Roles.of(len(device.namespace.hints) if device and device.namespace else 0)
        return {
            **describe(path, layout),
            "in_use": is_locked_elsewhere(file, USERS_LOCK),
            "missing_bytes": max(layout.file_bytes - file.seek(0, os.SEEK_END), 0),
            **asyncio.run(_contents(layout, file, roles)),
            **_drive(device),
        }


async def _contents(layout: Superblock, file: io.FileIO, roles: Roles) -> dict[str, Any]:
    """Count the blocks and bytes that lie in the store now, whether they are live or not."""
    keys: dict[bytes, bytes] = {}  # each with its namespace
    spaces: dict[bytes, bytes] = {}  # interns the namespaces, to save memory
    used: dict[int, tuple[int, int]] = {}  # by segment: its handle, and its pages of index
    stored: Counter[int] = Counter()
    meter = WriteMeter()
    with closing(ThreadDrive(file)) as drive:
        async for segment, lease, found in IndexPages(drive, layout, meter).scan_all():
            names = (extents := found.extents())["namespace"].tolist()
            keys.update(zip(extents["key"].tolist(), map(spaces.setdefault, names, names), strict=True))
            stored[lease.handle] += int(found.numbers("pages").sum()) * PAGE_BYTES
            used[segment] = lease.handle, int(found.positions[-1]) // RECORDS_PER_PAGE + 1
    # A writer that had a handle for its payloads wrote its index pages to the index's handle.
    for handle, pages in used.values():
        stored[roles.index_handle if handle else 0] += pages * PAGE_BYTES
    segments = Counter(handle for handle, _ in used.values())
    return {
        "blocks": len(keys),
        "namespaces": [{"id": name.hex(), "blocks": count} for name, count in Counter(keys.values()).most_common()],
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
