"""The planner's arithmetic on cases that are worked by hand, and the way in which its advice moves."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from pytest import approx

from kvtier import KVTierError, Part
from kvtier.settings.units import GIB, KIB, MIB
from kvtier.tools.plan import search, traffic, trial
from kvtier.tools.plan.assumptions import Assumptions
from kvtier.tools.plan.node import NodeSpec
from kvtier.tools.plan.output import summary
from kvtier.tools.plan.planner import make_plan
from kvtier.tools.plan.replay import replay_node
from kvtier.tools.sizing.blocks import ReplicaLayout
from kvtier.tools.sizing.model import ModelSize, from_dimensions
from kvtier.tools.traces.generators import generate
from kvtier.tools.traces.trace import TraceBuilder

MODEL = from_dimensions("1 KiB a token", 1, 1, 256)
BLOCK = 16 * KIB
SLOW = Assumptions(  # 64 tokens take 2 s to prefill and 0.5 s to cross the bus, and a GPU's second costs a dollar
    gpus=1,
    prefill_tokens_per_s=64,
    prefill_doubles_at_tokens=32,
    hbm_bytes=4 * BLOCK,
    pcie_bytes_per_s=128 * KIB,
    read_bytes_per_s=128 * KIB,
    read_latency_s=0.5,
    gpu_price_per_hour=3600,
    bfloat16_packing=1,
)


def trace_of(*requests):
    """Each is a time, a document's name and its count of 16-token blocks."""
    builder = TraceBuilder()
    for arrival_s, name, blocks in requests:
        builder.add(arrival_s, 16 * blocks, 1, [name] * blocks)
    return builder.build("by hand", 16)


ABA = trace_of((0, "a", 4), (50, "b", 4), (100, "a", 4))


def run(trace, sizes, budget_bytes=None, **changes):
    node = NodeSpec(MODEL, replace(SLOW, **changes), 16)
    return trial.evaluate(trace, node, replay_node(trace, node, sizes, budget_bytes), sizes, budget_bytes)


def test_a_hit_in_ram_costs_the_copy_instead_of_the_prefill():
    ram_price = GIB / (8 * BLOCK) * 5 * 365 * 24 * 36  # which makes the host tier a cent a second
    found = run(ABA, {"hbm": 4 * BLOCK, "host": 8 * BLOCK}, ram_price_per_gib=ram_price)
    assert [(tier.token_hit_rate, tier.filled_after_s) for tier in found.tiers.values()] == [
        (0, 50),
        (approx(1 / 3), None),
    ]
    assert found.ttft_s["mean"] == approx((2 + 2 + 0.5) / 3)
    assert found.links == {
        "to_gpu": trial.LinkLoad(128 * KIB, approx(64 * KIB / 100), approx(64 * KIB / 60)),
        "from_gpu": trial.LinkLoad(128 * KIB, approx(128 * KIB / 100), approx(128 * KIB / 60)),
    }
    assert found.cost == trial.Cost(approx(4 / 100), approx(36), approx((4 + 1) / 192 * 1e6))
    assert found.objections == ["never fills host"]
    assert run(ABA, {"hbm": 4 * BLOCK}).cost.per_million_tokens == approx(6 / 192 * 1e6)


def test_gpus_that_are_added_for_their_memory_are_paid_for_in_full():
    found = run(ABA, {"hbm": 8 * BLOCK})
    assert (found.token_hit_rate, found.cost.per_million_tokens) == (approx(1 / 3), approx(100 / 192 * 1e6))
    assert found.objections == ["takes 2 GPUs"]


def test_what_loads_slower_than_it_is_recomputed_is_recomputed():
    found = run(ABA, {"host": 8 * BLOCK}, pcie_bytes_per_s=16 * KIB)
    assert (found.token_hit_rate, found.ttft_s["mean"], found.links["to_gpu"].mean_bytes_per_s) == (0, approx(2), 0)


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({"read_latency_s": 0}, 16),
        ({}, 48),  # 32 tokens take 0.5 + 0.25 s to load and 0.5 * 1.5 s to prefill, which is a tie
        ({"read_latency_s": 0, "read_bytes_per_s": 16 * KIB}, 208),  # n / 16 = n / 64 * (1 + n / 64) at 192
        ({"read_bytes_per_s": 16 * KIB, "prefill_doubles_at_tokens": 1 << 30}, None),
    ],
)
def test_the_break_even_is_the_first_length_that_loads_sooner(changes, tokens):
    node = NodeSpec(MODEL, replace(SLOW, **changes), 16)
    assert node.break_even_tokens(node.tiers[-1]) == tokens


