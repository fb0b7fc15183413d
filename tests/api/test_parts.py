"""Specs with parts: what they describe, the forms that their tensors take, and what is refused."""

import dataclasses

import pydantic
import pytest
import torch

import kvtier
from kvtier import KVTierError, Paged, Part
from tests.support.blocks import MIB, page_aligned, tier
from tests.support.hybrids import (
    CONV,
    EVERY_KIND,
    FULL,
    INDEX,
    LONG,
    SHORT,
    SSM,
    blank,
    check_restored,
    computed,
    hybrid,
    is_blank,
    prompt,
    restore,
    save,
)
from tests.support.tensors import CHUNK, bits, open_cache, random_kv, same, spec

A = prompt("a", 6)
MODELS = {
    "every kind": EVERY_KIND,
    "rows": (FULL, INDEX),
    "windows alone": (SHORT, LONG, dataclasses.replace(LONG, name="scales", shape=(3,), dtype="int8")),
    "states alone": (CONV, SSM),
}


def settings(tiers, path):
    known = {"hbm": {"capacity": MIB, "device": "cpu"}, "host": {"capacity": MIB}}
    return {name: known.get(name, {"path": path, "capacity": 64 * MIB}) for name in tiers.split()}


def as_lists(part, tensor):
    return list(tensor.clone()), lambda kv: torch.stack(kv)


def transposed(part, tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1), lambda kv: kv


def paged(part, tensor):
    if part.state:
        pool = torch.stack([tensor] * 3, 1)
        pool[:, :2].view(torch.uint8).zero_()
        return Paged(list(pool), [2]), lambda _: pool[:, 2]
    pages = tensor.unflatten(2, (-1, 2))
    pool = bits(pages).flip(2).view(tensor.dtype)
    return Paged(pool, range(pool.shape[2])[::-1]), lambda _: bits(pool).flip(2).view(pool.dtype).flatten(2, 3)


@pytest.mark.parametrize("tiers", ["host", "hbm", "ssd", "hbm host ssd"])
@pytest.mark.parametrize("model", MODELS)
async def test_every_kind_of_part_comes_back_exactly(model, tiers, tmp_path):
    async with open_cache(hybrid(*MODELS[model]), **settings(tiers, tmp_path)) as cache:
        assert await save(cache, A) == kvtier.Stored(len(A), None)
        hit = await restore(cache, [*A, 1, 2, 3])
        assert (hit.tokens, hit.matched, hit.reason) == (len(A), len(A), None)
        check_restored(cache.spec, A, (await cache.get(A)).kv, len(A))
    if "ssd" in tiers:
        async with open_cache(hybrid(*MODELS[model][::-1]), **settings(tiers, tmp_path)) as cache:
            assert (await restore(cache, A)).by_tier == {"ssd": len(A)}
            read_bytes = tier(cache, "ssd")["read_bytes"]
            assert (await restore(cache, A)).by_tier == {tiers.split()[0]: len(A)}
            assert (tier(cache, "ssd")["read_bytes"] == read_bytes) == ("host" in tiers)


@pytest.mark.parametrize("source", [as_lists, transposed, paged])
@pytest.mark.parametrize("dest", [as_lists, transposed, paged])
async def test_each_part_takes_any_form(source, dest):
    model = hybrid(*EVERY_KIND)
    kv, out = computed(model, A), blank(model, len(A))
    dests = {part.name: dest(part, out[part.name]) for part in model.parts}
    async with open_cache(model) as cache:
        await cache.put(A, {part.name: source(part, kv[part.name])[0] for part in model.parts})
        assert (await cache.get(A, {name: own for name, (own, _) in dests.items()})).tokens == len(A)
    check_restored(model, A, {name: dense(own) for name, (own, dense) in dests.items()}, len(A))


async def test_rows_without_a_kv_axis_may_leave_it_out():
    model = hybrid(INDEX, LONG)
    kv = computed(model, A)
    async with open_cache(model) as cache:
        await cache.put(A, {"index": kv["index"][:, 0, :, 0], "long": kv["long"][:, 0]})
        assert (await restore(cache, A)).tokens == len(A)


