"""The way of the metrics from vLLM's engines to its API servers. The tests in a real server are in system/vllm."""

import gc
import tempfile
from contextlib import ExitStack

import pytest
from prometheus_client import CollectorRegistry, multiprocess

from kvtier import BlockingBlockCache, Settings
from kvtier.integrations.prometheus import Collector
from kvtier.integrations.vllm import metrics
from tests.support.valkey import wait_for


@pytest.fixture
def engines(tmp_path, monkeypatch):
    """Two engines of the server "7", which have stored 1 and 2 blocks."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(metrics, "_PERIOD_S", 0.01)

    def start():
        for engine in range(2):
            settings = Settings(ssd={"path": tmp_path / f"store{engine}", "capacity": "16MiB"})
            cache = stack.enter_context(BlockingBlockCache("model", settings))
            cache.put([b"a", b"b"][: engine + 1], [bytes(4096)] * (engine + 1))
            cache.get([b"a"], [bytearray(4096)])
            stack.callback(metrics.MetricsWriter(cache, f"7_dp{engine}", {"model_name": "m", "engine": engine}).stop)
        return cache

    with ExitStack() as stack:
        yield start


def series(collector):
    samples = (sample for family in collector.collect() for sample in family.samples)
    return {(own.name, frozenset(own.labels.items())) for own in samples if "le" not in own.labels}


@pytest.mark.parametrize("api_servers", [1, 2])
def test_every_series_of_every_engine_reaches_an_api_server(engines, tmp_path, monkeypatch, api_servers):
    registry = CollectorRegistry()
    if api_servers == 1:
        registry.register(metrics.MetricsReader("7"))
    else:
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
        multiprocess.MultiProcessCollector(registry)
    cache = engines()

    def values(name, **labels):
        return [registry.get_sample_value(name, {"model_name": "m", "engine": own} | labels) for own in "01"]

    wait_for(lambda: values("kvtier_written_blocks_total", tier="ssd") == [1, 2], 10)
    wait_for(lambda: values("kvtier_latency_seconds_count", source="ssd") == [1, 1], 10)
    wait_for(lambda: series(registry) >= series(Collector(cache, labels={"model_name": "m", "engine": 1})), 10)


def test_a_folder_that_others_can_write_is_not_used_and_a_private_one_is_removed(engines, tmp_path, caplog):
    reader = metrics.MetricsReader("7")
    (folder,) = tmp_path.iterdir()
    del reader
    gc.collect()
    assert not folder.exists()
    folder.mkdir()
    folder.chmod(0o777)
    metrics.serve_metrics("7")
    assert "will lack kvtier's metrics" in caplog.text
    metrics._write_stats(engines(), folder, {"engine": 0})
    assert not list(folder.iterdir())
