"""A `BlockCache` with buffers in GPU memory."""

import numpy as np
import pytest
import torch

import kvtier
from tests.support.blocks import chain, get, open_cache, payloads, put

KEYS = chain("a", 12)
SIZE = 4096


def pieces_of(pool, lengths):
    """Cut each block's room into pieces, and return their offsets in the pool, in reverse and with gaps between."""
    starts = np.cumsum([0, *lengths[:-1]]) * 2
    return len(pool) - 2 * SIZE * (1 + np.arange(len(KEYS)))[:, None] + starts


def regions(pool, lengths):
    return kvtier.Regions(pool.data_ptr() + pieces_of(pool, lengths), lengths, keep=pool, device=pool.device)


def tensors(pool, lengths):
    return [
        [pool[at : at + n] for at, n in zip(own, lengths, strict=True)] for own in pieces_of(pool, lengths).tolist()
    ]


def contents(pool, lengths):
    return [torch.cat(block).cpu().numpy().tobytes() for block in tensors(pool, lengths)]


@pytest.mark.parametrize("lengths", [[SIZE], [SIZE // 4] * 4, [1, SIZE - 1]], ids=["whole", "equal", "unequal"])
@pytest.mark.parametrize("name", ["hbm", "host", "ssd", "notes"])
async def test_blocks_go_between_gpu_and_host_buffers(caller, store, name, lengths):
    extra = {"hbm": {"device": caller.device}, "ssd": {"path": store}}.get(name, {})
    settings = kvtier.Settings(**{name.replace("notes", "host"): {"capacity": "4MiB", **extra}})
    async with kvtier.BlockCache("test", settings, note_bytes=8 if name == "notes" else None) as cache:
        await put(cache, KEYS, SIZE)
        for form in regions, tensors:
            pool = torch.zeros(2 * SIZE * len(KEYS), dtype=torch.uint8, device=caller.device)
            assert (await cache.get(KEYS, form(pool, lengths))).blocks == len(KEYS)
            assert contents(pool, lengths) == payloads(KEYS, SIZE)
            assert pool.sum() == sum(map(sum, payloads(KEYS, SIZE))), "a gap was written"
            async with cache.request(KEYS, tenant=form.__name__) as request:
                await request.put(form(pool, lengths))
            assert (await get(cache, KEYS, SIZE, tenant=form.__name__)).blocks == len(KEYS)


async def test_equal_pieces_move_by_one_kernel(late_gpu):
    async with open_cache() as cache:
        await cache.put(KEYS, regions(torch.zeros(2 * SIZE * len(KEYS), dtype=torch.uint8), [SIZE // 4] * 4))
    assert (late_gpu.kernels, len(late_gpu.copies)) == (["add.out", "index_select.out"], 2)


@pytest.mark.parametrize("waits", [True, pytest.param(False, marks=pytest.mark.driver)], ids=["fenced", "control"])
async def test_a_put_waits_for_the_callers_stream(caller, waits):
    pool = torch.zeros(2 * SIZE * len(KEYS), dtype=torch.uint8, device=caller.device)
    async with open_cache() as cache:
        await cache.put(KEYS, regions(pool, [SIZE]), tenant="warm")
        pool.fill_(0)
        caller.compute(lambda: pool.fill_(7))
        with caller.on_own_stream():
            await cache.put(KEYS, regions(pool, [SIZE]), after=None if waits else False)
        await cache.get(KEYS[:1], [found := bytearray(SIZE)])
        caller.stream.synchronize()
    assert (set(found) == {7}) == waits


@pytest.mark.gpu
async def test_buffers_on_two_devices_are_refused():
    async with open_cache() as cache:
        with pytest.raises(kvtier.KVTierError, match="All must be on one device"):
            cache.put(KEYS[:2], [torch.zeros(8, device="cuda"), bytes(8)])


@pytest.mark.parametrize(("device", "message"), [("gpu", "is not 'cpu', 'cuda'"), ("cuda:999", "sees \\d+ GPUs")])
def test_regions_on_a_device_that_does_not_exist_are_refused(device, message):
    with pytest.raises(kvtier.KVTierError, match=message):
        kvtier.Regions([4096], [1], device=device)
