"""What a cache's puts say about their checkpoints, seen by which of them outlast a full tier's evictions."""

import pytest

import kvtier
from kvtier import Part
from kvtier.eviction import POLICIES
from tests.support import blocks
from tests.support.blocks import KIB, MIB, payloads, tier
from tests.support.hybrids import blank, computed, hybrid, prompt, restore, save
from tests.support.tensors import CHUNK, open_cache

PAGE = 4 * KIB
ROWS, STATE = Part("rows", 1, (PAGE // CHUNK,), "uint8"), Part("state", 1, (4 * PAGE,), "uint8", state=True)
WINDOW = Part("window", 1, (PAGE // CHUNK,), "uint8", window=CHUNK)
MODEL, A = hybrid(ROWS, STATE), prompt("a", 8)


def spare_bytes(cache, name="host"):
    return tier(cache, name)["eviction"]["spare_bytes"]


@pytest.mark.parametrize("eviction", POLICIES)
@pytest.mark.parametrize(
    ("phase", "answer_ends"), [("decode", (3, 4, 5)), ("prefill", (5,))], ids=["in steps", "without a hint"]
)
async def test_a_turn_that_rewrites_the_answer_hits_at_the_end_of_the_prompt(phase, answer_ends, eviction):
    async with open_cache(MODEL, eviction=eviction, host={"capacity": 18 * PAGE}) as cache:
        await save(cache, A, 2 * CHUNK)
        for end in answer_ends:
            await save(cache, A, end * CHUNK, phase=phase)
        await save(cache, prompt("other", 1))
        assert await cache.positions(A) == [2 * CHUNK, 5 * CHUNK]
        assert spare_bytes(cache) == 0
        assert (await restore(cache, prompt("rewritten", 3, A[: 2 * CHUNK]))).tokens == 2 * CHUNK


async def test_a_turn_that_goes_on_from_the_answer_makes_both_older_checkpoints_spare():
    async with open_cache(MODEL) as cache:
        await save(cache, A, 2 * CHUNK)
        await save(cache, A, 4 * CHUNK, phase="decode")
        await restore(cache, A)
        await save(cache, A)
        assert spare_bytes(cache) == 2 * 4 * PAGE


@pytest.mark.parametrize(("is_full", "states_written"), [(False, 4), (True, 2)])
async def test_a_state_at_every_step_of_a_prefill_does_not_wear_a_full_store(is_full, states_written, store):
    """The steps end at a branch, in mid-prompt twice, and at the end."""
    tokens = prompt("b", 6, A[: 2 * CHUNK])
    async with open_cache(MODEL, host={"capacity": MIB}, ssd={"path": store, "capacity": MIB}) as cache:
        for number in range(50 * is_full):
            await save(cache, prompt(str(number), 1))
        await save(cache, A)
        await cache.flush()
        before_bytes = tier(cache, "ssd")["written_bytes"]
        async with cache.request(tokens) as request:
            for stop in range(2 * CHUNK, len(tokens) + 1, 2 * CHUNK):
                assert await request.put(computed(MODEL, tokens[:stop]), stop=stop) == kvtier.Stored(stop, None)
        assert await cache.flush()
        assert tier(cache, "ssd")["written_bytes"] - before_bytes == (6 + 4 * states_written) * PAGE


@pytest.mark.parametrize(("parts", "pages"), [((ROWS, WINDOW), 8 + 8), ((ROWS, WINDOW, STATE), 8 + 1 + 4)])
async def test_earlier_windows_are_stored_only_if_they_can_give_a_hit(parts, pages):
    async with open_cache(hybrid(*parts)) as cache:
        await save(cache, A)
        assert tier(cache, "host")["used_bytes"] == pages * PAGE


async def test_a_full_tier_keeps_the_window_before_the_last_but_never_one_that_a_get_left_unfilled():
    model = hybrid(ROWS, WINDOW)
    async with open_cache(model, host={"capacity": 10 * PAGE}) as cache:
        await save(cache, A)
        assert await cache.positions(A) == [7 * CHUNK, 8 * CHUNK]
        await cache.get(A, out := blank(model, len(A)))
        await cache.purge(everything=True)
        await cache.put(A, out)
        assert await cache.positions(A) == [8 * CHUNK]


async def test_a_block_cache_keeps_the_latest_blocks_of_each_part_that_it_puts_in_a_call_of_its_own():
    keys, spans = blocks.chain("a", 6), {"state": 1, "window": 3}
    async with kvtier.BlockCache("test", kvtier.Settings(host={"capacity": 11 * PAGE})) as cache:
        for start, stop in ((0, 2), (2, 4), (4, 6)):
            await cache.put(keys[start:stop], payloads(keys[start:stop], PAGE), prefix=keys[:start])
            for part, first in (("state", stop - 1), ("window", start)):
                if start:
                    await cache.get(keys[start - 1 : start], [bytearray(PAGE)], part=part)
                own = keys[first:stop]
                await cache.put(own, payloads(own, PAGE), part=part, span=spans[part], prefix=keys[:first])
        await cache.put([b"other"], [bytes(PAGE)])
        assert await cache.positions(keys, parts=spans) == [6]
