"""Hits of hybrid models: where they end, what happens when a window or a state is lost, and what covers those."""

import asyncio
import mmap
import random
from contextlib import nullcontext

import pytest
import torch

import kvtier
from kvtier import Part
from kvtier.keys import SIDE_BLOCK, SideChain
from kvtier.policy.purge.coverage import covers_call
from kvtier.policy.purge.lineage import Lineage
from kvtier.policy.purge.rules import Kind, Target, TargetIndex
from tests.support.blocks import KIB, MIB, settled, tier, until
from tests.support.drives import Faults, is_index
from tests.support.hybrids import (
    CONV,
    EVERY_KIND,
    FULL,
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
from tests.support.tensors import CHUNK, open_cache, same

A = prompt("a", 8)
STATEFUL, WINDOWED = hybrid(FULL, SSM), hybrid(FULL, LONG)
TWO_BLOCK_STATE = hybrid(FULL, CONV, Part("ssm", 1, (MIB,), "float32", state=True))
HOST = {"capacity": 16 * MIB}


def on_flash(model, store, ssd=None, **settings):
    return open_cache(model, ssd={"path": store, "capacity": 64 * MIB} | (ssd or {}), **settings)


def signature(model, name, tokens):
    """Return some bytes of the state or the last row that these tokens leave."""
    tensor = computed(model, tokens)[name]
    return (tensor if name in ("ssm", "conv") else tensor[0, 0, -1]).view(torch.uint8).numpy().tobytes()[:48]


def is_on_disk(store, content, *, damage=False):
    with (store / "kvtier.store").open("r+b") as file, mmap.mmap(file.fileno(), 0) as raw:
        if (at := raw.find(content)) >= 0 and damage:
            raw[at] ^= 1
            raw.flush()
    return at >= 0


async def with_states_at(model, store, *chunks):
    async with on_flash(model, store) as cache:
        for count in chunks:
            await save(cache, A, count * CHUNK)


async def test_a_hit_ends_at_the_last_state_up_to_stop():
    async with open_cache(STATEFUL) as cache:
        for chunks in (2, 5):
            await save(cache, A, chunks * CHUNK)
        assert await cache.put(A, computed(STATEFUL, A) | {"ssm": None}) == kvtier.Stored(len(A), None)
        assert await cache.positions(A) == [2 * CHUNK, 5 * CHUNK]
        for stop, chunks in ((None, 5), (5 * CHUNK, 5), (5 * CHUNK - 1, 2), (2 * CHUNK - 1, 0)):
            assert cache.lookup(A, stop=stop) == await cache.find(A, stop=stop) == chunks * CHUNK
            assert (await restore(cache, A, stop=stop)).tokens == chunks * CHUNK
        explanation = await cache.explain(A)
        assert (explanation.tokens, explanation.cause) == (5 * CHUNK, "never_stored")
        assert "window or state" in explanation.detail


async def test_a_hit_says_where_prompts_branch_and_a_state_there_serves_the_next():
    second, third = (prompt(name, 2, A[: 3 * CHUNK]) for name in "bc")
    async with open_cache(STATEFUL) as cache:
        await save(cache, A)
        hit = await restore(cache, second)
        assert (hit.tokens, hit.matched, hit.reason) == (0, 3 * CHUNK, "miss")
        await save(cache, second, hit.matched, start=hit.matched)
        assert (await restore(cache, third)).tokens == 3 * CHUNK
        counted = cache.stats()["get"]
        assert (counted["calls"], counted["asked_blocks"], counted["blocks"]) == (2, 10, 3)


async def test_with_room_a_window_allows_a_hit_at_every_chunk():
    async with open_cache(hybrid(FULL, SHORT, LONG)) as cache:
        await save(cache, A)
        assert await cache.positions(A) == list(range(CHUNK, len(A) + 1, CHUNK))
        for stop in range(CHUNK, len(A), CHUNK):
            assert (await restore(cache, A, stop=stop)).tokens == stop


async def test_a_get_from_start_needs_and_touches_nothing_before_it():
    model, start = hybrid(*EVERY_KIND), 6 * CHUNK + 4
    async with open_cache(model) as cache:
        await save(cache, A)
        hit = await cache.get(A, out := blank(model, len(A)), start=start)
    assert hit.tokens == len(A)
    check_restored(model, A, out, len(A), start)
    assert all(is_blank(out[part.name][:, :, : start // part.every]) for part in model.parts if not part.state)


@pytest.mark.parametrize("rows_stay", [True, False])
async def test_the_part_of_a_window_that_a_get_left_unfilled_is_never_stored(rows_stay):
    """The caller goes on in the tensors of its get, and puts them back whole."""
    longer, end = prompt("more", 1, A), len(A)
    async with open_cache(WINDOWED) as cache:
        kv = computed(WINDOWED, A)
        only_the_last = kvtier.Paged(kv["long"].unflatten(2, (-1, CHUNK)), [-1] * 5 + [5, 6, 7])
        await cache.put(A, kv | {"long": only_the_last})
        hit = await cache.get(longer, out := blank(WINDOWED, len(longer)))
        assert hit.tokens == end
        for name, whole in computed(WINDOWED, longer).items():
            out[name][:, :, end:] = whole[:, :, end:]
        if not rows_stay:
            await cache.purge(everything=True)
        await cache.put(longer, out, stop=3 * CHUNK)
        assert (await cache.put(longer, out)).tokens == len(longer)
        for position in await cache.positions(longer):
            assert (await restore(cache, longer, stop=position)).tokens == position >= end


@pytest.mark.parametrize(
    ("model", "name", "damaged_chunk", "chunks"),
    [(STATEFUL, "ssm", 8, 5), (STATEFUL, "full", 7, 5), (STATEFUL, "full", 4, 2), (WINDOWED, "long", 7, 6)],
)
async def test_damage_falls_back_to_an_earlier_position(model, name, damaged_chunk, chunks, store):
    await with_states_at(model, store, 2, 5, 8)
    assert is_on_disk(store, signature(model, name, A[: damaged_chunk * CHUNK]), damage=True)
    async with on_flash(model, store) as cache:
        hit = await restore(cache, A)
        assert (hit.tokens, hit.reason) == (chunks * CHUNK, "damaged")
        await settled(cache)
        await save(cache, A)
        assert (await restore(cache, A)).tokens == len(A)


@pytest.mark.parametrize("start", [0, 2 * CHUNK])
@pytest.mark.parametrize("name", ["full", "conv", "ssm"])
async def test_a_get_that_fails_leaves_no_state_of_another_position(name, start, store):
    await with_states_at(TWO_BLOCK_STATE, store, 8)
    assert is_on_disk(store, signature(TWO_BLOCK_STATE, name, A), damage=True)
    out, own = blank(TWO_BLOCK_STATE, len(A)), computed(TWO_BLOCK_STATE, A[: 2 * CHUNK])
    before = {name: own[name] if start else torch.zeros_like(own[name]) for name in ("conv", "ssm")}
    async with on_flash(TWO_BLOCK_STATE, store) as cache:
        hit = await cache.get(A, out := out | {name: state.clone() for name, state in before.items()}, start=start)
    assert (hit.tokens, hit.by_tier, hit.reason) == (start, {}, "damaged")
    assert all(same(out[name], state) for name, state in before.items())


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
async def test_a_hung_drive_ends_the_get_and_nothing_is_written_afterwards(ending, store, monkeypatch):
    await with_states_at(STATEFUL, store, 2, 8)
    faults = Faults(monkeypatch)
    async with on_flash(STATEFUL, store) as cache:
        faults.hung, faults.only = {"read"}, lambda commands: not is_index(commands)
        out = blank(STATEFUL, len(A))
        getting = asyncio.ensure_future(cache.get(A, out, timeout=0.2 if ending == "timeout" else 60))
        if ending == "cancel":
            await until(lambda: len(faults.waiting) > 1)
            getting.cancel()
            await asyncio.wait([getting])
        else:
            assert ((hit := await getting).tokens, hit.reason) == (0, "timeout")
        faults.release()
        await settled(cache)
        assert all(map(is_blank, out.values()))


async def test_a_close_lets_a_put_store_its_state_too(store):
    cache = on_flash(STATEFUL, store)
    await cache.open()
    putting = asyncio.ensure_future(cache.put(A, computed(STATEFUL, A)))
    await asyncio.sleep(0)
    await cache.close()
    assert await putting == kvtier.Stored(len(A), None)
    async with on_flash(STATEFUL, store) as cache:
        assert (await restore(cache, A)).tokens == len(A)


async def test_a_put_whose_state_finds_no_room_says_so():
    async with open_cache(TWO_BLOCK_STATE, host={"capacity": MIB}) as cache:
        assert await save(cache, A) == kvtier.Stored(0, "full")
        assert (await restore(cache, A)).matched == len(A)


async def test_a_state_is_admitted_to_flash_as_its_rows_are(store):
    async with on_flash(STATEFUL, store, {"min_prefix_tokens": 4 * CHUNK}, host=HOST) as cache:
        await save(cache, A, 2 * CHUNK)
        assert await cache.flush()
        assert tier(cache, "ssd")["writes"] == 0
        await save(cache, A)
        assert await cache.flush()
        assert tier(cache, "ssd")["writes"] == 8 + 1


@pytest.mark.parametrize("is_open", [True, False], ids=["at once", "after a restart"])
@pytest.mark.parametrize(
    ("purge", "left"),
    [
        ({"tenant": "acme"}, []),
        ({"everything": True}, []),
        ({"prefix": A, "prefix_tenant": "acme"}, []),
        ({"prefix": A, "prefix_tenant": "acme", "start": 4 * CHUNK}, [2, 4]),
        ({"prefix": A, "prefix_tenant": "acme", "start": 4 * CHUNK - 1}, [2]),
    ],
)
async def test_a_purge_erases_the_states_of_what_it_names_and_no_others(purge, left, is_open, store):
    async with on_flash(STATEFUL, store, host=HOST) as cache:
        for chunks in (2, 4, 8):
            await save(cache, A, chunks * CHUNK, tenant="acme")
        await cache.flush()
        if is_open:
            await cache.purge(**purge)
            assert tier(cache, "host")["blocks"] == len(left) + purge.get("start", 0) // CHUNK
    async with on_flash(STATEFUL, store) as cache:
        if not is_open:
            await cache.purge(**purge)
        assert await cache.positions(A, tenant="acme") == [chunks * CHUNK for chunks in left]
    assert [n for n in (2, 4, 8) if is_on_disk(store, signature(STATEFUL, "ssm", A[: n * CHUNK]))] == left


@pytest.mark.parametrize("turns", range(0, 24, 3))
async def test_a_purge_at_any_moment_of_a_put_leaves_no_state_behind_without_its_rows(turns, store):
    async with on_flash(STATEFUL, store, host=HOST) as cache:
        putting = asyncio.ensure_future(save(cache, A, tenant="acme"))
        for _ in range(turns + 1):
            await asyncio.sleep(0)
        await cache.purge(tenant="acme")
        await putting
        await settled(cache)
        assert tier(cache, "host")["blocks"] == 0
    assert not is_on_disk(store, signature(STATEFUL, "ssm", A))


@pytest.mark.parametrize(("branch", "is_covered"), [(b"second", True), (b"other", False)])
def test_a_purge_covers_a_call_whose_side_blocks_no_tier_has_yet(branch, is_covered):
    root, second, side = (name.ljust(16, b".") for name in (b"first", b"second", b"side"))
    chain = SideChain([side], bytes(16), bytes(16), parents=[second], roots=[root], depths=[2 | SIDE_BLOCK])
    targets = TargetIndex.of([Target(Kind.BRANCH, branch.ljust(16, b"."), root, 1)])
    assert covers_call(targets, chain, [], Lineage([])) == is_covered


async def test_windows_and_states_expire_with_their_rows():
    async with open_cache(hybrid(*EVERY_KIND), host=HOST | {"ttl": 0.2}) as cache:
        await save(cache, A)
        assert tier(cache, "host")["writes"] > 8
        await until(lambda: tier(cache, "host")["blocks"] == 0)


async def test_states_count_against_their_tenants_quota():
    model = hybrid(FULL, Part("ssm", 1, (64 * KIB,), "uint8", state=True))
    async with open_cache(model, host={"capacity": MIB}, quota={"tenant_share": 0.25}) as cache:
        for name in "abcdefgh":
            assert (await save(cache, prompt(name, 1), tenant="acme")).reason is None
        assert tier(cache, "host")["used_bytes"] <= MIB // 4


async def test_a_finished_conversation_leaves_first_with_its_states():
    others = [prompt(name, 8) for name in "bc"]
    async with open_cache(STATEFUL, host={"capacity": 216 * KIB}) as cache:
        await save(cache, others[0])
        for chunks in (4, 8):
            await save(cache, A, chunks * CHUNK)
        cache.done(A)
        await save(cache, others[1])
        assert [cache.lookup(tokens) for tokens in (A, *others)] == [0, len(A), len(A)]


async def test_a_waiting_request_has_its_checkpoint_prefetched(store):
    model = hybrid(*EVERY_KIND)
    await with_states_at(model, store, 5)
    async with on_flash(model, store, host=HOST) as cache:
        request = cache.request(A)
        await until(lambda: tier(cache, "host")["blocks"] == 5 + 1 + 1 + 3)
        read = cache.stats()["links"]["ssd_read"]["moved_bytes"]
        hit = await request.get(out := blank(model, len(A)))
        check_restored(model, A, out, 5 * CHUNK)
        assert (hit.by_tier, cache.stats()["links"]["ssd_read"]["moved_bytes"]) == ({"host": 5 * CHUNK}, read)
        request.extend([7])
        assert (await request.put(computed(model, A), start=hit.tokens, stop=len(A))).tokens == len(A)
        request.close()


async def test_a_waiting_request_keeps_its_checkpoint_while_others_fill_the_tier():
    async with open_cache(STATEFUL, host={"capacity": 216 * KIB}) as cache:
        await save(cache, A)
        request = cache.request(A)
        for name in "bcdefg":
            await save(cache, tokens := prompt(name, 8))
            await restore(cache, tokens)
        assert (await request.get(blank(STATEFUL, len(A)))).tokens == len(A)
        request.close()


@pytest.mark.parametrize("since", ["nothing", "a step", "extend"])
async def test_a_request_stores_a_state_without_stop_only_if_it_knows_its_position(since):
    async with open_cache(STATEFUL) as cache, cache.request(A) as request:
        if since == "a step":
            request.report_prefill(2 * CHUNK, 1.0)
        elif since == "extend":
            request.extend([7])
        with nullcontext() if since == "nothing" else pytest.raises(kvtier.KVTierError, match="Pass that as stop="):
            await request.put(computed(STATEFUL, A))
        assert cache.lookup(A) == (len(A) if since == "nothing" else 0)


@pytest.mark.parametrize(("model", "is_declined"), [(STATEFUL, False), (TWO_BLOCK_STATE, True)])
async def test_the_state_counts_in_the_choice_between_loading_and_recomputing(model, is_declined, store):
    """At this rate the rows take 0.1 s, and the larger state 4 s."""
    await with_states_at(model, store, 8)
    async with on_flash(model, store, transfer={"ssd_read_rate": "1MiB/s"}) as cache, cache.request(A) as request:
        request.report_prefill(len(A), 1.0)
        hit = await request.get(blank(model, len(A)))
        assert (hit.tokens, hit.reason) == ((0, "slower_than_recompute") if is_declined else (len(A), None))
        assert (tier(cache, "ssd")["read_bytes"] == 0) == is_declined


@pytest.mark.valkey
async def test_another_node_gets_windows_and_states_and_a_purge_reaches_them(valkey, store):
    model, shared = hybrid(*EVERY_KIND), {"url": valkey.url, "timeout": 20}
    async with open_cache(model, host=HOST, shared=shared) as cache:
        for chunks in (3, 8):
            await save(cache, A, chunks * CHUNK)
        assert await cache.flush()
    async with on_flash(model, store, host=HOST, shared=shared) as cache:
        assert await cache.positions(A) == [3 * CHUNK, len(A)]
        assert (await restore(cache, A)).by_tier == {"shared": len(A)}
    async with on_flash(model, store) as cache:
        assert (await restore(cache, A)).by_tier == {"ssd": len(A)}
    async with open_cache(model, shared=shared) as cache:
        await cache.purge(prefix=A, start=3 * CHUNK)
        assert (await restore(cache, A)).tokens == 3 * CHUNK
        assert await cache.put(A, computed(model, A) | {"conv": None, "ssm": None}) == kvtier.Stored(len(A), None)
        assert await cache.positions(A) == [3 * CHUNK]


@pytest.mark.parametrize("seed", range(3))
async def test_racing_conversations_in_small_tiers_never_get_a_wrong_byte(seed, store):
    model, chance, hits = hybrid(*EVERY_KIND), random.Random(seed), []
    prompts = [prompt(f"{first}{second}", 3, prompt(first, 2)) for first in "abc" for second in "xyz"]

    async def client(cache):
        for _ in range(15):
            tokens, action = chance.choice(prompts), chance.random()
            if action < 0.45:
                await save(cache, tokens, chance.randint(1, 5) * CHUNK)
            elif action < 0.9:
                hits.append((await restore(cache, tokens, stop=chance.randint(1, 6) * CHUNK)).tokens)
            elif action < 0.96:
                cache.done(tokens)
            else:
                await cache.purge(prefix=tokens, start=chance.randrange(5) * CHUNK)

    tiers = {"host": {"capacity": 256 * KIB}, "eviction": ["auto", "lru", "arc", "learned"][seed % 4]}
    for _ in range(2):
        async with on_flash(model, store, {"capacity": 2 * MIB}, **tiers) as cache:
            await asyncio.gather(*(client(cache) for _ in range(3)))
            await settled(cache)
    assert any(hits)
