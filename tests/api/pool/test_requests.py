"""What a pool's requests load, save, tell and refuse."""

import asyncio
import gc
import hashlib

import pytest
import torch

import kvtier
from kvtier import KVTierError
from tests.support.drives import Faults, is_index
from tests.support.hybrids import FULL, LONG, SSM, hybrid, prompt, restore, save
from tests.support.paged_engine import PagedEngine, prefill, settings, settle
from tests.support.tensors import CHUNK, random_kv, same, spec

ROWS, STATES = hybrid(FULL), hybrid(FULL, SSM)
TOKENS = prompt("a", 4)


@pytest.fixture
async def cache():
    async with kvtier.KVCache(ROWS, settings()) as cache:
        yield cache


@pytest.fixture
def engine():
    return PagedEngine(ROWS)


@pytest.fixture
def pool(cache, engine):
    return cache.attach(engine.pools)


def blocks_put(cache):
    return cache.stats()["put"]["asked_blocks"]


async def test_whole_new_chunks_are_saved_once_and_the_last_token_never_hits(cache, engine, pool):
    _, request, table = await prefill(pool, engine, tokens := TOKENS[:-3], release=False)
    assert (cache.lookup(TOKENS), blocks_put(cache)) == (3 * CHUNK, 3)
    for count in range(len(tokens) + 1, len(TOKENS) + 1):
        engine.compute(TOKENS, count - 1, count, table)
        request.computed(count, TOKENS, table)
        await settle(pool)
        assert cache.lookup(TOKENS) == count - count % CHUNK
    assert blocks_put(cache) == 4 and (await restore(cache, TOKENS)).tokens == 4 * CHUNK
    assert (await prefill(pool, engine, [*TOKENS, 1]))[0].tokens == 4 * CHUNK and blocks_put(cache) == 4
    assert (await prefill(pool, engine, TOKENS))[0].tokens == 3 * CHUNK


async def test_a_prefix_that_only_the_loop_had_is_saved_too(cache, engine, pool):
    engine.compute(TOKENS, 0, 40, table := engine.allocate(len(TOKENS)))
    (request := pool.request(TOKENS)).load(table, start=40)
    assert (await settle(pool))[request].tokens == 40
    engine.compute(TOKENS, 40, len(TOKENS), table)
    request.computed(len(TOKENS), TOKENS, table)
    assert await cache.flush()
    assert (await restore(cache, TOKENS)).tokens == len(TOKENS)


async def test_windows_that_a_load_left_unwritten_are_never_saved():
    engine, tokens = PagedEngine(model := hybrid(FULL, LONG)), prompt("a", 8)
    async with kvtier.KVCache(model, settings()) as cache:
        pool, table = cache.attach(engine.pools), engine.allocate(len(tokens))
        engine.compute(tokens, 0, 100, table)
        for layer in engine.pools["long"]:  # the loop's own prefix cache has only the last window
            layer[:, table["long"][:15]] = 0
        (request := pool.request(tokens)).load(table, start=100)
        await settle(pool)
        engine.compute(tokens, 100, len(tokens), table)
        request.computed(len(tokens), tokens, table)
        await settle(pool)
        assert [(await restore(cache, tokens, stop=stop * CHUNK)).tokens // CHUNK for stop in range(9)] == [0] * 7 + [
            7,
            8,
        ]


async def test_a_checkpoint_has_its_whole_window_after_steps_that_ended_between_chunks():
    engine, tokens = PagedEngine(model := hybrid(FULL, LONG, SSM)), prompt("a", 6)
    async with kvtier.KVCache(model, settings()) as cache:
        pool, table = cache.attach(engine.pools), engine.allocate(len(tokens))
        request = pool.request(tokens)
        for start, stop in (0, 20), (20, 50), (50, 70), (70, 80):
            engine.compute(tokens, start, stop, table)
            request.computed(stop, tokens, table)
            request.recycle(engine.slide(table, stop))
            await settle(pool, engine)
        assert await cache.positions(tokens) == [80]
        assert (await restore(cache, tokens)).tokens == 80


