"""Seeded serving loops over attached pools. The engine checks every hit, and overwrites every page that comes free."""

import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest

import kvtier
from kvtier.api.pool.tracker import PagesInUse
from kvtier.tensors.state_copies import StateCopy
from tests.support.hybrids import EVERY_KIND, FULL, INDEX, LONG, SHORT, SSM, hybrid, prompt
from tests.support.paged_engine import PagedEngine, WrongKv, settings, settle

MODELS = {"rows": (FULL, INDEX), "windows": (FULL, SHORT, LONG), "states": (SSM,), "all": EVERY_KIND}


async def serve(cache, seed, turns=14, by_layer=False, device="cpu"):
    """Run conversations with chunked prefill, drafts, preemption and aborts. Return what happened how often."""
    chance, engine, seen = random.Random(seed), PagedEngine(cache.spec, device=device), Counter()
    pool, waiting, running = cache.attach(engine.pools, by_layer=by_layer), [], []
    moments = itertools.count(1)

    def arrive(before):
        seen["turns"] += 1
        tokens = [*before, *chance.choices(range(1000), k=chance.randrange(1, 12))]
        waiting.append(
            seq := SimpleNamespace(tokens=tokens, end=len(tokens) + chance.randrange(1, 20), id=seen["turns"])
        )
        seq.kv = pool.request(tokens, owner=seq)

    def finish(seq):
        running.remove(seq)
        seq.kv.release(seq.table)
        if seen["turns"] < turns:
            arrive(seq.tokens if len(seq.tokens) < 80 else prompt("system", 2))

    for _ in range(3):
        arrive(prompt("system", 2))
    while waiting or running:
        for seq in [*waiting]:
            if not seq.kv.coming:
                waiting.remove(seq)
                running.append(seq)
                seq.table, seq.have = engine.allocate(len(seq.tokens)), None
                seq.kv.load(seq.table)
        for seq in [*running]:
            if seq.have is not None:
                seq.tokens += chance.choices(range(1000), k=chance.choice([0, 0, 0, 2]))  # accepted drafts
                start, seq.have = seq.have, min(len(seq.tokens), seq.have + 20, seq.kv.next_checkpoint)
                engine.compute(seq.tokens, start, seq.have, seq.table)
                seq.kv.computed(seq.have, [*seq.tokens, 5, 6], seq.table)  # rejected drafts
                seq.kv.recycle(engine.slide(seq.table, seq.have))
                seq.tokens += [chance.randrange(1000)] * (seq.have == len(seq.tokens))
            if not (moment := next(moments)) % 37 or len(seq.tokens) >= seq.end:
                finish(seq)
            elif not moment % 19:
                seen["preempted"] += 1
                seq.kv.preempt(seq.table)
                running.remove(seq)
                waiting.append(seq)
        loaded, free = await pool.poll(timeout=chance.choice([0, 0, 10]))
        engine.take_back(free)
        pool.wait_layer(FULL.layers - 1)
        for seq, hit in loaded:
            assert hit.tokens < len(seq.tokens)
            engine.check(seq.tokens, hit.tokens, seq.table)
            seq.have = hit.tokens
            seen.update(hit.by_tier)
    await settle(pool, engine)
    assert all(len(free) == 256 for free in engine.free.values())
    assert await cache.flush()
    stats = cache.stats()
    assert not any(stats["requests"]["states"].values()) and not any(tier["pins"] for tier in stats["tiers"].values())
    return seen


@pytest.mark.parametrize(("seed", "model"), list(enumerate(MODELS)))
async def test_every_hit_is_right_and_every_page_comes_back_before_and_after_a_restart(seed, model, store):
    for tier in "host", "ssd":
        own = settings(ssd={"path": store, "capacity": "64MiB"}, transfer={"prefetch_share": 0})
        async with kvtier.KVCache(hybrid(*MODELS[model]), own) as cache:
            seen = await serve(cache, seed)
        assert seen[tier] and seen["preempted"]


async def test_every_hit_is_right_layer_by_layer_when_ram_is_too_small_for_all(store, layer_gate):
    layer_gate.let()
    own = settings(host={"capacity": "256KiB"}, ssd={"path": store, "capacity": "16MiB"})
    async with kvtier.KVCache(hybrid(*EVERY_KIND), own) as cache:
        seen = await serve(cache, 0, by_layer=True)
    assert seen["host"] + seen["ssd"] and seen["preempted"]


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "by_layer"), [("rows", True), ("windows", False), ("all", False), ("all", True)])
async def test_every_hit_is_right_on_a_gpu_through_every_tier(model, by_layer, store):
    tiers = {"hbm": {"capacity": "128KiB"}, "host": {"capacity": "256KiB"}, "ssd": {"path": store, "capacity": "64MiB"}}
    seen = Counter()
    for _ in range(2):
        async with kvtier.KVCache(hybrid(*MODELS[model]), settings(**tiers, transfer={"prefetch_share": 0})) as cache:
            seen += await serve(cache, 0, by_layer=by_layer, device="cuda")
    assert seen["hbm"] and seen["ssd"] and seen["preempted"]


async def test_a_loop_needs_no_change_when_the_cache_is_off(store):
    own = settings(enabled=False, ssd={"path": store, "capacity": "64MiB"})
    async with kvtier.KVCache(hybrid(*EVERY_KIND), own) as cache:
        assert (await serve(cache, 0, turns=5)).keys() <= {"turns", "preempted"}
    assert not store.exists()


async def test_control_pages_that_come_back_before_their_save_spoil_a_hit(monkeypatch):
    monkeypatch.setattr(PagesInUse, "figures", lambda self: (0, 0, 0))
    async with kvtier.KVCache(hybrid(*MODELS["windows"]), settings()) as cache:
        with pytest.raises(WrongKv):
            await serve(cache, 1, turns=60)


async def test_control_a_state_that_is_saved_in_place_spoils_a_hit(monkeypatch):
    monkeypatch.setattr(StateCopy, "take", lambda self, views: views)
    async with kvtier.KVCache(hybrid(FULL, SSM), settings()) as cache:
        with pytest.raises(WrongKv):
            await serve(cache, 1, turns=60)
