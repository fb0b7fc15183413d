import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from kvtier import KVTierError
from kvtier.integrations.prometheus import Collector
from kvtier.metrics import MAX_KINDS
from tests.support.blocks import BLOCK, MIB, chain, empties, get, open_cache, prefilled, put, ssd_cache


def registry_of(*collectors):
    registry = CollectorRegistry()
    for collector in collectors:
        registry.register(collector)
    return registry


async def test_the_metrics_tell_what_happened(store):
    await prefilled(store, 16 * MIB, [chain("a", 4)])
    tiers = {"hbm": {"capacity": 2 * BLOCK, "device": "cpu"}, "host": {"capacity": MIB}}
    async with ssd_cache(store, ssd={"write_budget_per_day": "1GiB"}, **tiers) as cache:
        registry = registry_of(Collector(cache, labels={"model": "m"}))
        for count in (6, 4, 2):
            await get(cache, chain("a", count))
        async with cache.request(chain("b", 200), kind="batch") as request:
            request.report_prefill(100, 0.3)
            await request.put(empties(2))
            await cache.flush()

            def value(name, **labels):
                return registry.get_sample_value(f"kvtier_{name}", {"model": "m", **labels})

            assert [value("hit_blocks_total", tier=name) for name in ("hbm", "host", "ssd")] == [4, 2, 4]
            assert value("asked_blocks_total", call="get") == 12
            sources = ("hbm", "host", "ssd", "recompute")
            assert [value("latency_seconds_count", source=source) for source in sources] == [1, 1, 1, 1]
            assert [value("latency_seconds_bucket", source="recompute", le=le) for le in ("0.25", "0.5")] == [0, 1]
            assert value("link_moved_bytes_total", link="ssd_write", length="long", kind="batch") == 2 * BLOCK
            assert value("evicted_blocks_total", tier="hbm", reason="capacity") == 2
            assert (value("slots", length="long"), value("slots_in_use", length="long")) == (None, 1)
            assert (value("long_loads_limit"), value("long_loads_queued")) == (2, 0)
            assert value("arc_list_bytes", tier="host", list="t2") == 4 * BLOCK
            assert 2 * BLOCK < value("flash_written_bytes_total") < value("write_budget_per_day_bytes") == 1 << 30


async def test_a_policy_with_other_figures_than_arcs_has_no_arc_metrics():
    async with open_cache(host={"capacity": MIB}, eviction="learned") as cache:
        assert b"kvtier_arc_list_bytes{" not in generate_latest(registry_of(Collector(cache)))


async def test_label_sets_are_bounded_and_callers_text_stays_text():
    awkward = 'a"} 1\\ {é'
    async with open_cache(host={"capacity": 8 * MIB}, eviction="lru") as cache:
        for number, kind in enumerate([awkward, *map(str, range(100))]):
            async with cache.request(chain(number, 1), tenant=f"tenant {number}", kind=kind) as request:
                await request.put(empties(1))
        await put(cache, chain("plain", 1))
        text = generate_latest(registry_of(Collector(cache))).decode()
    kinds = {s.labels["kind"] for f in text_string_to_metric_families(text) for s in f.samples if "kind" in s.labels}
    assert {awkward, "other", ""} <= kinds and len(kinds) == MAX_KINDS + 2
    assert "tenant" not in text


async def test_one_collector_serves_several_caches_and_checks_their_labels():
    async with open_cache(host={"capacity": MIB}) as one, open_cache(host={"capacity": 2 * MIB}) as other:
        collector = Collector(one, labels={"rank": 0})
        collector.add(other, labels={"rank": 1})
        for labels, cause in (({"rank": 1}, "other values"), ({}, "names of"), ({"tier": "x"}, "cannot name a label")):
            with pytest.raises(KVTierError, match=cause):
                collector.add(other, labels=labels)
        value = registry_of(collector).get_sample_value
        assert [value("kvtier_tier_capacity_bytes", {"rank": rank, "tier": "host"}) for rank in "01"] == [MIB, 2 * MIB]