def test_prefixes_under_the_break_even_stay_off_flash_and_the_rest_wear_it():
    trace = trace_of((0, "short", 2), (1, "long", 4), (2, "short", 2), (864, "long", 4))
    found = run(trace, {"ssd": MIB}, drive_bytes=MIB, drive_writes_per_day=1, drive_price_per_tb=1e12 / MIB * 43800)
    assert found.token_hit_rate == approx(4 / 12)
    assert found.ttft_s["mean"] == approx((0.75 + 2 + 0.75 + 1) / 4)
    assert found.wear == trial.WearEstimate(approx(100 * 4 * BLOCK), MIB, None, approx(5 / 6.25))
    assert found.cost.hardware_per_hour == approx(6.25), "a dollar an hour, for each drive that is worn out"
    assert "wears the drive out" in found.objections
    assert run(trace, {"ssd": MIB}, read_latency_s=0).token_hit_rate == approx(6 / 12)


def test_flash_moves_and_wears_by_packed_bytes_and_the_bus_by_raw_ones():
    raw, packed = (run(ABA, {"ssd": MIB}, read_latency_s=0, bfloat16_packing=ratio) for ratio in (1, 1.39))
    shares = {name: load.mean_bytes_per_s / raw.links[name].mean_bytes_per_s for name, load in packed.links.items()}
    assert shares == approx({"to_gpu": 1, "from_gpu": 1, "ssd_read": 3 / 4, "ssd_write": 3 / 4})  # 3 pages for 4
    assert packed.wear.bytes_per_day == approx(3 / 4 * raw.wear.bytes_per_day)
    assert packed.ttft_s == raw.ttft_s, "the bus is as slow as the drive was"
    slow_drive = {"read_latency_s": 0, "read_bytes_per_s": 26 * KIB}  # 64 tokens load in 2.5 s raw, and 1.8 s packed
    hit_rates = [run(ABA, {"ssd": MIB}, **slow_drive, bfloat16_packing=ratio).token_hit_rate for ratio in (1, 1.39)]
    assert hit_rates == [0, approx(1 / 3)]
    nodes = [NodeSpec(MODEL, replace(SLOW, **slow_drive, bfloat16_packing=ratio), 16) for ratio in (1, 1.39)]
    assert [node.break_even_tokens(node.tiers[-1]) for node in nodes] == [96, 64]


def test_only_bfloat16_is_packed_and_each_rank_saves_whole_pages():
    def stored_share(parts, chunk_tokens, ranks=1):
        raw = ReplicaLayout(ModelSize("", tuple(parts)), chunk_tokens, ranks)
        sizes = [[layout.chunk_bytes, *layout.side_bytes] for layout in (raw.packed(1.39), raw)]
        return [stored / size for stored, size in zip(*sizes, strict=True)]

    rows, state = Part("kv", 1, (2, 4, 64), "bfloat16"), Part("ssm", 1, (4, 1 << 16), "float32", state=True)
    assert stored_share([rows, state], 1024) == [approx(1 / 1.39, rel=0.002), 1]  # the two blocks have one size
    assert stored_share([rows, Part("index", 1, (1024,), "uint8")], 1024) == [approx((1 + 1 / 1.39) / 2, rel=0.002)]
    assert stored_share([replace(rows, dtype="float16")], 1024) == [1]
    assert [stored_share([rows], 32, ranks) for ranks in (1, 2, 4)] == [[3 / 4], [3 / 4], [1]]


def test_a_write_budget_is_kept_in_the_replay():
    trace = trace_of(*((number * 864, number, 4) for number in range(101)))
    assert run(trace, {"ssd": 16 * MIB}).wear.bytes_per_day == 404 * BLOCK
    assert 0.8 * 200 * BLOCK < run(trace, {"ssd": 16 * MIB}, 200 * BLOCK).wear.bytes_per_day <= 200 * BLOCK


def test_the_peak_is_the_busiest_minute_wherever_it_starts():
    assert trial.peak_rate(np.array([0.0, 100, 130, 159, 161]), np.array([5.0, 2, 2, 2, 1])) == approx(6 / 60)
    assert trial.peak_rate(np.array([0.0, 10]), np.array([5.0, 5])) == 1


def test_ranks_that_share_a_head_each_hold_a_copy_in_ram():
    assumed = Assumptions(tensor_parallel=4)
    for model, copies in (
        (from_dimensions("", 1, 8, 64), [1, 1, 1]),
        (from_dimensions("", 1, 2, 64), [2, 2, 2]),
        (from_dimensions("", 1, latent_dim=576), [4, 4, 1]),
    ):
        node = NodeSpec(model, assumed, 16)
        assert [kind.copies * node.layout.chunk_bytes / 16 / model.bytes_per_token for kind in node.tiers] == copies
    pooled = NodeSpec(model, Assumptions(tensor_parallel=4, host="pool"), 16)
    assert [kind.copies for kind in pooled.tiers] == [4, 1, 1]


