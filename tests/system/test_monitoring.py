"""The alert rules and the dashboard, against a real Prometheus that scrapes a working cache."""

import json
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest, start_http_server

import kvtier
from kvtier.integrations.prometheus import Collector
from tests.support.blocks import MIB, chain, empties, payloads

pytestmark = pytest.mark.slow

MONITORING = Path(__file__).parents[2] / "monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]

# For each alert, series that should fire it, then the same when all is well. One sample a minute.
CASES = {
    "KvtierLinkSaturated": {"link_saturated_seconds_total": ("0+55x60", "0+20x60")},
    "KvtierHoldingRequestsBack": {"overload_level": ("2+0x60", "1+0x60")},
    "KvtierSlotTimeouts": {"slot_timeouts_total": ("0+1x60", "5+0x60")},
    "KvtierGetsTimeOut": {
        'stopped_calls_total{call="get",reason="timeout"}': ("0+50x60", "0+1x60"),
        'calls_total{call="get"}': ("0+1000x60",) * 2,
    },
    "KvtierDamagedBlocks": {"damaged_blocks_total": ("0+1x60", "3+0x60"), "io_errors_total": ("0+0x60",) * 2},
    "KvtierDriveOutOfService": {"drive_in_service": ("0+0x60", "1+0x60")},
    "KvtierSharedTierOutOfService": {"shared_in_service": ("0+0x60", "1+0x60")},
    "KvtierErasureFails": {"failed_erasures_total": ("0+1x60", "2+0x60")},
    "KvtierDroppingWrites": {'dropped_blocks_total{reason="busy"}': ("0+9x60", "9+0x60")},
    "KvtierWriteBudgetSpent": {
        "write_budget_available_bytes": ("1+0x60", "50+0x60"),
        "write_budget_burst_bytes": ("100+0x60",) * 2,
    },
    "KvtierMemoryPressure": {"memory_pressure": ("1+0x60", "0+0x60")},
}


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    promtool("check", "rules", MONITORING / "alerts.yml")
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": f"kvtier_{name}", "values": values[case]} for name, values in CASES[rule["alert"]].items()
            ],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{rule["alert"]}", alertstate="firing"}}) or vector(0)',
                    "eval_time": "50m",
                    "exp_samples": [{"labels": "{}", "value": 1 - case}],
                }
            ],
        }
        for rule in RULES
        for case in (0, 1)
    ]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests}))
    promtool("test", "rules", tmp_path / "test.yml")


@pytest.fixture
def scraped(tmp_path, store, valkey):
    """Yield a cache, its registry, and a way to query the Prometheus that scrapes it."""
    ssd = {"path": store, "capacity": 16 * MIB, "write_budget_per_day": "1GiB"}
    settings = kvtier.Settings(
        hbm={"capacity": 65536, "device": "cpu"},
        host={"capacity": MIB},
        ssd=ssd,
        shared={"url": valkey.url},
        eviction="auto",
    )
    with kvtier.BlockingBlockCache("test", settings) as cache, socket.socket() as probe:
        registry = CollectorRegistry()
        registry.register(Collector(cache))
        exporter, _ = start_http_server(0, "127.0.0.1", registry)
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
        probe.close()
        job = {"job_name": "kvtier", "static_configs": [{"targets": [f"127.0.0.1:{exporter.server_port}"]}]}
        config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config | {"rule_files": [str(MONITORING / "alerts.yml")]}))
        options = {"config.file": "prometheus.yml", "storage.tsdb.path": "data", "web.listen-address": address}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def query(expression):
            url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
            with direct.open(url) as answer:
                return [float(series["value"][1]) for series in json.load(answer)["data"]["result"]]

        command = ["prometheus", "--log.level=error", *(f"--{name}={value}" for name, value in options.items())]
        with subprocess.Popen(command, cwd=tmp_path) as server:
            try:
                yield cache, registry, query
            finally:
                server.terminate()
                exporter.shutdown()
                exporter.server_close()


def test_every_query_finds_data_in_a_live_scrape(scraped):
    cache, registry, query = scraped
    scrapes, turn = [0], 0
    while not scrapes or scrapes[0] < 6:
        turn += 1
        with cache.request(keys := chain(turn, 8), kind="chat") as request:
            request.put(payloads(keys))
            request.report_prefill(2048, 1.0)
        for earlier in (turn, turn - 3, turn - 12):
            cache.get(chain(earlier, 8), empties(8))
        cache.get([*keys, b"never stored"], empties(9))
        time.sleep(0.05)
        with suppress(OSError):  # not listening yet
            scrapes = query("count_over_time(kvtier_overload_level[1m])")
    promtool("check", "metrics", input=generate_latest(registry))
    found = {}
    for panel in PANELS:
        for target in panel["targets"]:
            expression = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
            found[panel["title"], target["refId"]] = query(expression)
    for rule in RULES:  # without its threshold, so that a healthy cache has series too
        found[rule["alert"]] = query(rule["expr"].rsplit(maxsplit=2)[0])
    assert [name for name, values in found.items() if not any(value >= 0 for value in values)] == []
    assert 0.7 < sum(found["Hit rate by tier", "A"]) < 1.01
    assert sum(found[title := "Tokens hit, and missed by cause", "A"] + found[title, "B"]) == pytest.approx(1)
    assert not query("kvtier_no_such_metric")