@pytest.mark.parametrize("form", [as_lists, transposed, paged])
@pytest.mark.parametrize("conv_form", [as_lists, transposed])
async def test_a_state_larger_than_a_block_and_than_a_segment_comes_back(form, conv_form, tmp_path):
    model = hybrid(FULL, CONV, large := Part("ssm", 5, (3, 512, 256), "float32", state=True))
    kv = computed(model, A)
    async with open_cache(model, **settings("ssd", tmp_path)) as cache:
        await cache.put(A, kv | {"ssm": form(large, kv["ssm"])[0], "conv": conv_form(CONV, kv["conv"])[0]})
        assert tier(cache, "ssd")["blocks"] == 6 + 3
        assert (await restore(cache, A)).tokens == len(A)


async def test_whole_pages_of_several_parts_are_lent_to_the_drive(tmp_path):
    model = hybrid(
        *(Part(n, 2, (1024,), "float32", **kind) for n, kind in zip("abc", [{}, {}, {"state": True}], strict=True))
    )

    def on_pages(kv):
        memory = page_aligned([tensor.numpy().tobytes() for tensor in kv.values()])
        return {
            n: torch.frombuffer(m, dtype=t.dtype).view(t.shape) for (n, t), m in zip(kv.items(), memory, strict=True)
        }

    async with open_cache(model, **settings("ssd", tmp_path)) as cache:
        await cache.put(A, on_pages(computed(model, A)), zero_copy=True)
        await cache.get(A, out := on_pages(blank(model, len(A))), zero_copy=True)
        check_restored(model, A, out, len(A))
        assert cache.stats()["get"]["zero_copy_fallbacks"] == 0


async def test_a_get_writes_only_the_windows_that_its_hit_needs():
    async with open_cache(hybrid(FULL, SHORT, LONG)) as cache:
        await save(cache, A)
        await cache.get(A, out := blank(cache.spec, len(A)), stop=5 * CHUNK + 3)
    check_restored(cache.spec, A, out, 5 * CHUNK)
    for name, first in (("short", 5 * CHUNK - 6), ("long", 2 * CHUNK)):
        assert is_blank(out[name][:, :, :first])
        assert is_blank(out[name][:, :, 5 * CHUNK :])


async def test_a_window_needs_pages_only_where_the_model_attends():
    model = hybrid(FULL, LONG)
    out, table = blank(model, len(A)), [-1] * (len(A) - 40) + list(range(40))
    window = Paged(out["long"][:, :, -40:], table, axes="layer kv token head dim", page_tokens=1)
    async with open_cache(model) as cache:
        await save(cache, A)
        assert (await cache.get(A, out | {"long": window})).tokens == len(A)
        check_restored(model, A, out, len(A))
        assert (await cache.get(A, out | {"long": window}, stop=len(A) - 1)).tokens == 0


async def test_pages_shows_each_part_of_rows_in_place():
    async with open_cache(hybrid(FULL, INDEX), **settings("hbm", None)) as cache:
        await save(cache, A)
        async with cache.request(A) as request:
            shown = (await request.pages()).kv
            dense = {n: bits(own.pool)[:, :, own.block_table].flatten(2, 3) for n, own in shown.items()}
            check_restored(cache.spec, A, dense, len(A))
    async with open_cache(hybrid(FULL, SSM), **settings("hbm", None)) as cache, cache.request(A) as request:
        with pytest.raises(KVTierError, match="'ssm' is a window or a state"):
            request.pages()


def without(name):
    return lambda kv: {own: tensor for own, tensor in kv.items() if own != name}


def changing(name, change):
    return lambda kv: kv | {name: change(kv[name])}


