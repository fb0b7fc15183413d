"""Making and opening stores, and how commands reach them."""

import os
import struct
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from kvtier import KVTierError, keys
from kvtier.tiers.ssd.format.superblock import SUPERBLOCK_OFFSETS, Superblock
from tests.support import processes
from tests.support.blocks import MIB, chain, get, payload, put, ssd_cache, tier


def snapshot(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


async def refused(path, cause, capacity=16 * MIB, io="auto"):
    with pytest.raises(KVTierError, match=cause):
        await ssd_cache(path, capacity, io).open()


async def test_a_store_is_private_and_within_its_capacity(store):
    umask = os.umask(0)
    try:
        async with ssd_cache(store, 4 * MIB) as cache:
            for number in range(50):
                await put(cache, chain(number, 16))
    finally:
        os.umask(umask)
    files = [store, *store.iterdir()]
    assert not any(path.stat().st_mode & 0o077 for path in files)
    assert 3.5 * MIB < sum(path.stat().st_blocks * 512 for path in files) <= 4 * MIB


@pytest.mark.parametrize("name", ["notes.txt", "kvtier.store"])
@pytest.mark.parametrize("content", [b"", b"mine" * 30_000], ids=["empty", "full"])
async def test_files_of_others_are_never_touched(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    await refused(tmp_path, "not a kvtier store")
    await refused(tmp_path / name, "not a directory")
    await refused(tmp_path / name / "below", "Cannot use")
    assert snapshot(tmp_path) == {name: content}


async def test_files_beside_a_store_are_left_alone(store):
    async with ssd_cache(store):
        (store / "notes.txt").write_text("mine")
    (store / "kvtier.store").unlink()
    async with ssd_cache(store):
        assert (store / "notes.txt").read_text() == "mine"


async def test_a_newer_format_is_refused_and_left_as_it_is(store):
    async with ssd_cache(store) as cache:
        await put(cache, chain("a", 2))
    with (store / "kvtier.store").open("r+b") as file:
        page = replace(Superblock.decode([file.read(4096)], ""), version=3).encode()
        for offset in SUPERBLOCK_OFFSETS:
            os.pwrite(file.fileno(), page, offset)
    before = snapshot(store)
    await refused(store, "format 3, which is newer.*Upgrade")
    assert snapshot(store) == before


async def test_a_store_is_opened_at_the_size_that_it_has(store, caplog):
    await refused(store, "Set ssd.capacity", None)
    await refused(store, "is free", "200TiB")
    async with ssd_cache(store) as cache:
        await put(cache, chain("a", 2))
    for capacity in None, 32 * MIB:
        assert "ssd.capacity" not in caplog.text
        async with ssd_cache(store, capacity) as cache:
            assert (await get(cache, chain("a", 2))).blocks == 2 and tier(cache, "ssd")["store_bytes"] == 16 * MIB
    assert f"ssd.capacity is 32MiB, but the store at {store} has 16MiB" in caplog.text


@given(st.integers(20, 47).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1))))
def test_any_capacity_is_laid_out_within_itself(capacity):
    layout = Superblock.plan(bytes(16), capacity, 0)
    assert Superblock.decode([layout.encode()], "") == layout
    assert 0.75 * capacity < layout.segments * layout.segment_bytes < layout.file_bytes + 8 * layout.segments < capacity


async def test_a_store_can_be_read_with_the_format_page_alone(store):
    async with ssd_cache(store) as cache:
        await put(cache, [b"head", b"tail"], 5000, tenant="acme", phase="decode")
    raw = (store / "kvtier.store").read_bytes()
    assert struct.unpack_from("<8sI4xQ", raw) == (b"KVTIER\r\n", 2, xxh3_64_intdigest(raw[24:4096], 2))
    store_id, capacity, header, _, _, index_pages = struct.unpack_from("<16sQQQII", raw, 24)
    assert (capacity, raw[32768:36864]) == (16 * MIB, raw[:4096])
    record = raw[header + 2 * 178 : header + 3 * 178]
    assert int.from_bytes(record[170:], "little") == xxh3_64_intdigest(
        record[:170], int.from_bytes(store_id[:8], "little")
    )
    namespace, tenant = keys.digest({"namespace": "test"}), keys.digest({"tenant": "acme"})
    head, tail = keys.block_keys(namespace, tenant, [b"head", b"tail"])
    assert record[:80] == tail + head + head + namespace + tenant
    assert struct.unpack_from("<IIIIB", record, 88) == (5000, 1, 0, 0, 1)
    kind, _, _, _, checksum, block_page, pages, segment_page = struct.unpack_from("<BHHQQIII", record, 133)
    start = header + (index_pages + segment_page) * 4096
    assert (kind, block_page, raw[start : start + pages * 4096]) == (2, 0, payload(b"tail", 5000).ljust(8192, b"\0"))
    low, high = struct.unpack("<QQ", tail)
    assert checksum == xxh3_64_intdigest(payload(b"tail", 5000), low ^ high)


@pytest.mark.parametrize(("choice", "io"), [("auto", "uring"), ("uring", "uring"), ("threads", "threads")])
async def test_the_io_mode_is_reported(store, needs_uring, choice, io):
    async with ssd_cache(store, io=choice) as cache:
        assert (cache.stats()["io"], tier(cache, "ssd")["direct"], tier(cache, "ssd")["fallback"]) == (io, True, None)


async def test_neighbouring_blocks_share_a_command(store):
    async with ssd_cache(store, 256 * MIB) as cache:
        await put(cache, chain("a", 100))
        await get(cache, chain("a", 100))
        assert tier(cache, "ssd")["commands"] == 2


async def test_tmpfs_falls_back_and_says_so(tmpfs, caplog):
    await refused(tmpfs, "ssd.io is 'uring', but tmpfs has no O_DIRECT", io="uring")
    async with ssd_cache(tmpfs) as cache:
        assert (cache.stats()["io"], tier(cache, "ssd")["direct"]) == ("threads", False)
    assert "buffered I/O on threads: tmpfs has no O_DIRECT" in caplog.text


def test_without_io_uring_it_falls_back_and_says_so(store, needs_uring):
    done = processes.run(
        """
        from tests.support.seccomp import forbid_io_uring
        forbid_io_uring()
        async def main():
            async with ssd_cache(sys.argv[1]) as cache:
                await put(cache, chain("a", 3))
                print((await get(cache, chain("a", 3))).blocks, cache.stats()["io"], tier(cache, "ssd")["direct"])
        asyncio.run(main())
        """,
        store,
    )
    assert done.stdout.split() == ["3", "threads", "True"]
    assert "io_uring is not available (Operation not permitted)" in done.stderr


@given(st.integers(23, 47).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1))), st.integers(0, 1 << 22))
def test_on_a_device_segments_are_whole_units_and_the_board_fits(capacity, unit_pages):
    layout = Superblock.plan_device(bytes(16), capacity, 0, unit_pages * 4096)
    assert layout.file_bytes <= capacity < layout.file_bytes + layout.stride_bytes
    assert layout.header_bytes >= 65536 + 8 * layout.segments
    if unit_pages:
        assert layout.segment_bytes % layout.unit_bytes == 0 and layout.segments <= 4096
        assert layout.segment_bytes == layout.unit_bytes or capacity > 4096 * layout.unit_bytes


async def test_passthru_on_a_directory_is_refused(store):
    await refused(store, "ssd.io is 'passthru', but ssd.path is not an NVMe namespace", io="passthru")
