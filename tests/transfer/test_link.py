"""The scheduler's decisions, on a clock that the tests turn."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier.transfer.flow import Flow, Move, Priority
from kvtier.transfer.link import Link
from kvtier.transfer.window import InFlightWindow

MIB = 1 << 20


def queue(link, name, count, size=1, priority=Priority.WAITED, tenant=b"", now_s=0.0):
    flow = Flow(priority, count * size, tenant)
    moves = [Move(size, flow, name) for _ in range(count)]
    for move in moves:
        link.submit(move, now_s)
    return moves


def served(link, count):
    """Return the next moves of a link that takes one at a time."""
    moves = []
    for _ in range(count):
        (move,) = link.next_batch(0)
        link.finish(move, 0)
        moves.append(move)
    return moves


def names(link, count):
    return [move.ticket for move in served(link, count)]


def test_moves_start_by_priority():
    link = Link(InFlightWindow(1))
    for priority in reversed(Priority):
        queue(link, priority.name, 1, priority=priority)
    assert names(link, 4) == ["WAITED", "PREFETCH", "BACKGROUND", "RECLAIM"]


def test_the_bound_holds_and_a_larger_move_runs_alone():
    link = Link(InFlightWindow(10))
    queue(link, "small", 3, 4)
    queue(link, "large", 1, 50)
    for expected in (["small", "small"], ["small"], ["large"]):
        batch = link.next_batch(0)
        assert [move.ticket for move in batch] == expected
        for move in batch:
            link.finish(move, 0)


@pytest.mark.parametrize(("throttled", "least", "most"), [(False, 60, 120), (True, 5, 20)])
def test_no_priority_starves(throttled, least, most):
    link = Link(InFlightWindow(1))
    link.throttled = throttled
    for priority in Priority:
        queue(link, priority, 1000, priority=priority)
    shares = Counter(names(link, 1000))
    assert all(least <= shares[priority] <= most for priority in Priority if priority), shares


def test_a_short_flow_passes_a_long_one():
    link = Link(InFlightWindow(1))
    queue(link, "long", 1000, 100)
    served(link, 10)
    queue(link, "short", 2, 40)
    assert names(link, 3) == ["short", "short", "long"]


def test_a_stream_of_short_flows_does_not_starve_a_long_one():
    link, order = Link(InFlightWindow(1)), []
    queue(link, "long", 100, 10)
    for _ in range(110):
        if not order or order[-1] == "short":
            queue(link, "short", 1, 1)
        order += names(link, 1)
    assert order.count("long") == 10


def test_tenants_get_equal_bytes_whatever_their_flows_and_slices():
    link, shares = Link(InFlightWindow(1)), Counter()
    for _ in range(30):
        queue(link, "many", 100, 10, tenant=b"many")
    queue(link, "large", 1000, 70, tenant=b"large")
    served(link, 200)
    queue(link, "late", 5000, 3, tenant=b"late")
    for move in served(link, 2000):
        shares[move.ticket] += move.size_bytes
    assert max(shares.values()) - min(shares.values()) <= 2 * 70


def test_a_recalled_flow_queues_again_in_order_with_its_new_priority():
    link = Link(InFlightWindow(1))
    queue(link, "other", 3, priority=Priority.PREFETCH)
    moves = queue(link, "hastened", 3, priority=Priority.PREFETCH)
    recalled = link.recall(moves[0].flow, 0)
    moves[0].flow.priority = Priority.WAITED
    for move in recalled:
        link.submit(move, 0)
    assert served(link, 3) == moves
    assert names(link, 3) == ["other"] * 3


@given(st.randoms(use_true_random=False))
def test_any_mix_of_arrivals_and_withdrawals_starts_each_move_once_and_in_its_flows_order(choose):
    link, queued, running = Link(InFlightWindow(20)), [], []
    for _ in range(60):
        action = choose.randrange(4)
        if action == 0:
            who = choose.choice(list(Priority)), bytes([choose.randrange(3)])
            queued += queue(link, "", choose.randint(1, 4), choose.randint(1, 25), *who)
        elif (moves := queued if action == 1 else running) and action < 3:
            link.finish(moves.pop(choose.randrange(len(moves))), 0)
        for move in link.next_batch(0):
            assert move is next(other for other in queued if other.flow is move.flow)
            queued.remove(move)
            running.append(move)
        assert running or not queued
        assert link.queued_bytes == sum(move.size_bytes for move in queued)
        assert link.in_flight_bytes == sum(move.size_bytes for move in running)


@pytest.mark.parametrize("rate", [64 << 10, 20 * MIB, 3000 * MIB])
def test_any_two_seconds_stay_within_the_rate_and_a_busy_link_uses_it(rate):
    """Timers fire up to 20 ms late, and the link is idle from 4 s to 7 s, which must earn it nothing."""
    link, choose, now_s, starts = Link(InFlightWindow(32 * MIB), rate), random.Random(0), 0.0, []
    while now_s < 12:
        if link.queued_bytes < rate // 10 and not 4 <= now_s < 7:
            queue(link, "", 100, link.slice_bytes(2 * MIB), now_s=now_s)
        while batch := link.next_batch(now_s):
            for move in batch:
                starts.append((now_s, move.size_bytes))
                link.finish(move, now_s)
        now_s = max(now_s, link.paid_until_s) + choose.uniform(0.001, 0.02)
    shares = {t / 10: sum(size for at, size in starts if 0 <= at - t / 10 <= 2) / (2 * rate) for t in range(100)}
    assert max(shares.values()) <= 1.1
    assert min(share for at, share in shares.items() if at <= 2 or at >= 7) >= 0.9


def test_the_window_narrows_for_a_short_read_among_others_and_widens_again():
    window = InFlightWindow(32, narrowest_bytes=4, spare_bytes=4)
    reads = Link(window)
    writes = Link(window, yields_to=reads)

    def fill(link, now_s):
        moves = link.next_batch(now_s)
        for move in moves:
            link.finish(move, now_s)
        return len(moves)

    queue(reads, "alone", 1)
    assert fill(reads, 0) == 1
    queue(writes, "flood", 1000, priority=Priority.BACKGROUND)
    flying = writes.next_batch(0)
    assert len(flying) == 32
    queue(reads, "short", 1)
    assert fill(reads, 0) == 1
    for move in flying:
        writes.finish(move, 0)
    assert (fill(writes, 0.5), fill(writes, 2)) == (4, 32)
    queue(reads, "long", 100, now_s=2)
    assert (len(reads.next_batch(2)), fill(writes, 2)) == (32, 4)


def test_a_move_leaves_the_queue_that_it_joined_when_its_flow_has_been_hastened():
    link = Link(InFlightWindow(1))
    started, withdrawn = queue(link, "prefetch", 2, priority=Priority.PREFETCH)
    started.flow.priority = Priority.WAITED
    link.finish(withdrawn, 0)
    assert served(link, 1) == [started]
    assert (link.queued_bytes, link.meter.waited_s(100)) == (0, 0)
