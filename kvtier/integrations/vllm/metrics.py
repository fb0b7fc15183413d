"""Getting a cache's metrics from an engine's process onto the /metrics of vLLM's API servers.

They go through files, which a thread of their own writes. vLLM's channel for statistics would cost the scheduler time,
has no way to carry a histogram's counts, and is silent while the engine is idle. Nothing here imports vLLM.
"""

import json
import logging
import os
import shutil
import stat
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from prometheus_client import REGISTRY, registry, values
from prometheus_client.core import Metric

from kvtier import BlockCache
from kvtier.integrations.prometheus import Collector
from kvtier.integrations.shared_metrics import SharedMetrics

_PERIOD_S = 1.0

log = logging.getLogger("kvtier")


class MetricsWriter:
    """The engine's end. `server_id` is a name for the server that its engines and its API servers all know."""

    def __init__(self, block_cache: BlockCache, server_id: str, labels: Mapping[str, object]) -> None:
        self._write: Callable[[], None]
        if _has_shared_files():
            self._write = SharedMetrics(Collector(block_cache, labels=labels), _cell_type()).publish
        else:
            self._write = partial(_write_stats, block_cache, _folder(server_id), labels)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvtier-metrics", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_PERIOD_S)

    def _run(self) -> None:
        has_failed = False
        while not self._stopped.wait(_PERIOD_S):
            try:
                self._write()
            except Exception:
                if not has_failed:
                    log.exception("The metrics could not be written, and are stale until they can be.")
                has_failed = True


class MetricsReader(registry.Collector):
    """The end in a lone API server. It owns the folder into which the engines on its host write their statistics."""

    _name = "vllm:kvtier"  # vLLM unregisters the collectors with such a name before it sets up its metrics again

    def __init__(self, server_id: str) -> None:
        self._folder = _folder(server_id)
        self._folder.mkdir(0o700, exist_ok=_is_private(self._folder))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterator[Metric]:
        collector = None
        for path in sorted(self._folder.glob("*.json")) if _is_private(self._folder) else ():
            written = json.loads(path.read_bytes())
            engine = SimpleNamespace(stats=written["stats"].copy)
            if collector is None:
                collector = Collector(engine, labels=written["labels"])
            else:
                collector.add(engine, labels=written["labels"])
        if collector is not None:
            yield from collector.collect()


def serve_metrics(server_id: str) -> None:
    """Add kvtier's metrics to those of this API server. With shared files, vLLM finds them by itself."""
    if not _has_shared_files():
        try:
            REGISTRY.register(MetricsReader(server_id))
        except OSError as error:
            log.warning("/metrics will lack kvtier's metrics: %s. Set TMPDIR to a folder that can be written.", error)


def _write_stats(block_cache: BlockCache, folder: Path, labels: Mapping[str, object]) -> None:
    if _is_private(folder):  # there is no folder until an API server on this host wants metrics
        draft = folder / f"{labels['engine']}.draft"
        draft.write_text(json.dumps({"labels": dict(labels), "stats": block_cache.stats()}))
        draft.replace(draft.with_suffix(".json"))


def _folder(server_id: str) -> Path:
    """vLLM may append a replica's rank to the id, as in "_dp1"."""
    return Path(tempfile.gettempdir(), f"kvtier-metrics-{server_id.partition('_')[0]}")


def _is_private(folder: Path) -> bool:
    """Whether this is a folder that only this user can write. Another user could guess its name, and make it first."""
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022


def _has_shared_files() -> bool:
    """Whether /metrics comes from prometheus_client's shared files, as it does with several API servers."""
    return "PROMETHEUS_MULTIPROC_DIR" in os.environ


@cache
def _cell_type() -> Any:
    """vLLM sets the variable after it has imported prometheus_client, so a forked engine's own cells have no files."""
    return values.MultiProcessValue(lambda: f"kvtier{os.getpid()}")  # type: ignore[no-untyped-call]
