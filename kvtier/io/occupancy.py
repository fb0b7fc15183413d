"""Who else is using a block device, and what it already carries. Nothing here writes."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from kvtier import machine
from kvtier.errors import KVTierError
from kvtier.io.block import BlockDevice

_EDGE_BYTES = 1 << 20
_TIMEOUT_S = 60


def uses(device: BlockDevice) -> list[str]:
    """Say what the kernel has built on a device, each as words that follow its name."""
    found = []
    if partitions := device.partitions:
        found.append(f"has partitions ({', '.join(partition.entry.name for partition in partitions)})")
    mounts, swaps = machine.mounts(), machine.read_text(Path("/proc/swaps")).split()
    for part in (device, *partitions):
        name = part.entry.name
        verb = "is" if part is device else f"has {name}"
        number = machine.read_text(part.entry / "dev").strip()
        found += [f"{verb} mounted at {mount.path}" for mount in mounts if mount.device == number][:1]
        found += [f"{verb} held by {holder.name}" for holder in part.entry.glob("holders/*")]
        if f"/dev/{name}" in swaps:
            found.append(f"{verb} in use as swap")
    return found


def signatures(node: Path) -> list[str] | None:
    """Name the filesystems, partition tables and volumes that util-linux finds on a device, if it is installed."""
    wipefs = shutil.which("wipefs", path=os.pathsep.join((os.environ.get("PATH", ""), "/usr/sbin", "/sbin")))
    if wipefs is None:
        return None
    with suppress(subprocess.SubprocessError, ValueError, KeyError):
        # With no option to erase, wipefs only lists.
        command = [wipefs, "--no-act", "--json", "--output", "TYPE,LABEL", os.path.abspath(node)]
        listing = subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_S).stdout
        rows = json.loads(listing.decode(errors="replace"))["signatures"] if listing.strip() else []
        return list(dict.fromkeys(row["type"] + (f" {row['label']!r}" if row["label"] else "") for row in rows))
    raise KVTierError(f"Cannot tell what is on {node}: `wipefs {node}` fails.")


def is_blank(node: Path) -> bool:
    with node.open("rb") as file:
        head = file.read(_EDGE_BYTES)
        file.seek(-len(head), os.SEEK_END)
        return not any(head + file.read())
