"""The memory that a put's copy is sent from."""

import weakref

from kvtier.tiers.shared.send_buffers import SendBuffers
from tests.support.blocks import MIB


def whole(copy):
    return weakref.ref(copy.base.obj)


def test_a_buffer_is_used_again_only_when_its_last_piece_is_let_go():
    copies = SendBuffers()
    first = copies.take(MIB + 1)
    memory, piece = whole(first), first.data[10:20]
    del first
    assert whole(second := copies.take(MIB))() is not memory()
    del piece
    assert whole(third := copies.take(MIB + 5))() is memory()
    assert (len(second), len(third)) == (MIB, MIB + 5)


def test_memory_goes_back_when_it_does_not_fit_or_is_not_in_demand_or_at_close():
    copies = SendBuffers()
    small = whole(copies.take(MIB))
    large = whole(copies.take(2 * MIB))
    assert small() is None
    kept = whole(copies.take(MIB))
    copies.tick()
    assert large() is None and kept() is not None
    copies.tick()
    assert kept() is None
    late = whole(copies.take(MIB))
    copies.close()
    assert late() is None
