"""The planner with windows and states, on cases that are worked by hand. A chunk has 16 tokens."""

from dataclasses import replace

import pytest
from pytest import approx

from kvtier import Part
from kvtier.settings.units import MIB
from kvtier.tools.plan import trial
from kvtier.tools.plan.demand import demand
from kvtier.tools.plan.fleet import FleetModel
from kvtier.tools.plan.node import NodeSpec
from kvtier.tools.plan.planner import make_plan
from kvtier.tools.plan.replay import replay_node
from kvtier.tools.sizing.model import ModelSize
from kvtier.tools.traces.generators import generate
from tests.tools.plan.test_plan import ABA, BLOCK, MODEL, SLOW, trace_of

STATE = 2 * BLOCK
STATEFUL = ModelSize("", (*MODEL.parts, Part("ssm", 1, (8, 1024), "float32", state=True)))
SLIDING = ModelSize("", (Part("window", 1, (2, 1, 256), "bfloat16", window=32),))
FAST = replace(SLOW, pcie_bytes_per_s=MIB, read_bytes_per_s=MIB, read_latency_s=0)


def run(model, trace, sizes, budget_bytes=None):
    node = NodeSpec(model, FAST, 16)
    return trial.evaluate(trace, node, replay_node(trace, node, sizes, budget_bytes), sizes, budget_bytes)


def moved_bytes(found, link, trace):
    return found.links[link].mean_bytes_per_s * trace.duration_s


def test_states_take_room_and_cross_the_links():
    found = run(STATEFUL, ABA, {"host": 8 * BLOCK + 2 * STATE})
    assert found.token_hit_rate == approx(1 / 3)
    assert moved_bytes(found, "to_gpu", ABA) == approx(4 * BLOCK + STATE)
    assert moved_bytes(found, "from_gpu", ABA) == approx(8 * BLOCK + 2 * STATE)
    assert found.ttft_s["mean"] == approx((2 + 2 + (4 * BLOCK + STATE) / MIB) / 3)
    assert run(MODEL, ABA, {"host": 8 * BLOCK}).token_hit_rate == approx(1 / 3)
    assert run(STATEFUL, ABA, {"host": 8 * BLOCK}).token_hit_rate == 0


def test_rows_without_a_state_are_no_hit_even_without_a_limit():
    trace = trace_of((0, "a", 4), (1, "a", 2), (2, "a", 2))
    assert run(MODEL, trace, {"host": MIB}).token_hit_rate == approx(4 / 8)
    assert run(STATEFUL, trace, {"host": MIB}).token_hit_rate == approx(2 / 8)
    assert make_plan(trace, STATEFUL, FAST).traffic.unlimited_token_hit_rate == approx(2 / 8)


def test_a_model_without_rows_loads_only_its_window():
    found = run(SLIDING, ABA, {"host": MIB})
    assert found.token_hit_rate == approx(1 / 3)
    assert moved_bytes(found, "to_gpu", ABA) == approx(2 * BLOCK, abs=4)


def test_spare_states_wear_the_drive_but_do_not_fill_it():
    trace = trace_of(*((turn * 864, "a", 2 * turn + 2) for turn in range(5)))
    found = run(STATEFUL, trace, {"ssd": 16 * MIB})
    assert moved_bytes(found, "ssd_write", trace) == approx(10 * BLOCK + 5 * STATE)
    assert found.wear.bytes_per_day == approx(25 * (10 * BLOCK + 5 * STATE))
    assert "never fills ssd" in found.objections
    assert demand(trace, NodeSpec(STATEFUL, FAST, 16).layout).size_bytes == 10 * BLOCK + STATE


def test_a_write_budget_counts_states():
    trace = trace_of(*((number * 864, number, 4) for number in range(101)))
    assert run(STATEFUL, trace, {"ssd": 16 * MIB}).wear.bytes_per_day == 101 * (4 * BLOCK + STATE)
    budgeted = run(STATEFUL, trace, {"ssd": 16 * MIB}, 500 * BLOCK)
    assert 0.8 * 500 * BLOCK < budgeted.wear.bytes_per_day <= 500 * BLOCK


def test_a_state_moves_the_break_even():
    nodes = [NodeSpec(model, replace(SLOW, read_latency_s=0), 16) for model in (MODEL, STATEFUL)]
    assert [node.break_even_tokens(node.tiers[-1]) for node in nodes] == [16, 32]


@pytest.mark.parametrize(
    ("parts", "stored_rows", "copies"),
    [
        ([Part("kv", 1, (576,), "int8"), Part("indexer", 1, (128,), "int8", every=4)], 608, 4),
        ([Part("kv", 1, (576,), "int8"), Part("ssm", 1, (8, 64), "int8", state=True)], 4 * 576, 1),
    ],
)
def test_ranks_share_their_blocks_on_flash_only_if_none_has_a_part_of_its_own(parts, stored_rows, copies):
    node = NodeSpec(ModelSize("", tuple(parts)), replace(SLOW, gpus=4, tensor_parallel=4), 16)
    assert (node.layout.chunk_bytes, node.tiers[1].copies) == (16 * stored_rows, copies)
    assert node.layout.checkpoint_bytes(1) == sum(part.row_bytes for part in parts if part.state)


@pytest.mark.parametrize("model", [STATEFUL, SLIDING])
def test_a_shared_tier_without_a_limit_does_what_a_local_one_does(model):
    trace = generate("chat", requests=60, block_tokens=256)
    node = NodeSpec(model, replace(FAST, nodes=2, affinity=1), 256)
    fleet = FleetModel(trace, node)
    fleet._common[:] = False  # so that no other node computes a prefix for this one
    shared = fleet.add_shared_tier(replay_node(trace, node, {}), 1 << 40)
    local = replay_node(trace, node, {"host": 1 << 40})
    assert local.served.sum() > 0
    for name in ("served", "read_bytes", "written_bytes"):
        assert getattr(shared, name).tolist() == getattr(local, name).tolist()
