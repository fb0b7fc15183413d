"""Sharing `ssd.capacity` among a store's drives, and saying when the store has another size. Everything here blocks."""

import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kvtier.errors import KVTierError, StoreUnavailable
from kvtier.io.block import is_device
from kvtier.machine import nearest_directory
from kvtier.settings.units import MIB, exact_size
from kvtier.tiers.ssd.store import directory


def for_new_drives(capacity_bytes: int, existing: Sequence[int], new: Sequence[Path], absent: int) -> list[int]:
    """Return the capacities of the directories that have no store yet, in proportion to the sizes of their disks.

    They get what the `existing` drives leave. An `absent` drive is taken to have an equal share, and so is a new one if
    less than half of that is left, as when a drive is added and the capacity is not raised.
    """
    equal_bytes = capacity_bytes // (len(existing) + len(new) + absent)
    left_bytes = capacity_bytes - sum(existing) - absent * equal_bytes
    if left_bytes < len(new) * equal_bytes // 2:
        left_bytes = len(new) * equal_bytes
    disks = [shutil.disk_usage(nearest_directory(path)).total or 1 for path in new]
    return [max(left_bytes * own // sum(disks), MIB) for own in disks]


def is_new(path: Path) -> bool:
    """Whether a store may be made at a path, and there is none yet."""
    with suppress(KVTierError):
        return not is_device(path) and directory.inspect(path) is None
    return False


def unmounted(new: Sequence[Path], *, is_first_open: bool) -> dict[Path, StoreUnavailable]:
    """Return those of the paths without a store at which none may be made, and why.

    A missing parent is most likely a drive that is not mounted, unless this is the first open of a required store.
    """
    missing = [] if is_first_open else [path for path in new if not path.parent.is_dir()]
    return {path: StoreUnavailable(f"There is no directory {path.parent}.") for path in missing}


def difference(capacity_bytes: int | None, sizes: dict[Path, int]) -> str | None:
    """Return what to tell an operator if drives of these sizes do not make `ssd.capacity`, or None if they do."""
    total_bytes = sum(sizes.values())
    if capacity_bytes is None or 0 <= capacity_bytes - total_bytes < len(sizes):  # the shares are rounded down
        return None
    asked, where = exact_size(capacity_bytes), ", ".join(map(str, sizes))
    command = ["kvtier", "store", "resize", *(str(path.absolute()) for path in sizes), "--capacity", asked]
    return (
        f"ssd.capacity is {asked}, but the store at {where} has {exact_size(total_bytes)}, and is used as it is. "
        f"Run `{shlex.join(command)}` while no process has it open, or set ssd.capacity back."
    )
