"""What the tests on either side of a reboot agree on."""

from typing import NamedTuple

from tests.support.blocks import KIB, MIB, chain
from tests.support.guest import KEPT

BLOCK_BYTES, BLOCKS = 100 * KIB, 6
NEWEST = 3
"""So many of a writer's last flushed chains must hit."""


class Scene(NamedTuple):
    drive: str
    capacity: int = 17 * MIB
    io: str = "passthru"
    writers: int = 1
    killed: bool = False


SCENES = {
    "fdp": Scene("fdp"),
    "a kill": Scene("killed", killed=True),
    "two writers": Scene("shared", writers=2),
    "two reclaim groups": Scene("groups"),
    "mdts=10": Scene("mdts", 34 * MIB),
    "fdp off": Scene("off", 8 * MIB),
    "block device": Scene("few", 9 * MIB, "uring"),
}


def keys(writer, number):
    return chain(f"{writer}.{number}", BLOCKS)


def notes(scene):
    """The file that says how many chains each writer had flushed."""
    return KEPT / f"{scene.drive}.json"
