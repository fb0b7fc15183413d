"""The memory that payloads are sent from and received into."""

import weakref

from kvtier.tiers.shared.valkey.buffers import WireBuffers
from tests.support.blocks import MIB


def whole(copy):
    return weakref.ref(copy.base.obj)


def test_a_buffer_is_used_again_only_when_its_last_piece_is_let_go():
    copies = WireBuffers()
    first = copies.take(MIB + 1)
    memory, piece = whole(first), first.data[10:20]
    del first
    assert whole(second := copies.take(MIB))() is not memory()
    del piece
    assert whole(third := copies.take(MIB + 5))() is memory()
    assert (len(second), len(third)) == (MIB, MIB + 5)


def test_a_scrub_clears_the_free_buffers_and_those_in_use_when_they_come_back():
    copies = WireBuffers()
    free, used = copies.take(MIB), copies.take(MIB)
    free[:] = used[:] = 1
    memories = free.base.obj, used.base.obj
    del free
    copies.scrub()
    assert [memory.any() for memory in memories] == [False, True]
    del used
    assert not memories[1].any()


def test_memory_goes_back_when_it_does_not_fit_or_is_not_in_demand_or_at_close():
    copies = WireBuffers()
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
