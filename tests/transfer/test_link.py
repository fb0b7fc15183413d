from kvtier.transfer.link import Link, Move, Priority


def tickets(link):
    return [move.ticket for move in link.next_batch()]


def test_moves_start_by_priority_within_the_bound():
    link = Link(10)
    for name, priority in (("reclaim", Priority.RECLAIM), ("write", Priority.BACKGROUND), ("read", Priority.WAITED)):
        link.submit(Move(5, priority, name))
    assert tickets(link) == ["read", "write"]
    assert not link.try_start(1)
    link.finish(5)
    assert tickets(link) == ["reclaim"]


def test_a_move_larger_than_the_bound_runs_alone():
    link = Link(10)
    assert link.try_start(1)
    link.submit(Move(50, Priority.WAITED, "large"))
    assert tickets(link) == []
    link.finish(1)
    assert tickets(link) == ["large"]


def test_urgent_moves_cannot_starve_the_rest():
    link, started = Link(1), []
    link.submit(Move(1, Priority.RECLAIM, "reclaim"))
    for _ in range(20):
        link.submit(Move(1, Priority.WAITED, "read"))
        started += tickets(link)
        link.finish(1)
    assert 0 < started.index("reclaim") < 12


def test_withdrawing_gives_back_a_queued_or_a_started_move():
    link, moves = Link(5), [Move(5, Priority.WAITED, name) for name in "ab"]
    for move in moves:
        link.submit(move)
    assert tickets(link) == ["a"]
    for move in moves:
        link.withdraw(move)
    assert (link.in_flight_bytes, link.queued_bytes) == (0, 0)
