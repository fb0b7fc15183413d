"""A fleet that is scaled from one node's replay, against one that is replayed in full and cases worked by hand."""

from collections import OrderedDict
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from pytest import approx

from kvtier.eviction import POLICIES
from kvtier.keys import Chain
from kvtier.settings.units import GIB, KIB, MIB
from kvtier.tools.plan import trial, valkey
from kvtier.tools.plan.assumptions import Assumptions
from kvtier.tools.plan.fleet import FleetModel, common_blocks
from kvtier.tools.plan.node import NodeSpec
from kvtier.tools.plan.output import summary
from kvtier.tools.plan.planner import make_plan
from kvtier.tools.plan.replay import replay_node
from kvtier.tools.sim.replay import SimCache, SimMemory
from kvtier.tools.traces.generators import generate
from kvtier.tools.traces.trace import TraceBuilder, keys_of
from tests.tools.plan.test_plan import BLOCK, MODEL, SLOW, trace_of

CHUNK = 256 * KIB
CHAT = generate("chat", requests=800)
QUICK = Assumptions(
    gpus=1, prefill_tokens_per_s=2000, hbm_bytes=100 * CHUNK, max_host_bytes=0, drive_bytes=0, bfloat16_packing=1
)


def scaled(trace, assumed, shared_bytes):
    node = NodeSpec(MODEL, assumed, trace.block_tokens)
    fleet, sizes = FleetModel(trace, node), {"hbm": assumed.hbm_bytes}
    found = fleet.add_shared_tier(replay_node(fleet.routed(), node, sizes), shared_bytes)
    return trial.evaluate(trace, node, found, sizes | {"shared": shared_bytes})


