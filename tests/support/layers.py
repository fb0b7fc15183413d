"""Holding up the copy of a load that goes layer by layer, so that a test sees it in flight."""

import threading

from kvtier.engine.calls import layered
from kvtier.tensors.layers import RowLayers


class LayerGate:
    """Makes each layer a copy of its own, which begins only when it is let through."""

    def __init__(self, monkeypatch):
        self._permits, self.error = threading.Semaphore(0), None
        queue = RowLayers.queue

        def gated(dest, layers, sources):
            assert self._permits.acquire(timeout=20)
            if self.error is not None:
                raise self.error
            return queue(dest, layers, sources)

        monkeypatch.setattr(layered, "GROUP_BYTES", 1)
        monkeypatch.setattr(RowLayers, "queue", gated)

    def let(self, layers=10_000):
        self._permits.release(layers)

    def let_soon(self):
        threading.Timer(0.02, self.let).start()
