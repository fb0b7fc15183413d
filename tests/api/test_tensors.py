"""Every arrangement of a caller's KV, through every tier, bit for bit."""

import mmap

import pytest
import torch

import kvtier
from kvtier import KVTierError, Paged
from tests.support.tensors import CHUNK, bits, open_cache, random_kv, same, spec

COUNT = 5 * CHUNK + 8
TOKENS, WHOLE = list(range(COUNT)), 5 * CHUNK
SPECS = {
    "mha-bf16": spec(),
    "gqa-fp16-odd": spec(kv_heads=3, head_dim=5, dtype="float16"),
    "mqa-fp32": spec(kv_heads=1, dtype="float32"),
    "gqa-bf16-wide": spec(head_dim=32),
    "fp8-e4m3-odd": spec(kv_heads=1, head_dim=7, dtype="float8_e4m3fn"),
    "mla-fp8-e5m2": spec(latent_dim=20, dtype="float8_e5m2"),
    "mla-bf16": spec(latent_dim=18),
}


def dense(kv):
    return kv, lambda: kv


def heads_first(kv):
    other = bits(kv).permute(0, 1, 3, 2, 4).contiguous().permute(0, 1, 3, 2, 4).view(kv.dtype)
    return other, lambda: other


def per_layer(kv):
    layers = [layer.clone() for layer in kv]
    return layers, lambda: torch.stack([bits(layer) for layer in layers]).view(kv.dtype)


def pairs(kv):
    layers = [tuple(plane.clone() for plane in layer) for layer in kv]
    return layers, lambda: torch.stack([torch.stack([bits(p) for p in layer]) for layer in layers]).view(kv.dtype)