async def test_a_running_request_does_not_bring_back_what_was_purged(cache, engine, pool):
    _, request, table = await prefill(pool, engine, TOKENS[:40], release=False, tenant="acme")
    await cache.purge(tenant="acme")
    for start, stop in (40, 48), (48, 64):
        engine.compute(TOKENS, start, stop, table)
        request.computed(stop, TOKENS, table)
        await settle(pool)
    assert cache.lookup(TOKENS, tenant="acme") == 0


async def test_a_save_that_failed_is_made_up_for_by_the_next(cache, engine, pool, monkeypatch, caplog):
    request, table = pool.request(TOKENS), engine.allocate(len(TOKENS))
    engine.compute(TOKENS, 0, len(TOKENS), table)
    with monkeypatch.context() as patch:
        patch.setattr(cache._engine, "put", None)
        request.computed(32, TOKENS, table)
        await settle(pool)
    assert "A transfer failed" in caplog.text and not cache.lookup(TOKENS)
    caplog.clear()
    request.computed(64, TOKENS, table)
    await settle(pool)
    assert (await restore(cache, TOKENS)).tokens == 64


@pytest.mark.parametrize("end", ["release", "preempt"])
async def test_ending_a_request_stops_its_load_and_frees_its_pages_while_the_drive_hangs(
    end, store, engine, monkeypatch
):
    faults, own = Faults(monkeypatch), settings(host=None, ssd={"path": store, "capacity": "16MiB"})
    async with kvtier.KVCache(ROWS, own) as cache:
        await save(cache, TOKENS)
        await cache.flush()
        pool, table = cache.attach(engine.pools), engine.allocate(len(TOKENS))
        faults.hung, faults.only = {"read"}, lambda commands: not is_index(commands)
        (request := pool.request(TOKENS)).load(table)
        while not faults.waiting:
            assert not any(await pool.poll(timeout=0.01))
        getattr(request, end)(table)
        loaded, free = await pool.poll(timeout=5)
        assert (loaded, free) == ([], [("full", page) for page in table["full"]])
        engine.take_back(free)
        before = torch.stack(engine.pools["full"])
        faults.release()
        await asyncio.sleep(0.05)
        assert same(torch.stack(engine.pools["full"]), before)
        if end == "preempt":
            request.load(table := engine.allocate(len(TOKENS)))
            assert (await settle(pool))[request].tokens == 3 * CHUNK
            engine.check(TOKENS, 3 * CHUNK, table)


async def test_a_preempted_request_hits_its_own_output(engine, pool):
    _, request, table = await prefill(pool, engine, TOKENS[:20], release=False)
    engine.compute(TOKENS, 20, 50, table)
    request.computed(50, TOKENS, table)
    request.preempt(table)
    request.load(table := engine.allocate(51))
    assert (await settle(pool, engine))[request].tokens == 48
    engine.check(TOKENS, 48, table)


@pytest.mark.parametrize("model", [ROWS, STATES])
async def test_a_request_tells_what_is_held_and_what_is_in_ram(model, store):
    own = settings(ssd={"path": store, "capacity": "16MiB"}, transfer={"prefetch_share": 0})
    async with kvtier.KVCache(model, own) as cache:
        await save(cache, TOKENS, 16)
        await save(cache, TOKENS, 48)
    async with kvtier.KVCache(model, own) as cache:
        request = cache.attach(PagedEngine(model).pools).request(TOKENS)
        assert (request.held, request.in_ram, request.coming) == (48, 0, 0)
        await restore(cache, TOKENS, stop=16)
        assert (request.held, request.in_ram) == (48, 16)


@pytest.mark.parametrize("model", [ROWS, STATES])
async def test_three_requests_with_one_system_prompt_compute_it_once(model):
    engine, system = PagedEngine(model), prompt("system", 3)
    prompts = [prompt(name, 2, system) for name in "abc"]
    async with kvtier.KVCache(model, settings()) as cache:
        pool = cache.attach(engine.pools)
        first, *others = map(pool.request, prompts)
        assert [request.coming for request in others] == [0, 0]
        first.load(table := engine.allocate(80))
        assert [request.coming for request in (first, *others)] == [0, 48, 48]
        await settle(pool)
        engine.compute(prompts[0], 0, count := min(first.next_checkpoint, 60), table)
        first.computed(count, prompts[0], table)
        assert others[0].coming == 48
        await settle(pool)
        assert [(request.held, request.coming) for request in others] == [(48, 0)] * 2


