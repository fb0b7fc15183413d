"""Checks on a store that nobody has open."""

import fcntl
import os
import re
import struct
import time
from contextlib import suppress

from tests.support.blocks import KIB, chain, open_cache, put
from tests.trust.children import require

_FLOCK = struct.Struct("hhqqi4x")
_FILL_BYTES, _FILL_CHAIN = 64 * KIB, 4
_MIN_ROOM_SHARE = 0.97  # where the log wraps moves the count by a segment, which is 1/64


def check_disk_use(stores, capacity_bytes):
    """Return what the directories take on their filesystem. Others may be at work in them."""
    blocks = {}
    for path in (path for store in stores for path in (store, *store.glob("*"))):
        with suppress(FileNotFoundError):
            found = path.stat()
            blocks[found.st_ino] = found.st_blocks
    used_bytes = 512 * sum(blocks.values())
    require(used_bytes <= capacity_bytes, f"disk use: {used_bytes} bytes, over the capacity of {capacity_bytes}")
    return used_bytes


def check_files(store):
    names = " ".join(sorted(os.listdir(store)))
    require(re.fullmatch(r"kvtier-\w+\.board kvtier\.store", names), f"stray files: {names}")


def is_locked(store):
    with open(store / "kvtier.store", "r+b") as file:
        everything = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        if _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, everything))[0] != fcntl.F_UNLCK:
            return True
    directory = os.open(store, os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(directory)
    return False


def comes_free(store, patience_s):
    """The kernel keeps a dead writer's locks until its last command has landed."""
    deadline_s = time.monotonic() + patience_s
    while is_locked(store):
        if time.monotonic() > deadline_s:
            return False
        time.sleep(0.01)
    return True


def check_locks(store, patience_s=20.0):
    require(comes_free(store, patience_s), f"locks: some are still held on {store}")


async def room_bytes(ssd):
    """Write twice the capacity, and return how much of it the store holds when it is next opened."""
    chains = [chain(("fill", n), _FILL_CHAIN) for n in range(2 * ssd["capacity"] // (_FILL_BYTES * _FILL_CHAIN))]
    async with open_cache(ssd=ssd, eviction="lru") as cache:
        for keys in chains:
            stored = await put(cache, keys, _FILL_BYTES)
            require(stored.blocks == len(keys), f"room: a put stopped with {stored.reason}")
    async with open_cache(ssd=ssd) as cache:
        return _FILL_BYTES * sum(map(cache.lookup, chains))


def check_room(held_bytes, fresh_bytes):
    least_bytes = min(_MIN_ROOM_SHARE * fresh_bytes, fresh_bytes - _FILL_CHAIN * _FILL_BYTES)
    require(held_bytes >= least_bytes, f"room: {held_bytes} bytes, and {fresh_bytes} when fresh")