def paged(page_tokens, arrange=lambda pool: (pool, {})):
    def make(kv):
        layers, planes, tokens, heads, dim = kv.shape
        pages = -(-tokens // page_tokens)
        table = torch.randperm(pages + 3, generator=torch.Generator().manual_seed(1))[:pages].to(kv.device)
        pool = bits(kv).new_zeros(layers, planes, pages + 3, page_tokens, heads, dim)
        slots = (table[:, None] * page_tokens + torch.arange(page_tokens, device=kv.device)).flatten()[:tokens]
        pool.flatten(2, 3)[:, :, slots] = bits(kv)

        def read():
            rest = pool.flatten(2, 3).index_fill(2, slots, 0)
            assert not rest.any(), "a slot outside the table was written"
            return pool.flatten(2, 3)[:, :, slots].view(kv.dtype)

        given, options = arrange(pool.view(kv.dtype))
        return Paged(given, [*table.tolist(), -1], **options), read

    return make


def separate_pools(kv):
    """An allocation for each layer, in no order, with the pages in reverse."""
    pools = {}
    for layer in sorted(range(len(kv)), key=lambda layer: layer % 2):
        pools[layer] = bits(kv[layer]).unflatten(1, (-1, 8)).flip(1).contiguous()
    pools = [pools[layer] for layer in range(len(kv))]
    paged = Paged([pool.view(kv.dtype) for pool in pools], range(kv.shape[2] // 8)[::-1])
    return paged, lambda: torch.stack(pools).flip(2).flatten(2, 3).view(kv.dtype)


def unlike_layers(kv):
    layers = [heads_first(kv)[0][0], *kv[1:].clone()]
    return layers, lambda: torch.stack([bits(layer) for layer in layers]).view(kv.dtype)


FORMS = {
    "dense": dense,
    "heads-first": heads_first,
    "per-layer": per_layer,
    "pairs": pairs,
    "unlike-layers": unlike_layers,
    "separate-pools": separate_pools,
    "pages-of-1": paged(1),
    "pages-of-6": paged(6),
    "pages-of-32": paged(32),
    "pool-per-layer": paged(
        4, lambda pool: ([layer.permute(1, 0, 3, 2, 4) for layer in pool], {"axes": "layer page kv head token dim"})
    ),
    "token-slots": paged(
        8,
        lambda pool: (
            [list(plane) for plane in pool.flatten(2, 3).transpose(0, 1)],
            {"axes": "kv layer token head dim", "page_tokens": 8},
        ),
    ),
}


@pytest.fixture(params=["hbm", "host", "ssd"])
def tiers(request, device, store):
    extra = {"hbm": {"device": device}, "host": {}, "ssd": {"path": store}}[request.param]
    return {request.param: {"capacity": "4MiB", **extra}}


@pytest.mark.parametrize("model", SPECS.values(), ids=SPECS)
async def test_any_arrangement_goes_in_and_any_comes_out(model, device, tiers):
    kv, before = (random_kv(model, COUNT, seed, device) for seed in (0, 1))
    names = list(FORMS)
    async with open_cache(model, **tiers) as cache:
        for number, name in enumerate(names):
            stored = await cache.put(TOKENS, FORMS[name](kv)[0], tenant=name)
            assert (stored.tokens, stored.reason) == (WHOLE, None), name
            for start in (0, CHUNK, CHUNK + 5):
                out, read = FORMS[names[(number + start) % len(names)]](before.clone())
                hit = await cache.get(TOKENS, out, start=start, tenant=name)
                assert (hit.tokens, hit.by_tier) == (WHOLE, dict.fromkeys(tiers, WHOLE - start))
                pieces = before[:, :, :start], kv[:, :, start:WHOLE], before[:, :, WHOLE:]
                assert torch.equal(bits(read()), torch.cat([bits(piece) for piece in pieces], 2)), (name, start)


async def test_blocks_that_lie_in_pieces_come_back_whole(device):
    """Blocks of another size leave holes of odd lengths between them."""
    model = spec(head_dim=24)
    settings = {"hbm": {"capacity": "44KiB", "device": device}, "host": {"capacity": "100KiB"}}
    async with open_cache(model, **settings) as cache:
        for number in range(30):
            count = CHUNK * (1 + number * 7 % 6)
            kv = random_kv(model, count, number, device)
            assert (await cache.put(TOKENS[:count] + [0] * CHUNK, kv, tenant=str(number))).tokens
            hit = await cache.get(TOKENS[:count] + [0] * CHUNK, tenant=str(number))
            assert hit.tokens == count
            assert same(hit.kv, kv)


async def test_without_out_a_get_makes_a_tensor_of_what_is_held(device):
    kv = random_kv(spec(), COUNT, device=device)
    async with open_cache(spec(), hbm={"capacity": "1MiB", "device": device}) as cache:
        miss = await cache.get(TOKENS)
        assert (miss.tokens, miss.reason, miss.kv.shape) == (0, "miss", spec().shape(0))
        await cache.put(TOKENS[: 2 * CHUNK], kv)
        hit = await cache.get(TOKENS)
        assert (hit.tokens, hit.reason, hit.kv.device) == (2 * CHUNK, "miss", kv.device)
        assert same(hit.kv, kv[:, :, : 2 * CHUNK])
        later = (await cache.get(TOKENS, start=5)).kv
        assert same(later[:, :, 5:], kv[:, :, 5 : 2 * CHUNK])
        assert not bits(later[:, :, :5]).any()


async def test_the_hit_is_a_view_of_out_and_stops_where_out_does():
    kv, out = random_kv(spec(), COUNT), torch.zeros(spec().shape(2 * CHUNK + 3), dtype=torch.bfloat16)
    async with open_cache(spec()) as cache:
        await cache.put(TOKENS, kv)
        hit = await cache.get(TOKENS, out)
        assert (hit.tokens, hit.reason, hit.kv.data_ptr()) == (2 * CHUNK, None, out.data_ptr())
        assert same(hit.kv, kv[:, :, : 2 * CHUNK])
        (keys, _), *_ = (await cache.get(TOKENS, pairs(out)[0])).kv
        assert same(keys, kv[0, 0, : 2 * CHUNK])


async def test_only_whole_chunks_that_tokens_and_kv_both_cover_are_kept():
    async with open_cache(spec()) as cache:
        short = await cache.put(TOKENS, random_kv(spec(), CHUNK - 1))
        assert (short.tokens, short.reason) == (0, "partial_chunk")
        assert (await cache.put(TOKENS, random_kv(spec(), 3 * CHUNK - 1))).tokens == 2 * CHUNK
        assert (await cache.put([], random_kv(spec(), 0))) == kvtier.Stored(0, None)


async def test_a_put_does_not_read_what_lies_before_start():
    kv, other = random_kv(spec(), COUNT), random_kv(spec(), COUNT, seed=1)
    other[:, :, 2 * CHUNK :] = kv[:, :, 2 * CHUNK :]
    async with open_cache(spec()) as cache:
        assert await cache.put(TOKENS, other, start=2 * CHUNK) == kvtier.Stored(0, "missing_prefix")
        await cache.put(TOKENS[: 2 * CHUNK], kv)
        assert (await cache.put(TOKENS, other, start=2 * CHUNK + 3)).tokens == WHOLE
        assert same((await cache.get(TOKENS)).kv, kv[:, :, :WHOLE])


@pytest.mark.parametrize("shape", [(3, COUNT, 18), (3, COUNT, 1, 18)])
async def test_a_latent_needs_no_axes_of_size_one(shape):
    kv = random_kv(SPECS["mla-bf16"], COUNT)
    async with open_cache(SPECS["mla-bf16"]) as cache:
        await cache.put(TOKENS, list(kv.view(shape)))
        hit = await cache.get(TOKENS, torch.empty(shape, dtype=kv.dtype))
        assert same(hit.kv, kv.view(shape)[:, :WHOLE])


async def test_tensors_with_gradients_or_from_inference_mode_work():
    kv = torch.randn(spec(dtype="float32").shape(COUNT), requires_grad=True)
    with torch.inference_mode():
        out = torch.zeros_like(kv)
    async with open_cache(spec(dtype="float32")) as cache:
        await cache.put(TOKENS, kv * 1)
        assert torch.equal((await cache.get(TOKENS, out)).kv, kv[:, :, :WHOLE])


@pytest.mark.parametrize("as_pool", [False, True])
async def test_zero_copy_uses_aligned_tensors_in_place_and_stages_the_others(store, as_pool):
    model = spec(head_dim=128)  # eight tokens of one layer's keys are a memory page
    kv = random_kv(model, WHOLE)

    def at(offset):
        region = torch.frombuffer(mmap.mmap(-1, kv.nbytes + 4096), dtype=torch.uint8)
        tensor = region[offset : offset + kv.nbytes].view(kv.dtype).view(kv.shape)
        return tensor, Paged(tensor.unflatten(2, (-1, 8)), range(WHOLE // 8)[::-1]) if as_pool else tensor

    async with open_cache(model, ssd={"path": store, "capacity": "16MiB"}) as cache:
        for offset in (0, 64):
            (source, given), (dest, out) = at(offset), at(offset)
            source.copy_(kv)
            await cache.put(TOKENS, given, zero_copy=True, tenant=str(offset))
            assert (await cache.get(TOKENS, out, zero_copy=True, tenant=str(offset))).tokens == WHOLE
            assert same(dest, kv)
            assert [bool(cache.stats()[call]["zero_copy_fallbacks"]) for call in ("put", "get")] == [bool(offset)] * 2
        staged, out = at(64)
        await cache.get(TOKENS, out, tenant="0")
        assert same(staged, kv)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


KV = random_kv(spec(), COUNT)
POOL = random_kv(spec(), 8 * CHUNK).unflatten(2, (8, CHUNK))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.put(TOKENS, KV[:2]), r"shape \[2, 2, 88, 2, 8\], but the spec needs \[3, 2, tokens, 2, 8\]"),
        (lambda c: c.put(TOKENS, KV.transpose(2, 3)), "has shape"),
        (lambda c: c.put(TOKENS, KV[0]), "has shape"),
        (lambda c: c.put(TOKENS, KV.half()), "dtype torch.float16, but the spec's dtype is torch.bfloat16"),
        (lambda c: c.put(TOKENS, KV.to("meta")), "on the device meta"),
        (lambda c: c.put(TOKENS, KV.to_sparse()), "sparse"),
        (lambda c: c.put(TOKENS, KV.float().numpy()), "must be a torch tensor"),
        (lambda c: c.put(TOKENS, None), "must be a torch tensor"),
        (lambda c: c.put(TOKENS, list(KV[:2])), "has 2 entries, but its layer axis needs 3"),
        (lambda c: c.put(TOKENS, [KV[0], KV[1], KV[2, :, :CHUNK]]), "one shape"),
        (lambda c: c.put(TOKENS, [list(KV[0]), KV[1], KV[2]]), r"kv\[1\] must be a list"),
        (lambda c: c.put(TOKENS, freed(KV.clone())), "no memory of its own"),
        (lambda c: c.put([-1, *TOKENS], KV), r"tokens\[0\] is -1, which is negative"),
        (lambda c: c.put([1, 2.0], KV), r"tokens\[1\] is a float"),
        (lambda c: c.put(torch.ones(COUNT), KV), "must be integers"),
        (lambda c: c.put(torch.tensor([TOKENS]), KV), r"not shape \[1, 88\]"),
        (lambda c: c.put("a prompt", KV), "not str"),
        (lambda c: c.put(TOKENS, KV, start=COUNT + 1), "start is 89"),
        (lambda c: c.put(TOKENS, KV, start=-1), "start must be"),
        (lambda c: c.put(TOKENS, KV, adapter=3), "adapter must be"),
        (lambda c: c.get(TOKENS, KV[:1].expand_as(KV)), "not writable"),
        (lambda c: c.get(TOKENS, [KV[0].clone()] * 3), "not writable"),
        (lambda c: c.get(TOKENS, KV.float()), "out has dtype"),
        (lambda c: c.get(TOKENS, Paged(POOL, [0, 1, 8])), r"block_table\[2\] is 8, but the pool has pages 0 to 7"),
        (lambda c: c.get(TOKENS, Paged(POOL, [0, -1, 2])), r"block_table\[1\] is -1"),
        (lambda c: c.get(TOKENS, Paged(POOL, [0, 1, 0])), "names a page twice"),
        (lambda c: c.get(TOKENS, Paged(POOL, [0.5])), "block_table must be integers"),
        (lambda c: c.get(TOKENS, Paged(POOL, [0], axes="layer page token")), "lacks 'kv'"),
        (lambda c: c.get(TOKENS, Paged(POOL, [0], axes="blocks")), "Name each axis once"),
        (lambda c: c.get(TOKENS, Paged(POOL, [0], page_tokens=4)), "pages have 16 tokens"),
        (lambda c: c.get(TOKENS, Paged(KV.clone(), [0], axes="layer kv token head dim")), "needs page_tokens"),
        (lambda c: kvtier.KVCache("org/model"), "spec must be"),
        (lambda c: kvtier.KVCache(spec(layers=10**6)), "Lower chunk_tokens"),
    ],
)
async def test_bad_input_names_its_cause_and_loses_nothing(call, cause):
    async with open_cache(spec(), host={"capacity": "20KiB"}) as cache:
        await cache.put(TOKENS, KV)
        with pytest.raises(KVTierError, match=cause):
            await call(cache)
        assert same((await cache.get(TOKENS)).kv, KV[:, :, :WHOLE])