@pytest.mark.parametrize("model", [STATES, hybrid(SSM)], ids=["rows and states", "states"])
async def test_a_shared_prompts_state_is_awaited_through_steps_that_end_between_chunks(model):
    engine, system = PagedEngine(model), prompt("system", 3)
    tokens, count = prompt("a", 4, system), 0
    async with kvtier.KVCache(model, settings()) as cache:
        pool = cache.attach(engine.pools)
        first, second, table = pool.request(tokens), pool.request(prompt("b", 1, system)), engine.allocate(112)
        first.load(table)
        await settle(pool)
        for held, coming in (0, 48), (0, 48), (48, 0), (48, 0), (48, 0):
            assert second.coming == 48 - second.held
            start, count = count, min(count + 19, first.next_checkpoint)
            engine.compute(tokens, start, count, table)
            first.computed(count, tokens, table)
            await settle(pool)
            assert (second.held, second.coming) == (held, coming)
        late = pool.request([*tokens[:80], *prompt("c", 1)])
        assert (late.held, late.coming) == (48, 0), "the first has passed their last shared chunk, and kept no state"


@pytest.mark.parametrize("how", ["release", "preempt", "drop"])
async def test_nobody_waits_for_a_request_that_will_not_compute(how, engine, pool):
    first, second = pool.request(TOKENS), pool.request(TOKENS)
    first.load(engine.allocate(len(TOKENS)))
    await settle(pool)
    assert second.coming == 48
    if how == "drop":
        del first
        gc.collect()
    else:
        getattr(first, how)()
    assert second.coming == 0


async def test_only_an_answers_last_state_reaches_a_full_drive(store, monkeypatch):
    engine, tokens = PagedEngine(STATES), prompt("a", 6)
    own = settings(ssd={"path": store, "capacity": "16MiB"})
    async with kvtier.KVCache(STATES, own) as cache:
        monkeypatch.setattr(type(cache._engine.tiers.roles.drives[0].blocks), "spare_room_bytes", lambda *_: 0)
        pool = cache.attach(engine.pools)
        _, request, table = await prefill(pool, engine, tokens[:20], release=False)
        for count in range(21, 90):
            engine.compute(tokens, count - 1, count, table)
            request.computed(count, tokens, table)
            await settle(pool)
        assert cache.lookup(tokens) == 80
        request.release(table)
    async with kvtier.KVCache(STATES, own) as cache:
        assert await cache.positions(tokens) == [16, 80]
        await restore(cache, tokens)


async def test_a_mixed_step_gives_each_prefill_its_share_of_the_time(cache, engine, pool, monkeypatch):
    reports = []
    monkeypatch.setattr(cache._engine, "report_prefill", lambda *report: reports.append(report[1:]))
    decoding = [await prefill(pool, engine, prompt(name, 1), release=False) for name in "wxyz"]
    for _, request, table in decoding:
        request.computed(CHUNK + 1, TOKENS, table)
    pool.report_step(5.0)
    for count in 6, 10:
        decoding.append(request := pool.request(TOKENS))
        request.computed(count, TOKENS, engine.allocate(count))
    pool.report_step(2.0)
    await pool.poll()
    assert reports == [(0, 6, pytest.approx(0.6)), (0, 10, pytest.approx(1.0))]


def hashes_of(tokens):
    return [hashlib.sha256(repr(tokens[end - 8 : end]).encode()).digest() for end in range(8, len(tokens) + 1, 8)]


async def test_an_engine_may_bring_its_own_hashes(cache, engine):
    pool, table = cache.attach(engine.pools, hash_tokens=8), engine.allocate(len(TOKENS))
    request = pool.request(hashes_of(TOKENS[:27]), length=27)
    for start, stop in (0, 27), (27, 64):
        engine.compute(TOKENS, start, stop, table)
        request.computed(stop, hashes_of(TOKENS[:stop]), table)
    await settle(pool)
    (again := pool.request(hashes_of(TOKENS), length=65)).load(table := engine.allocate(65))
    assert (await settle(pool))[again].tokens == 64
    engine.check(TOKENS, 64, table)
    assert pool.request(hashes_of(TOKENS), length=64).held == 48
    assert pool.request(hashes_of([1, *TOKENS[1:]]), length=65).held == 0, "the hashes need not be chained"
    assert [pool.request(hashes_of(TOKENS), length=65, **{name: "x"}).held for name in ("tenant", "adapter")] == [0, 0]
    assert cache.lookup(TOKENS) == 0


