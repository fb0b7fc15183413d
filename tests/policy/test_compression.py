from kvtier.policy.compression import Compression

GIB = 1 << 30


def packs(compression, now_s=2):
    return compression.packs("bfloat16", now_s, has_vectors=True)


def test_auto_stops_while_the_drives_together_outrun_the_threads_and_tries_again_later():
    for threads, drives, expected in (1, 1, True), (1, 2, False), (2, 2, True):
        auto = Compression("auto", threads, reads=[lambda _: 7 * GIB] * drives)
        assert packs(auto)
        auto.unpacking.note(10 * GIB, 1, 1)
        assert packs(auto) == expected and packs(auto, 40)


def test_a_slow_or_tiny_batch_does_not_count_against_the_cpu():
    auto = Compression("auto", 1, writes=[lambda _: 3 * GIB])
    auto.packing.note(4096, 1, 0)
    assert packs(auto)
    auto.packing.note(GIB, 1, 1)
    assert not packs(auto)
    auto.packing.note(8 * GIB, 1, 1)
    auto.packing.note(GIB, 1, 1)
    assert packs(auto)


def test_only_auto_needs_vector_code():
    found = [Compression(mode, 1).packs("bfloat16", 0, has_vectors=False) for mode in ("auto", "on", "off")]
    assert found == [False, True, False]
