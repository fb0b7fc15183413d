"""The drives that every guest has."""

from typing import NamedTuple

MIB, GIB = 1 << 20, 1 << 30
BAD_READ_OFFSET, BAD_WRITE_OFFSET = 3 * MIB, 6 * MIB


class Drive(NamedTuple):
    size_bytes: int = 128 * MIB
    unit_bytes: int = MIB
    handles: int = 8
    """0 turns FDP off."""
    groups: int = 1
    mdts: int = 7
    """A command may move 2 to this power of pages."""
    lba_bytes: int = 4096
    metadata_bytes: int = 0
    nsid: int = 1
    multipath: bool = True
    faulty: bool = False
    """Reads of `BAD_READ_OFFSET` and writes of `BAD_WRITE_OFFSET` meet a media error."""


DRIVES = {
    "fdp": Drive(),
    "groups": Drive(groups=2),
    "mdts": Drive(mdts=10, unit_bytes=4 * MIB),
    "off": Drive(handles=0),
    "plain": Drive(handles=0, lba_bytes=512, nsid=3, multipath=False),
    "few": Drive(handles=3, lba_bytes=512),
    "tiny": Drive(unit_bytes=128 << 10),
    "huge": Drive(size_bytes=200 * GIB, unit_bytes=16 * GIB),
    "metadata": Drive(handles=0, metadata_bytes=8),
    "killed": Drive(),
    "shared": Drive(),
    "exported": Drive(handles=0),
    "faulty": Drive(faulty=True),
}
