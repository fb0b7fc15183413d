import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvtier.keys import Chain, Origin
from kvtier.placement import STRATEGIES
from kvtier.placement.base import PlacementInfo, Streams
from kvtier.placement.handles import Roles


def info(phase="prefill", prompt_id=None, root=bytes(16), first=0, **known):
    chain = Chain(namespace=bytes(16), tenant=bytes(16), keys=[root, b"k" * 16], linked=True)
    return PlacementInfo(Origin(chain, first, phase, prompt_id), **known)


@pytest.mark.parametrize(("count", "streams"), [(8, [0, 1, 2, 2, 1]), (2, [0, 1, 1, 1, 1]), (1, [0] * 5)])
def test_lifetime_sorts_by_phase_reuse_and_ttl_and_merges_the_longer_lived(count, streams):
    blocks = [
        info("decode"),
        info(),
        info(reused=True),
        info("decode", reused=True),
        info(reused=True, expiring=True),
    ]
    assert [STRATEGIES["lifetime"](block, Streams(count)) for block in blocks] == streams


def test_prompt_takes_the_id_or_else_the_root():
    place = STRATEGIES["prompt"]
    assert [place(info(prompt_id=number), Streams(128)) for number in (0, 127, 128, 130)] == [0, 127, 0, 2]
    assert [place(info(root=b"\x07" + bytes(15), first=first), Streams(5)) for first in (0, 1)] == [2, 2]


@given(
    st.sampled_from(sorted(STRATEGIES.keys() - {"none"})),
    st.integers(1, 128),
    st.integers(1, 16),
    st.lists(st.tuples(st.sampled_from(["prefill", "decode"]), st.integers(0, 1000), st.booleans()), min_size=1),
)
def test_workers_share_a_stream_only_when_there_are_too_few(name, count, workers, blocks):
    used = [
        {
            STRATEGIES[name](info(phase, id_, reused=reused), Streams(count, rank, workers))
            for phase, id_, reused in blocks
        }
        for rank in range(workers)
    ]
    together = set().union(*used)
    assert together <= set(range(count))
    assert len(together) == (sum(map(len, used)) if workers <= count else count)


@given(st.integers(2, 300), st.integers(8, 5000))
def test_streams_have_handles_to_themselves_and_fit_the_store(handles, segments):
    roles = Roles.of(handles)
    assert not {0, roles.index_handle, roles.reclaim_handle} & set(roles.stream_handles)
    assert max(*roles.stream_handles, roles.index_handle, roles.reclaim_handle) < handles
    assert (len({0, roles.index_handle, roles.reclaim_handle}) == 3) == (handles >= 4)
    assert 1 <= roles.streams(segments) <= min(len(roles.stream_handles), segments // 8, 128)
