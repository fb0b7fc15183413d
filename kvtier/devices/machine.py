"""Facts about this host that bear on a cache."""

import re
import resource
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def available_ram_bytes() -> int | None:
    """Return what this process could take without swapping or passing a cgroup's limit, if it can be told."""
    limits = _cgroup_headroom()
    if found := re.search(r"MemAvailable:\s+(\d+) kB", _read(Path("/proc/meminfo"))):
        limits.append(int(found[1]) * 1024)
    return min(limits, default=None)


def huge_page_mode() -> str:
    """Return how transparent huge pages are given out: always, madvise or never."""
    found = re.search(r"\[(\w+)\]", _read(Path("/sys/kernel/mm/transparent_hugepage/enabled")))
    return found[1] if found else "never"


def memlock_limit_bytes() -> int | None:
    """Return how much memory this process may lock, or None for any amount."""
    found = re.search(r"CapEff:\s+(\w+)", _read(Path("/proc/self/status")))
    cap_ipc_lock = found is not None and int(found[1], 16) >> 14 & 1
    # In a user namespace the capability shows, but does not lift the limit.
    if cap_ipc_lock and "4294967295" in _read(Path("/proc/self/uid_map")):
        return None
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def filesystem_type(path: Path) -> str:
    """Return the type of the mount that holds a path, or an empty string if it cannot be told."""
    path = path.resolve()
    depth, kind = -1, ""
    for line in _read(Path("/proc/self/mounts")).splitlines():
        _, escaped, filesystem, *_ = line.split(" ")
        mount = Path(re.sub(r"\\([0-7]{3})", lambda digits: chr(int(digits[1], 8)), escaped))
        if path.is_relative_to(mount) and len(mount.parts) >= depth:
            depth, kind = len(mount.parts), filesystem
    return kind


def _cgroup_headroom() -> list[int]:
    found = re.search(r"^0::/(.*)$", _read(Path("/proc/self/cgroup")), re.MULTILINE)
    own = Path(found[1] if found else "")
    groups = [(_CGROUPS / group, "memory.max", "memory.current", "") for group in (own, *own.parents)]
    groups.append((_CGROUPS / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
    headroom = []
    for group, limit, usage, prefix in groups:
        with suppress(ValueError):  # no such file, or no limit
            # The page cache counts as used, but gives way.
            cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", _read(group / "memory.stat"), re.MULTILINE)
            headroom.append(int(_read(group / limit)) - int(_read(group / usage)) + sum(map(int, cached)))
    return headroom


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
