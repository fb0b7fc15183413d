"""What a cache would find at each entry of `ssd.path`, and `kvtier doctor`'s check of the entries together."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvtier.cli.doctor.check import Diagnosis
from kvtier.errors import KVTierError, StoreUnavailable
from kvtier.io.block import is_device
from kvtier.machine import nearest_directory
from kvtier.settings import DriveSettings, SsdSettings
from kvtier.settings.units import format_size
from kvtier.tiers.ssd import capacities
from kvtier.tiers.ssd.admin import survey
from kvtier.tiers.ssd.format.superblock import FORMAT, USERS_LOCK, Superblock
from kvtier.tiers.ssd.sharing.locks import is_locked_elsewhere
from kvtier.tiers.ssd.store import directory


class PlannedDrive(NamedTuple):
    """One entry of `ssd.path`, before any cache opens it."""

    settings: DriveSettings
    """It has a capacity only if a cache would make a store there."""
    layout: Superblock | None
    """That of the store which is there."""
    why_absent: str | None
    """Set if it is missing or damaged. A mistake in the settings does not count."""

    @property
    def capacity_bytes(self) -> int:
        return self.layout.capacity_bytes if self.layout else self.settings.capacity or 0


def planned_drives(ssd: SsdSettings) -> list[PlannedDrive]:
    layouts = list(map(existing_layout, drives := ssd.drives()))
    existing = [layout.capacity_bytes for layout in layouts if layout]
    new = [drive.path for drive in drives if capacities.is_new(drive.path)] if ssd.capacity else []
    unmounted = capacities.unmounted(new, is_first_open=ssd.required and not existing)
    new = [path for path in new if path not in unmounted]
    sizes = capacities.for_new_drives(ssd.capacity or 0, existing, new, len(drives) - len(existing) - len(new))
    by_path = dict(zip(new, sizes, strict=True))
    drives = [drive.model_copy(update={"capacity": by_path.get(drive.path)}) for drive in drives]
    return [
        PlannedDrive(drive, layout, str(unmounted[drive.path]) if drive.path in unmounted else _why_absent(drive))
        for drive, layout in zip(drives, layouts, strict=True)
    ]


def existing_layout(drive: DriveSettings) -> Superblock | None:
    """Return the layout of the store that is there. The disk check reports why there is none."""
    with suppress(KVTierError), survey.opened(drive.path) as opened:
        return opened[0]
    return None


def check_together(drives: Sequence[PlannedDrive]) -> Diagnosis:
    present, by_id = [drive for drive in drives if not drive.why_absent], dict[bytes, Path]()
    for path, layout in [(drive.settings.path, drive.layout) for drive in present if drive.layout]:
        if (twin := by_id.setdefault(layout.store_id, path)) != path:
            found = f"ssd.path names one store twice, or a copy of it: {twin} and {path}."
            return Diagnosis("drives", "fail", found, "Remove one, or empty it with `kvtier store init --erase`.")
        if layout.version < FORMAT and _is_in_use(path):
            found = f"The store at {path} is in format 1, and other processes have it open."
            return Diagnosis("drives", "fail", found, "Name it alone in ssd.path until they have stopped.")
    crowded = []
    for together in _by_filesystem([drive.settings for drive in present]):
        where, needed_bytes = (
            " and ".join(str(own.path) for own in together),
            sum(own.capacity or 0 for own in together),
        )
        if needed_bytes > (free_bytes := shutil.disk_usage(nearest_directory(together[0].path)).free):
            found = f"{where} need {format_size(needed_bytes)} on one filesystem, which has {format_size(free_bytes)}."
            return Diagnosis("drives", "fail", found, "Check that each drive is mounted, or lower ssd.capacity.")
        crowded.append(f"{where} are on one filesystem, so they are no faster than one.")
    if crowded:
        return Diagnosis("drives", "warn", " ".join(crowded), "Check that each drive is mounted.")
    size = format_size(sum(drive.capacity_bytes for drive in present))
    return Diagnosis("drives", "ok", f"{len(present)} of {len(drives)} would be used, with {size} together.")


def _why_absent(drive: DriveSettings) -> str | None:
    try:
        if is_device(drive.path):
            with survey.opened(drive.path):
                pass
        elif directory.inspect(drive.path) is None:
            directory.capacity_for_new_store(drive)
    except KVTierError as error:
        return str(error) if isinstance(error, StoreUnavailable) else None
    return None


def _is_in_use(path: Path) -> bool:
    with survey.opened(path) as (_, file, _):
        return is_locked_elsewhere(file, USERS_LOCK)


def _by_filesystem(drives: Sequence[DriveSettings]) -> list[list[DriveSettings]]:
    """Return the groups of directories that share a filesystem."""
    groups = defaultdict[int, list[DriveSettings]](list)
    for drive in drives:
        if not is_device(drive.path):
            groups[nearest_directory(drive.path).stat().st_dev].append(drive)
    return [group for group in groups.values() if group[1:]]
