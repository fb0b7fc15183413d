"""A put stores only tokens that have KV, and a get goes no further than it is told."""

import pytest
import torch

import kvtier
from kvtier import KVTierError, Paged
from tests.support.tensors import CHUNK, open_cache, random_kv, same, spec

TOKENS = list(range(4 * CHUNK))
KV = random_kv(spec(), len(TOKENS))
POOL = KV.unflatten(2, (-1, CHUNK))


@pytest.fixture
def cache():
    with kvtier.BlockingKVCache(
        spec(), kvtier.Settings(chunk_tokens=CHUNK, hbm={"capacity": "1MiB", "device": "cpu"})
    ) as cache:
        yield cache


@pytest.mark.parametrize(("stop", "chunks"), [(0, 0), (2 * CHUNK - 1, 1), (2 * CHUNK, 2), (9 * CHUNK, 4), (None, 4)])
def test_every_call_ends_at_the_last_whole_chunk_before_stop(cache, stop, chunks):
    with cache.request(TOKENS, tenant="request") as request:
        stored = [cache.put(TOKENS, KV, stop=stop).tokens, request.submit_put(KV, stop=stop).result().tokens]
    assert stored == [cache.lookup(TOKENS), cache.lookup(TOKENS, tenant="request")] == [chunks * CHUNK] * 2

    cache.put(TOKENS, KV)
    out = torch.zeros_like(KV)
    with cache.request(TOKENS) as request:
        hits = [cache.get(TOKENS, out, stop=stop), cache.get(TOKENS, stop=stop), request.get(stop=stop)]
        found = [request.pages(stop=stop).tokens, cache.find(TOKENS, stop=stop), cache.lookup(TOKENS, stop=stop)]
    assert found == [chunks * CHUNK] * 3
    assert all(same(hit.kv, KV[:, :, : chunks * CHUNK]) for hit in hits)
    assert not out[:, :, chunks * CHUNK :].any()


@pytest.mark.parametrize("step", [1, 4, 2 * CHUNK])
async def test_a_request_does_not_store_the_last_sampled_token_until_it_has_kv(step):
    async with open_cache(spec()) as cache, cache.request(TOKENS[: 2 * CHUNK]) as request:
        await request.extend([])
        assert (await request.put(KV)).tokens == 2 * CHUNK
        for at in range(2 * CHUNK, len(TOKENS), step):
            await request.extend(TOKENS[at : at + step])
        stored = await request.put(Paged(POOL, range(4)))
        assert (stored.tokens, stored.reason, cache.lookup(TOKENS)) == (3 * CHUNK, None, 3 * CHUNK)
        assert (await request.put(KV, stop=len(TOKENS))).tokens == len(TOKENS)
        assert (await request.put(KV, start=len(TOKENS))).tokens == len(TOKENS)


def test_a_chunked_prefill_is_stored_only_as_far_as_it_has_reported(cache):
    cache.put(TOKENS, KV, stop=CHUNK)
    with cache.request(TOKENS) as request:
        hit, stored = request.get(), []
        for _ in range(2):
            request.report_prefill(CHUNK + CHUNK // 2, 100.0)
            stored.append(request.put(KV, start=hit.tokens).tokens)
    assert stored == [2 * CHUNK, 4 * CHUNK]


def test_a_resumed_request_stores_only_what_it_has_computed_again(cache):
    cache.put(TOKENS, KV, stop=CHUNK)
    with cache.request(TOKENS[:CHUNK]) as request:
        request.extend(TOKENS[CHUNK:])
        request.preempt().result()
        assert request.get().tokens == request.put(KV).tokens == CHUNK
        request.report_prefill(CHUNK, 100.0)
        assert request.put(KV).tokens == 2 * CHUNK
        request.extend([7])
        assert request.put(KV).tokens == len(TOKENS)


def test_a_tools_result_is_stored_only_as_far_as_it_has_been_reported(cache):
    with cache.request(TOKENS[: CHUNK - 1]) as request:
        request.extend(TOKENS[CHUNK - 1 : CHUNK])
        request.report_prefill(CHUNK - 1, 100.0)  # the prompt's, which is reported late
        assert request.put(KV).tokens == 0
        request.extend(TOKENS[CHUNK:])
        stored = []
        for _ in range(2):
            request.report_prefill(CHUNK, 100.0)
            stored.append(request.put(KV).tokens)
    assert stored == [CHUNK, 2 * CHUNK]


def test_a_request_that_resumes_without_a_get_starts_from_its_first_token(cache):
    with cache.request(TOKENS[: 3 * CHUNK]) as request:
        request.report_prefill(3 * CHUNK, 100.0)
        request.extend(TOKENS[3 * CHUNK :])
        request.preempt().result()
        request.report_prefill(CHUNK, 100.0)
        assert request.put(KV).tokens == CHUNK


def test_a_preempted_request_can_still_store_what_its_old_pages_hold(cache):
    with cache.request(TOKENS[:CHUNK]) as request:
        request.extend(TOKENS[CHUNK:])
        request.preempt()
        assert request.put(KV).tokens == 3 * CHUNK


@pytest.mark.parametrize("pages", [0, 2])
def test_a_table_that_ends_in_padding_is_simply_shorter(cache, pages):
    table, out = [*range(pages), *[-1] * (4 - pages)], torch.zeros_like(POOL)
    assert cache.put(TOKENS, Paged(POOL, table)).tokens == pages * CHUNK
    cache.put(TOKENS, KV)
    assert cache.get(TOKENS, Paged(out, torch.tensor(table))).tokens == pages * CHUNK
    assert same(out[:, :, :pages], POOL[:, :, :pages]) and not out[:, :, pages:].any()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c: c.put(TOKENS, KV, stop=-1), "stop must be a whole number"),
        (lambda c: c.lookup(TOKENS, stop=1.5), "stop must be a whole number"),
        (lambda c: c.get(TOKENS, start=9, stop=8), "start is 9, which is after stop, 8"),
        (lambda c: c.put(TOKENS, Paged(POOL, [0, -1, 2, -1])), r"block_table\[1\] is -1"),
        (lambda c: c.put(TOKENS, Paged(POOL, [0, -2])), r"block_table\[1\] is -2"),
        (lambda c: c.put(TOKENS, [KV[0], KV[1, :, -CHUNK:], KV[2]]), r"kv\[1\] differs.*sliding window"),
    ],
)
def test_a_range_that_cannot_be_meant_is_refused(cache, call, cause):
    with pytest.raises(KVTierError, match=cause):
        call(cache)
