"""Making and opening a pool of RAM, and what a container allows."""

import asyncio
import os
import re
import stat
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from kvtier import KVTierError, Settings, machine
from kvtier.engine.footprint import Footprint
from kvtier.settings.units import parse_size
from kvtier.tiers.host_pool import file, seat
from kvtier.tiers.host_pool.file import NAME
from tests.support.blocks import MIB, chain, get, open_cache, put, ssd_cache, tier
from tests.support.host_pools import pool_cache
from tests.support.manual import ROOT

A = chain("a", 4)


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Put the process in a container with this much memory, none of it in use."""

    def set_limit(size_bytes):
        (tmp_path / "memory.max").write_text(str(size_bytes))
        (tmp_path / "memory.current").write_text("0")

    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    return set_limit


async def test_caches_that_open_at_once_make_one_pool_that_is_private_to_its_user(tmpfs):
    caches = [pool_cache(tmpfs / "new" / "pool") for _ in range(4)]
    await asyncio.gather(*(cache.open() for cache in caches))
    await put(caches[0], A)
    assert [(await get(cache, A)).blocks for cache in caches] == [4] * 4
    await asyncio.gather(*(cache.close() for cache in caches))
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (tmpfs / "new/pool", tmpfs / "new/pool" / NAME)]
    assert modes == [0o700, 0o600] and str(tmpfs) not in Path("/proc/self/maps").read_text()


async def test_another_capacity_waits_until_the_pool_is_not_in_use(tmpfs, caplog):
    async with pool_cache(tmpfs) as old:
        await put(old, A)
        async with pool_cache(tmpfs, 2 * MIB) as new:
            assert (await get(new, A)).blocks == 4 and tier(new, "host")["capacity_bytes"] == MIB
            assert "stays at 1 MiB while it is in use" in caplog.text
    async with pool_cache(tmpfs, 2 * MIB) as new:
        assert tier(new, "host")["capacity_bytes"] == 2 * MIB and "starts empty" in caplog.text


@pytest.mark.parametrize("size_bytes", [0, 100, 3 * MIB])
async def test_a_pool_that_was_left_half_made_is_made_again(tmpfs, size_bytes):
    (tmpfs / NAME).touch(0o600)
    os.truncate(tmpfs / NAME, size_bytes)
    async with pool_cache(tmpfs) as cache:
        assert (await put(cache, A)).blocks == 4


async def test_a_pool_that_another_version_uses_is_left_alone(tmpfs, monkeypatch):
    async with pool_cache(tmpfs) as cache:
        await put(cache, A)
        monkeypatch.setattr(file, "MAGIC", 7)
        with pytest.raises(KVTierError, match="another version"):
            await pool_cache(tmpfs).open()
        assert (await get(cache, A)).blocks == 4


@pytest.mark.parametrize("kind", ["readable", "link", "directory"])
async def test_a_file_that_others_could_read_is_refused_and_left_alone(tmpfs, kind):
    (target := tmpfs / "other").write_text("precious")
    target.chmod(0o644 if kind == "readable" else 0o600)
    path = tmpfs / NAME
    {"readable": path.hardlink_to, "link": path.symlink_to, "directory": lambda _: path.mkdir()}[kind](target)
    with pytest.raises(KVTierError, match="private to one user"):
        await pool_cache(tmpfs).open()
    assert target.read_text() == "precious"


async def test_a_directory_on_a_disk_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "filesystem_type", lambda _: "ext4")
    with pytest.raises(KVTierError, match=r"on ext4.* such as /dev/shm"):
        await pool_cache(tmp_path / "pool").open()
    assert not (tmp_path / "pool").exists()


async def test_a_tmpfs_that_is_too_small_is_refused_with_a_size_that_is_enough(tmpfs, monkeypatch):
    def mount(size_bytes):
        space = os.statvfs_result((4096, 4096, *[size_bytes // 4096] * 3, 0, 0, 0, 0, 255))
        monkeypatch.setattr(os, "statvfs", lambda _: space)

    mount(64 * MIB)
    with pytest.raises(KVTierError, match=r"only 64 MiB free. In Docker.*medium: Memory") as refusal:
        await pool_cache(tmpfs, 64 * MIB).open()
    mount(advised := int(re.search(r"--shm-size=(\d+)m", str(refusal.value))[1]) * MIB)
    async with pool_cache(tmpfs, 64 * MIB) as cache:
        assert file.allocated_bytes(tmpfs) == advised == cache.stats()["memory"]["pool_bytes"]


async def test_one_cache_too_many_is_refused_and_a_closed_ones_seat_is_free(tmpfs, monkeypatch):
    monkeypatch.setattr("kvtier.tiers.host_pool.tier.GRACE_NS", 0)
    async with AsyncExitStack() as stack:
        caches = [await stack.enter_async_context(pool_cache(tmpfs)) for _ in range(seat.SEATS)]
        with pytest.raises(KVTierError, match="64 caches already"):
            await pool_cache(tmpfs).open()
        await caches[5].close()
        await stack.enter_async_context(pool_cache(tmpfs))


async def test_the_whole_footprint_must_fit_the_memory_limit(store, limit):
    limit(462 * MIB)
    with pytest.raises(KVTierError, match="only 462 MiB of RAM is available, and the cache needs 608 MiB"):
        await ssd_cache(store, host={"capacity": 400 * MIB}).open()
    limit(100 * MIB)
    with pytest.raises(KVTierError, match=r"Only 100 MiB .* needs 208 MiB"):
        await ssd_cache(store).open()
    assert not store.exists()


async def test_a_pool_counts_only_for_the_process_that_makes_it_and_needs_less_staging(tmpfs, store, limit):
    settings = {"capacity": 32 * MIB, "ssd": {"path": store, "capacity": 16 * MIB}, "worker": {"count": 8}}
    limit(100 * MIB)
    with pytest.raises(KVTierError, match=r"host\.capacity is 32 MiB, but only 100 MiB"):
        await pool_cache(tmpfs, **settings).open()
    limit(200 * MIB)
    async with pool_cache(tmpfs, **settings):
        limit(100 * MIB)
        async with pool_cache(tmpfs, **settings) as cache:
            memory = cache.stats()["memory"]
    assert (memory["process_ram_bytes"], memory["host_ram_bytes"]) == (72 * MIB, 8 * 72 * MIB + memory["pool_bytes"])


async def test_a_capacity_may_be_a_share_of_the_memory_limit(limit, monkeypatch):
    limit(80 * MIB)
    assert [Settings(host={"capacity": text}).host.capacity for text in ("50%", " 12.5 % ")] == [40 * MIB, 10 * MIB]
    monkeypatch.setenv("KVTIER_HOST_CAPACITY", "25%")
    async with open_cache() as cache:
        assert tier(cache, "host")["capacity_bytes"] == 20 * MIB
    limit("max")
    assert Settings().host.capacity == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4 // MIB * MIB


@pytest.mark.parametrize("value", ["0%", "100%", "150%", "-5%", "%50", "50%%", "12,5%", "half%", 0.5])
def test_a_share_that_makes_no_sense_is_refused(value):
    with pytest.raises(ValidationError, match=r"(?s)host\.capacity.*'50%'"):
        Settings(host={"capacity": value})


def test_the_example_manifest_has_room_for_its_settings(tmp_path):
    config, deployment = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
    (tmp_path / "kv.toml").write_text(config["data"]["kv.toml"])
    settings, pod = Settings.from_file(tmp_path / "kv.toml"), deployment["spec"]["template"]["spec"]
    (container,), volumes = pod["containers"], {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {Path(mount["mountPath"]): volumes[mount["name"]] for mount in container["volumeMounts"]}
    footprint = Footprint.of(settings, 8)
    assert all("hostPath" in mounted[path.parent] for path in settings.ssd.paths)
    assert footprint.pool_bytes <= parse_size(mounted[settings.host.path.parent]["emptyDir"]["sizeLimit"])
    assert footprint.host_ram_bytes < parse_size(container["resources"]["limits"]["memory"])
