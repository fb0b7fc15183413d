"""On single blocks of one size, each algorithm hits exactly where its textbook form does."""

import random

import pytest

from tests.support.index import key, new_index, put


def textbook_arc(trace, size):
    t1, t2, b1, b2, target = [], [], [], [], 0

    def replace(from_b2):
        if t1 and (len(t1) > target or (from_b2 and len(t1) == target)):
            b1.append(t1.pop(0))
        else:
            b2.append(t2.pop(0))

    for page in trace:
        home = next((queue for queue in (t1, t2, b1, b2) if page in queue), None)
        yield home is t1 or home is t2
        if home is b1:
            target = min(size, target + max(len(b2) / len(b1), 1))
            replace(False)
        elif home is b2:
            target = max(0, target - max(len(b1) / len(b2), 1))
            replace(True)
        elif home is None:
            total = len(t1) + len(t2) + len(b1) + len(b2)
            if len(t1) == size:
                t1.pop(0)
            elif len(t1) + len(b1) == size:
                b1.pop(0)
                replace(False)
            elif total >= size:
                if total == 2 * size:
                    b2.pop(0)
                replace(False)
        if home is None:
            t1.append(page)
        else:
            home.remove(page)
            t2.append(page)


def textbook_lru(trace, size):
    pages = []
    for page in trace:
        yield page in pages
        pages = [*(other for other in pages if other != page), page][-size:]


def ours(trace, size, eviction):
    blocks = new_index(size, eviction)
    for page in trace:
        slots = blocks.stored([key(page)])
        yield bool(slots)
        if slots:
            blocks.touch(slots)
        else:
            put(blocks, [key(page)], [1])


@pytest.mark.parametrize("seed", range(8))
def test_hits_match_the_textbook(seed):
    choose, size = random.Random(seed), 3 + 2 * seed
    trace = [choose.randrange(choose.choice([size // 2, 2 * size, 8 * size])) for _ in range(1500)]
    arc, lru = list(ours(trace, size, "arc")), list(ours(trace, size, "lru"))
    assert arc == list(textbook_arc(trace, size))
    assert lru == list(textbook_lru(trace, size))
    assert arc != lru
