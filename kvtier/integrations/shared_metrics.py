"""Copying a collector's samples into prometheus_client's shared files, from which an engine serves /metrics."""

from typing import Any

from prometheus_client import values
from prometheus_client.core import Metric

from kvtier.integrations.prometheus import Collector

_Series = tuple[str, tuple[tuple[str, str], ...]]


class SharedMetrics:
    """One rank's series in the files of prometheus_client's multiprocess mode."""

    def __init__(self, collector: Collector, cell_type: Any = None) -> None:
        self._collector, self._cell_type = collector, cell_type or values.ValueClass
        self._cells: dict[_Series, Any] = {}
        self._published: dict[_Series, float] = {}

    def publish(self, *, last: bool = False) -> None:
        """Add what has changed to the files, so that counters carry on across a detach. `last` resets gauges to 0."""
        for family in self._collector.collect():
            below = 0.0
            for name, labels, value, *_ in family.samples:
                if family.type == "histogram":  # the files hold each bucket's own count, and no total
                    if name.endswith("_count"):
                        continue
                    value, below = (value - below, value) if "le" in labels else (value, 0.0)
                self._set(family, name, labels, 0.0 if last and family.type == "gauge" else value)

    def _set(self, family: Metric, name: str, labels: dict[str, str], value: float) -> None:
        series = name, tuple(labels.items())
        if series not in self._cells:
            described = family.type, family.name, name, tuple(labels), tuple(labels.values()), family.documentation
            self._cells[series] = self._cell_type(*described, multiprocess_mode="livesum")
        if change := value - self._published.get(series, 0.0):
            self._cells[series].inc(change)
            self._published[series] = value
