"""Real SIGKILLs under load, and faults that the checks after them have to notice."""

import asyncio
import io

import pytest

from kvtier.tiers.ssd.sharing import locks
from tests.support import processes
from tests.support.blocks import MIB, prefilled
from tests.trust import audit
from tests.trust.children import Broken

pytestmark = pytest.mark.slow

_PRELUDE = """
from kvtier.tiers.ssd.log.payloads import SsdPayloads
from kvtier.tiers.ssd.format.records import RECORD_BYTES, RecordWriter
from tests.trust import kills

async def nothing(*_, **__):
    return {}
"""
_PLANTED = {
    "wrong bytes": "SsdPayloads.read = nothing",
    "flushed but lost": "RecordWriter.extents = lambda _, entries: [bytes(RECORD_BYTES) for _ in entries]",
    "purged but served": "kvtier.BlockCache.purge = nothing",
}


def kill(count, under, planted=""):
    code = f"{_PRELUDE}{planted}\nkills.main(['--kills', '{count}', '--under', sys.argv[1]])"
    with processes.started(code, under) as run:
        return run.stdout.read()


@pytest.mark.timeout(600)
def test_fifty_kills_leave_no_wrong_byte_no_lost_flush_and_no_leaked_space(tmp_path):
    report = kill(50, tmp_path)
    assert report.startswith("50 kills") and "\npassed in" in report, report
    assert not [line for line in report.splitlines() if line.startswith("0 ")], report


@pytest.mark.parametrize("finding", _PLANTED)
def test_a_kill_run_notices_a_planted_bug(tmp_path, finding):
    assert kill(50, tmp_path, _PLANTED[finding]).startswith(f"FAILED {finding}")


def test_the_audit_notices_segments_that_stay_locked(store):
    ssd = {"path": store, "capacity": 4 * MIB}
    fresh_bytes = asyncio.run(audit.room_bytes(ssd | {"path": store.with_name("fresh")}))
    asyncio.run(prefilled(store, ssd["capacity"], []))
    with io.FileIO(store / "kvtier.store", "r+") as file:
        assert all(locks.try_lock(file, segment) for segment in range(24))
        with pytest.raises(Broken, match=r"^locks"):
            audit.check_locks(store, 0)
        with pytest.raises(Broken, match=r"^room"):
            audit.check_room(asyncio.run(audit.room_bytes(ssd)), fresh_bytes)
    audit.check_locks(store)
    audit.check_room(asyncio.run(audit.room_bytes(ssd)), fresh_bytes)


async def test_the_audit_notices_a_stray_file(store):
    await prefilled(store, MIB, [])
    audit.check_files(store)
    audit.check_disk_use([store], MIB)
    (store / "draft").write_bytes(b"x" * MIB)
    with pytest.raises(Broken, match=r"^stray files"):
        audit.check_files(store)
    with pytest.raises(Broken, match=r"^disk use"):
        audit.check_disk_use([store], MIB)
