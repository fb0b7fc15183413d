"""The backend's work between SGLang's calls: flushing on a timer, and reporting metrics."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import compress
from typing import Any

from sglang.srt.observability.metrics_collector import StorageMetrics

from kvtier import BlockingBlockCache, KVTierError
from kvtier.integrations.prometheus import Collector
from kvtier.integrations.sglang.identity import argument
from kvtier.integrations.sglang.pages import PageSpan
from kvtier.integrations.shared_metrics import SharedMetrics

_PERIOD_S = 2.0
_MAX_TRANSFERS = 4096


class BackgroundWorker:
    """Times a rank's transfers for SGLang, and runs a thread that flushes the cache and publishes its metrics."""

    def __init__(self, cache: BlockingBlockCache, rank: Any) -> None:
        self._cache = cache
        self._transfers: deque[tuple[str, int, float]] = deque(maxlen=_MAX_TRANSFERS)
        self._unflushed = False
        self._metrics = None
        if rank.enable_storage_metrics and "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            replica = argument("parallel", "dp_rank") or getattr(rank, "dp_rank", 0)
            labels = {"tp_rank": rank.tp_rank, "pp_rank": rank.pp_rank, "dp_rank": replica}
            self._metrics = SharedMetrics(Collector(cache, labels=labels))
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvtier-sglang", daemon=True)
        self._thread.start()

    @contextmanager
    def timing(self, kind: str, spans: Sequence[PageSpan]) -> Iterator[list[list[bool]]]:
        """Yield a list for the outcome of each span."""
        outcome: list[list[bool]] = []
        began_s = time.perf_counter()
        yield outcome
        self._unflushed |= kind == "backup"
        done = [list(compress(span.sizes, each)) for span, each in zip(spans, outcome, strict=True)]
        if pages := sum(map(len, done)):
            self._transfers.append((kind, pages, sum(map(sum, done)) / 1e9 / (time.perf_counter() - began_s)))

    def take_transfers(self) -> Any:
        """Return the transfers since the last call, for SGLang's histograms. Its scheduler asks at every step."""
        if not self._transfers:
            return None
        found = StorageMetrics()
        while self._transfers:
            kind, pages, gigabytes_per_s = self._transfers.popleft()
            getattr(found, f"{kind}_pgs").append(pages)
            getattr(found, f"{kind}_bandwidth").append(gigabytes_per_s)
        return found

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        """Flush on a timer. SGLang never asks for a flush, and its ranks are often killed rather than closed."""
        flushing: Future[bool] | None = None
        while True:
            self._publish(last=False)
            if self._stopping.wait(_PERIOD_S):
                break
            if self._unflushed and (flushing is None or flushing.done()):
                self._unflushed = False
                with suppress(KVTierError):  # the cache is closed
                    flushing = self._cache.submit_flush()
        self._publish(last=True)

    def _publish(self, *, last: bool) -> None:
        if self._metrics is not None:
            with suppress(OSError):  # the metrics' directory is full, or was removed with the server
                self._metrics.publish(last=last)
