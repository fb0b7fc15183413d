"""Facts about this host that bear on a cache."""

import os
import platform
import re
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class Mount(NamedTuple):
    """One mounted filesystem."""

    path: Path
    filesystem: str
    device: str
    """Its number, as major:minor."""


class Room(NamedTuple):
    """How much more RAM a process can take."""

    size_bytes: int
    bound: str
    """What sets the limit: the process's cgroup or the machine."""
    swaps: bool
    """Whether there is swap that this process may use."""


def available_ram_bytes() -> int | None:
    """Return what this process could take without swapping or passing a cgroup's limit, if it can be told."""
    limits = [limit - used for used, limit in _cgroup_use()]
    if (available := _sizes(_PROC / "meminfo").get("MemAvailable")) is not None:
        limits.append(available)
    return min(limits, default=None)


def memory_limit_bytes() -> int | None:
    """Return the RAM of this process's container, or else of the machine, if it can be told."""
    total = _sizes(_PROC / "meminfo").get("MemTotal")
    return min([limit for _, limit in _cgroup_use()] + ([total] if total else []), default=None)


def ram_before_swap() -> Room | None:
    """Return the RAM that is available before the kernel starts to reclaim: a cgroup's memory.high counts too."""
    host, own = _sizes(_PROC / "meminfo"), _own_cgroup()
    forbidden = any(read_text(_CGROUPS / group / "memory.swap.max").strip() == "0" for group in (own, *own.parents))
    swaps = bool(host.get("SwapTotal")) and not forbidden
    rooms = [Room(max(limit - used, 0), "its cgroup", swaps) for used, limit in _cgroup_use("memory.high")]
    if "MemAvailable" in host:
        rooms.append(Room(host["MemAvailable"], "the machine", swaps))
    return min(rooms, default=None)


def memory_readings() -> dict[str, float]:
    """Return those signs of memory pressure that can be read here, each as a share from 0 to 1."""
    host, own, readings = _sizes(_PROC / "meminfo"), _sizes(_PROC / "self/status"), {}
    if shares := [used / limit for used, limit in _cgroup_use() if limit]:
        readings["cgroup"] = max(shares)
    if "MemAvailable" in host and host.get("MemTotal"):
        readings["ram"] = 1 - host["MemAvailable"] / host["MemTotal"]
    if "VmSwap" in own and own.get("VmRSS"):
        readings["swap"] = own["VmSwap"] / (own["VmSwap"] + own["VmRSS"])
    stalls = read_text(_CGROUPS / _own_cgroup() / "memory.pressure") or read_text(_PROC / "pressure/memory")
    if found := re.search(r"some avg10=([\d.]+)", stalls):
        readings["psi"] = float(found[1]) / 100
    return readings


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def huge_page_mode() -> str:
    """Return how transparent huge pages are given out: always, madvise or never."""
    found = re.search(r"\[(\w+)\]", read_text(Path("/sys/kernel/mm/transparent_hugepage/enabled")))
    return found[1] if found else "never"


def memlock_limit_bytes() -> int | None:
    """Return how much memory this process may lock, or None for any amount."""
    found = re.search(r"CapEff:\s+(\w+)", read_text(_PROC / "self/status"))
    cap_ipc_lock = found is not None and int(found[1], 16) >> 14 & 1
    # In a user namespace the capability shows, but does not lift the limit.
    if cap_ipc_lock and "4294967295" in read_text(_PROC / "self/uid_map"):
        return None
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def filesystem_type(path: Path) -> str:
    """Return the type of the mount that holds a path, or an empty string if it cannot be told."""
    return mount.filesystem if (mount := mount_of(path)) else ""


def mount_of(path: Path) -> Mount | None:
    """Return the mount that a path is on, or would be. Of several mounts at one place, the last hides the others."""
    path = Path(os.path.realpath(path))
    above = [mount for mount in reversed(mounts()) if path.is_relative_to(mount.path)]
    return max(above, key=lambda mount: len(mount.path.parts), default=None)


def nearest_directory(path: Path) -> Path:
    return next(parent for parent in (path.absolute(), *path.absolute().parents) if os.path.isdir(parent))


def mounts() -> list[Mount]:
    found = []
    for line in read_text(_PROC / "self/mountinfo").split("\n")[:-1]:
        fields = line.split(" ")
        path = re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), fields[4])
        found.append(Mount(Path(path), fields[fields.index("-", 6) + 1], fields[2]))
    return found


def read_text(path: Path) -> str:
    """Return one of the kernel's small files, or nothing."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _own_cgroup() -> Path:
    found = re.search(r"^0::/(.*)$", read_text(_PROC / "self/cgroup"), re.MULTILINE)
    return Path(found[1] if found else "")


def _sizes(path: Path) -> dict[str, int]:
    return {name: int(kib) * 1024 for name, kib in re.findall(r"^(\w+):\s+(\d+) kB", read_text(path), re.MULTILINE)}


def _cgroup_use(*other_limits: str) -> list[tuple[int, int]]:
    """Return the bytes in use and the limit of each cgroup that limits this process."""
    own = _own_cgroup()
    limits = "memory.max", *other_limits
    groups = [(_CGROUPS / group, limit, "memory.current", "") for group in (own, *own.parents) for limit in limits]
    groups.append((_CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
    found = []
    for group, limit, usage, prefix in groups:
        with suppress(ValueError):  # no such file, or no limit
            # The page cache counts as used, but gives way.
            cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", read_text(group / "memory.stat"), re.MULTILINE)
            found.append((int(read_text(group / usage)) - sum(map(int, cached)), int(read_text(group / limit))))
    return found
