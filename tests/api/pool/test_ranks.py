"""Ranks that poll through an all-reduce see the same things in the same step."""

import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch

import kvtier
from tests.support.hybrids import FULL, LONG, SSM, computed, hybrid, prompt
from tests.support.paged_engine import PagedEngine, WrongKv, settings

TOKENS = [*prompt("a", 6), 1]


class Group:
    """An all-reduce among threads."""

    def __init__(self, size, reduce=lambda stacked: stacked.amin(0)):
        self._given, self._barrier, self._reduce = [None] * size, threading.Barrier(size, timeout=20), reduce

    def of(self, rank):
        def all_reduce(values):
            self._given[rank] = values
            self._barrier.wait()
            reduced = self._reduce(torch.stack(self._given))
            self._barrier.wait()
            return reduced

        return all_reduce


def serve(parts, ends, all_reduce, start=0):
    """Load on a rank that has put at these `ends`, or whose get fails. Return the hit, and the polls that it took."""
    engine = PagedEngine(model := hybrid(*parts))
    with kvtier.BlockingKVCache(model, settings()) as cache:
        for end in ends or ():
            cache.put(TOKENS, computed(model, TOKENS[:end]), stop=end)
        if ends is None:
            cache._inner._engine.get = cache._inner._engine.restore = None
        pool, table = cache.attach(engine.pools, all_reduce=all_reduce), engine.allocate(len(TOKENS))
        engine.compute(TOKENS, 0, start, table)
        (request := pool.request(TOKENS)).load(table, start=start)
        polls = [1]
        while not (loaded := pool.poll(timeout=10).loaded):
            polls[0] += 1
        ((_, hit),) = loaded
        assert start + sum(hit.by_tier.values()) == hit.tokens
        engine.compute(TOKENS, hit.tokens, 96, table)
        request.computed(96, TOKENS, table)
        request.release(table)
        polls.append(1)
        while not pool.poll(timeout=10).free:
            polls[1] += 1
    return hit.tokens, polls


def on_ranks(parts, *ranks, group=None, **options):
    group = group or Group(len(ranks))
    with ThreadPoolExecutor(len(ranks)) as threads:
        running = [threads.submit(serve, parts, ends, group.of(rank), **options) for rank, ends in enumerate(ranks)]
    first, *others = (own.result() for own in running)
    assert all(other == first for other in others)
    return first[0]


@pytest.mark.parametrize(
    ("parts", "ranks", "start", "tokens"),
    [
        ((FULL,), ([96], [32], [64]), 0, 32),
        ((FULL,), ([96], [96]), 20, 96),
        ((FULL, LONG), ([96], [64]), 0, 64),
        ((FULL, SSM), ([16, 48, 80], [16, 32, 64]), 0, 16),
        ((FULL, SSM), ([48, 80], [32, 64]), 0, 0),
        ((FULL, SSM), ([48, 80], [32, 64]), 20, 20),
    ],
)
def test_ranks_end_at_a_position_that_all_can_restore(parts, ranks, start, tokens):
    assert on_ranks(parts, *ranks, start=start) == tokens


@pytest.mark.parametrize("parts", [(FULL,), (FULL, SSM)])
def test_a_rank_that_fails_shortens_the_hit_for_all(parts, caplog):
    assert on_ranks(parts, [64], None, start=20) == 20
    assert "A transfer failed" in caplog.text
    caplog.clear()


def test_control_a_state_that_is_not_set_back_is_wrong(monkeypatch):
    monkeypatch.setattr("kvtier.tensors.state_copies.StateCopy.put_back", lambda *_: None)
    with pytest.raises(WrongKv):
        on_ranks((FULL, SSM), [48], [32], start=20)


@pytest.mark.parametrize("reduce", [lambda stacked: stacked.sum(0), lambda stacked: stacked.amax(0)])
def test_an_all_reduce_that_is_not_a_minimum_is_refused(reduce):
    (group := Group(2, reduce))._barrier = threading.Barrier(2, timeout=1)
    with pytest.raises(kvtier.KVTierError, match="must take the minimum"):
        on_ranks((FULL,), [], [64], group=group)


def serve_over_gloo(rank, path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    try:
        return serve(
            (FULL, SSM),
            [[32, 80], [32, 64]][rank],
            lambda values: torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MIN),
        )
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_agree_through_torchs_own_all_reduce(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        first, second = processes.map(serve_over_gloo, (0, 1), [tmp_path / "group"] * 2)
    assert first == second and first[0] == 32