def ring(tensor):
    return Paged(tensor.unflatten(2, (-1, CHUNK)), [0, 1, 2, 3] * 2)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (without("ssm"), {}, "lacks the part 'ssm'"),
        (without("index"), {}, "lacks the part 'index'"),
        (changing("full", lambda _: None), {}, "lacks the part 'full'"),
        (changing("conv", lambda _: None), {}, "has 'ssm' without 'conv'"),
        (lambda kv: kv | {"extra": kv["ssm"]}, {}, "'extra', which the spec lacks"),
        (lambda kv: kv["full"], {}, "must map each part's name"),
        (changing("ssm", lambda own: own[:, :1]), {}, r"kv\['ssm'\] has shape \[3, 1, 8, 16\]"),
        (changing("ssm", lambda own: own.bfloat16()), {}, r"kv\['ssm'\] has dtype"),
        (changing("long", lambda own: own[:, 0, :, 0]), {}, r"kv\['long'\] has shape"),
        (changing("long", lambda own: own[:, :, -40:]), {}, r"kv\['long'\] ends at token 40"),
        (changing("long", ring), {}, r"kv\['long'\].block_table names a page twice"),
        (changing("ssm", lambda own: Paged(own[:, None], [0, 0])), {}, "must name one page"),
        (changing("ssm", lambda own: Paged(own[:, None], [1])), {}, r"kv\['ssm'\].block_table\[0\] is 1"),
        (changing("full", lambda own: own[:, :, :CHUNK]), {}, "the rows end before that"),
        (dict, {"stop": 2 * CHUNK + 1}, r"kv\['conv'\] is the state after 33 tokens, which is no multiple"),
        (dict, {"stop": 7 * CHUNK}, "the tokens or the rows end before that"),
    ],
)
async def test_a_bad_put_is_refused_by_name_and_stores_nothing(change, options, cause):
    async with open_cache(hybrid(*EVERY_KIND)) as cache:
        with pytest.raises(KVTierError, match=cause):
            await cache.put(A, change(computed(cache.spec, A)), **options)
        assert tier(cache, "host")["blocks"] == 0


async def test_a_get_needs_every_part():
    async with open_cache(hybrid(FULL, SSM)) as cache:
        with pytest.raises(KVTierError, match="out lacks the part 'ssm'"):
            await cache.get(A, blank(cache.spec, len(A)) | {"ssm": None})
    async with open_cache(hybrid(FULL, LONG)) as cache:
        with pytest.raises(KVTierError, match=r"out\['long'\] ends at token 40"):
            await cache.get(A, blank(cache.spec, len(A)) | {"long": blank(cache.spec, 40)["long"]})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Part("a", 1, (2,), "uint8", window=4, state=True), "only one of every, window and state"),
        (lambda: Part("a", 1, (2, 0), "uint8"), "shape"),
        (lambda: Part("a", 1, (2,) * 4, "uint8"), "shape"),
        (lambda: Part("a", 0, (2,), "uint8"), "layers"),
        (lambda: Part("a", 1, (2,), "uint8", window=1), "window"),
        (lambda: hybrid(FULL, FULL), "two parts have the name 'full'"),
        (lambda: hybrid(FULL, dtype="float16"), "dtype cannot go with parts"),
        (lambda: hybrid(), "give layers and dtype, or parts"),
        (lambda: hybrid(FULL, dcp_rank=2, dcp_size=2), "must be below dcp_size"),
    ],
)
def test_a_bad_part_names_its_cause(make, cause):
    with pytest.raises(pydantic.ValidationError, match=cause):
        make()


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (dataclasses.replace(INDEX, every=5), "'index' has a row for every 5 tokens"),
        (Part("big", 1, (2**31,), "uint8", state=True), "'big' takes more than the limit"),
        (Part("many", 2**40, (1,), "uint8", state=True), "more than the limit of 16 GiB"),
    ],
)
def test_parts_that_no_block_can_hold_are_refused(part, cause):
    with pytest.raises(KVTierError, match=cause):
        open_cache(hybrid(part))


def test_bytes_per_token_counts_only_the_rows_that_a_whole_prefix_keeps():
    assert hybrid(*EVERY_KIND).bytes_per_token == 3 * 2 * 2 * 32 * 2 + 7


@pytest.mark.parametrize(
    "changes", [{"name": "x"}, {"layers": 1}, {"shape": (8, 4)}, {"dtype": "int8"}, {"window": 40}, {"window": None}]
)
async def test_another_part_gives_no_hit(changes, tmp_path):
    for part, found in ((LONG, 0), (dataclasses.replace(LONG, **changes), 0), (LONG, len(A))):
        async with open_cache(hybrid(FULL, part), **settings("ssd", tmp_path)) as cache:
            assert await cache.find(A) == found
            await save(cache, A)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
async def test_each_context_parallel_rank_gets_its_own_bytes(dtype, tmp_path):
    for rank in (0, 1):
        model = spec(latent_dim=656, dtype=dtype, tp_size=2, tp_rank=rank, dcp_size=2, dcp_rank=rank)
        async with open_cache(model, **settings("ssd", tmp_path)) as cache:
            await cache.put(A, shard := random_kv(model, len(A), seed=rank))
            assert same((await cache.get(A)).kv, shard)