def test_a_blocking_pool_of_a_plain_model_keeps_its_cache_open_and_a_close_waits_for_its_saves(store):
    own, kv = settings(ssd={"path": store, "capacity": "16MiB"}), random_kv(spec(), 128)
    layers = [layer.transpose(0, 1) for layer in kv]
    options = {"axes": "layer token kv head dim", "page_tokens": 8}
    with kvtier.BlockingKVCache(spec(), own) as cache:
        cache.attach(layers, **options).request(TOKENS).computed(64, TOKENS, list(range(8)))
    pool = kvtier.BlockingKVCache(spec(), own).attach(layers, **options)
    gc.collect()
    assert pool.poll(timeout=60) == ([], []), "with nothing running there is nothing to wait for"
    (request := pool.request([*TOKENS, 1], owner="mine")).load(table := list(range(8, 16)))
    ((owner, hit),) = pool.poll(timeout=60).loaded
    assert (owner, hit.tokens) == ("mine", 64) and same(kv[:, :, 64:], kv[:, :, :64])
    request.release([*table, -1])
    assert pool.poll(timeout=60).free == table
    pool._parts.cache.close()


def test_a_cache_that_is_left_open_at_exit_finishes_the_queued_saves(store, engine):
    async def serve():
        await (cache := kvtier.KVCache(ROWS, own)).open()
        request = cache.attach(engine.pools).request(TOKENS)
        engine.compute(TOKENS, 0, 64, table := engine.allocate(64))
        for count in 16, 32, 48, 64:
            request.computed(count, TOKENS, table)

    own = settings(ssd={"path": store, "capacity": "16MiB"})
    asyncio.run(serve())
    with kvtier.BlockingKVCache(ROWS, own) as cache:
        assert cache.lookup(TOKENS) == 64


async def test_a_load_that_gets_no_slot_is_a_miss(engine):
    async with kvtier.KVCache(ROWS, settings(long_context={"threshold_tokens": 8, "slots": 1})) as cache:
        pool = cache.attach(engine.pools)
        first, second = pool.request(TOKENS), pool.request(TOKENS, timeout=0.01)
        assert first.ready and not second.ready
        second.load(engine.allocate(64))
        assert (await settle(pool))[second].reason == "busy"


def test_a_flush_and_a_close_do_not_wait_for_a_load_that_waits_for_its_slot(engine):
    own = settings(long_context={"threshold_tokens": 8, "slots": 1}, transfer={"timeout": 5})
    with kvtier.BlockingKVCache(ROWS, own) as cache:
        pool = cache.attach(engine.pools)
        first, second = pool.request(TOKENS), pool.request(TOKENS, timeout=60)
        second.load(engine.allocate(64))
        assert first.ready and cache.flush()
    assert [(owner, hit.reason) for owner, hit in pool.poll().loaded] == [(second, "closed")]


TABLE = list(range(16))


def released(request):
    request.release()
    return request


def loading(request):
    request.load(TABLE)
    return request


