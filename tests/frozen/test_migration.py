"""From format 1 to format 2: nothing is lost to a kill, or to a process of the release that made the store."""

# ruff: noqa: F811

import asyncio
import io
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import kvtier
from kvtier.cli.doctor.drives import check_together, planned_drives
from kvtier.keys import tenant_digest
from kvtier.policy.purge.rules import Kind, Rules, Target
from kvtier.settings import SsdSettings
from kvtier.tiers.ssd.format.rule_pages import RulePages, encode_rules
from kvtier.tiers.ssd.format.superblock import RULES_OFFSETS, Superblock
from kvtier.tiers.ssd.sharing import locks
from kvtier.tiers.ssd.store import header
from tests.frozen.calls import open_blocks, put, settings_for
from tests.frozen.contents import DEAD, LIVE, Blocks
from tests.frozen.test_format_1 import differences, frozen, kind, plain_only, read, set_clock  # noqa: F401
from tests.support import blocks as support

RELEASE = "9043d19"
ONE, OTHER = Blocks("one", tenant="user-39390"), Blocks("other", tenant="user-60723")  # alike in 32 bits


def format_of(store):
    return Superblock.decode(header.read(store / "kvtier.store"), store).version


@contextmanager
def another_user(store):
    with io.FileIO(store / "kvtier.store", "r+") as file:
        locks.join(file, store)
        yield


async def test_the_first_to_open_a_store_alone_migrates_it(frozen, kind):
    with another_user(frozen):
        assert await differences(settings_for(frozen, kind)) == []
    assert read(frozen, kind).format == 1
    assert await differences(settings_for(frozen, kind)) == []
    assert read(frozen, kind).format == 2


@plain_only
async def test_a_list_is_refused_while_others_keep_its_store_in_format_1(frozen, kind, tmp_path):
    ssd = SsdSettings(path=[frozen, tmp_path / "new"], capacity="8MiB")
    settings = settings_for(frozen, kind).model_copy(update={"ssd": ssd})
    with another_user(frozen):
        assert check_together(planned_drives(settings.ssd)).status == "fail"
        with pytest.raises(kvtier.KVTierError, match="format 1"):
            await open_blocks(settings).open()
    assert check_together(planned_drives(settings.ssd)).status != "fail"
    assert await differences(settings) == [] and format_of(frozen) == 2


@pytest.mark.parametrize("landed_bytes", [0, 512, 4096, 4096 + 512])
async def test_a_migration_that_is_cut_short_loses_nothing(frozen, kind, monkeypatch, landed_bytes):
    pwrite, left = os.pwrite, [landed_bytes]

    def until_the_power_fails(fd, data, offset):
        left[0] -= pwrite(fd, data[: left[0]], offset)
        if not left[0]:
            raise KeyboardInterrupt
        return len(data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "pwrite", until_the_power_fails)
        header.migrate(file := frozen / "kvtier.store", Superblock.decode(header.read(file), file))
    assert await differences(settings_for(frozen, kind)) == []
    assert read(frozen, kind).format == 2


@plain_only
async def test_until_then_a_purge_that_would_take_more_than_it_names_is_refused(frozen, kind):
    settings = settings_for(frozen, kind)
    with another_user(frozen):
        async with open_blocks(settings) as cache:
            for blocks in ONE, OTHER:
                await put(cache, blocks)
            many = {"prefix": support.chain("many", 1400), "chained": False}
            for options in {"tenant": ONE.tenant}, {"prefix": LIVE[3].names(), "start": 1}, many:
                with pytest.raises(kvtier.KVTierError, match="format 1"):
                    await cache.purge(**options)
            await cache.purge(tenant="租户")
    assert read(frozen, kind).rules()[1][-1][:2] == (2, tenant_digest("租户")[:4])
    async with open_blocks(settings) as cache:
        await cache.purge(tenant=ONE.tenant)
    assert read(frozen, kind).rules()[1][-1][:2] == (2, tenant_digest(ONE.tenant))
    assert await differences(settings, [*LIVE[:5], OTHER], [*DEAD, ONE, LIVE[5]]) == []


