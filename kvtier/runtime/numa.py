"""Keeping memory on the NUMA node of a device, so that its DMA does not cross between sockets."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

from kvtier.runtime.libc import libc

PCI_DEVICES = Path("/sys/bus/pci/devices")

_MBIND = {"x86_64": 237, "aarch64": 235}
_PREFERRED, _MOVE_PAGES = 1, 2
_WORD_BITS = 64


def node_of_pci_device(address: str) -> int | None:
    """Return None if the machine does not say, as most virtual ones do not."""
    with suppress(OSError, ValueError):
        node = int((PCI_DEVICES / address / "numa_node").read_text())
        return node if node >= 0 else None
    return None


def prefer_node(address: int, size_bytes: int, node: int) -> bool:
    """Take a mapping's pages from a node while that has room, and move those that it has already.

    Return False if there is no such node, or the call is forbidden, as in a container without CAP_SYS_NICE.
    """
    if (number := _MBIND.get(platform.machine())) is None:
        return False
    mask = (ctypes.c_uint64 * (node // _WORD_BITS + 1))()
    mask[-1] = 1 << node % _WORD_BITS
    bits = len(mask) * _WORD_BITS + 1  # the kernel ignores the last
    arguments = number, address, size_bytes, _PREFERRED, ctypes.addressof(mask), bits, _MOVE_PAGES
    return bool(libc.syscall(*map(ctypes.c_long, arguments)) == 0)
