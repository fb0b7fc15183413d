"""The benchmark of which checkpoints to keep, on a short generated trace."""

import pytest

from benchmarks.checkpoints import SIMPLE_RULES, layout_of, run
from benchmarks.models import MODELS
from kvtier.tools.traces.generators import generate

TRACE = generate("document-qa", block_tokens=256, requests=600)


def rates(model, share, *rules):
    layout = layout_of(model, TRACE.block_tokens)
    capacity_bytes = int(share * TRACE.unique_blocks * layout.chunk_bytes)
    return [run(TRACE, layout, rule, "arc", capacity_bytes)[0] for rule in rules]


@pytest.mark.parametrize("model", MODELS)
def test_our_rules_beat_each_simple_one(model):
    ours, *simple = rates(model, 0.5, "kvtier", *SIMPLE_RULES)
    assert ours > max(simple) > 0


def test_with_room_all_reuse_hits_only_if_a_state_is_offered_at_every_chunk():
    ours, offered, every = rates("Qwen3.5", 10, "kvtier", "offered", "every")
    assert ours < offered == every == 100 * TRACE.token_share(TRACE.reusable())