def advanced(request):
    request.computed(9, TOKENS, TABLE)
    return request


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda r: r.computed(64, TOKENS, TABLE[:15]), r"table\['full'\] is too short: it has pages for 60 tokens"),
        (lambda r: r.load(TABLE[:7]), "too short"),
        (
            lambda r: r.computed(32, TOKENS, [0, 1, 2, 256, 4, 5, 6, 7]),
            r"\[3\] is 256, but the pool has pages 0 to 255",
        ),
        (lambda r: r.load([*TABLE[:7], -2]), "is -2"),
        (lambda r: r.computed(32, TOKENS, [0, 1, 2, 3, 4, 0, 0, 0]), "names a page twice"),
        (lambda r: r.computed(32, TOKENS, {"ful": TABLE}), "has a part 'ful'"),
        (lambda r: r.computed(64, TOKENS[:63], TABLE), "tokens has only 63"),
        (lambda r: r.computed(64, TOKENS[40:] * 3, TABLE), "tokens differs"),
        (lambda r: r.computed(32.0, TOKENS, TABLE), "count must be a whole number"),
        (lambda r: advanced(r).computed(8, TOKENS, TABLE), "cannot go back"),
        (lambda r: advanced(r).load(TABLE), "has begun already"),
        (lambda r: loading(r).load(TABLE), "has begun already"),
        (lambda r: loading(r).computed(32, TOKENS, TABLE), "load has not ended"),
        (lambda r: r.load(TABLE, start=41), "start is 41"),
        (lambda r: released(r).release(), "released already"),
        (lambda r: released(r).computed(32, TOKENS, TABLE), "has been released"),
        (lambda r: released(r).preempt(), "has been released"),
        (lambda r: r.release("pages"), "pages must be"),
        (lambda r: r.release([3, 256]), "has the page 256, but the pool has pages 0 to 255"),
        (lambda r: r.preempt({"full": [-2]}), r"pages\['full'\] has the page -2"),
        (lambda r: r.recycle([4, 5, 0, 0]), "names a page twice"),
        (lambda r: r.release({"ful": TABLE}), "has a part 'ful'"),
        (lambda r: r.release(done="no"), "done must be"),
        (lambda r: loading(r).recycle(TABLE), "load has not ended"),
        (lambda r: r.computed(32, [0, *TOKENS], TABLE), "tokens differs"),
        (lambda r: r.computed(64, [TOKENS[0] + 1, *TOKENS[1:]], TABLE), "tokens differs"),
    ],
)
async def test_misuse_is_refused_by_name_and_stores_nothing(misuse, words, cache, pool):
    with pytest.raises(KVTierError, match=words):
        misuse(pool.request(TOKENS[:40]))
    await settle(pool)
    assert blocks_put(cache) == 0


async def test_a_refused_call_can_be_made_again(cache, engine, pool):
    request, table = pool.request(TOKENS[:20]), engine.allocate(64)
    engine.compute(TOKENS, 0, 64, table)
    with pytest.raises(KVTierError, match="pages 0 to 255"):
        request.computed(64, TOKENS, [999] * 16)
    with pytest.raises(KVTierError, match="pages 0 to 255"):
        request.release([999])
    request.computed(64, TOKENS, table)
    await settle(pool)
    assert (await restore(cache, TOKENS)).tokens == 64


async def test_other_output_after_a_preemption_is_not_stored_as_the_first(cache, engine, pool):
    _, request, table = await prefill(pool, engine, TOKENS[:10], release=False, tenant="acme")
    engine.compute(TOKENS, 10, 64, table)
    request.computed(64, TOKENS, table)
    request.preempt(table)
    await settle(pool, engine)
    await cache.purge(tenant="acme")
    other = [*TOKENS[:10], TOKENS[10] + 1, *TOKENS[11:]]
    engine.compute(other, 0, 64, table := engine.allocate(64))
    with pytest.raises(KVTierError, match="tokens differs"):
        request.computed(64, other, table)
    await settle(pool)
    assert cache.lookup(TOKENS, tenant="acme") == 0


async def test_hashes_that_are_not_the_requests_are_refused(cache, engine):
    pool = cache.attach(engine.pools, hash_tokens=8)
    with pytest.raises(KVTierError, match="as length="):
        pool.request(hashes_of(TOKENS))
    with pytest.raises(KVTierError, match="tokens differs"):
        pool.request(hashes_of(TOKENS), length=64).computed(32, hashes_of(TOKENS[::-1]), TABLE)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pool": []}, "must map each part's name"),
        ({"pool": {}}, "pool lacks the part 'full'"),
        ({"pool": {"full": torch.zeros(3)}}, r"pool\['full'\] has dtype"),
        ({"axes": {"other": "layer page"}}, "axes has a part 'other'"),
        ({"hash_tokens": 5}, "does not divide chunk_tokens"),
        ({"all_reduce": "min"}, "must be a function"),
        ({"state_copies": 0}, "1 or more"),
    ],
)
async def test_a_wrong_pool_is_refused(options, words, cache, engine):
    with pytest.raises(KVTierError, match=words):
        cache.attach(**{"pool": engine.pools} | options)


async def test_a_pool_whose_memory_was_freed_is_refused(engine, pool):
    engine.pools["full"][1].untyped_storage().resize_(0)
    with pytest.raises(KVTierError, match="freed or moved"):
        pool.request(TOKENS).load(TABLE)