@plain_only
async def test_more_unerased_rules_than_format_2_has_room_for_void_nothing_else(frozen, kind):
    targets = [Target(Kind.TENANT, tenant_digest(name)).shortened() for name in ["租户", *map(str, range(1000))]]
    with (frozen / "kvtier.store").open("r+b") as file:
        layout = Superblock.decode([file.read(4096)], "")
        pages = encode_rules(layout, RulePages(99, Rules(10, erased=10).with_rules(targets, len(targets))))
        for offset in RULES_OFFSETS:
            os.pwrite(file.fileno(), pages, offset)
    async with open_blocks(settings_for(frozen, kind)) as cache:
        await cache.purge(tenant="nobody")
    assert await differences(settings_for(frozen, kind), LIVE[:5], [LIVE[5]]) == []


_OLD_PROCESS = """
import json, sys
sys.modules["kvtier._native"] = None  # an editable install would lend it the C module of today
import kvtier
with kvtier.BlockingBlockCache("test", kvtier.Settings(**json.loads(sys.argv[1]))) as cache:
    for line in sys.stdin:
        print(eval(line), flush=True)
"""


@pytest.fixture
def released(tmp_path):
    """Start a cache of the release that wrote format 1. It evaluates the lines that it is sent."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "kvtier"], cwd=Path(__file__).parents[2])
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)

    @contextmanager
    def start(settings):
        command, pipes = [sys.executable, "-c", _OLD_PROCESS, settings], subprocess.PIPE
        with subprocess.Popen(command, cwd=tmp_path, stdin=pipes, stdout=pipes, text=True, bufsize=1) as process:

            def ask(line):
                print(line, file=process.stdin)
                return process.stdout.readline().strip()

            assert ask("kvtier.__file__").startswith(str(tmp_path))
            yield lambda line: asyncio.to_thread(ask, line)

    return start


async def work_side_by_side(old, new):
    """Each hears the other's purges, and neither loses a bystander's block."""
    for tenant in "stays", "a":
        assert await old(f"cache.put([b'k'], [b'old'], tenant={tenant!r}).blocks, cache.flush()") == "(1, True)"
    await new.put([b"k"], [b"new"], tenant="b")
    assert await new.flush()
    await new.purge(tenant="a")
    await old("cache.purge(tenant='b')")
    for tenant, count in ("stays", 1), ("a", 0), ("b", 0):
        assert await new.find([b"k"], tenant=tenant) == count
        assert await old(f"cache.find([b'k'], tenant={tenant!r})") == str(count)


@pytest.mark.slow
async def test_an_older_process_on_the_store_loses_nothing(store, released):
    with released(f'{{"host": {{"capacity": "1MiB"}}, "ssd": {{"path": "{store}", "capacity": "8MiB"}}}}') as old:
        async with support.ssd_cache(store, None, host={"capacity": "1MiB"}) as new:
            await work_side_by_side(old, new)
        assert format_of(store) == 1
    async with support.ssd_cache(store, None) as new:
        assert (await new.get([b"k"], [block := bytearray(3)], tenant="stays")).blocks and block == b"old"
    assert format_of(store) == 2


@pytest.mark.valkey
async def test_nor_does_an_older_node_in_the_fleet(valkey, released):
    with released(f'{{"host": {{"capacity": "1MiB"}}, "shared": {{"url": "{valkey.url}", "timeout": 20}}}}') as old:
        async with support.open_cache(host={"capacity": "1MiB"}, shared={"url": valkey.url, "timeout": 20}) as new:
            await work_side_by_side(old, new)
        assert await old("cache.get([b'k'], [bytearray(3)], tenant='stays').by_tier") == "{'host': 1}"