def test_the_distributions_count_prefixes_gaps_and_uses():
    found = traffic.describe(trace_of((0, "a", 2), (10, "b", 1), (30, "a", 4), (35, "a", 3)))
    assert (found.unlimited_token_hit_rate, found.reusing_share, found.distinct_tokens) == (0.5, 0.5, 80)
    assert (found.prefix_tokens["p25"], found.prefix_tokens["p99"], found.prompt_tokens["p99"]) == (32, 48, 64)
    assert (found.reuse_gap_s["p50"], found.reuse_gap_s["p75"]) == (5, 30)
    assert {name: share for name, share in found.uses.items() if share} == {"1": 0.4, "2": 0.2, "3-4": 0.4}


def test_larger_chunks_give_the_trace_that_larger_blocks_would():
    coarse, merged = (
        generate("chat", requests=200),
        traffic.in_chunks(generate("chat", block_tokens=64, requests=200), 256),
    )
    assert (merged.blocks.tolist(), merged.starts.tolist()) == (coarse.blocks.tolist(), coarse.starts.tolist())
    with pytest.raises(KVTierError, match="multiple of 256"):
        traffic.in_chunks(coarse, 300)


def documents():
    """Questions on 60 documents of 256 KiB each."""
    chance = Random(0)
    return trace_of(*((number * 10, chance.randrange(60), 16) for number in range(240)))


SMALL = Assumptions(
    gpus=1,
    prefill_tokens_per_s=100,
    hbm_bytes=MIB,
    max_host_bytes=4 * MIB,
    drive_bytes=GIB,
    ram_price_per_gib=1e5,
    drive_price_per_tb=1e6,
    gpu_price_per_hour=2.5,
)


def advice(**changes):
    plan = make_plan(documents(), MODEL, replace(SMALL, **changes))
    assert len(plan.trials) <= search.MAX_REPLAYS
    return plan, plan.recommended.sizes if plan.recommended else {}


def test_dearer_gpus_buy_more_cache():
    prices = (0.01, 2.5, 100)
    hosts = [advice(gpu_price_per_hour=price, drive_bytes=0, max_host_bytes=GIB)[1].get("host", 0) for price in prices]
    assert 0 == hosts[0] < hosts[1] <= hosts[2]
    assert "prices" in summary.verdict(advice(gpu_price_per_hour=0.01)[0])


def test_a_slow_or_saturated_link_is_not_planned_on():
    assert "ssd" in advice()[1]
    assert list(advice(read_bytes_per_s=10 * KIB)[1]) == ["hbm", "host"]
    plan, sizes = advice(write_bytes_per_s=20 * KIB)
    assert list(sizes) == ["hbm", "host"]
    assert "saturates ssd_write" in " ".join(summary.notes(plan))
    assert "long enough" in summary.verdict(advice(read_bytes_per_s=10 * KIB, max_host_bytes=0)[0])
    assert advice(pcie_bytes_per_s=10 * KIB)[0].recommended is None


def test_four_drives_plan_like_one_with_four_times_their_room_speed_and_price():
    small = {"drive_bytes": GIB // 4, "write_bytes_per_s": 20 * KIB, "drive_writes_per_day": 0.35, "max_host_bytes": 0}
    four = advice(**small, drives=4, read_bytes_per_s=MIB)[0]
    one = advice(**small | {"drive_bytes": GIB, "write_bytes_per_s": 80 * KIB}, read_bytes_per_s=4 * MIB)[0]
    assert four.trials == one.trials != advice(**small, read_bytes_per_s=MIB)[0].trials


def test_a_drive_that_would_wear_out_gets_a_write_budget():
    best = advice(drive_writes_per_day=0.35, max_host_bytes=0)[0].recommended
    assert best.budget_bytes == round(0.35 * GIB) and best.wear.life_years >= 5
    assert advice(max_host_bytes=0)[0].recommended.budget_bytes is None


def test_no_size_is_recommended_that_the_trace_does_not_fill():
    plan, sizes = advice(max_host_bytes=GIB, drive_bytes=0, ram_price_per_gib=1e-6)
    assert 10 * MIB < sizes["host"] < 15 * MIB and plan.recommended.tiers["host"].filled_after_s
    assert "too short to judge host above" in " ".join(summary.notes(plan))
    roomy = advice(hbm_bytes=GIB)[0]
    assert "never fills the HBM" in summary.verdict(roomy) and plan.conclusive and not roomy.conclusive


def test_a_long_pause_is_noted_and_free_hardware_can_be_planned():
    paused = make_plan(trace_of((0, "a", 4), (1, "b", 4), (86400, "a", 4)), MODEL, SMALL)
    assert "One pause takes 24 h" in next(summary.notes(paused))
    plan, sizes = advice(ram_price_per_gib=0, drive_price_per_tb=0)
    assert sizes["host"] and "One pause" not in " ".join(summary.notes(plan))


def test_a_trace_without_a_rate_is_refused():
    with pytest.raises(KVTierError, match="arrive at once"):
        make_plan(trace_of((5, "a", 1), (5, "a", 1)), MODEL, SMALL)
