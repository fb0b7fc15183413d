"""A pool of RAM on mounts of its own, which only a guest may make."""

import re
from pathlib import Path

import pytest

from kvtier import KVTierError
from tests.support import guest
from tests.support.blocks import MIB, chain, get, put
from tests.support.host_pools import pool_cache

pytestmark = pytest.mark.guest

A = chain("a", 4)
RESERVED = Path("/proc/sys/vm/nr_hugepages")


def huge_bytes():
    sizes = re.findall(r"(?:ShmemPmdMapped|_Hugetlb): +(\d+) kB", Path("/proc/self/smaps_rollup").read_text())
    return 1024 * sum(map(int, sizes))


@pytest.mark.parametrize(("kind", "advice"), [("tmpfs", "--shm-size"), ("hugetlbfs", "vm.nr_hugepages")])
async def test_a_pool_has_huge_pages_and_one_that_is_too_large_is_refused(tmp_path, kind, advice):
    RESERVED.write_text("8")
    guest.run("mount", "-t", kind, *["-o", "size=16m"] * (kind == "tmpfs"), "none", tmp_path)
    try:
        with pytest.raises(KVTierError, match=advice):
            await pool_cache(tmp_path, 16 * MIB).open()
        async with pool_cache(tmp_path, 7 * MIB) as cache:
            await put(cache, A)
        async with pool_cache(tmp_path, 7 * MIB) as cache:
            assert (await get(cache, A)).blocks == 4 and huge_bytes() >= 6 * MIB
    finally:
        guest.run("umount", tmp_path)
        RESERVED.write_text("0")