def in_full(trace, assumed, shared_blocks):
    """Replay every request of every copy, each at a time and a node of its own. Return shares of the input tokens."""
    chance, own = Random(7), ~common_blocks(trace)
    nodes = [SimCache([SimMemory(assumed.hbm_bytes // CHUNK, POLICIES[assumed.policy])]) for _ in range(assumed.nodes)]
    lags_s = [chance.uniform(0, 10) for _ in nodes]
    order = sorted(
        (at_s + lag_s, n, copy) for n, at_s in enumerate(trace.arrival_s) for copy, lag_s in enumerate(lags_s)
    )
    shared, totals = OrderedDict(), np.zeros(3)
    for _, number, copy in order:
        blocks = trace.blocks[trace.starts[number] : trace.starts[number + 1]]
        keys = keys_of(blocks + own[blocks] * copy * len(own))
        node = nodes[copy] if chance.random() < assumed.affinity else chance.choice(nodes)
        stop = (had := node.get(chain := Chain(keys, b"", b""))[0])
        while stop < len(keys) and keys[stop] in shared:
            stop += 1
        node.put(chain)
        shared.update(new := {key: None for key in keys if key not in shared})
        for key in keys:
            shared.move_to_end(key)
        while len(shared) > shared_blocks:
            shared.popitem(last=False)
        totals += had, stop - had, len(new)
    return totals * trace.block_tokens / trace.input_tokens.sum() / assumed.nodes


@pytest.mark.parametrize(
    ("name", "nodes", "affinity", "blocks_a_node"),
    [
        ("chat", 2, 0, 1000),
        ("chat", 6, 0, 300),
        ("chat", 6, 0.7, 1500),
        ("chat", 6, 1, 600),
        ("document-qa", 5, 0.5, 1000),
    ],
)
def test_one_nodes_replay_predicts_the_whole_fleets(name, nodes, affinity, blocks_a_node):
    trace, assumed = generate(name, requests=800), replace(QUICK, nodes=nodes, affinity=affinity)
    found = scaled(trace, assumed, nodes * blocks_a_node * CHUNK)
    written = found.links["shared_write"].mean_bytes_per_s * trace.arrival_s[-1] / KIB / trace.input_tokens.sum()
    shares = [found.tiers["hbm"].token_hit_rate, found.tiers["shared"].token_hit_rate, written]
    assert shares == approx(in_full(trace, assumed, nodes * blocks_a_node), abs=0.01)
    assert shares != approx(in_full(trace, assumed, nodes * blocks_a_node // 2), abs=0.02), "size must matter here"


def test_a_prefix_that_goes_on_in_many_ways_is_common_and_a_long_conversation_is_not():
    builder = TraceBuilder()
    for turn in range(1, 21):
        builder.add(turn, 16 * (2 + turn), 1, ["system", "system", *["talk"] * turn])
    for user in range(4):
        builder.add(30, 48, 1, ["system", "system", user])
        builder.add(31, 33 + user, 1, ["system", "system"])
        builder.add(32, 32, 1, ["rare", user])
    builder.add(33, 5, 1, [])
    assert np.flatnonzero(common_blocks(builder.build("by hand", 16))).tolist() == [1, 2]


def test_sticky_routing_leaves_a_node_its_own_trace():
    fleet = FleetModel(CHAT, NodeSpec(MODEL, replace(QUICK, nodes=1000, affinity=1), 256))
    assert np.array_equal(fleet.routed().blocks, CHAT.blocks)


def test_traffic_memory_and_primaries_by_hand():
    trace = trace_of((0, "a", 4), (50, "b", 4), (120, "a", 4))
    assumed = replace(SLOW, nodes=1000, affinity=1, shared_replicas=2, primary_bytes_per_s=100 * KIB)
    found = scaled(trace, assumed, 8000 * BLOCK)
    assert [tier.token_hit_rate for tier in found.tiers.values()] == [0, approx(1 / 3)]
    assert scaled(trace, assumed, 7999 * BLOCK).token_hit_rate == 0
    cluster = found.valkey
    assert (cluster.mean_bytes_per_s, cluster.peak_bytes_per_s) == approx((1000 * 12 * BLOCK / 120, 200 * BLOCK))
    # In the busiest minutes a node reads 64 KiB and writes 128, which go to three servers: 7,467 KiB/s at 90 each.
    assert (cluster.primaries_for_bandwidth, cluster.primaries, cluster.servers) == (83, 83, 249)
    # A block of 16 KiB takes 20 and two keys, so 8,000 take 229 MiB with the share that is lost to eviction.
    assert (cluster.maxmemory_bytes, cluster.ram_bytes) == (3 * MIB, 249 * 3 * MIB)
    assert found.cost.hardware_per_hour == approx(3 * 229 / 1024 * 8 / (5 * 365 * 24) / 1000, rel=1e-3)
    assert cluster.purge_reads_per_s == approx(1000 * (1 + 3 / 120))


def test_the_servers_and_the_network_count_packed_bytes():
    trace, fleet = trace_of((0, "a", 4), (50, "b", 4), (120, "a", 4)), replace(SLOW, nodes=1000, affinity=1)
    packing = replace(fleet, bfloat16_packing=1.39)  # which leaves 3 of a block's 4 pages
    raw, packed = scaled(trace, fleet, 8000 * BLOCK), scaled(trace, packing, 6000 * BLOCK)
    assert raw.token_hit_rate == packed.token_hit_rate > scaled(trace, packing, 5999 * BLOCK).token_hit_rate
    shares = {name: load.mean_bytes_per_s / raw.links[name].mean_bytes_per_s for name, load in packed.links.items()}
    assert shares == approx({"to_gpu": 1, "from_gpu": 1, "shared_read": 3 / 4, "shared_write": 3 / 4})
    assert packed.valkey.ram_bytes < 3 / 4 * raw.valkey.ram_bytes


def test_primaries_cover_memory_too_and_a_cluster_has_three():
    counts = [valkey.primaries(*need) for need in ((0, GIB), (2, GIB), (5, GIB), (5, 2560 * GIB + 1))]
    assert counts == [1, 3, 5, 11]


def test_a_thousand_nodes_need_a_hundred_times_the_servers_of_ten():
    assumed = replace(QUICK, nodes=2, affinity=0.5, primary_bytes_per_s=MIB)
    few, many = (make_plan(CHAT, MODEL, replace(assumed, nodes=nodes)).recommended for nodes in (10, 1000))
    assert many.token_hit_rate == approx(few.token_hit_rate, abs=0.02)
    assert many.valkey.primaries == approx(100 * few.valkey.primaries, rel=0.15)
    assert many.valkey.ram_bytes == approx(100 * few.valkey.ram_bytes, rel=0.15)


def test_a_shared_tier_pays_where_requests_stray_and_not_where_ram_hits_them_already():
    roomy = replace(QUICK, nodes=50, max_host_bytes=4 * GIB)
    sticky, spread = (make_plan(CHAT, MODEL, replace(roomy, affinity=affinity)) for affinity in (1, 0))
    assert list(sticky.recommended.tiers) == ["hbm", "host"] and "does not pay" in summary.verdict(sticky)
    assert list(spread.recommended.tiers) == ["hbm", "shared"] and "without a shared tier" in summary.verdict(spread)
    assert spread.without_shared.token_hit_rate + 0.3 < spread.recommended.token_hit_rate
    assert spread.recommended.token_hit_rate <= spread.traffic.unlimited_token_hit_rate


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"network_bytes_per_s": 100 * KIB}, "sooner than they are recomputed"),
        ({"network_bytes_per_s": 5 * MIB}, "saturates shared_read"),
        ({"ram_price_per_gib": 1e9}, "does not pay"),
    ],
)
def test_the_verdict_says_what_rules_a_shared_tier_out(changes, words):
    found = make_plan(CHAT, MODEL, replace(QUICK, nodes=50, affinity=0, **changes))
    assert found.recommended is None and words in summary.verdict(found)


def test_the_python_client_limits_a_fast_network():
    trace = replace(CHAT, arrival_s=CHAT.arrival_s / 1000)
    assumed = replace(QUICK, nodes=50, affinity=0, network_bytes_per_s=1000 * GIB)
    assert scaled(trace, assumed, 10 * GIB).objections == ["saturates the clients"]
    assert scaled(trace, replace(assumed, gpus=8), 10 * GIB).objections == []
